"""Limits on remote changes to a box, and the self-test settings."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct, field

from detector.settings.detection import DetectionSettings

MAX_QUIET_HOURS = 12
SECONDS_PER_HOUR = 3600

_Number = Annotated[float, Meta(ge=-200, le=60)]
Bounds = tuple[_Number, _Number]  # the inclusive minimum and maximum


@dataclass(frozen=True)
class RemoteLimits:
    """The defaults prevent a remote change from disabling detection by mistake."""

    threshold: Bounds = (0.1, 0.99)
    """Bounds for remote changes."""
    release: Bounds = (0.01, 0.99)
    """Bounds for remote changes."""
    vote_s: Bounds = (0.01, 0.5)
    """Bounds for remote changes."""
    hold_s: Bounds = (1.0, 15.0)
    """Bounds for remote changes."""
    alarm_threshold: Bounds = (0.1, 0.95)
    """Bounds for remote changes."""
    alarm_evidence_s: Bounds = (0.1, 8.0)
    """Bounds for remote changes."""
    level_floor_dbfs: Bounds = (-200.0, -50.0)
    """Bounds for remote changes."""
    quiet_hours: Annotated[float, Meta(ge=0, le=MAX_QUIET_HOURS)] = MAX_QUIET_HOURS
    """The longest quiet period."""

    def __post_init__(self) -> None:
        for key in vars(DetectionSettings()):
            minimum, maximum = getattr(self, key)
            if minimum > maximum:
                raise ValueError(f"{key}: the minimum {minimum:g} exceeds the maximum {maximum:g}; swap them")

    @property
    def max_quiet_s(self) -> float:
        return self.quiet_hours * SECONDS_PER_HOUR


class SelfTestSettings(Struct, frozen=True):
    interval_hours: Annotated[float, Meta(ge=0.1, le=744)] | None = field(name="every_hours", default=None)
    """Without it, the box tests itself only on request."""
    loudspeaker: str | None = None
    """An output device for a tone that every microphone must hear."""
