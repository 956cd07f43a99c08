"""Decodes WAV, FLAC, Ogg and similar formats with libsndfile, which silently stops at the length in the header."""

import io
import math
import os
import re
from collections.abc import Iterator
from typing import Literal

import soundfile

from detector.audio.decoders import DecodingError, UnknownFormatError, create_damage_error, split_into_blocks
from detector.audio.decoders.file_range import FileRange
from detector.audio.padding import PaddingDecoder
from detector.audio.pcm import INT16_SCALE, WORD_BYTES
from detector.core.types import FloatArray
from detector.errors import format_missing_extra

UNKNOWN_FRAME_COUNT = 2**48
SAMPLE_BYTES = dict.fromkeys(("PCM_S8", "PCM_U8", "ULAW", "ALAW"), 1) | {
    "PCM_16": 2,
    "PCM_24": 3,
    "PCM_32": 4,
    "FLOAT": 4,
    "DOUBLE": 8,
}
BYTE_ORDERS: dict[str, Literal["little", "big"]] = {
    **dict.fromkeys(("WAV", "WAVEX", "RF64", "W64"), "little"),
    **dict.fromkeys(("AIFF", "AU", "CAF"), "big"),
}
TRAILER_TOLERANCE_BYTES = 1024
LOSS_TOLERANCE_S = 0.25
MIN_MP3_READ_FRACTION = 0.95  # tags may follow the audio
CHUNK_ID_PATTERN = rb"[A-Za-z_(][\w )]{3}"
METADATA_PATTERN = rb"\0?(ID3|APET|(?!RIFF|FORM|OggS|caff)" + CHUNK_ID_PATTERN + rb"(...\0|\0))"  # below 16 MiB
CHUNK_HEADER_BYTES = 8
FORMAT_LOG_PATTERN = re.compile(r"Block Align *: (\d+)\s+Bit Width *: (\d+).*?Bytes/sec *: (\d+)", re.DOTALL)


class _SequentialSoundFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Stop soundfile from seeking after every read, which corrupts MP3 and fails in FLAC of unknown length."""
        return False


class SndfileDecoder:
    def __init__(self, raw_file: io.FileIO | FileRange) -> None:
        self._raw_file = raw_file
        self._size_bytes = 0
        if raw_file.seekable():
            self._size_bytes = raw_file.seek(0, os.SEEK_END)
            raw_file.seek(0)
        try:  # a duplicated descriptor shares its offset with `raw_file`
            self._file = _SequentialSoundFile(
                raw_file if isinstance(raw_file, FileRange) else os.dup(raw_file.fileno())
            )
        except soundfile.SoundFileError:
            raise UnknownFormatError from None
        self.rate_hz: int = self._file.samplerate
        self.channels: int = self._file.channels
        self._subtype: str = self._file.subtype
        self._frame_bytes = SAMPLE_BYTES.get(self._subtype, 0) * self.channels
        self._frame_count: int = self._file.frames
        self._is_raw = False  # whether libsndfile's length or encoding is wrong
        self._padding_bits = 0
        self._check_sample_width()
        self.may_stop_early = False
        """If true, prefer FFmpeg for this file."""
        if raw_file.seekable():
            self._check_header_length()

    def get_duration_s(self) -> float | None:
        return self._frame_count / self.rate_hz if self._frame_count < UNKNOWN_FRAME_COUNT else None

    def read_blocks(self, block_samples: int) -> Iterator[FloatArray]:
        if self._file.format in BYTE_ORDERS:
            blocks = self._iter_chunks(block_samples)
        else:  # a read that meets damage returns none of its samples, so it must be short
            blocks = split_into_blocks(self._iter_chunks(round(LOSS_TOLERANCE_S * self.rate_hz)), block_samples)
        yield from map(PaddingDecoder(self._padding_bits).push, blocks)

    def _iter_chunks(self, chunk_samples: int) -> Iterator[FloatArray]:
        sample_count = 0
        try:
            while len(chunk := self._read_block(min(chunk_samples, self._frame_count - sample_count))):
                sample_count += len(chunk)
                yield chunk
        except soundfile.SoundFileError:
            raise create_damage_error(sample_count / self.rate_hz) from None
        if self._raw_file.seekable():
            self._check_completeness(sample_count / self.rate_hz)
        else:
            self._check_pipe_end(sample_count / self.rate_hz)

    def close(self) -> None:
        self._file.close()

    def _read_block(self, sample_count: int) -> FloatArray:
        if self._is_raw:
            return self._read_raw_block(sample_count)
        if self._subtype == "PCM_16":  # numpy converts it five times as fast as libsndfile
            return self._file.read(sample_count, "int16", always_2d=True) * INT16_SCALE
        return self._file.read(sample_count, "float32", always_2d=True)

    def _read_raw_block(self, sample_count: int) -> FloatArray:
        """Decode the next bytes as `_subtype`, without libsndfile's interpretation of the header."""
        endian = BYTE_ORDERS[self._file.format].upper() if self._file.endian == "FILE" else self._file.endian
        data = io.BytesIO(self._read_next_bytes(sample_count * self._frame_bytes))
        with soundfile.SoundFile(data, "r", self.rate_hz, self.channels, self._subtype, endian, "RAW") as file:
            return file.read(sample_count, "float32", always_2d=True)

    def _check_sample_width(self) -> None:
        """Detect a WAV header that declares narrower samples in 32-bit words, as `arecord -f S24_LE` writes it.

        libsndfile guesses their encoding from the first samples, which fails for silence and for a pipe.
        """
        match = FORMAT_LOG_PATTERN.search(self._file.extra_info)
        if not match or not self._subtype.startswith("PCM"):
            return
        frame_bytes, sample_bits, bytes_per_s = map(int, match.groups())
        if frame_bytes == WORD_BYTES * self.channels and bytes_per_s == frame_bytes * self.rate_hz:
            self._padding_bits = max(8 * WORD_BYTES - sample_bits, 0)
            self._is_raw = self._frame_bytes != frame_bytes
            self._frame_count = math.ceil(self._frame_count * self._frame_bytes / frame_bytes)
            self._frame_bytes = frame_bytes
            self._subtype = "PCM_32"

    def _check_header_length(self) -> None:
        """Detect audio beyond the header's length, which a recorder leaves behind when it loses power."""
        container = self._file.format
        if container in BYTE_ORDERS and self._frame_bytes:
            data_offset = self._raw_file.tell()
            if self._has_audio_at(data_offset + self._frame_count * self._frame_bytes):
                self._is_raw = True
                self._frame_count = (self._size_bytes - data_offset) // self._frame_bytes
        elif container == "WAV":
            self.may_stop_early = self._has_audio_at(self._find_data_chunk_end())
        else:
            self.may_stop_early = container == "MP3"

    def _check_completeness(self, decoded_s: float) -> None:
        if self._file.format == "MP3" and self._raw_file.tell() >= MIN_MP3_READ_FRACTION * self._size_bytes:
            return
        if self.may_stop_early:
            raise DecodingError(f"only {decoded_s:.0f} s were read; for the rest, {format_missing_extra('tools')}")
        if (missing_s := (self.get_duration_s() or 0) - decoded_s) > LOSS_TOLERANCE_S:
            raise DecodingError(f"damaged: {missing_s:.1f} s are missing; copy or export it again")

    def _check_pipe_end(self, decoded_s: float) -> None:
        """Raise DecodingError if audio follows the first file in a pipe, since a pipe cannot be split into parts."""
        trailer = self._read_next_bytes(TRAILER_TOLERANCE_BYTES)
        if len(trailer) == TRAILER_TOLERANCE_BYTES and not re.match(METADATA_PATTERN, trailer, re.DOTALL):
            raise DecodingError(
                f"more audio follows the {decoded_s:.0f} s that can be read from a pipe; give the file itself"
            )

    def _has_audio_at(self, offset: int) -> bool:
        """Return whether `offset` is neither near the end of the file, nor at a tag or a metadata chunk."""
        if self._size_bytes - offset < TRAILER_TOLERANCE_BYTES:
            return False
        if self._read_bytes(offset, 1) == b"\0":  # padding
            offset += 1
        chunk_id = self._read_bytes(offset, 4)
        if chunk_id.startswith((b"ID3", b"APET")):
            return False
        if not re.fullmatch(CHUNK_ID_PATTERN, chunk_id):
            return True
        next_offset = self._get_chunk_end(offset)
        is_last = 0 <= self._size_bytes - next_offset < TRAILER_TOLERANCE_BYTES
        return not (is_last or re.match(rb"\0?" + CHUNK_ID_PATTERN + rb"|\0{5}", self._read_bytes(next_offset, 5)))

    def _get_chunk_end(self, offset: int) -> int:
        length = int.from_bytes(self._read_bytes(offset + 4, 4), BYTE_ORDERS[self._file.format])
        return offset + CHUNK_HEADER_BYTES + length

    def _find_data_chunk_end(self) -> int:
        offset = len(b"RIFFsizeWAVE")
        while offset < self._size_bytes and self._read_bytes(offset, 4) != b"data":
            offset = self._get_chunk_end(offset)
            offset += offset % 2
        return self._get_chunk_end(offset)

    def _read_bytes(self, offset: int, byte_count: int) -> bytes:
        """Read at `offset`, and restore the position that libsndfile relies on."""
        position = self._raw_file.tell()
        self._raw_file.seek(min(offset, self._size_bytes))
        data = self._read_next_bytes(byte_count)
        self._raw_file.seek(position)
        return data

    def _read_next_bytes(self, byte_count: int) -> bytes:
        """Read `byte_count` bytes, or up to EOF. A single read from a pipe may return fewer."""
        chunks = []
        while byte_count and (chunk := self._raw_file.read(byte_count)):
            chunks.append(chunk)
            byte_count -= len(chunk)
        return b"".join(chunks)
