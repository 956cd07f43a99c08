"""Finds recordings on disk, and reads them block by block."""

import contextlib
import io
import logging
import math
import os
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import numpy as np
import soxr

from detector.audio.decoders import Decoder, DecodingError, UnknownFormatError
from detector.audio.decoders.concatenated import ConcatenatedDecoder
from detector.audio.decoders.file_range import FileRange
from detector.audio.decoders.part_boundaries import find_part_ranges
from detector.audio.decoders.sndfile import SndfileDecoder
from detector.audio.source import AUDIO_SUFFIXES, PacedSource
from detector.core.types import FloatArray
from detector.errors import InputError, format_missing_extra

MIN_RATE_HZ = 8_000
MAX_RATE_HZ = 384_000
MAX_CHANNEL_COUNT = 64
RECORDER_SUFFIXES = ".aifc .bwf .mp2 .snd .wave"
PHONE_SUFFIXES = ".3g2 .3ga .3gp .3gpp .aac .ac3 .amr .ape .awb .eac3 .m4a .m4b .mka .spx .weba .wma .wv"
VIDEO_SUFFIXES = ".asf .avi .dav .dv .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts .vob .webm .wmv"
RECORDING_SUFFIXES = {*AUDIO_SUFFIXES, *RECORDER_SUFFIXES.split(), *PHONE_SUFFIXES.split(), *VIDEO_SUFFIXES.split()}
TABLE_SUFFIXES = (".speed.csv", ".csv", ".txt")  # of a recording's label tracks and speed logs


class AudioFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        if os.path.isdir(path):
            raise InputError(f"{path}: no recording in this directory; give an audio file, or a directory with some")
        with contextlib.ExitStack() as stack:
            try:
                raw_file = stack.enter_context(path.open("rb", buffering=0))  # libsndfile reports only "System error"
                self._decoder = stack.enter_context(contextlib.closing(_open_decoder(path, raw_file)))
            except OSError as error:
                raise InputError(f"{path}: {error.strerror}; give a readable audio file") from None
            except DecodingError as error:
                raise InputError(f"{path}: {error}") from None
            self._is_pipe = not raw_file.seekable()
            self.rate_hz = self._decoder.rate_hz
            self.channels = self._decoder.channels
            self.close = stack.pop_all().close

    @cached_property
    def duration_s(self) -> float:
        if (duration_s := self._decoder.get_duration_s()) is not None:
            return duration_s
        if self._is_pipe:
            return math.inf
        sample_count = 0  # the header of a streamed or unfinished file has no length
        with AudioFile(self.path) as file, contextlib.suppress(InputError):
            for block in file.read_blocks(1):
                sample_count += len(block)
        return sample_count / self.rate_hz

    def read_blocks(self, block_duration_s: float) -> Iterator[FloatArray]:
        """Yield blocks of (samples, channels) until the audio ends, regardless of the length in the header."""
        is_empty = True
        try:
            for block in self._decoder.read_blocks(round(block_duration_s * self.rate_hz)):
                is_empty = False
                yield block
        except DecodingError as error:
            raise InputError(f"{self.path}: {error}") from None
        if is_empty:
            raise InputError(f"{self.path}: contains no audio; copy or export it again")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open_decoder(path: Path, raw_file: io.FileIO) -> Decoder:
    part_ranges = find_part_ranges(raw_file.fileno()) if raw_file.seekable() else []
    if len(part_ranges) > 1:
        return ConcatenatedDecoder(part_ranges, partial(_open_part, path, raw_file))
    return _open_part(path, raw_file, None)


def _open_part(path: Path, raw_file: io.FileIO, part_range: range | None) -> Decoder:
    """Open the bytes of `raw_file` in `part_range`, or all of them, and validate their format."""
    decoder = _select_decoder(path, FileRange(raw_file.fileno(), part_range) if part_range else raw_file, part_range)
    if not MIN_RATE_HZ <= decoder.rate_hz <= MAX_RATE_HZ or decoder.channels > MAX_CHANNEL_COUNT:
        decoder.close()
        raise DecodingError(
            f"{decoder.channels} channels at {decoder.rate_hz} Hz; convert it to "
            f"{MIN_RATE_HZ}-{MAX_RATE_HZ} Hz and at most {MAX_CHANNEL_COUNT} channels"
        )
    return decoder


def _select_decoder(path: Path, raw_file: io.FileIO | FileRange, part_range: range | None) -> Decoder:
    has_pyav = find_spec("av") is not None
    if not (has_pyav and raw_file.seekable() and path.suffix.lower() == ".mp3"):  # libsndfile prints MP3 warnings
        with contextlib.suppress(UnknownFormatError):
            decoder = SndfileDecoder(raw_file)
            if not (decoder.may_stop_early and has_pyav):
                return decoder
            decoder.close()
    if not raw_file.seekable():
        raise DecodingError("not audio in a format that can be read from a pipe; send WAV, or give the file itself")
    if not has_pyav:
        remedy = format_missing_extra("tools")
        raise DecodingError(f"not audio in WAV, FLAC, Ogg or MP3; for phone and video files, {remedy}")
    from detector.audio.decoders.ffmpeg import FfmpegDecoder

    raw_file.seek(len(b"RIFFsize"))
    try:
        return FfmpegDecoder(path, part_range, is_wav=raw_file.read(4) == b"WAVE")
    except UnknownFormatError:
        raise DecodingError("not audio in a known format, or never finished; copy or export it again") from None


class FilePlayer(PacedSource):
    def __init__(self, path: Path, block_s: float) -> None:
        self._file = AudioFile(path)
        super().__init__(self._file.read_blocks(block_s), self._file.rate_hz)

    def close(self) -> None:
        self._file.close()


def read_mono_chunks(path: Path, rate_hz: int, chunk_duration_s: float) -> Iterator[FloatArray]:
    """Yield the loudest channel of each chunk of `path`, resampled to `rate_hz`, for training and mixing."""
    with AudioFile(path) as file:
        for block in file.read_blocks(chunk_duration_s):
            yield soxr.resample(select_loudest_channel(block), file.rate_hz, rate_hz)


def select_loudest_channel(block: FloatArray) -> FloatArray:
    audio = np.nan_to_num(block, posinf=0, neginf=0)
    return np.ascontiguousarray(audio[:, audio.std(axis=0).argmax()])


def find_recordings(paths: Iterable[Path]) -> list[Path]:
    """Replace each directory in `paths` with the recordings below it, and log every file that is skipped."""
    recordings = []
    for path in paths:
        contained_recordings = sorted(_walk_directory(path, set())) if os.path.isdir(path) else []
        recordings += contained_recordings or [path]
    return recordings


def _walk_directory(directory: Path, visited_directories: set[Path]) -> Iterator[Path]:
    if directory.resolve() in visited_directories:  # through a symbolic link
        return
    visited_directories.add(directory.resolve())
    try:
        entries = sorted(directory.iterdir())
    except OSError as error:
        _log_skipped_path(directory, f"{error.strerror}; check its permissions")
        return
    stems = [entry.stem.lower() for entry in entries if entry.suffix.lower() in RECORDING_SUFFIXES]
    sidecar_names = {stem + suffix for stem in stems for suffix in TABLE_SUFFIXES}
    for entry in entries:
        if entry.name.startswith("."):
            _log_skipped_path(entry, "it is hidden")
        elif os.path.isdir(entry):
            yield from _walk_directory(entry, visited_directories)
        elif entry.suffix.lower() in RECORDING_SUFFIXES:
            yield entry
        elif entry.name.lower() not in sidecar_names:
            _log_skipped_path(entry, "its extension is not that of a recording; if it is one, give its path")


def _log_skipped_path(path: Path, reason: str) -> None:
    logging.getLogger(__name__).warning("%s is skipped: %s", path, reason)
