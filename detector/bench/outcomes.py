"""A bench run's test cases, and the statistics of their outcomes."""

from collections.abc import Sequence
from typing import NamedTuple

from detector.bench.measurement import Measurement
from detector.bench.playlist import QUARREL_SHOUT_INTERVAL_S, SINGLE_SHOUT_HOLD_S
from detector.bench.result import Statistics
from detector.bench.timings import Timings, compute_percentiles
from detector.offline.evaluation.event_metrics import merge_episodes
from detector.offline.labels import Label, Recording

MIN_QUARREL_SHOUT_COUNT = 3


class BenchCase(NamedTuple):
    """A recording, and the latencies that it measures."""

    recording: Recording
    hold_s: float = SINGLE_SHOUT_HOLD_S
    measures_alerts: bool = True
    measures_alarms: bool = True

    @property
    def shouts(self) -> list[Label]:
        """The merged labels. A synthetic quarrel merges into one even if `hold_s` is short."""
        return merge_episodes(self.recording.labels, self.hold_s if self.measures_alerts else QUARREL_SHOUT_INTERVAL_S)

    @property
    def quarrels(self) -> list[Label]:
        return [shout for shout in self.shouts if self._count_labels(shout) >= MIN_QUARREL_SHOUT_COUNT]

    def apply_hold(self, hold_s: float) -> BenchCase:
        """Return this case with the box's `hold_s`. The synthetic single shouts keep their own."""
        return self._replace(hold_s=hold_s) if self.measures_alarms else self

    def _count_labels(self, episode: Label) -> int:
        return sum(
            label.is_shouting and episode.start_s <= label.start_s < episode.end_s for label in self.recording.labels
        )


class Outcome(NamedTuple):
    case: BenchCase
    measurement: Measurement
    timings: Timings


def compute_statistics(outcomes: Sequence[Outcome], *, has_dashboard: bool) -> Statistics:
    runs = [outcome.measurement for outcome in outcomes]
    alert_outcomes = [outcome for outcome in outcomes if outcome.case.measures_alerts]
    alarm_outcomes = [outcome for outcome in outcomes if outcome.case.measures_alarms]
    alerts_ms = [row for outcome in alert_outcomes for row in outcome.timings.alerts_ms.values()]
    alarms_ms = [row for outcome in alarm_outcomes for row in outcome.timings.alarms_ms.values()]
    has_alarm = [quarrel in timings.alarms_ms for case, _, timings in alarm_outcomes for quarrel in case.quarrels]
    sound_count = sum(len(outcome.case.shouts) for outcome in alert_outcomes)
    delivered_count = sum(len(run.delivered_ids) for run in runs)
    not_on_dashboard = sum(len(run.dashboard.find_missing_ids(run.delivered_ids, run.alarm_ids)) for run in runs)
    labels = [label for outcome in outcomes for label in outcome.case.recording.labels]
    return Statistics(
        sounds=sound_count,
        misses=sound_count - len(alerts_ms),
        undelivered=sum(len(run.trace.alerts) for run in runs) - delivered_count,
        other_alerts=delivered_count - sum(len(outcome.timings.alerts_ms) for outcome in outcomes),
        quarrels=len(has_alarm),
        quarrels_without_alarm=has_alarm.count(False),
        harmless_sounds=sum(label.name in ("speech", "background") for label in labels),
        false_alerts=sum(outcome.timings.false_alert_count for outcome in outcomes),
        false_alarms=sum(outcome.timings.false_alarm_count for outcome in alarm_outcomes),
        not_on_dashboard=not_on_dashboard if has_dashboard else None,
        cpu_percent=_compute_cpu_percent(runs),
        memory_mb=max((round(sample.memory_mb, 1) for run in runs for sample in run.usage), default=None),
        latency_ms=compute_percentiles(alerts_ms + alarms_ms),
        alerts_ms=alerts_ms,
        alarms_ms=alarms_ms,
    )


def _compute_cpu_percent(runs: list[Measurement]) -> float | None:
    spans = [(run.usage[0], run.usage[-1]) for run in runs if len(run.usage) > 1]
    wall_s = sum(last.timestamp - first.timestamp for first, last in spans)
    cpu_s = sum(last.cpu_s - first.cpu_s for first, last in spans)
    return round(100 * cpu_s / wall_s, 2) if spans else None
