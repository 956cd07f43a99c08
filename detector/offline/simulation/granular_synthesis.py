"""Granular synthesis: changes a recording's pitch and tempo independently, and keeps its glottal irregularity."""

import numpy as np
import soxr
from numpy.random import Generator

from detector.core.types import FloatArray
from detector.offline.simulation import dsp
from detector.offline.simulation.dsp import HOP, RATE_HZ

OVERSAMPLING = 4  # so that nearest-sample lookup is accurate enough
SEARCH_SAMPLES = 128  # one period of a low voice
JITTER_FRAMES = 1.5  # repeating one grain would make a sustained vowel buzz
WINDOW = np.hanning(2 * HOP + 1)[:-1].astype(np.float32)


def resynthesise_grains(rng: Generator, audio: FloatArray, origin_frames: FloatArray, speeds: FloatArray) -> FloatArray:
    """Overlap-add one grain for each hop, read at `origin_frames` and `speeds` and aligned with the last."""
    if (high_speed := float(np.percentile(speeds, 80))) > 1:
        audio = dsp.apply_filter(audio, dsp.make_bandpass_db(1, RATE_HZ / 2 / high_speed, 12))
    upsampled = soxr.resample(audio, 1, OVERSAMPLING, "LQ")
    is_sustained = np.gradient(origin_frames) < 0.5
    centres = (origin_frames + is_sustained * rng.uniform(-1, 1, len(speeds)) * JITTER_FRAMES) * HOP
    offsets = np.arange(-HOP - SEARCH_SAMPLES // 2, HOP + SEARCH_SAMPLES // 2)
    positions = (centres[:, None] + offsets * speeds[:, None]) * OVERSAMPLING
    segments = upsampled[np.clip(positions.astype(np.intp), 0, len(upsampled) - 1)]

    result = np.zeros((len(speeds) + 1) * HOP, np.float32)
    tail = np.zeros(HOP, np.float32)
    for frame, segment in enumerate(segments):
        shift = int(np.correlate(segment[: HOP + SEARCH_SAMPLES], tail).argmax())
        grain = segment[shift : shift + 2 * HOP]
        result[frame * HOP : (frame + 2) * HOP] += grain * WINDOW
        tail = grain[HOP:]
    return result[HOP:]
