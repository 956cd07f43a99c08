"""Endless generators of synthesised sounds and backgrounds. Their arguments can be pickled for worker processes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.random import Generator

from detector.core.types import FloatArray
from detector.offline.simulation import dsp, noise_events, vocoder, voice_groups, voice_styles
from detector.offline.simulation.formant_synthesis import synthesise_syllables
from detector.offline.simulation.ride import simulate_ride
from detector.offline.training.recipe import SHOUT_KINDS, Pool

BACKGROUND_DURATION_S = 15
VARIANTS_PER_ANALYSIS = 2
RECORDING_ONLY_STYLES = ("imitation", "hearty", "wail")  # not applicable to synthetic syllables

type Clips = Sequence[FloatArray]


def generate_sounds(pool: Pool, recordings: Clips, probabilities: FloatArray, rng: Generator) -> Iterator[FloatArray]:
    """Yield sounds of the synthesiser of `pool`, or `recordings` converted to its style."""
    while True:
        recording = None
        if recordings:
            recording = dsp.crop_random(rng, recordings[rng.choice(len(recordings), p=probabilities)], 3)
        yield from map(dsp.normalise_peak, _synthesise_variants(rng, pool, recording))


def generate_arrangements(name: str, voices: Sequence[tuple[Pool, Clips]], rng: Generator) -> Iterator[FloatArray]:
    """Yield sounds of the arrangement `name`. Each of `voices` is a pool with its sounds."""

    def sample_voice() -> FloatArray:
        pool, clips = dsp.choose_random(rng, voices)
        return dsp.change_speed(dsp.choose_random(rng, clips), dsp.log_uniform(rng, *pool.speed))

    while True:
        yield dsp.normalise_peak(voice_groups.ARRANGEMENTS[name](rng, sample_voice))


def generate_backgrounds(
    recordings: Clips, ride_recordings: Mapping[str, Clips], speech: Clips, rng: Generator
) -> Iterator[FloatArray]:
    """Yield resampled `recordings` and rides simulated with `ride_recordings`, some with babble made of `speech`."""
    length = dsp.seconds_to_samples(BACKGROUND_DURATION_S)
    weights = np.sqrt([len(recording) for recording in recordings])
    while True:
        if rng.random() < 0.4 and recordings:
            recording = recordings[rng.choice(len(recordings), p=weights / weights.sum())]
            audio = dsp.crop_random(rng, recording, 2 * BACKGROUND_DURATION_S)
            audio = dsp.crop_or_loop(rng, dsp.change_speed(audio, dsp.log_uniform(rng, 0.6, 1.7)), length)
        else:
            audio = simulate_ride(rng, BACKGROUND_DURATION_S, ride_recordings, time_compression=1.5).audio
        audio = dsp.normalise_band_power(audio)
        if rng.random() < 0.3 and speech:
            audio = audio + dsp.db_to_gain(rng.uniform(-8, 18)) * mix_babble(rng, speech, length)
        yield dsp.normalise_peak(audio)


def _synthesise_variants(rng: Generator, pool: Pool, recording: FloatArray | None) -> list[FloatArray]:
    """Synthesise sounds for `pool`, from `recording` if there is one. Variants share the cost of one analysis."""
    if pool.style is None:
        return [noise_events.SYNTHESISERS[str(pool.synthesiser)](rng)]
    if recording is None:
        voice = synthesise_syllables(rng, rng.uniform(1, 2.5), open_vowels=pool.kind in SHOUT_KINDS)
        return [voice_styles.STYLES[pool.style](rng, voice) for _ in range(VARIANTS_PER_ANALYSIS)]
    recording = np.pad(recording, (0, max(dsp.seconds_to_samples(0.3) - len(recording), 0)))
    voice = vocoder.analyse_utterance(recording)
    style: str = pool.style
    has_pitch = voice.vowel_weight.sum() >= 8  # a whisper or a grunt has too few voiced frames
    if style == "raised" and not (has_pitch and voice.mean_pitch_hz > 140):
        style = "shout"  # resampling alone cannot reach a shout's pitch
    if style in voice_styles.RESAMPLING_STYLES:
        return [voice_styles.RESAMPLING_STYLES[style](rng, recording, voice.mean_pitch_hz)]
    if not has_pitch and style not in RECORDING_ONLY_STYLES:
        voice = synthesise_syllables(rng, 1.5, open_vowels=pool.kind in SHOUT_KINDS)
    return [voice_styles.STYLES[style](rng, voice) for _ in range(VARIANTS_PER_ANALYSIS if style == pool.style else 1)]


def mix_babble(rng: Generator, speech: Clips, length: int) -> FloatArray:
    babble = np.zeros(length, np.float32)
    for _ in range(int(dsp.log_uniform(rng, 14, 180))):
        voice = dsp.normalise_rms(dsp.change_speed(dsp.choose_random(rng, speech), rng.uniform(0.9, 1.3)))
        dsp.add_at(babble, voice * dsp.db_to_gain(rng.normal(0, 4)), int(rng.integers(-len(voice) // 2, length)))
    reverberant = dsp.apply_filter(babble, dsp.sample_eq_db(rng, 3), noise_events.synthesise_impulse_response(rng))
    return dsp.normalise_band_power(reverberant[:length])
