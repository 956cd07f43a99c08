"""Arrangements of several voices, or of one repeated voice."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from detector.core.types import FloatArray
from detector.offline.simulation import dsp, noise_events, vocal_augmentation
from detector.offline.simulation.dsp import RATE_HZ

LENGTH = dsp.seconds_to_samples(8)
CHORDS_SEMITONES = ((0, 4, 7), (5, 9, 12), (7, 11, 14), (-3, 0, 4), (2, 5, 9))

VoiceSampler = Callable[[], FloatArray]
"""Returns a new voice clip at each call."""


def arrange_repetition(rng: Generator, sample_voice: VoiceSampler) -> FloatArray:
    """Repeat one voice with variations, as in prolonged laughing or crying."""
    voice = sample_voice()
    min_length = dsp.seconds_to_samples(rng.uniform(2.5, 6))
    parts: list[FloatArray] = []
    while sum(map(len, parts)) < min_length:
        repetition = vocal_augmentation.bend_pitch(rng, dsp.change_speed(voice, dsp.log_uniform(rng, 0.9, 1.12)), 0.08)
        parts.append(repetition * dsp.db_to_gain(rng.uniform(-8, 0)))
        parts.append(np.zeros(dsp.seconds_to_samples(rng.uniform(0.02, 0.35)), np.float32))
    return np.concatenate(parts)


def arrange_chatter(rng: Generator, sample_voice: VoiceSampler) -> FloatArray:
    """Mix overlapping voices: a few near ones, and more reverberant distant ones."""
    near = _scatter_voices(rng, sample_voice, dsp.log_uniform(rng, 0.6, 3))
    far = _scatter_voices(rng, sample_voice, dsp.log_uniform(rng, 2, 10))
    far = dsp.apply_filter(far, dsp.sample_eq_db(rng, 2), noise_events.synthesise_impulse_response(rng))
    return dsp.normalise_rms(near) + dsp.normalise_rms(far[:LENGTH]) * dsp.db_to_gain(rng.uniform(-14, 6))


def arrange_cheer(rng: Generator, sample_voice: VoiceSampler) -> FloatArray:
    """Mix many simultaneous voices with a fade-in and a fade-out, often with applause."""
    voices = dsp.normalise_rms(_scatter_voices(rng, sample_voice, dsp.log_uniform(rng, 7, 25)))
    if rng.random() < 0.6:
        voices += _synthesise_applause(rng) * dsp.db_to_gain(rng.uniform(-12, 3))
    length = dsp.seconds_to_samples(rng.uniform(3, 8))
    return dsp.apply_fade(voices[:length], rng.uniform(0.2, 1), rng.uniform(0.5, 2))


def arrange_panic(rng: Generator, sample_voice: VoiceSampler) -> FloatArray:
    """Mix 3 to 25 simultaneous voices, which start abruptly and go on until the end."""
    return dsp.apply_fade(_scatter_voices(rng, sample_voice, dsp.log_uniform(rng, 3, 25)), rng.uniform(0.05, 1), 0.3)


def arrange_chant(rng: Generator, sample_voice: VoiceSampler) -> FloatArray:
    """Repeat one phrase rhythmically, in many voices."""
    phrase = dsp.crop_random(rng, sample_voice(), 2.5)
    beat_length = len(phrase) + dsp.seconds_to_samples(rng.uniform(0.05, 0.6))
    mix = np.zeros(LENGTH, np.float32)
    for _ in range(rng.integers(6, 16)):
        voice = vocal_augmentation.bend_pitch(rng, dsp.change_speed(phrase, dsp.log_uniform(rng, 0.92, 1.08)), 0.04)
        for start_sample in range(0, LENGTH, beat_length):
            dsp.add_at(mix, voice * rng.uniform(0.5, 1), start_sample + dsp.seconds_to_samples(rng.normal(0.1, 0.04)))
    return dsp.normalise_rms(mix) + _synthesise_applause(rng) * dsp.db_to_gain(rng.uniform(-40, -8))


def arrange_accompanied_song(rng: Generator, sample_voice: VoiceSampler) -> FloatArray:
    """Mix consecutive sung phrases with chords."""
    mix = dsp.normalise_rms(_synthesise_chords(rng)) * dsp.db_to_gain(rng.uniform(-16, -2))
    start_sample = dsp.seconds_to_samples(rng.uniform(0, 1))
    while start_sample < LENGTH:
        phrase = dsp.normalise_rms(sample_voice())
        dsp.add_at(mix, phrase, start_sample)
        start_sample += len(phrase) + dsp.seconds_to_samples(rng.uniform(0.1, 0.8))
    return dsp.apply_fade(mix, 0.02, 0.2)


ARRANGEMENTS = {  # the keys are the values of `arrangement` in recipes
    "fit": arrange_repetition,
    "chatter": arrange_chatter,
    "cheer": arrange_cheer,
    "panic": arrange_panic,
    "chant": arrange_chant,
    "accompanied": arrange_accompanied_song,
}


def _scatter_voices(rng: Generator, sample_voice: VoiceSampler, mean_overlap: float) -> FloatArray:
    mix = np.zeros(LENGTH, np.float32)
    total_length = 0
    while total_length < mean_overlap * LENGTH:
        voice = dsp.normalise_rms(dsp.crop_random(rng, sample_voice(), 3)) * dsp.db_to_gain(rng.normal(0, 3.5))
        dsp.add_at(mix, voice, int(rng.integers(-len(voice) // 2, LENGTH - len(voice) // 2)))
        total_length += len(voice)
    return mix


def _synthesise_applause(rng: Generator) -> FloatArray:
    claps = (rng.random(LENGTH) < dsp.log_uniform(rng, 15, 400) / RATE_HZ) * dsp.generate_noise(rng, LENGTH)
    clap = dsp.generate_noise(rng, 400) * np.exp(-np.arange(400) / rng.uniform(30, 100))
    response_db = dsp.make_bandpass_db(600, 4000, 1) + dsp.sample_eq_db(rng, 3)
    return dsp.normalise_rms(dsp.apply_filter(claps, response_db, clap)[:LENGTH])


def _synthesise_chords(rng: Generator) -> FloatArray:
    beat_length = dsp.seconds_to_samples(dsp.log_uniform(rng, 0.25, 0.8))
    root_hz = dsp.log_uniform(rng, 90, 260)
    decay = np.exp(-np.arange(beat_length) / RATE_HZ / dsp.log_uniform(rng, 0.15, 4))
    bars = []
    for _ in range(LENGTH // (4 * beat_length) + 1):
        chord = dsp.choose_random(rng, CHORDS_SEMITONES)
        notes = [dsp.generate_pulses(np.full(beat_length, root_hz * 2 ** (semitones / 12))) for semitones in chord]
        bars += [dsp.apply_fade(np.sum(notes, axis=0) * decay, 0.005, 0.02) * rng.uniform(0.5, 1) for _ in range(4)]
    response_db = dsp.make_slope_db(rng.uniform(-12, -4)) + dsp.sample_eq_db(rng, 4, 12)
    return dsp.apply_filter(np.concatenate(bars)[:LENGTH], response_db)
