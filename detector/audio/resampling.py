"""Streaming sample rate conversion with low latency."""

import math
from functools import cache
from typing import Protocol

import numpy as np

from detector.core.types import FloatArray

DOWNSAMPLING_STOPBAND_DB = 80
UPSAMPLING_STOPBAND_DB = 100  # a train's rumble is loud, and its image would lie within the features' band
PASSBAND_FRACTION = 0.9  # of the lower rate's Nyquist frequency
MIN_PERIOD_OUTPUT_COUNT = 32  # per matrix product; BLAS is slow with fewer
MAX_MATRIX_SIZE = 1 << 19


class Resampler(Protocol):
    """Resamples audio of (channels, samples)."""

    @property
    def delay_s(self) -> float:
        """The lag of the output behind the input."""

    def push(self, audio: FloatArray) -> FloatArray: ...

    def flush(self) -> FloatArray: ...


def create_resampler(input_rate_hz: int, output_rate_hz: int, channel_count: int) -> Resampler:
    if math.prod(_compute_period(input_rate_hz, output_rate_hz)) <= MAX_MATRIX_SIZE:
        return _PolyphaseResampler(input_rate_hz, output_rate_hz, channel_count)
    return _SoxrResampler(input_rate_hz, output_rate_hz, channel_count)


class _PolyphaseResampler:
    """For all common rates. 40 ms of input gives 40 ms of output, so a model step never waits for the next block.

    The filter's delay is 2 ms, or 8 ms from 8 kHz, whereas soxr buffers up to 37 ms.
    """

    def __init__(self, input_rate_hz: int, output_rate_hz: int, channel_count: int) -> None:
        self._input_rate_hz = input_rate_hz
        self._period_inputs, self._period_outputs = _compute_period(input_rate_hz, output_rate_hz)
        self._matrix = _build_filter_matrix(input_rate_hz, output_rate_hz)
        self._history_samples = len(self._matrix) - self._period_inputs
        self._buffer: FloatArray = np.zeros((channel_count, self._history_samples), np.float32)

    @property
    def delay_s(self) -> float:
        return (self._buffer.shape[1] - self._history_samples / 2) / self._input_rate_hz

    def push(self, audio: FloatArray) -> FloatArray:
        channel_count = len(audio)
        joined = np.empty((channel_count, self._buffer.shape[1] + audio.shape[1]), np.float32)
        np.concatenate([self._buffer, audio], axis=1, out=joined)
        period_count = (joined.shape[1] - self._history_samples) // self._period_inputs
        self._buffer = joined[:, period_count * self._period_inputs :].copy()
        row_bytes, sample_bytes = joined.strides
        strides = (row_bytes, self._period_inputs * sample_bytes, sample_bytes)
        windows = np.ndarray((channel_count, period_count, len(self._matrix)), np.float32, joined.data, 0, strides)
        output: FloatArray = windows.copy() @ self._matrix  # BLAS does not accept overlapping rows
        return output.reshape(channel_count, period_count * self._period_outputs)

    def flush(self) -> FloatArray:
        pending_samples = self._buffer.shape[1] - self._history_samples
        padding = np.repeat(self._buffer[:, -1:], self._period_inputs - pending_samples, axis=1)
        return self.push(padding)[:, : round(pending_samples * self._period_outputs / self._period_inputs)]


class _SoxrResampler:
    """For rates such as 44,056 Hz, whose polyphase matrix would exceed MAX_MATRIX_SIZE."""

    def __init__(self, input_rate_hz: int, output_rate_hz: int, channel_count: int) -> None:
        import soxr

        self._output_rate_hz = output_rate_hz
        self._channel_count = channel_count
        self._stream = soxr.ResampleStream(input_rate_hz, output_rate_hz, channel_count, "float32", "HQ")

    @property
    def delay_s(self) -> float:
        return float(self._stream.delay()) / self._output_rate_hz

    def push(self, audio: FloatArray) -> FloatArray:
        return self._stream.resample_chunk(np.ascontiguousarray(audio.T)).T

    def flush(self) -> FloatArray:
        return self._stream.resample_chunk(np.empty((0, self._channel_count), np.float32), last=True).T


def _compute_period(input_rate_hz: int, output_rate_hz: int) -> tuple[int, int]:
    """Return the numbers of input and output samples after which the two sample grids align."""
    common_hz = math.gcd(input_rate_hz, output_rate_hz)
    multiplier = math.ceil(MIN_PERIOD_OUTPUT_COUNT / (output_rate_hz // common_hz))
    return input_rate_hz // common_hz * multiplier, output_rate_hz // common_hz * multiplier


@cache
def _build_filter_matrix(input_rate_hz: int, output_rate_hz: int) -> FloatArray:
    """Return a Kaiser-windowed sinc as (history plus a period's inputs, a period's outputs)."""
    is_downsampling = output_rate_hz < input_rate_hz
    nyquist_hz = min(input_rate_hz, output_rate_hz) / 2
    pass_hz = PASSBAND_FRACTION * nyquist_hz
    # When downsampling, aliases may fall above the passband, which the features do not use.
    stop_hz = 2 * nyquist_hz - pass_hz if is_downsampling else nyquist_hz
    stopband_db = DOWNSAMPLING_STOPBAND_DB if is_downsampling else UPSAMPLING_STOPBAND_DB
    # Kaiser's formulas for the length and the shape.
    half_length = math.ceil((stopband_db - 8) / (2.285 * 4 * math.pi * (stop_hz - pass_hz) / input_rate_hz))
    beta = 0.1102 * (stopband_db - 8.7)
    input_count, output_count = _compute_period(input_rate_hz, output_rate_hz)
    centres = half_length + np.arange(output_count) * input_count / output_count
    distances = np.arange(2 * half_length + input_count)[:, None] - centres
    is_in_window = np.abs(distances) < half_length
    offsets = distances[is_in_window]
    window = np.i0(beta * np.sqrt(1 - (offsets / half_length) ** 2))
    taps = np.zeros(distances.shape)
    taps[is_in_window] = np.sinc(offsets * (pass_hz + stop_hz) / input_rate_hz) * window
    matrix: FloatArray = (taps / taps.sum(axis=0)).astype(np.float32)
    return matrix
