"""The voice network's objective: batches of mixed scenes, with augmentation of their spectra."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from detector.core.features import FeatureSettings
from detector.core.types import FloatArray
from detector.offline.simulation import dsp
from detector.offline.training.audio_cache import AudioCache
from detector.offline.training.layers import StatefulNetwork, TensorDict
from detector.offline.training.plain_scenes import PlainSceneSampler
from detector.offline.training.recipe import Recipe
from detector.offline.training.scene_encoding import StepLabels, decode_scenes, encode_scene
from detector.offline.training.scene_sampler import SceneSampler
from detector.offline.training.trainer import Objective, create_carried_state
from detector.offline.training.voice_loss import compute_pooled_loss, compute_step_loss, offset_quiet_scenes

STATE_KEEP_RATE = 0.6  # carrying the LSTM state trains for an unbounded stream, and resetting it for a cold start


def load_scenes(
    sampler: SceneSampler | PlainSceneSampler, cache: AudioCache, features: FeatureSettings, count: int
) -> Sequence[FloatArray]:
    """Return `count` encoded scenes. Mixing one costs as much as training on it, so they are cached and reused."""
    return cache.get_or_generate("scenes", sampler.cache_key, count, partial(_generate_scenes, sampler, features))


def _generate_scenes(
    sampler: SceneSampler | PlainSceneSampler, features: FeatureSettings, rng: Generator
) -> Iterator[FloatArray]:
    while True:
        yield encode_scene(sampler.sample_scene(rng), features)


class VoiceObjective(Objective[StatefulNetwork]):
    """A batch is ordinary scenes, then plain scenes. The pooled head is trained only on the plain ones."""

    def __init__(self, recipe: Recipe, scenes: Sequence[FloatArray], plain_scenes: Sequence[FloatArray] = ()) -> None:
        self._settings, self._scenes, self._plain_scenes = recipe.voice, scenes, plain_scenes
        self._plain_count = recipe.pooled.scenes_per_step if recipe.pooled and plain_scenes else 0
        self._trust_by_pool = [*(pool.label_weight for pool in recipe.sounds.values()), 1.0]  # the last is NO_POOL

    def sample_batch(self, rng: Generator) -> TensorDict:
        sources = [self._scenes] * self._settings.scenes_per_step + [self._plain_scenes] * self._plain_count
        return {"scenes": torch.from_numpy(np.stack([dsp.choose_random(rng, scenes) for scenes in sources]))}

    def compute_loss(self, network: StatefulNetwork, batch: TensorDict, carry: TensorDict) -> tuple[Tensor, TensorDict]:
        log_mel, labels = decode_scenes(batch["scenes"])
        log_mel = _mask_bands(_shift_bands(log_mel, self._settings.band_shift), self._settings.mask_probability)
        logits, state = network(log_mel, create_carried_state(network, len(log_mel), carry, STATE_KEEP_RATE))
        return self.compute_logit_loss(logits, labels), {"memory": state["memory"].detach()}

    def compute_logit_loss(self, logits: Tensor, labels: StepLabels[Tensor]) -> Tensor:
        """Return the loss of `logits` (batch, steps, heads, kinds) against `labels`."""
        trust = torch.tensor(self._trust_by_pool)[labels.pool_index.long()]
        logits = offset_quiet_scenes(logits, labels)
        loss = compute_step_loss(logits[:, :, 0], labels, trust, self._settings.false_alarm_cost)
        if logits.shape[2] == 1:
            return loss
        rows = slice(-self._plain_count, None)  # every row, if none is plain
        return loss + compute_pooled_loss(logits[rows, :, 1], StepLabels(*(column[rows] for column in labels)))


def _shift_bands(log_mel: Tensor, standard_deviation: float) -> Tensor:
    """Shift each scene of `log_mel` by a random number of bands, which changes its pitch and formants."""
    band_count = log_mel.shape[2]
    shifts = (standard_deviation * torch.randn(len(log_mel), 1, 1)).round().long()
    return log_mel.take_along_dim((torch.arange(band_count) + shifts).clamp(0, band_count - 1), dim=2)


def _mask_bands(log_mel: Tensor, probability: float) -> Tensor:
    """Interpolate across a few bands of some scenes in `log_mel`, so that no prediction relies on one harmonic."""
    band_count, shape = log_mel.shape[2], (len(log_mel), 1, 1)
    width = torch.randint(3, band_count // 6 + 4, shape)
    low = (torch.rand(shape) * (band_count - width)).long()
    position = (torch.arange(band_count) - low) / width
    line = log_mel.take_along_dim(low, dim=2).lerp(log_mel.take_along_dim(low + width, dim=2), position)
    return torch.where((position > 0) & (position < 1) & (torch.rand(shape) < probability), line, log_mel)
