"""Converts per-step shout scores to events that start, update and end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from detector.core.evidence import EvidenceAccumulator
from detector.core.level import SILENCE_DBFS
from detector.core.types import AMID_CLASSES, FloatArray, Severity, ShoutState, Sound
from detector.core.vote import MajorityVote

UPDATE_INTERVAL_S = 2.0
MAX_LEAD_IN_S = 1.0
MAX_HOLD_COUNT = 3
CHUNK_STEPS = 16  # skipped together if all of their scores are low
AMID_THRESHOLD = 0.5
DANGER_ODDS_FACTOR = 0.1  # scales the threshold's odds while the danger score is high, so that weak cries count
# Scales the threshold's odds too. From below that score, no measured onset passed the threshold in the next step.
IDLE_ODDS_FACTOR = 0.0025


@dataclass(frozen=True)
class ShoutRule:
    """The field names are keys in model files, recipes and status messages."""

    threshold: float
    """The vote passes when a majority of scores reach this."""
    release: float
    """The vote keeps passing until a majority fall below this."""
    vote_s: float
    hold_s: float
    """Shouts closer than this belong to one event."""
    alarm_evidence_s: float
    """Without `alarm_threshold`, an event becomes an alarm when the accumulated evidence reaches this."""
    level_floor_dbfs: float = SILENCE_DBFS
    """A quieter step scores 0."""
    alarm_threshold: float | None = None
    """An event becomes an alarm when the model's danger score reaches this."""


@dataclass(frozen=True)
class Shout:
    """A snapshot of an event at `at_sample`."""

    state: ShoutState
    at_sample: int
    start_sample: int
    alert_sample: int
    end_sample: int  # of the shouting so far
    confidence: float
    level_dbfs: float
    alarm_sample: int | None = None
    sound: Sound = "shout"
    amid: tuple[str, ...] = ()
    danger: float | None = None  # the highest score so far; None under the evidence rule

    @property
    def severity(self) -> Severity:
        return "notice" if self.alarm_sample is None else "alarm"


def _scale_odds(probability: float, factor: float) -> float:
    return probability * factor / (probability * factor + 1 - probability)


class ShoutTracker:
    def __init__(self, rule: ShoutRule, rate_hz: int, step_samples: int) -> None:
        self._rate_hz = rate_hz
        self._step_samples = step_samples
        self._update_interval_samples = round(UPDATE_INTERVAL_S * rate_hz)
        self._window_size = 0
        self.set_rule(rule)
        self._reset_state()

    def set_rule(self, rule: ShoutRule) -> None:
        """Apply `rule`. An open event continues."""
        self._rule = rule
        self._release = min(rule.release, rule.threshold)
        self._lowered_threshold = _scale_odds(rule.threshold, DANGER_ODDS_FACTOR)
        self._idle_threshold = _scale_odds(rule.threshold, IDLE_ODDS_FACTOR)
        self._hold_samples = round(rule.hold_s * self._rate_hz)
        window_size = max(round(rule.vote_s * self._rate_hz / self._step_samples), 1)
        if window_size != self._window_size:
            self._window_size = window_size
            self._vote = MajorityVote(window_size)
            self._vote_lag_samples = window_size // 2 * self._step_samples

    def _reset_state(self) -> None:
        self._vote = MajorityVote(self._window_size)
        self._evidence = EvidenceAccumulator(self._step_samples / self._rate_hz)
        self._event: Shout | None = None
        self._is_passing = False
        self._burst_samples = 0  # a burst lasts while the vote is at or above the release threshold
        self._scream_margin = 0.0  # of scream over shout, summed over the burst's steps
        self._last_report_sample = 0
        self._last_burst_sample = 0
        self._last_score = 1.0

    def is_idle_during(self, next_scores: Sequence[float]) -> bool:
        """Return whether no event is open or can start within `next_scores`, whatever their details are."""
        return not self._event and self._is_low_during(next_scores)

    def get_next_event_sample(self, at_sample: int, next_scores: Sequence[float], danger_steps: int) -> int:
        """Return the earliest sample of an event after `next_scores`, which end at `at_sample`.

        The danger score can next change after `danger_steps`.
        """
        step_count = 1  # until the vote can pass
        if self._is_low_during(next_scores):
            last_score = next_scores[-1] if next_scores else self._last_score
            step_count = self._window_size // 2 + 1 + (last_score < self._idle_threshold)
        pass_sample = at_sample + step_count * self._step_samples
        if not self._event:
            return pass_sample
        alarm_sample = at_sample + (1 if self._rule.alarm_threshold is None else danger_steps) * self._step_samples
        update_sample = max(self._last_report_sample + self._update_interval_samples, pass_sample)
        return min(alarm_sample, update_sample, self._get_close_sample(self._event, is_dangerous=False))

    def _is_low_during(self, next_scores: Sequence[float]) -> bool:
        return max(self._vote.max_score, self._last_score, *next_scores) < min(self._release, self._lowered_threshold)

    def push(self, start_sample: int, scores: FloatArray, levels_dbfs: FloatArray, details: FloatArray) -> list[Shout]:
        """Process consecutive steps from `start_sample`. `details` is (steps, DETAIL_NAMES)."""
        shouts = []
        for index in range(0, len(scores), CHUNK_STEPS):
            chunk, chunk_start = slice(index, index + CHUNK_STEPS), start_sample + index * self._step_samples
            shouts += self._process_chunk(chunk_start, scores[chunk], levels_dbfs[chunk], details[chunk])
        return shouts

    def _process_chunk(
        self, start_sample: int, scores: FloatArray, levels_dbfs: FloatArray, details: FloatArray
    ) -> list[Shout]:
        score_list = scores.tolist()
        self._last_score = score_list[-1]
        if self._event is None and max([self._vote.max_score, *score_list]) < self._release:  # fast path
            self._vote.skip_steps(len(scores))
            self._evidence.apply_decay(len(scores))
            self._end_burst()
            return []
        step_ends = count(start_sample + self._step_samples, self._step_samples)
        steps = zip(step_ends, score_list, levels_dbfs.tolist(), details.tolist(), strict=False)
        return [shout for step in steps if (shout := self._process_step(*step))]

    def interrupt(self, at_sample: int) -> Shout | None:
        """Reset the tracker, and return the end of the open event, if any."""
        event = self._event
        self._reset_state()
        return event and replace(event, state="end", at_sample=at_sample)

    def _process_step(self, at_sample: int, score: float, level_dbfs: float, details: list[float]) -> Shout | None:
        """Process the step that ends at `at_sample`, and return the event if it must be reported."""
        rule = self._rule
        scream, danger, *amid_scores = details
        is_dangerous = rule.alarm_threshold is not None and danger >= rule.alarm_threshold
        voted_score = self._vote.push(score if level_dbfs >= rule.level_floor_dbfs else 0.0)
        self._evidence.apply_decay(1)
        if voted_score >= self._release:
            self._is_passing |= voted_score >= (self._lowered_threshold if is_dangerous else rule.threshold)
            self._burst_samples += self._step_samples
            self._scream_margin += score * (scream - 0.5)
            self._last_burst_sample = at_sample - self._vote_lag_samples
            self._evidence.add_step(voted_score)
        else:
            self._end_burst()

        previous = self._event
        if self._is_passing:
            self._evidence.add_passed_vote(at_sample / self._rate_hz)
            event = self._extend_event(at_sample, voted_score, level_dbfs, amid_scores)
        elif previous:
            event = previous
        else:
            return None
        if rule.alarm_threshold is not None:
            event = replace(event, danger=max(event.danger or 0.0, danger))
        has_evidence = rule.alarm_threshold is None and self._evidence.total_s >= rule.alarm_evidence_s
        if event.alarm_sample is None and (is_dangerous or has_evidence):
            event = replace(event, state="update" if previous else "start", at_sample=at_sample, alarm_sample=at_sample)
        self._event = event

        is_update_due = self._is_passing and at_sample - self._last_report_sample >= self._update_interval_samples
        if previous is None or event.alarm_sample != previous.alarm_sample or is_update_due:
            self._last_report_sample = at_sample
            return event
        if not self._is_passing and at_sample >= self._get_close_sample(event, is_dangerous):
            self._event = None
            return replace(event, state="end", at_sample=at_sample)
        return None

    def _end_burst(self) -> None:
        self._is_passing = False
        self._burst_samples = 0
        self._scream_margin = 0.0

    def _get_close_sample(self, event: Shout, is_dangerous: bool) -> int:
        """Return when `event` ends. A high danger score or a weak burst extends it, up to MAX_HOLD_COUNT holds."""
        max_sample = event.end_sample + MAX_HOLD_COUNT * self._hold_samples
        return max_sample if is_dangerous else min(self._last_burst_sample + self._hold_samples, max_sample)

    def _extend_event(self, at_sample: int, voted_score: float, level_dbfs: float, amid_scores: list[float]) -> Shout:
        """Return the open event, or a new one, extended by a step in which the vote passed."""
        end_sample = at_sample - self._vote_lag_samples
        start_sample = end_sample - min(self._burst_samples, round(MAX_LEAD_IN_S * self._rate_hz))
        event = self._event or Shout("start", at_sample, start_sample, at_sample, end_sample, voted_score, level_dbfs)
        detected = {name for name, score in zip(AMID_CLASSES, amid_scores, strict=True) if score >= AMID_THRESHOLD}
        return replace(
            event,
            state="update" if self._event else "start",
            at_sample=at_sample,
            end_sample=end_sample,
            confidence=max(event.confidence, voted_score),
            level_dbfs=max(event.level_dbfs, level_dbfs),
            sound="scream" if self._scream_margin > 0 else event.sound,  # one scream labels the entire event
            amid=tuple(name for name in AMID_CLASSES if name in detected or name in event.amid),
        )
