"""Cheap time-domain augmentations of recorded vocalisations, which keep the original glottal pulses."""

import numpy as np
from numpy.random import Generator

from detector.core.types import FloatArray
from detector.offline.simulation import dsp
from detector.offline.simulation.dsp import HOP, RATE_HZ


def bend_pitch(rng: Generator, audio: FloatArray, octaves: float) -> FloatArray:
    """Modulate the playback speed randomly, with a deviation of about `octaves`."""
    speed = 2 ** (octaves * dsp.smooth_noise(rng, len(audio) // HOP * 2 + 2, rng.uniform(20, 80)))
    position = np.cumsum(np.repeat(speed / speed.mean(), HOP), dtype=np.float64)
    return np.interp(position[position < len(audio) - 1], np.arange(len(audio)), audio).astype(np.float32)


def extend_sustain(rng: Generator, audio: FloatArray, duration_s: float) -> FloatArray:
    """Lengthen `audio` by about `duration_s`, by looping its loudest segment backwards and forwards."""
    power = dsp.measure_band_power(audio)
    hop_count = min(int(rng.integers(12, 45)), len(power) // 2)
    start = int(np.convolve(np.log(power), np.ones(hop_count), "valid").argmax()) * HOP
    stop = start + hop_count * HOP
    segments, added_length = [audio[:stop]], 0
    while added_length < duration_s * RATE_HZ:
        segment = audio[stop - int(rng.uniform(0.4, 1) * hop_count * HOP) : stop]
        segments += [segment[::-1], segment]
        added_length += 2 * len(segment)
    return np.concatenate([*segments, audio[stop:]])


def add_roughness(rng: Generator, audio: FloatArray) -> FloatArray:
    """Modulate the amplitude at 80 to 700 Hz, which smears the harmonics as in a hoarse voice."""
    flutter = dsp.smooth_noise(rng, len(audio), RATE_HZ / dsp.log_uniform(rng, 80, 700))
    depth = dsp.log_uniform(rng, 0.3, 2.5) * np.clip(1 + 0.5 * dsp.smooth_noise(rng, len(audio), 4000), 0, 2)
    return audio * (1 + depth * flutter) / np.sqrt(1 + depth**2)


def add_second_voice(rng: Generator, audio: FloatArray) -> FloatArray:
    """Add a delayed copy of `audio` at another pitch."""
    mix = np.pad(audio, (0, RATE_HZ // 4))
    other = dsp.change_speed(audio, dsp.log_uniform(rng, 0.75, 1.3)) * dsp.db_to_gain(rng.uniform(-8, 0))
    dsp.add_at(mix, dsp.apply_fade(other[: len(audio)], 0, 0.05), int(rng.integers(RATE_HZ // 4)))
    return mix


def apply_strain(rng: Generator, audio: FloatArray, probability: float) -> FloatArray:
    """Sustain and roughen `audio` with `probability` each. Reverse and double it with half that probability."""
    if rng.random() < probability / 2:
        audio = audio[::-1]
    if rng.random() < probability:
        audio = extend_sustain(rng, audio, rng.uniform(0.2, 1.4))
    if rng.random() < probability / 2:
        audio = add_second_voice(rng, audio)
    if rng.random() < probability:
        audio = add_roughness(rng, audio)
    return audio
