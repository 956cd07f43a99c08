"""Plain scenes: separate, nearly unmodified clips, either unmixed or in a ride.

The augmentation of ordinary scenes makes the network robust, but blurs the difference between real sounds.
"""

from collections.abc import Mapping
from copy import replace

import numpy as np
from numpy.random import Generator

from detector.errors import InputError
from detector.offline.simulation import channel_effects, dsp
from detector.offline.simulation.dsp import FRAMES_PER_S, HOP
from detector.offline.training.scene import SampledSound, Scene, SceneBuilder
from detector.offline.training.scene_sampler import SCENE_DURATION_S, SceneSampler, sample_index

MAX_SOUND_DURATION_S = 3.5
LEAD_IN_RANGE_S = (0.4, 1.2)
PAUSE_RANGE_S = (0.5, 1.0)
LAST_START_FRAME = (SCENE_DURATION_S - 1) * FRAMES_PER_S
SNR_RANGE_DB = (2, 18)
UNMIXED_ATTENUATION_RANGE_DB = (12, 65)  # of the background

UNMIXED_PROBABILITY = 0.5
REVERB_PROBABILITY = 0.2  # given an unmixed scene
TRIMMED_PROBABILITY = 0.7  # given an unmixed scene: it starts with its first sound
MICROPHONE_PROBABILITY = 0.5
SPEED_CHANGE_PROBABILITY = 0.65


class PlainSceneSampler:
    """Mixes scenes from the pools of `sampler` that `weights` names."""

    def __init__(self, sampler: SceneSampler, weights: Mapping[str, float]) -> None:
        self._sampler, self.cache_key = sampler, (sampler.cache_key, weights)
        self._pool_cdf = sampler.compute_pool_cdf(weights.get(name, 0) for name in sampler.pool_names)
        if not self._pool_cdf[-1]:
            raise InputError("pooled.weights: the corpus has no clips for these pools; check their labels")

    def sample_scene(self, rng: Generator) -> Scene:
        is_unmixed = rng.random() < UNMIXED_PROBABILITY
        has_reverb = not is_unmixed or rng.random() < REVERB_PROBABILITY
        builder = SceneBuilder(
            rng,
            self._sampler.sample_background(rng, dsp.seconds_to_samples(SCENE_DURATION_S)),
            self._sampler.sample_impulse_response(rng) if has_reverb else None,
            dsp.db_to_gain(-rng.uniform(*UNMIXED_ATTENUATION_RANGE_DB)) if is_unmixed else 1.0,
        )
        is_trimmed = is_unmixed and rng.random() < TRIMMED_PROBABILITY
        start_frame = 0 if is_trimmed else int(rng.uniform(*LEAD_IN_RANGE_S) * FRAMES_PER_S)
        while start_frame < LAST_START_FRAME:
            start_frame += builder.add_sound(self._sample_sound(rng), start_frame, rng.uniform(*SNR_RANGE_DB))
            start_frame += int(rng.uniform(*PAUSE_RANGE_S) * FRAMES_PER_S)
        scene = builder.scene
        if rng.random() < MICROPHONE_PROBABILITY:
            return replace(scene, audio=channel_effects.simulate_microphone(rng, scene.audio, is_mild=not is_unmixed))
        return replace(scene, audio=dsp.normalise_peak(scene.audio))

    def _sample_sound(self, rng: Generator) -> SampledSound:
        pool_index = sample_index(rng, self._pool_cdf)
        pool = self._sampler.pools[pool_index]
        audio = dsp.crop_random(rng, self._sampler.sample_clip(rng, pool_index), MAX_SOUND_DURATION_S)
        speed = dsp.log_uniform(rng, *pool.speed) if rng.random() < SPEED_CHANGE_PROBABILITY else 1.0
        return SampledSound(pool, np.pad(dsp.change_speed(audio, speed), (0, 4 * HOP)), pool_index)
