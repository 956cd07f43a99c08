"""Matches alerts to labelled shouts, and computes recall, delay, false alerts and false alarms."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from detector.api.events import FoundShout
from detector.core.shout_tracker import ShoutRule
from detector.core.types import Severity
from detector.offline.evaluation.frame_metrics import compute_ratio
from detector.offline.evaluation.score_traces import LabelledTrace
from detector.offline.labels import Label

MATCH_TOLERANCE_S = 1.0  # an alert up to this long after a shout's end still matches it
BISECTION_COUNT = 50


@dataclass(frozen=True)
class Misdetection:
    kind: str  # "miss", or "false alarm": the released JSON value for any false alert
    file: str
    at_s: float
    severity: Severity | None = None  # of a false alert


@dataclass(frozen=True)
class EventMetrics:
    """Metrics by event. The field names are released JSON keys.

    `false_alarms*` counts false alerts of either severity, and `false_alarms_of_alarm_severity*` counts false alarms.
    """

    threshold: float
    shouts: int
    found: int
    recall: float | None
    delay_median_s: float | None
    delay_p90_s: float | None
    alarms: int
    """The number of labelled shouts that reached the severity alarm."""
    alarm_delay_median_s: float | None
    ordinary_hours: float
    false_alarms: int
    false_alarms_of_alarm_severity: int
    false_alarms_per_hour: float | None
    false_alarms_per_hour_95: tuple[float, float] | None
    false_alarms_of_alarm_severity_per_hour: float | None
    false_alarms_of_alarm_severity_per_hour_95: tuple[float, float] | None
    mistakes: list[Misdetection]


def merge_episodes(labels: list[Label], hold_s: float) -> list[Label]:
    """Merge the shouts in `labels` that are close enough to form one event under `hold_s`."""
    episodes: list[Label] = []
    for label in sorted(label for label in labels if label.is_shouting):
        if episodes and label.start_s - episodes[-1].end_s < max(hold_s, MATCH_TOLERANCE_S):
            episodes[-1] = Label(episodes[-1].start_s, max(episodes[-1].end_s, label.end_s), "shout")
        else:
            episodes.append(Label(label.start_s, label.end_s, "shout"))
    return episodes


def compute_event_metrics(traces: Sequence[LabelledTrace], rule: ShoutRule) -> EventMetrics:
    """Score `rule` on `traces`. The first alert in an episode detects it, and further alerts in it are ignored."""
    matcher = _EventMatcher()
    for trace, labels in traces:
        episodes = merge_episodes(labels, rule.hold_s)
        matcher.add_recording(str(trace.path), trace.duration_s, episodes, trace.detect_shouts(rule))
    hours = matcher.ordinary_s / 3600
    false_alert_count = sum(error.severity is not None for error in matcher.errors)
    false_alarm_count = sum(error.severity == "alarm" for error in matcher.errors)
    return EventMetrics(
        threshold=rule.threshold,
        shouts=matcher.episode_count,
        found=len(matcher.delays_s),
        recall=compute_ratio(len(matcher.delays_s), matcher.episode_count),
        delay_median_s=_compute_percentile(matcher.delays_s, 50),
        delay_p90_s=_compute_percentile(matcher.delays_s, 90),
        alarms=len(matcher.alarm_delays_s),
        alarm_delay_median_s=_compute_percentile(matcher.alarm_delays_s, 50),
        ordinary_hours=hours,
        false_alarms=false_alert_count,
        false_alarms_of_alarm_severity=false_alarm_count,
        false_alarms_per_hour=compute_ratio(false_alert_count, hours),
        false_alarms_per_hour_95=_compute_rate_interval(false_alert_count, hours),
        false_alarms_of_alarm_severity_per_hour=compute_ratio(false_alarm_count, hours),
        false_alarms_of_alarm_severity_per_hour_95=_compute_rate_interval(false_alarm_count, hours),
        mistakes=matcher.errors,
    )


class _EventMatcher:
    def __init__(self) -> None:
        self.episode_count = 0
        self.ordinary_s = 0.0
        self.delays_s: list[float] = []
        self.alarm_delays_s: list[float] = []
        self.errors: list[Misdetection] = []

    def add_recording(self, file: str, duration_s: float, episodes: list[Label], events: list[FoundShout]) -> None:
        alert_times_s: dict[Label, float] = {}
        alarm_times_s: dict[Label, float] = {}
        for event in events:
            alerted = _find_episode(episodes, event.alert_s)
            severity = event.severity
            # An event may start as a false notice, and become an alarm during a labelled episode.
            if event.alarm_s is not None and (alarmed := _find_episode(episodes, event.alarm_s) or alerted):
                alarm_times_s.setdefault(alarmed, event.alarm_s)
                alert_times_s.setdefault(alarmed, event.alert_s if alarmed == alerted else event.alarm_s)
                severity = "notice"
            if alerted:
                alert_times_s.setdefault(alerted, event.alert_s)
            else:
                self.errors.append(Misdetection("false alarm", file, event.alert_s, severity))
        self.episode_count += len(episodes)
        self.ordinary_s += max(
            duration_s - sum(label.end_s + MATCH_TOLERANCE_S - label.start_s for label in episodes), 0
        )
        self.delays_s += [at_s - episode.start_s for episode, at_s in alert_times_s.items()]
        self.alarm_delays_s += [at_s - episode.start_s for episode, at_s in alarm_times_s.items()]
        self.errors += [Misdetection("miss", file, label.start_s) for label in episodes if label not in alert_times_s]


def _find_episode(episodes: list[Label], at_s: float) -> Label | None:
    index = bisect.bisect_right(episodes, at_s, key=lambda episode: episode.start_s) - 1
    return episodes[index] if index >= 0 and at_s <= episodes[index].end_s + MATCH_TOLERANCE_S else None


def _compute_percentile(delays_s: list[float], percentile: int) -> float | None:
    return round(float(np.percentile(delays_s, percentile)), 3) if delays_s else None


def _compute_rate_interval(count: int, hours: float) -> tuple[float, float] | None:
    low, high = compute_poisson_interval(count)
    return (low / hours, high / hours) if hours else None


@cache
def compute_poisson_interval(count: int) -> tuple[float, float]:
    """Return the exact 95 % confidence interval of a Poisson mean, given the observed `count`."""
    low = _find_poisson_mean(count - 1, 0.975) if count else 0.0
    return low, _find_poisson_mean(count, 0.025)


def _find_poisson_mean(max_count: int, probability: float) -> float:
    """Find by bisection the mean at which a count of at most `max_count` has `probability`."""
    counts = np.arange(max_count + 1)
    log_factorials = np.cumsum(np.log(np.maximum(counts, 1)))
    low = 0.0
    high = 2.0 * max_count + 10
    for _ in range(BISECTION_COUNT):
        mean = (low + high) / 2
        if np.exp(counts * math.log(mean) - mean - log_factorials).sum() > probability:
            low = mean
        else:
            high = mean
    return low
