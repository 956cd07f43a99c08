"""Decodes raw PCM, and checks that it arrives at the rate that its declared format implies."""

import numpy as np

from detector.audio.sample_formats import SAMPLE_BYTES
from detector.core.types import FloatArray

NUMPY_DTYPES = {"u8": "u1", "s16le": "<i2", "s16be": ">i2", "s32le": "<i4", "f32le": "<f4", "f64le": "<f8"}
WORD_BYTES = 4
INT16_SCALE = np.float32(2**-15)

RATE_WINDOW_S = 4.3  # not a multiple of common buffer durations
PLAUSIBLE_RATE_RATIOS = (0.8, 1.25)
RATE_RATIO_TOLERANCE = 0.15
MAX_LIVE_RATE_RATIO = 26  # above it, the source is a recording that is not paced


def decode_pcm(data: bytes, sample_format: str, channel_count: int) -> FloatArray:
    """Convert the complete frames in `data` to (samples, channels), with full scale at 1."""
    width = SAMPLE_BYTES[sample_format]
    if sample_format in NUMPY_DTYPES:
        values: np.ndarray = np.frombuffer(data, NUMPY_DTYPES[sample_format])
    elif sample_format == "s24_le":  # the top byte is padding, with any value
        values = np.frombuffer(data, "<i4") << 8
    else:  # 24 bits are placed in the top of a 32-bit word
        byte_step = 1 if sample_format.endswith("le") else -1
        words = np.zeros((len(data) // width, WORD_BYTES), np.uint8)
        words[:, WORD_BYTES - width :] = np.frombuffer(data, np.uint8).reshape(-1, width)[:, ::byte_step]
        values = words.view("<i4")
    samples = values.astype(np.float32, copy=False).reshape(-1, channel_count)
    if values.dtype.kind == "f":
        return samples
    samples *= np.float32(2.0 ** (1 - 8 * values.itemsize))
    return samples - 1 if values.dtype.kind == "u" else samples


class RateMonitor:
    """Detects a wrongly declared format from the ratio of received audio to elapsed time.

    A stall distorts one window, so two consecutive windows must agree.
    """

    def __init__(self) -> None:
        self._window_started_at: float | None = None
        self._audio_s = 0.0
        self._lost_s = 0.0
        self._previous_ratio = 1.0
        self.error_message: str | None = None

    def push(self, audio_s: float, now: float, lost_s: float = 0.0) -> None:
        """Record a block. `audio_s` may or may not include `lost_s`, so the rate may be plausible either way."""
        if self._window_started_at is None:
            self._window_started_at = now
        elif (elapsed_s := now - self._window_started_at) >= RATE_WINDOW_S:
            self._evaluate_window(self._audio_s / elapsed_s, self._lost_s / elapsed_s)
            self._window_started_at = now
            self._audio_s = 0.0
            self._lost_s = 0.0
        self._audio_s += audio_s
        self._lost_s += lost_s

    def _evaluate_window(self, rate_ratio: float, lost_fraction: float) -> None:
        min_ratio, max_ratio = PLAUSIBLE_RATE_RATIOS
        if min_ratio - lost_fraction < rate_ratio < max_ratio or rate_ratio > MAX_LIVE_RATE_RATIO:
            self.error_message = None
        elif abs(rate_ratio - self._previous_ratio) < RATE_RATIO_TOLERANCE * rate_ratio:
            self.error_message = self.error_message or f"audio comes at {rate_ratio:.1f} times real time"
        self._previous_ratio = rate_ratio
