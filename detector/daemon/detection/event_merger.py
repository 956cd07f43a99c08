"""Merges the shout events of several microphones into one event, which names the loudest microphone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from detector.core.shout_tracker import UPDATE_INTERVAL_S, Shout
from detector.core.types import AMID_CLASSES
from detector.protocol.reports import ShoutReport

NO_EVENT = ShoutReport(
    event_number=0,
    state="end",
    severity="notice",
    confidence=0.0,
    level_dbfs=0.0,
    microphone="",
    age_s=0.0,
    duration_s=0.0,
)


@dataclass(frozen=True)
class TimedEvent[T]:
    microphone: int
    event: T
    captured_at: float  # monotonic, because sample counts are not comparable between inputs
    recent_scores: tuple[float, ...] = ()  # see ShoutReport.scores
    is_interrupted: bool = False  # the end of its audio stream caused it


class EventMerger:
    """The merged event lasts while any microphone has an open event."""

    def __init__(self, microphone_names: Sequence[str], rate_hz: int) -> None:
        self._microphone_names = microphone_names
        self._rate_hz = rate_hz
        self._onset_offsets_s: dict[int, float] = {}  # of each open event from the merged onset, by microphone
        self._onset_at = 0.0
        self._event = NO_EVENT
        self._last_reported = NO_EVENT

    def push(self, shouts: Iterable[TimedEvent[Shout]]) -> list[TimedEvent[ShoutReport]]:
        """Merge `shouts` into the current event, and return the reports to publish."""
        reports: list[TimedEvent[ShoutReport]] = []
        for shout in sorted(shouts, key=lambda shout: shout.captured_at):
            event = self._extend_event(shout) if self._onset_offsets_s else self._start_event(shout)
            self._event = event
            if not self._should_report(event):
                continue
            self._last_reported = event
            if reports and event.state == "update" and reports[-1].microphone != shout.microphone:
                # Coalesce simultaneous detections into one message.
                previous = reports[-1].event
                reports[-1] = replace(reports[-1], event=replace(event, state=previous.state, age_s=previous.age_s))
            else:
                reports.append(TimedEvent(shout.microphone, event, shout.captured_at))
        return reports

    def _start_event(self, shout: TimedEvent[Shout]) -> ShoutReport:
        local = self._to_report(shout)
        self._onset_offsets_s[shout.microphone] = 0.0
        self._onset_at = shout.captured_at - local.age_s
        return replace(local, event_number=self._event.event_number + 1, state="start")

    def _extend_event(self, shout: TimedEvent[Shout]) -> ShoutReport:
        merged = self._event
        local = self._to_report(shout)
        offset_s = self._onset_offsets_s.setdefault(shout.microphone, shout.captured_at - local.age_s - self._onset_at)
        if local.state == "end":
            del self._onset_offsets_s[shout.microphone]
        alarm_after_s = merged.alarm_after_s
        if alarm_after_s is None and local.alarm_after_s is not None:
            alarm_after_s = offset_s + local.alarm_after_s
        loudest = local if local.level_dbfs > merged.level_dbfs else merged
        return ShoutReport(
            event_number=merged.event_number,
            state="update" if self._onset_offsets_s else "end",
            severity="notice" if alarm_after_s is None else "alarm",
            confidence=max(merged.confidence, local.confidence),
            level_dbfs=loudest.level_dbfs,
            microphone=loudest.microphone,
            age_s=offset_s + local.age_s,
            duration_s=max(merged.duration_s, offset_s + local.duration_s),
            sound="scream" if "scream" in (merged.sound, local.sound) else "shout",
            amid=tuple(name for name in AMID_CLASSES if name in merged.amid or name in local.amid),
            alarm_after_s=alarm_after_s,
            danger=max((danger for danger in (merged.danger, local.danger) if danger is not None), default=None),
            scores=local.scores,
            is_interrupted=shout.is_interrupted and not self._onset_offsets_s,
        )

    def _to_report(self, timed: TimedEvent[Shout]) -> ShoutReport:
        """Convert one microphone's event, ignoring the other microphones."""
        shout = timed.event
        alarm_sample = shout.alarm_sample
        return ShoutReport(
            event_number=0,
            state=shout.state,
            severity=shout.severity,
            confidence=shout.confidence,
            level_dbfs=shout.level_dbfs,
            microphone=self._microphone_names[timed.microphone],
            age_s=(shout.at_sample - shout.start_sample) / self._rate_hz,
            duration_s=(shout.end_sample - shout.start_sample) / self._rate_hz,
            sound=shout.sound,
            amid=shout.amid,
            alarm_after_s=None if alarm_sample is None else (alarm_sample - shout.start_sample) / self._rate_hz,
            danger=shout.danger,
            scores=timed.recent_scores,
        )

    def _should_report(self, event: ShoutReport) -> bool:
        previous = self._last_reported
        has_changed = (event.severity, event.microphone) != (previous.severity, previous.microphone)
        is_due = round(event.age_s - previous.age_s, 3) >= UPDATE_INTERVAL_S
        return event.state != "update" or has_changed or is_due
