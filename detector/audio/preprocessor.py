"""Prepares a stream for the pipeline: removes invalid samples and the initial DC step, and resamples it."""

import numpy as np
from numpy.typing import NDArray

from detector.audio.resampling import create_resampler
from detector.core.types import FloatArray

OUTLIER_THRESHOLD = 8.0  # 18 dB above full scale
MAX_SAMPLE_VALUE = 2.0**31  # some float files use the scale of integers; larger values overflow as powers
MAX_CHUNK_SAMPLES = 3 << 14  # over all channels, so that the temporary arrays stay in the CPU cache
INTEGER_SCALE_RUN_S = 0.05  # of outliers, each within this time of the previous one, means the scale of integers


class Preprocessor:
    """Processes one stream of (samples, channels). The output does not depend on the block boundaries."""

    def __init__(self, rate_hz: int, channels: int, model_rate_hz: int) -> None:
        self.rate_hz = rate_hz
        self.channels = channels
        self._outlier_filter = _OutlierFilter(round(INTEGER_SCALE_RUN_S * rate_hz))
        self._dc_offset: FloatArray | None = None
        self._resampler = None if rate_hz == model_rate_hz else create_resampler(rate_hz, model_rate_hz, channels)

    @property
    def delay_s(self) -> float:
        """The lag of the output behind the input."""
        return self._resampler.delay_s if self._resampler else 0.0

    def push(self, samples: FloatArray) -> FloatArray:
        if not len(samples):
            return np.empty((0, self.channels), np.float32)
        length = max(MAX_CHUNK_SAMPLES // self.channels, 1)
        chunks = [self._process_chunk(samples[start : start + length]) for start in range(0, len(samples), length)]
        return (chunks[0] if len(chunks) == 1 else np.concatenate(chunks, axis=1)).T

    def flush(self) -> FloatArray:
        """Return the resampler's buffered samples, at the end of the stream."""
        return self._resampler.flush().T if self._resampler else np.empty((0, self.channels), np.float32)

    def _process_chunk(self, samples: FloatArray) -> FloatArray:
        """Convert `samples` from (samples, channels) to (channels, samples) at the model's rate."""
        samples = self._outlier_filter.remove_outliers(samples)
        if self._dc_offset is None:
            # Pre-emphasis removes an offset, but not the step at its start.
            self._dc_offset = samples[:1].T.copy()
        audio = np.subtract(samples.T, self._dc_offset, order="C", dtype=np.float32)
        return self._resampler.push(audio) if self._resampler else audio


class _OutlierFilter:
    """Zeroes samples far above full scale, until a run of `run_samples` shows that this is the stream's scale."""

    def __init__(self, run_samples: int) -> None:
        self._run_samples = run_samples
        self._sample_count = 0
        self._last_outlier_index = 0
        self._run_length = 0

    def remove_outliers(self, samples: FloatArray) -> FloatArray:
        start_index = self._sample_count
        self._sample_count += len(samples)
        if samples.max() <= OUTLIER_THRESHOLD and samples.min() >= -OUTLIER_THRESHOLD:  # false for NaN
            return samples
        magnitudes = np.abs(samples)
        is_valid = magnitudes <= MAX_SAMPLE_VALUE
        is_outlier = is_valid & (magnitudes > OUTLIER_THRESHOLD)
        rows = np.flatnonzero(is_outlier.any(axis=1))
        if len(rows):
            glitch_rows = rows[self._update_run_lengths(start_index + rows) < self._run_samples]
            is_valid[glitch_rows] &= ~is_outlier[glitch_rows]
        return np.where(is_valid, samples, np.float32(0))

    def _update_run_lengths(self, outlier_indices: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return for each of `outlier_indices` the number of outliers in its run so far."""
        ordinals = np.arange(len(outlier_indices))
        starts_run = np.diff(outlier_indices, prepend=self._last_outlier_index) > self._run_samples
        run_lengths = ordinals - np.maximum.accumulate(np.where(starts_run, ordinals, -self._run_length)) + 1
        self._last_outlier_index = int(outlier_indices[-1])
        self._run_length = int(run_lengths[-1])
        return run_lengths
