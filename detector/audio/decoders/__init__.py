"""A common interface for the libraries that decode recordings."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from detector.core.types import FloatArray


class UnknownFormatError(Exception):
    """This decoder cannot read the file, but another one may."""


class DecodingError(Exception):
    """The message has the cause and the remedy, without the file name."""


class Decoder(Protocol):
    rate_hz: int
    channels: int

    def get_duration_s(self) -> float | None:
        """Return the duration, if it is available without decoding."""

    def read_blocks(self, block_samples: int) -> Iterator[FloatArray]:
        """Yield (block_samples, channels), the last block shorter. Raise DecodingError after all readable audio."""

    def close(self) -> None: ...


def create_damage_error(position_s: float) -> DecodingError:
    return DecodingError(f"damaged after {position_s:.0f} s; copy or export it again")


def split_into_blocks(chunks: Iterator[FloatArray], block_samples: int) -> Iterator[FloatArray]:
    """Regroup `chunks` into blocks. If `chunks` raises DecodingError, the incomplete block is yielded first."""
    pending_chunks: list[FloatArray] = []
    pending_samples = 0
    decoding_error = None
    try:
        for chunk in chunks:
            pending_chunks.append(chunk)
            pending_samples += len(chunk)
            if pending_samples >= block_samples:
                boundaries = range(block_samples, pending_samples + 1, block_samples)
                *blocks, remainder = np.split(np.concatenate(pending_chunks), boundaries)
                yield from blocks
                pending_chunks = [remainder]
                pending_samples = len(remainder)
    except DecodingError as error:
        decoding_error = error
    if pending_samples:
        yield np.concatenate(pending_chunks)
    if decoding_error:
        raise decoding_error
