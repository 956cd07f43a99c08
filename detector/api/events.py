"""The public event types, with times in seconds from the start of the audio. Field names are also JSON keys."""

from dataclasses import dataclass, field
from typing import Any, Literal

from detector.core.phase_decoder import PhaseChange
from detector.core.shout_tracker import Shout
from detector.core.types import Severity, ShoutState, Sound


@dataclass(frozen=True)
class _ShoutFields:
    type: Literal["shout"] = field(default="shout", init=False)
    start_s: float
    alert_s: float
    """The position in the audio at which the event was first reported."""
    alarm_s: float | None
    """The position at which it became an alarm. None for a notice."""
    end_s: float
    confidence: float
    severity: Severity
    sound: Sound
    amid: list[str]
    """Other recent sounds, such as `baby` or `singing`."""
    level_dbfs: float
    danger: float | None = field(default=None, kw_only=True)
    """The model's highest danger score so far. None if the evidence rule decides the severity."""


@dataclass(frozen=True)
class ShoutEvent(_ShoutFields):
    """A snapshot of a shout event after `at_s` of audio."""

    state: ShoutState
    at_s: float


@dataclass(frozen=True)
class PhaseEvent:
    """A change of the train's phase to `state` at `at_s`."""

    type: Literal["environment"] = field(default="environment", init=False)
    state: str
    at_s: float
    confidence: float


@dataclass(frozen=True)
class FoundShout(_ShoutFields):
    """A completed shout event in a recording."""

    file: str


@dataclass(frozen=True)
class FoundPhase:
    """The train's phase during a segment of a recording."""

    type: Literal["environment"] = field(default="environment", init=False)
    start_s: float
    end_s: float
    state: str
    file: str


ScanResult = FoundShout | FoundPhase


def to_seconds(sample: int, rate_hz: int) -> float:
    return round(sample / rate_hz, 3)


def to_live_event(event: Shout | PhaseChange, rate_hz: int) -> ShoutEvent | PhaseEvent:
    at_s = to_seconds(event.at_sample, rate_hz)
    if isinstance(event, PhaseChange):
        return PhaseEvent(event.state, at_s, round(event.confidence, 3))
    return ShoutEvent(**_get_shout_fields(event, rate_hz), state=event.state, at_s=at_s)


def to_found_shout(shout: Shout, rate_hz: int, file: str) -> FoundShout:
    return FoundShout(**_get_shout_fields(shout, rate_hz), file=file)


def to_json_object(result: ScanResult) -> dict[str, object]:
    """Convert `result` to a line of `scan --json`, which omits the fields that are None."""
    fields = {name: value for name, value in vars(result).items() if value is not None}
    return {"type": result.type, "file": result.file, **fields}


def _get_shout_fields(shout: Shout, rate_hz: int) -> dict[str, Any]:
    return {
        "start_s": to_seconds(shout.start_sample, rate_hz),
        "alert_s": to_seconds(shout.alert_sample, rate_hz),
        "alarm_s": None if shout.alarm_sample is None else to_seconds(shout.alarm_sample, rate_hz),
        "end_s": to_seconds(max(shout.end_sample, shout.alert_sample, shout.alarm_sample or 0), rate_hz),
        "confidence": round(shout.confidence, 3),
        "severity": shout.severity,
        "sound": shout.sound,
        "amid": list(shout.amid),
        "level_dbfs": round(shout.level_dbfs, 1),
        "danger": None if shout.danger is None else round(shout.danger, 3),
    }
