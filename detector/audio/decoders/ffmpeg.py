"""Decodes phone and video formats with PyAV. Video streams are discarded without decoding."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard

from detector.audio.decoders import DecodingError, UnknownFormatError, create_damage_error, split_into_blocks
from detector.audio.padding import PaddingDecoder
from detector.core.types import FloatArray

# Without this allowlist, FFmpeg would follow a playlist to other files or over the network.
CONTAINERS = "aac,ac3,aiff,amr,ape,asf,avi,caf,dhav,dv,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,mxf,ogg,w64,wav,wv"
CONTAINERS_WITH_DURATION = {"mov", "matroska", "asf"}  # FFmpeg only estimates the others' from size and bit rate
MIN_GAP_S = 0.5  # a shorter one may be timestamp jitter
MAX_GAP_S = 600.0  # a longer one is treated as a clock step
LOSS_TOLERANCE_S = 1.0
CONVERSION_BATCH_SAMPLES = 1 << 16


class FfmpegDecoder:
    def __init__(self, path: Path, part_range: range | None, *, is_wav: bool) -> None:
        """Open `path`, or only the bytes in `part_range`.

        If `is_wav`, ignore the length in its header, which libsndfile found unreliable.
        """
        self._path = path
        self._url = f"file:{path}"
        if part_range:
            self._url = f"subfile,,start,{part_range.start},end,{part_range.stop},,:{self._url}"
        self._options = {"format_whitelist": CONTAINERS} | ({"ignore_length": "1"} if is_wav else {})
        self._container, self._stream = self._open_container()
        self.rate_hz: int = self._stream.codec_context.rate
        self.channels: int = self._stream.codec_context.channels
        self._origin_s = (self._container.start_time or 0) / av.time_base
        self._position_s = 0.0
        self._undecodable_s = 0.0
        self._is_truncated = False

    def get_duration_s(self) -> float | None:
        if declared_s := self._get_declared_duration_s():
            return declared_s
        container, stream = self._open_container()
        total_ticks = 0
        last_tick = 0
        with container, suppress(av.FFmpegError):
            for packet in container.demux(stream):
                total_ticks += packet.duration or 0
                last_tick = max(last_tick, (packet.pts or 0) + (packet.duration or 0))
        tick_s = float(self._stream.time_base or 0)
        return max(total_ticks * tick_s, last_tick * tick_s - self._origin_s) or None

    def read_blocks(self, block_samples: int) -> Iterator[FloatArray]:
        if (track_count := len(self._container.streams.audio)) > 1:
            logging.getLogger(__name__).warning(
                "%s: only the main one of its %d sound tracks is read", self._path, track_count
            )
        yield from map(PaddingDecoder().push, split_into_blocks(self._iter_chunks(), block_samples))
        missing_s = (self._get_declared_duration_s(audio_only=True) or 0) - self._origin_s - self._position_s
        if self._is_truncated or missing_s > LOSS_TOLERANCE_S:
            raise create_damage_error(self._position_s)
        if self._undecodable_s > LOSS_TOLERANCE_S:
            raise DecodingError(f"damaged: {self._undecodable_s:.1f} s cannot be decoded; copy or export it again")

    def close(self) -> None:
        self._container.close()

    def _open_container(self) -> tuple[InputContainer, av.AudioStream]:
        try:
            container = av.open(self._url, container_options=self._options)
        except av.FFmpegError, UnicodeError:
            raise UnknownFormatError from None
        track = container.streams.best("audio")
        if not isinstance(track, av.AudioStream) or not track.codec_context or not track.codec_context.rate:
            container.close()
            raise DecodingError("has no sound track that can be read; export it again, with its sound")
        for stream in container.streams:
            if stream is not track:
                stream.discard = Discard.all
        return container, track

    def _get_declared_duration_s(self, *, audio_only: bool = False) -> float | None:
        if self._container.format.name.partition(",")[0] not in CONTAINERS_WITH_DURATION:
            return None
        if audio_only and len(self._container.streams) > 1:  # the video may be longer
            return float((self._stream.duration or 0) * (self._stream.time_base or 0))
        return (self._container.duration or 0) / av.time_base

    def _decode_frames(self) -> Iterator[av.AudioFrame]:
        try:
            for packet in self._container.demux(self._stream):
                try:
                    yield from packet.decode()
                except av.FFmpegError:
                    self._undecodable_s += float((packet.duration or 0) * (packet.time_base or 0))
        except av.FFmpegError:
            self._is_truncated = True

    def _iter_chunks(self) -> Iterator[FloatArray]:
        """Yield the audio with its gaps filled by silence, so that times match those in a media player."""
        converter = _FrameConverter(self.rate_hz, self._stream.codec_context.layout)
        for frame in self._decode_frames():
            gap_s = 0.0 if frame.time is None else frame.time - self._origin_s - self._position_s
            if MIN_GAP_S < gap_s < MAX_GAP_S:
                yield from chain(converter.flush(), self._generate_silence(gap_s))
                self._position_s += gap_s
            self._position_s += frame.samples / frame.sample_rate
            yield from converter.push(frame)
        yield from converter.flush()

    def _generate_silence(self, duration_s: float) -> Iterator[FloatArray]:
        for remaining_samples in range(round(duration_s * self.rate_hz), 0, -CONVERSION_BATCH_SAMPLES):
            yield np.zeros((min(remaining_samples, CONVERSION_BATCH_SAMPLES), self.channels), np.float32)


class _FrameConverter:
    """Converts frames, whose format may change, to floats. Without batching, this costs more than decoding."""

    def __init__(self, rate_hz: int, layout: av.AudioLayout) -> None:
        self._rate_hz = rate_hz
        self._layout = layout
        self._set_input_format(None)

    def push(self, frame: av.AudioFrame) -> list[FloatArray]:
        chunks = []
        if (input_format := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._input_format:
            chunks = self.flush()
            self._set_input_format(input_format)
        frame.pts = None
        self._fifo.write(frame)
        if self._fifo.samples >= CONVERSION_BATCH_SAMPLES:
            chunks += self._convert_frame(self._fifo.read())
        return chunks

    def flush(self) -> list[FloatArray]:
        chunks = self._convert_frame(self._fifo.read()) if self._fifo.samples else []
        chunks += self._convert_frame(None)
        self._set_input_format(None)
        return chunks

    def _set_input_format(self, input_format: tuple[str, str, int] | None) -> None:
        self._input_format = input_format
        self._fifo = av.AudioFifo()
        self._resampler = av.AudioResampler("flt", self._layout, self._rate_hz)

    def _convert_frame(self, frame: av.AudioFrame | None) -> list[FloatArray]:
        outputs = self._resampler.resample(frame)
        return [np.asarray(output.to_ndarray(), np.float32).reshape(output.samples, -1) for output in outputs]
