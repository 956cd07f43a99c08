"""Decodes the parts of a concatenated file as one recording."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress

import numpy as np
import soxr

from detector.audio.decoders import Decoder, DecodingError, split_into_blocks
from detector.core.types import FloatArray


class ConcatenatedDecoder:
    """Converts every part to the highest rate and channel count among them. Only one part is open at a time."""

    def __init__(self, part_ranges: Sequence[range], open_part: Callable[[range], Decoder]) -> None:
        self._part_ranges = part_ranges
        self._open_part = open_part
        formats = [(decoder.rate_hz, decoder.channels) for decoder in self._iter_readable_parts()]
        if not formats:
            raise DecodingError("none of its concatenated parts can be read; copy or export it again")
        self.rate_hz, self.channels = map(max, zip(*formats, strict=True))

    def get_duration_s(self) -> float | None:
        durations_s = [decoder.get_duration_s() for decoder in self._iter_readable_parts()]
        return None if None in durations_s else sum(filter(None, durations_s))

    def read_blocks(self, block_samples: int) -> Iterator[FloatArray]:
        """Yield the audio of every part, and then raise DecodingError for the first damaged one."""
        error_messages: list[str] = []
        yield from split_into_blocks(self._iter_chunks(block_samples, error_messages.append), block_samples)
        if error_messages:
            raise DecodingError(error_messages[0])

    def close(self) -> None:
        """Do nothing, since each part is closed after its use."""

    def _iter_readable_parts(self) -> Iterator[Decoder]:
        for part_range in self._part_ranges:
            with suppress(DecodingError), closing(self._open_part(part_range)) as decoder:
                yield decoder

    def _iter_chunks(self, block_samples: int, on_error: Callable[[str], None]) -> Iterator[FloatArray]:
        for part_number, part_range in enumerate(self._part_ranges, 1):
            try:
                with closing(self._open_part(part_range)) as decoder:
                    channel_indices = np.arange(self.channels) % decoder.channels
                    for chunk in self._resample_part(decoder, block_samples):
                        yield chunk[:, channel_indices]
            except DecodingError as error:
                on_error(f"part {part_number} of {len(self._part_ranges)}: {error}")

    def _resample_part(self, decoder: Decoder, block_samples: int) -> Iterator[FloatArray]:
        blocks = decoder.read_blocks(max(block_samples * decoder.rate_hz // self.rate_hz, 1))
        if decoder.rate_hz == self.rate_hz:
            yield from blocks
            return
        resampler = soxr.ResampleStream(decoder.rate_hz, self.rate_hz, decoder.channels)
        yield from map(resampler.resample_chunk, blocks)
        yield resampler.resample_chunk(np.empty((0, decoder.channels), np.float32), last=True)
