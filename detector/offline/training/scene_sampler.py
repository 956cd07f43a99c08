"""Samples training scenes: foreground sounds with reverberation, background noise and channel effects."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import replace

import numpy as np
from numpy.random import Generator

from detector.core.types import FloatArray
from detector.errors import InputError
from detector.offline.simulation import channel_effects, dsp, noise_events, vocal_augmentation
from detector.offline.simulation.dsp import FRAMES_PER_S, HOP
from detector.offline.training.audio_cache import AudioCache
from detector.offline.training.recipe import KINDS, NEGATIVE_KINDS, SHOUT_KINDS, Pool, Recipe
from detector.offline.training.scene import SampledSound, Scene, SceneBuilder

SCENE_DURATION_S = 6.4
MAX_SHOUT_DURATION_S = 3.8
MAX_TRANSIENT_DURATION_S = 2.5
MAX_CONTINUOUS_DURATION_S = 8.0
PANIC_DURATION_RANGE_S = (2.0, 8.0)

# For each scene.
CONTINUOUS_SOURCE_PROBABILITY = 0.27  # one negative source lasts until the end
SHOUT_OVER_SOURCE_PROBABILITY = 0.35  # given a continuous source
QUARREL_PROBABILITY = 0.06
DENSE_SEQUENCE_PROBABILITY = 0.1
SECOND_BACKGROUND_PROBABILITY = 0.3
DISTANT_SOUNDS_PROBABILITY = 0.15
QUIET_BACKGROUND_PROBABILITY = 0.35  # a stationary carriage, or a test bench
RUMBLE_PROBABILITY = 0.2
MUTED_START_PROBABILITY = 0.05
TRUNCATED_ONSET_PROBABILITY = 0.15  # as when the daemon starts during a sound
TRIMMED_PROBABILITY = 0.55  # given a quiet background: the recording starts with its first sound
CLOSE_MICROPHONE_PROBABILITY = 0.45  # given a quiet background: no reverberation is added
ANECHOIC_PROBABILITY = 0.12
MEASURED_RESPONSE_PROBABILITY = 0.5

# For each sound.
OVERLAP_PROBABILITY = 0.08
OVERDRIVE_PROBABILITY = 0.12  # equal for all kinds, so that distortion does not predict the class


class SceneSampler:
    """Mixes scenes from the pools of `recipe`, or from `sounds` if that is given."""

    def __init__(self, recipe: Recipe, cache: AudioCache, sounds: Mapping[str, Pool] | None = None) -> None:
        sounds = sounds or recipe.sounds
        self.pools, self.pool_names = list(sounds.values()), list(sounds)
        loaded = [cache.load_pool(pool, sounds) for pool in self.pools]
        self._has_clips = np.array([bool(clips) for clips, _ in loaded])
        self._clips = [clips for clips, _ in loaded]
        self._clip_cdfs = [np.cumsum(probabilities) for _, probabilities in loaded]
        kind_sets = (SHOUT_KINDS, NEGATIVE_KINDS)
        if not all(self.compute_pool_cdf(map(_weigh_kinds(kinds), self.pools))[-1] for kinds in kind_sets):
            raise InputError("the recipe and corpus must provide both shouts and other sounds; check the labels")
        self._backgrounds = cache.load_backgrounds(recipe.voice.background_minutes)
        self._impulse_responses = cache.load_labelled("rir")
        # Label weights apply in the loss, so a change to them mixes no scene again.
        pools = {name: replace(pool, label_weight=1.0) for name, pool in sounds.items()}
        self.cache_key = (pools, recipe.voice.background_minutes, recipe.features)

    def compute_pool_cdf(self, weights: Iterable[float]) -> FloatArray:
        """Accumulate `weights`, one for each pool, with 0 for the pools that have no clips."""
        return np.cumsum(np.fromiter(weights, float) * self._has_clips)

    def sample_scene(self, rng: Generator, quarrel_probability: float = QUARREL_PROBABILITY) -> Scene:
        builder = self.start_scene(rng, SCENE_DURATION_S)
        is_trimmed = builder.background_gain < 1 and rng.random() < TRIMMED_PROBABILITY
        start_frame = int(rng.integers(-8, 8)) if is_trimmed else _sample_start_frame(rng)
        if rng.random() < CONTINUOUS_SOURCE_PROBABILITY and self.add_continuous_source(builder, start_frame):
            if rng.random() < SHOUT_OVER_SOURCE_PROBABILITY:
                builder.merge_into_background()
                start_frame = int(rng.uniform(1.5, SCENE_DURATION_S - 1.5) * FRAMES_PER_S)
                self.add_sequence(builder, SHOUT_KINDS, 3.0, start_frame, snr_db=(3, 18))
        else:
            kinds = SHOUT_KINDS if rng.random() < quarrel_probability else KINDS
            self.add_sequence(builder, kinds, 0.3 if rng.random() < DENSE_SEQUENCE_PROBABILITY else 1.2, start_frame)
        scene = builder.scene
        if rng.random() < MUTED_START_PROBABILITY:
            muted_length = dsp.seconds_to_samples(rng.uniform(0.2, 2.5))
            if all(event.start_frame * HOP > muted_length or event.kind not in SHOUT_KINDS for event in scene.events):
                scene.audio[:muted_length] *= dsp.choose_random(rng, (0.0, dsp.db_to_gain(rng.uniform(-40, -6))))
        return replace(scene, audio=channel_effects.simulate_microphone(rng, scene.audio))

    def start_scene(self, rng: Generator, duration_s: float) -> SceneBuilder:
        """Return a builder that holds `duration_s` of random background noise and no events."""
        length = dsp.seconds_to_samples(duration_s)
        audio = dsp.apply_filter(self.sample_background(rng, length), _sample_background_eq_db(rng))
        if rng.random() < SECOND_BACKGROUND_PROBABILITY:
            second = self.sample_background(rng, length)
            audio += second * (dsp.compute_rms(audio) / dsp.compute_rms(second) * dsp.db_to_gain(rng.uniform(-12, 0)))
        if rng.random() < DISTANT_SOUNDS_PROBABILITY:
            distant = self.create_builder(rng, audio)
            self.add_sequence(distant, NEGATIVE_KINDS, 0.8, _sample_start_frame(rng), snr_db=(-8, 3))
            audio = distant.scene.audio
        gain = dsp.db_to_gain(-dsp.log_uniform(rng, 6, 70)) if rng.random() < QUIET_BACKGROUND_PROBABILITY else 1
        return self.create_builder(rng, audio, gain)

    def sample_background(self, rng: Generator, length: int) -> FloatArray:
        return dsp.crop_or_loop(rng, dsp.choose_random(rng, self._backgrounds), length)

    def sample_clip(self, rng: Generator, pool_index: int) -> FloatArray:
        return self._clips[pool_index][sample_index(rng, self._clip_cdfs[pool_index])]

    def create_builder(self, rng: Generator, background: FloatArray, background_gain: float = 1.0) -> SceneBuilder:
        is_close = background_gain < 1 and rng.random() < CLOSE_MICROPHONE_PROBABILITY
        return SceneBuilder(rng, background, None if is_close else self.sample_impulse_response(rng), background_gain)

    def add_sequence(
        self,
        builder: SceneBuilder,
        kinds: tuple[str, ...],
        max_gap_s: float,
        start_frame: int = 0,
        *,
        snr_db: tuple[float, float] | None = None,
    ) -> None:
        """Add consecutive sounds of `kinds` from `start_frame` to the end. `snr_db` overrides each pool's range."""
        rng = builder.rng
        for sound in self.sample_sounds(rng, _weigh_kinds(kinds)):
            if not builder.can_add_at(start_frame):
                return
            frame_count = builder.add_sound(sound, start_frame, rng.uniform(*(snr_db or sound.pool.snr_db)))
            if rng.random() < OVERLAP_PROBABILITY:
                start_frame += int(frame_count * rng.uniform(0.2, 1))
            else:
                start_frame += int(frame_count + rng.uniform(0.1, max_gap_s) * FRAMES_PER_S)

    def add_continuous_source(self, builder: SceneBuilder, start_frame: int, attenuation_db: float = 0.0) -> bool:
        """Add sounds of one negative pool from `start_frame` to the end. Return False if no pool is continuous."""
        rng = builder.rng
        cdf = self.compute_pool_cdf(pool.continuous_weight for pool in self.pools)
        if not cdf[-1]:
            return False
        pool_index = sample_index(rng, cdf)
        max_gap_s, snr_quantile = dsp.log_uniform(rng, 0.05, 1.2), rng.uniform(0.15, 1)
        while builder.can_add_at(start_frame):
            sound = self._load_sound(rng, pool_index, MAX_CONTINUOUS_DURATION_S)
            snr_db = float(np.interp(snr_quantile, (0, 1), sound.pool.snr_db)) + rng.normal(0, 2) - attenuation_db
            start_frame += builder.add_sound(sound, start_frame, snr_db) + int(rng.uniform(0, max_gap_s) * FRAMES_PER_S)
        return True

    def sample_sounds(self, rng: Generator, get_weight: Callable[[Pool], float]) -> Iterator[SampledSound]:
        """Yield augmented sounds indefinitely, from pools weighted by `get_weight`, or nothing if all weigh 0."""
        cdf = self.compute_pool_cdf(map(get_weight, self.pools))
        while cdf[-1] > 0:
            pool_index = sample_index(rng, cdf)
            yield self._load_sound(rng, pool_index, _sample_max_duration_s(rng, self.pools[pool_index]))

    def _load_sound(self, rng: Generator, pool_index: int, max_duration_s: float) -> SampledSound:
        pool, clip = self.pools[pool_index], self.sample_clip(rng, pool_index)
        return SampledSound(pool, _augment_clip(rng, pool, clip, max_duration_s), pool_index)

    def sample_impulse_response(self, rng: Generator) -> FloatArray | None:
        variate = rng.random()
        if variate < ANECHOIC_PROBABILITY:
            return None
        if variate < ANECHOIC_PROBABILITY + MEASURED_RESPONSE_PROBABILITY and self._impulse_responses:
            response = dsp.choose_random(rng, self._impulse_responses)
            response = dsp.change_speed(response[np.abs(response).argmax() :], dsp.log_uniform(rng, 0.7, 1.4))
            return response[: dsp.seconds_to_samples(0.5)]
        return noise_events.synthesise_impulse_response(rng)


def _weigh_kinds(kinds: tuple[str, ...]) -> Callable[[Pool], float]:
    return lambda pool: pool.weight * (pool.kind in kinds)


def _sample_max_duration_s(rng: Generator, pool: Pool) -> float:
    if pool.kind not in SHOUT_KINDS:
        return MAX_TRANSIENT_DURATION_S
    return rng.uniform(*PANIC_DURATION_RANGE_S) if pool.arrangement else MAX_SHOUT_DURATION_S


def sample_index(rng: Generator, cdf: FloatArray) -> int:
    """Sample an index from the cumulative weights `cdf`, which need not be normalised."""
    return int(np.searchsorted(cdf, rng.random() * cdf[-1], "right"))


def _sample_start_frame(rng: Generator) -> int:
    start_s = rng.uniform(-0.3, 0.1) if rng.random() < TRUNCATED_ONSET_PROBABILITY else rng.uniform(0.3, 1.3)
    return int(start_s * FRAMES_PER_S)


def _augment_clip(rng: Generator, pool: Pool, clip: FloatArray, max_duration_s: float) -> FloatArray:
    speed = dsp.log_uniform(rng, *pool.speed)
    audio = np.pad(dsp.change_speed(dsp.crop_random(rng, clip, max_duration_s * speed), speed), (0, 4 * HOP))
    if pool.strain_probability:
        audio = vocal_augmentation.apply_strain(rng, audio, pool.strain_probability)
    if pool.bend_octaves:
        audio = vocal_augmentation.bend_pitch(rng, audio, rng.uniform(0, pool.bend_octaves))
    if rng.random() < pool.loudspeaker_probability:
        return noise_events.apply_loudspeaker(rng, audio)
    return channel_effects.apply_overdrive(rng, audio) if rng.random() < OVERDRIVE_PROBABILITY else audio


def _sample_background_eq_db(rng: Generator) -> FloatArray:
    response_db = dsp.sample_eq_db(rng, 4) + dsp.make_slope_db(rng.normal(0, 1.5))
    if rng.random() < RUMBLE_PROBABILITY:  # a low-pass, which gives voices a high SNR in the upper bands
        cutoff_hz, order = dsp.log_uniform(rng, 500, 6000), dsp.choose_random(rng, (1, 2, 4, 16))
        response_db += np.maximum(dsp.make_bandpass_db(1, cutoff_hz, order), -50)
    return response_db
