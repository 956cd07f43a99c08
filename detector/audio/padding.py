"""Restores samples that occupy only the low bits of their word, as in ALSA's S24_LE or S20_3LE.

With zero padding, a decoder reads every negative sample as a large positive one, which distorts the audio heavily.
"""

import math

import numpy as np

from detector.core.types import FloatArray

QUICK_CHECK_SAMPLES = 64  # ordinary audio usually has a negative value among this many
MIN_WINDOW_SAMPLES = 64
MIN_WRAP_COUNT = 4
MAX_MODULUS = 0.5  # for two bits of padding
MIN_PEAK_FRACTION = 31 / 32  # of the modulus; a sample just below zero is read as just below the modulus
MAX_ROUGHNESS_RATIO = 0.5  # of the restored over the received samples


class PaddingDecoder:
    """Sign-extends and rescales the padded samples of one stream. Other audio passes through unchanged.

    `padding_bits` is the padding that a header or a setting implies. It applies until a sample contradicts it.
    """

    def __init__(self, padding_bits: int = 0) -> None:
        self._modulus = 2.0 ** (1 - padding_bits) if padding_bits else None  # the span of the significant bits
        # Declared padding may be sign-extended. Detected padding consists of zeros, so no sample is negative.
        self._min_sample = -self._modulus / 2 if self._modulus else 0.0
        self._history: FloatArray | None = None  # the latest samples, if none of them is negative

    def push(self, samples: FloatArray) -> FloatArray:
        """Return `samples`, of shape (samples, channels), at their true scale."""
        if not len(samples):
            return samples
        if self._modulus and not (samples.min() >= self._min_sample and samples.max() < self._modulus):
            self._modulus = None
            self._min_sample = 0.0
        self._modulus = self._modulus or self._detect_modulus(samples)
        return _unwrap_samples(samples, self._modulus) * np.float32(2 / self._modulus) if self._modulus else samples

    def _detect_modulus(self, samples: FloatArray) -> float | None:
        """Return the value at which `samples` wrap around at each zero crossing, or None."""
        history, self._history = self._history, None
        if not (samples[:QUICK_CHECK_SAMPLES].min() >= 0 and samples.min() >= 0):  # also true for NaN
            return None
        if history is not None and len(samples) < MIN_WINDOW_SAMPLES and history.shape[1] == samples.shape[1]:
            samples = np.concatenate([history, samples])
        self._history = samples[-MIN_WINDOW_SAMPLES:].copy()
        if not 0 < (peak := float(samples.max())) < MAX_MODULUS:
            return None
        modulus = 2.0 ** math.frexp(peak)[1]
        wrap_count = np.count_nonzero(np.abs(np.diff(samples, axis=0)) > modulus / 2)
        if peak < MIN_PEAK_FRACTION * modulus or wrap_count < MIN_WRAP_COUNT:
            return None
        restored_roughness = compute_roughness(_unwrap_samples(samples, modulus))
        return modulus if restored_roughness < MAX_ROUGHNESS_RATIO * compute_roughness(samples) else None


def compute_roughness(samples: FloatArray) -> float:
    """Return the mean squared difference between consecutive `samples`, which is large for misread audio."""
    return float(np.square(np.diff(samples, axis=0)).mean())


def _unwrap_samples(samples: FloatArray, modulus: float) -> FloatArray:
    return samples - (samples >= modulus / 2) * np.float32(modulus)
