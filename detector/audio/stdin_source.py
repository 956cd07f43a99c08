"""An audio source that reads raw PCM from standard input."""

import logging
import math
import os
import select
import time

from detector.audio.capture.ipc import resize_pipe
from detector.audio.padding import PaddingDecoder, compute_roughness
from detector.audio.pcm import RateMonitor, decode_pcm
from detector.audio.sample_formats import FORMATS_BY_ALSA_NAME, SAMPLE_BYTES
from detector.audio.source import Block
from detector.errors import InputError
from detector.settings.microphones import MicrophoneSettings

log = logging.getLogger(__name__)

DEFAULT_RATE_HZ = 16_000
READ_BYTES = 1 << 16
MAX_LIVE_BACKLOG_S = 2.0  # a writer that keeps the pipe non-empty for longer is not a live source
CONTAINER_SIGNATURES = (b"RIFF", b"RF64", b"fLaC", b"OggS", b".snd")
# ALSA's S24_LE and FFmpeg's s24le are easily confused. The values are (format of the other width, padding bits).
ALTERNATIVE_FORMATS = {"s24le": ("s32le", 8), "s24_le": ("s24le", 0), "s32le": ("s24le", 0)}
PROBE_FRAMES = 256
MIN_MISREAD_ROUGHNESS = 0.02
MAX_ALTERNATIVE_ROUGHNESS_RATIO = 0.1


class StdinSource:
    """Applies back-pressure to a fast writer, so no audio is dropped."""

    problem = None

    def __init__(self, descriptor: int, settings: MicrophoneSettings) -> None:
        if os.isatty(descriptor):
            raise InputError("input -: standard input is a terminal; pipe raw PCM into it, as from `arecord -t raw`")
        self._descriptor = descriptor
        self._format = FORMATS_BY_ALSA_NAME.get(settings.sample_format, settings.sample_format)
        self._rate_hz = settings.rate_hz or DEFAULT_RATE_HZ
        self._channels = settings.channels or 1
        self._partial_frame = b""
        self._byte_count = 0  # since the start of the stream
        self._probe = b"" if self._format in ALTERNATIVE_FORMATS else None  # None once the sample width is certain
        self._padding_decoder = PaddingDecoder()
        self._has_started = False
        self._rate_monitor = RateMonitor()
        self._empty_at = -math.inf
        # Buffer one second, so that the writer does not block while the detection loop sleeps.
        resize_pipe(descriptor, max(self._frame_bytes * self._rate_hz, READ_BYTES))
        description = f"{self._format}, {self._channels} channels at {self._rate_hz} Hz"
        log.info("standard input is read as %s; else set microphone.sample_format, channels and rate_hz", description)

    @property
    def _frame_bytes(self) -> int:
        return SAMPLE_BYTES[self._format] * self._channels

    def read(self, timeout_s: float) -> Block | None:
        if not select.select([self._descriptor], [], [], 0)[0]:
            self._empty_at = time.monotonic()
            if not (timeout_s and select.select([self._descriptor], [], [], timeout_s)[0]):
                return None
        data = self._read_bytes()
        self._byte_count += len(data)
        if self._probe is not None:
            self._check_sample_width(self._probe + data)
        data = self._partial_frame + data
        frames = self._select_complete_frames(data, self._format)
        self._partial_frame = data[max(len(data) - self._byte_count % self._frame_bytes, 0) :]
        if not frames:
            return None
        samples = self._padding_decoder.push(decode_pcm(frames, self._format, self._channels))
        now = time.monotonic()
        if now - self._empty_at > MAX_LIVE_BACKLOG_S:
            self._rate_monitor = RateMonitor()
        self._rate_monitor.push(len(samples) / self._rate_hz, now)
        return Block(samples, self._rate_hz, now, wrong_format=self._rate_monitor.error_message)

    def _select_complete_frames(self, data: bytes, sample_format: str) -> bytes:
        """Trim `data`, the latest bytes of the stream, to the frame boundaries of `sample_format`."""
        frame_bytes = SAMPLE_BYTES[sample_format] * self._channels
        start_index = (len(data) - self._byte_count) % frame_bytes
        return data[start_index : max(len(data) - self._byte_count % frame_bytes, 0)]

    def _check_sample_width(self, data: bytes) -> None:
        """Switch formats if the latest bytes, `data`, are noise in the declared one and audio in its alternative."""
        if len(data) < PROBE_FRAMES * self._frame_bytes:
            self._probe = data
            return
        alternative_format, padding_bits = ALTERNATIVE_FORMATS[self._format]
        declared_roughness, alternative_roughness = (
            compute_roughness(decode_pcm(self._select_complete_frames(data, name), name, self._channels))
            for name in (self._format, alternative_format)
        )
        self._probe = None if declared_roughness < MAX_ALTERNATIVE_ROUGHNESS_RATIO * alternative_roughness else b""
        if declared_roughness > max(MIN_MISREAD_ROUGHNESS, alternative_roughness / MAX_ALTERNATIVE_ROUGHNESS_RATIO):
            log.warning(
                "standard input has %d bytes per sample, unlike %s, and is read accordingly; "
                "set microphone.sample_format to the name that its writer uses, such as S24_LE or S24_3LE",
                *(SAMPLE_BYTES[alternative_format], self._format),
            )
            self._format = alternative_format
            self._padding_decoder = PaddingDecoder(padding_bits)
            self._probe = None

    def _read_bytes(self) -> bytes:
        data = os.read(self._descriptor, READ_BYTES)
        if not data and not self._has_started:
            raise InputError("input -: standard input held no audio; check the program that writes to it")
        if not data:
            raise EOFError
        if not self._has_started and data.startswith(CONTAINER_SIGNATURES):
            raise InputError("input -: this is an audio file with a header; give its path, or pipe raw PCM (-t raw)")
        self._has_started = True
        return data

    def close(self) -> None:
        """Leave the descriptor open, since the caller owns it."""
