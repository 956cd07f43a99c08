"""Formant synthesis of nonsense syllables, which provides a voice when there is no recording."""

import math

import numpy as np
from numpy.random import Generator

from detector.core.types import FloatArray
from detector.offline.simulation import dsp
from detector.offline.simulation.dsp import BINS_HZ, FRAMES_PER_S
from detector.offline.simulation.vocoder import Utterance, create_utterance

OPEN_VOWELS_HZ = ((750, 1200, 2550), (680, 1650, 2450), (620, 1180, 2450), (560, 1800, 2500), (580, 920, 2500))
CLOSE_VOWELS_HZ = ((300, 2200, 2950), (400, 1950, 2550), (330, 900, 2300), (470, 1400, 2400))


def synthesise_syllables(rng: Generator, duration_s: float, *, open_vowels: bool = False) -> Utterance:
    frame_count = max(int(duration_s * FRAMES_PER_S), 30)
    pitch_hz = dsp.log_uniform(rng, 95, 250)
    formant_scale = np.interp(pitch_hz, [110, 230], [1.0, 1.17]) * rng.uniform(0.95, 1.05)
    vowels_hz = OPEN_VOWELS_HZ if open_vowels else OPEN_VOWELS_HZ + 2 * CLOSE_VOWELS_HZ

    rows: list[tuple[float, ...]] = []  # level, voicing and three formants
    while len(rows) < frame_count:
        vowel_hz = np.array(dsp.choose_random(rng, vowels_hz)) * rng.uniform(0.93, 1.07, 3)
        consonant = (rng.uniform(-30, -12), float(rng.random() < 0.5), 300, rng.uniform(900, 2000), 2600)
        rows += [consonant] * int(rng.integers(4, 10))
        vowel = (rng.uniform(-6, 0), 1.0, *vowel_hz)
        rows += [vowel] * int(rng.integers(14, 35) if open_vowels else rng.integers(7, 20))
    rows += [(-40, *rows[-1][1:])] * 5
    glide = np.hanning(7) / 3
    level_db, voicing, *formants_hz = (np.convolve(np.pad(row, 3, "edge"), glide, "valid") for row in np.array(rows).T)

    resonances = [*formants_hz, *(np.array([hz * rng.uniform(0.95, 1.05)]) for hz in (3500, 4500, 5500, 6500))]
    damping = rng.uniform(0.8, 2)
    attenuation = math.prod(_compute_resonance_attenuation(hz * formant_scale, damping) for hz in resonances)
    vowel_db = dsp.make_slope_db(rng.uniform(-7, -4)) - 10 * np.log10(attenuation)
    vowel_db -= vowel_db.max(axis=1, keepdims=True)
    fricative_db = dsp.make_bandpass_db(rng.uniform(2000, 4500), 7000) - 12
    envelope_db = voicing[:, None] * vowel_db + (1 - voicing[:, None]) * fricative_db + level_db[:, None]
    contour = 0.15 * dsp.smooth_noise(rng, len(rows), 22) + np.linspace(0.12, -0.12, len(rows))
    return create_utterance(pitch_hz * 2**contour, np.clip(voicing, 0, 1), envelope_db.astype(np.float32))


def _compute_resonance_attenuation(centre_hz: FloatArray, damping: float) -> FloatArray:
    """Return the inverse power gain on BINS_HZ, with a row for each `centre_hz`."""
    ratio = BINS_HZ / centre_hz[:, None]
    relative_width = damping * (60 / centre_hz[:, None] + 0.04)
    return (1 - ratio**2) ** 2 + (ratio * relative_width) ** 2
