"""Sound level within a frequency band, which excludes the train's rumble and any DC offset."""

from functools import cache

import numpy as np

from detector.core.types import FloatArray

VOICE_BAND_HZ = (200, 6000)
SILENCE_DBFS = -200.0
SILENCE_POWER = 10 ** (SILENCE_DBFS / 10)
DIGITAL_SILENCE_THRESHOLD_DBFS = -160.0  # below the quantisation noise of 24 bits


def compute_band_power(blocks: FloatArray, rate_hz: int, band_hz: tuple[int, int] = VOICE_BAND_HZ) -> FloatArray:
    """Return the mean power of each of `blocks` within `band_hz`. Samples run along the last axis."""
    length = blocks.shape[-1]
    spectrum = np.fft.rfft(blocks * _build_window(length), norm="ortho")
    band = spectrum[..., band_hz[0] * length // rate_hz + 1 : band_hz[1] * length // rate_hz]
    power: FloatArray = np.vecdot(band, band).real * (2 / length) + SILENCE_POWER
    return power


def power_to_db(power: FloatArray) -> FloatArray:
    return 10 * np.log10(power)


@cache
def _build_window(length: int) -> FloatArray:
    window = np.hanning(length + 1)[:-1]
    return (window / np.sqrt(np.mean(window**2))).astype(np.float32)
