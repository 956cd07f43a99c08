"""Episodes: dangerous and negative scenes of about 30 s, on which the severity network is trained."""

from dataclasses import dataclass
from itertools import islice

from numpy.random import Generator

from detector.offline.simulation import channel_effects, dsp
from detector.offline.simulation.dsp import FRAMES_PER_S, RATE_HZ
from detector.offline.training.recipe import NEGATIVE_KINDS, SHOUT_KINDS, Pool
from detector.offline.training.scene import Scene, SceneBuilder
from detector.offline.training.scene_sampler import SceneSampler

EPISODE_DURATION_S = 32
MAX_FIRST_SHOUT_S = 18
MAX_ATTEMPT_COUNT = 200  # a recipe may have no shout of the requested duration

CONTINUOUS_SOURCE_PROBABILITY = 0.85  # otherwise, a sequence of sounds of every negative kind
SECOND_SOURCE_PROBABILITY = 0.25
INTERFERENCE_PROBABILITY = 0.5  # that an episode with shouts also has negative sounds
INTERFERENCE_SNR_OFFSET_DB = 6
IMMEDIATE_START_PROBABILITY = 0.15  # that a source, or the first shout, starts at frame 0


@dataclass(frozen=True)
class EpisodeTemplate:
    """The shouts of one type of episode. Each pair is a (minimum, maximum) range."""

    probability: float
    is_dangerous: bool
    kinds: tuple[str, ...] = SHOUT_KINDS
    shout_count: tuple[int, int] = (1, 1)
    duration_s: tuple[float, float] = (0.0, 10.0)
    pause_s: tuple[float, float] = (0.1, 2.0)
    snr_db: tuple[float, float] = (5, 22)
    is_panic: bool = False  # each sound is a group of voices


NEGATIVE_TEMPLATE = "harmless"
TEMPLATES = {
    NEGATIVE_TEMPLATE: EpisodeTemplate(0.5, is_dangerous=False, shout_count=(0, 0)),
    "one shout": EpisodeTemplate(0.05, is_dangerous=False, kinds=("shout",), duration_s=(0, 2)),
    "one yelp": EpisodeTemplate(0.02, is_dangerous=False, kinds=("scream",), duration_s=(0, 0.6)),
    "long scream": EpisodeTemplate(0.12, is_dangerous=True, kinds=("scream",), duration_s=(1.1, 10), snr_db=(9, 26)),
    "attack": EpisodeTemplate(0.09, is_dangerous=True, kinds=("scream",), shout_count=(2, 5), pause_s=(0.2, 2.5)),
    "quarrel": EpisodeTemplate(0.09, is_dangerous=True, shout_count=(4, 8), snr_db=(4, 20)),
    "shouting": EpisodeTemplate(0.06, is_dangerous=True, kinds=("shout",), shout_count=(4, 9), snr_db=(1, 18)),
    "panic": EpisodeTemplate(0.07, is_dangerous=True, shout_count=(1, 3), pause_s=(-0.6, 0), is_panic=True),
}


def sample_episode(rng: Generator, sampler: SceneSampler, template: EpisodeTemplate) -> Scene:
    builder = sampler.start_scene(rng, EPISODE_DURATION_S)
    has_shouts = template.shout_count[1] > 0
    if not has_shouts or rng.random() < INTERFERENCE_PROBABILITY:
        _add_negatives(builder, sampler, attenuation_db=5 if has_shouts else 0)
        builder.merge_into_background()
    if has_shouts:
        _add_shouts(builder, sampler, template)
    return Scene(channel_effects.simulate_microphone(rng, builder.scene.audio), builder.scene.events)


def _sample_start_frame(rng: Generator, max_start_s: float) -> int:
    return 0 if rng.random() < IMMEDIATE_START_PROBABILITY else int(rng.uniform(0, max_start_s) * FRAMES_PER_S)


def _add_negatives(builder: SceneBuilder, sampler: SceneSampler, attenuation_db: float) -> None:
    rng = builder.rng
    is_continuous = rng.random() < CONTINUOUS_SOURCE_PROBABILITY
    if is_continuous and sampler.add_continuous_source(builder, _sample_start_frame(rng, 8), attenuation_db):
        if rng.random() < SECOND_SOURCE_PROBABILITY:
            sampler.add_continuous_source(builder, _sample_start_frame(rng, 15), attenuation_db + 5)
    else:
        sampler.add_sequence(builder, NEGATIVE_KINDS, dsp.log_uniform(rng, 0.5, 6), _sample_start_frame(rng, 4))


def _add_shouts(builder: SceneBuilder, sampler: SceneSampler, template: EpisodeTemplate) -> None:
    rng = builder.rng
    (min_duration_s, max_duration_s), (min_count, max_count) = template.duration_s, template.shout_count

    def get_weight(pool: Pool) -> float:
        return pool.weight * (pool.kind in template.kinds and bool(pool.arrangement) == template.is_panic)

    candidates = islice(sampler.sample_sounds(rng, get_weight), MAX_ATTEMPT_COUNT)
    shouts = (shout for shout in candidates if min_duration_s <= len(shout.audio) / RATE_HZ <= max_duration_s)
    # Earlier events have been merged into the background, which raises the level that the SNR refers to.
    snr_db = rng.uniform(*template.snr_db) - INTERFERENCE_SNR_OFFSET_DB * bool(builder.scene.events)
    start_frame = _sample_start_frame(rng, MAX_FIRST_SHOUT_S)
    for shout in islice(shouts, int(rng.integers(min_count, max_count + 1))):
        if builder.can_add_at(start_frame):
            start_frame += builder.add_sound(shout, start_frame, snr_db + rng.normal(0, 2.5))
            start_frame += int(rng.uniform(*template.pause_s) * FRAMES_PER_S)
