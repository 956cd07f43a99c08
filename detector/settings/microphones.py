"""Settings for capture and health monitoring, and the input and channel of each microphone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from detector.settings.validators import TopicLevel

MAX_MICROPHONE_COUNT = 32

SampleFormat = Literal["s16le", "s24le", "s32le", "f32le", "s16_le", "s24_le", "s24_3le", "s32_le", "float_le"]
Fingerprint = Annotated[
    str,
    Meta(pattern=r"(?i)^(?:sha-?256(?: fingerprint)? ?[:= ] ?)?(?:[0-9a-f]{2}[: -]?){32}\Z"),
    Meta(description="is not a SHA-256 fingerprint; write its 64 hexadecimal digits, with or without colons"),
]


class MicrophoneSettings(Struct, frozen=True):
    name: TopicLevel = "main"
    """The name in messages."""
    rate_hz: Annotated[int, Meta(ge=8000, le=384_000)] | None = None
    """By default, the device's own, or 16000 for a pipe."""
    channels: Annotated[int, Meta(ge=1, le=64)] | None = None
    """By default, the device's own, or 1 for a pipe."""
    sample_format: SampleFormat = "s16le"
    """A pipe's format."""
    block_ms: Annotated[int, Meta(ge=10, le=500)] = 40
    """The scoring interval once the shout score has risen."""
    idle_block_ms: Annotated[int, Meta(ge=10, le=500)] = field(name="calm_block_ms", default=160)
    """The interval while it is low. Longer saves CPU and adds delay."""
    quiet_dbfs: Annotated[float, Meta(ge=-200, le=0)] = -85.0
    """The lowest plausible level in 200-6000 Hz."""
    muffled_db: Annotated[float, Meta(ge=-200, le=0)] = -45.0
    """The lowest plausible level in 1500-3400 Hz, relative to 100-800 Hz."""
    fault_delay_s: Annotated[float, Meta(ge=1, le=86_400)] = field(name="patience_s", default=600.0)
    """The delay before reporting a quiet, muffled or unvarying microphone."""
    ca_file: Path | None = None
    """The authority of cameras' certificates; by default, the system's."""
    cert_fingerprints: tuple[Fingerprint, ...] = ()
    """SHA-256 fingerprints of the only camera certificates to accept."""


@dataclass(frozen=True)
class MicrophonePlacement:
    """One of several microphones: an entire input, or one channel of it."""

    name: TopicLevel
    """The name in messages."""
    input: str = ""
    """By default, the top-level `input`."""
    channel: Annotated[int, Meta(ge=1, le=64)] | None = None
    """By default, all channels."""


def validate_placements(placements: Sequence[MicrophonePlacement]) -> None:
    if len(placements) > MAX_MICROPHONE_COUNT:
        raise ValueError(f"microphones: more than {MAX_MICROPHONE_COUNT}; divide them among several daemons")
    names = {placement.name for placement in placements}
    sources = {(placement.input, placement.channel) for placement in placements}
    if min(len(names), len(sources)) < len(placements):
        raise ValueError("microphones: two have the same name or source; give each its own name and input or channel")
