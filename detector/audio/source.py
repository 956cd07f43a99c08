"""The interface of an audio source, and a source that replays samples in real time."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from detector.core.types import FloatArray

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".w64", ".rf64")


@dataclass(frozen=True)
class Block:
    samples: FloatArray  # (samples, channels)
    rate_hz: int
    captured_at: float  # monotonic time of the last sample
    follows_gap: bool = False
    dropped_s: float = 0.0  # because the daemon fell behind
    lost_s: float = 0.0  # on the network
    wrong_format: str | None = None  # evidence that the audio is not in the declared format
    second_sender: str | None = None  # describes another sender to this input

    @property
    def duration_s(self) -> float:
        return len(self.samples) / self.rate_hz

    @property
    def channels(self) -> int:
        return int(self.samples.shape[1])


class Source(Protocol):
    @property
    def problem(self) -> str | None:
        """The reason why no audio arrives, if it is known."""

    def read(self, timeout_s: float) -> Block | None:
        """Return the next block, or None after `timeout_s`. Raises EOFError at the end of a recording."""

    def close(self) -> None: ...


class PacedSource:
    """Delivers `blocks` at real-time speed."""

    problem = None

    def __init__(self, blocks: Iterator[FloatArray], rate_hz: int) -> None:
        self._blocks, self._rate_hz = blocks, rate_hz
        self._due_at = 0.0
        self._next_samples: FloatArray | None = None

    def read(self, timeout_s: float) -> Block | None:
        if self._next_samples is None:
            if (samples := next(self._blocks, None)) is None:
                raise EOFError
            self._next_samples = samples
            self._due_at = (self._due_at or time.monotonic()) + len(samples) / self._rate_hz
        wait_s = self._due_at - time.monotonic()
        time.sleep(max(min(wait_s, timeout_s), 0))
        if wait_s > timeout_s:
            return None
        samples, self._next_samples = self._next_samples, None
        return Block(samples, self._rate_hz, self._due_at)

    def close(self) -> None:
        """Do nothing, since there is no resource to release."""
