"""The severity network's objective: a high danger score early in a dangerous episode, and in no other episode."""

import hashlib
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import batched

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from detector.core.features import FeatureSettings
from detector.core.types import AMID_CLASSES, FloatArray
from detector.offline.simulation import dsp
from detector.offline.training.audio_cache import AudioCache
from detector.offline.training.episodes import NEGATIVE_TEMPLATE, TEMPLATES, EpisodeTemplate, sample_episode
from detector.offline.training.layers import StatefulNetwork, TensorDict
from detector.offline.training.networks import FRAMES_PER_STEP, STEP_S, SeverityNetwork, VoiceNetwork
from detector.offline.training.recipe import KINDS, NEGATIVE_KINDS, SHOUT_KINDS, Recipe, SeverityRecipe
from detector.offline.training.scene_encoding import compute_step_features, unpack_log_mel
from detector.offline.training.scene_sampler import SceneSampler
from detector.offline.training.trainer import Objective, create_carried_state, select_device
from detector.offline.training.voice_loss import MASKED_LOG_ODDS, compute_gce_loss

AMID_KINDS = tuple({"singing": "song"}.get(name, name) for name in AMID_CLASSES)

# An episode has one row for each step: the voice network's logits, the level, the shout label, and the AMID_KINDS.
AMID_COLUMN = -len(AMID_KINDS)
SHOUT_COLUMN = AMID_COLUMN - 1
LEVEL_COLUMN = SHOUT_COLUMN - 1
SCORING_BATCH_SIZE = 8
ISOLATED_SHOUT, DANGEROUS_SHOUT = 1, 2

SEQUENCE_DURATION_S = 48
SAME_SOURCE_PROBABILITY = 0.4  # the lead-in repeats the negative episode, which simulates a longer source
NO_LEAD_IN_PROBABILITY = 0.3
TRIMMED_PROBABILITY = 0.1  # given no lead-in: the sequence starts with its first shout, as a trimmed recording does
SPLICE_PROBABILITY = 0.6  # shouts are moved into a negative episode, so that no negative sound predicts safety
LEVEL_SCALE_RANGE = (0.5, 1.2)

DELAY_RANGE_S = (1.2, 10.0)  # after the first shout; each tick in this range is penalised until an alarm
HOLD_S = 3.0  # the danger score should stay high for this long after a shout
RELEASE_S = 12.0  # and be low after this long
FALSE_ALARM_WINDOW_S = 12.0
ISOLATED_SHOUT_COST = 0.15  # relative to a false alarm
HOLD_WEIGHT = 0.1
AMID_WEIGHT = 0.5
AMID_WINDOW_S = 10.0
MIN_AMID_DURATION_S = 2.0

# The voice network is more confident on its training shouts than on unseen ones. These log odds simulate the gap.
UNSEEN_SHOUT_SHIFT = -2.0
LOG_ODDS_NOISE = 0.8


class SeverityObjective(Objective[StatefulNetwork]):
    def __init__(
        self, sampler: SceneSampler, cache: AudioCache, voice: VoiceNetwork, recipe: Recipe, settings: SeverityRecipe
    ) -> None:
        self._settings = settings
        self._bias = np.array(recipe.get_bias_matrix(NEGATIVE_KINDS))
        self._steps_per_tick, self._tick_s = recipe.steps_per_tick, recipe.steps_per_tick * STEP_S
        self._step_count = self._count_ticks(SEQUENCE_DURATION_S) * recipe.steps_per_tick
        voice_hash = hashlib.sha256(b"".join(weight.detach().cpu().numpy().tobytes() for weight in voice.parameters()))
        self._episodes = {}
        for name, template in TEMPLATES.items():
            key, count = (template, sampler.cache_key), cache.scale_count(settings.episodes * template.probability)
            episodes = cache.get_or_generate(
                name, key, count, partial(_generate_episodes, sampler, template, recipe.features)
            )
            scored = _score_episodes(episodes, voice)
            self._episodes[name] = cache.get_or_write("scoring", (key, voice_hash.hexdigest()), count, scored)

    def sample_batch(self, rng: Generator) -> TensorDict:
        rows = torch.from_numpy(np.stack([self._sample_sequence(rng) for _ in range(self._settings.episodes_per_step)]))
        labels_by_tick = rows[..., SHOUT_COLUMN:].unflatten(1, (-1, self._steps_per_tick))
        return {
            "kind_logits": rows[..., :LEVEL_COLUMN].unflatten(2, self._bias.shape),
            "level": rows[..., LEVEL_COLUMN:SHOUT_COLUMN],
            "shout": labels_by_tick[..., 0].amax(2),
            "amid": labels_by_tick[..., 1:].mean(2),
        }

    def _sample_sequence(self, rng: Generator) -> FloatArray:
        """Return the rows of an episode between two negative ones, at a random offset, with noise added."""
        name = rng.choice(list(TEMPLATES), p=[template.probability for template in TEMPLATES.values()])
        episode, negatives = dsp.choose_random(rng, self._episodes[name]), self._episodes[NEGATIVE_TEMPLATE]
        negative = episode if name == NEGATIVE_TEMPLATE else dsp.choose_random(rng, negatives)
        if name != NEGATIVE_TEMPLATE and rng.random() < SPLICE_PROBABILITY:
            episode = _splice_shouts(rng, episode, negative)
        lead_in = negative if rng.random() < SAME_SOURCE_PROBABILITY else dsp.choose_random(rng, negatives)
        offset = 0 if rng.random() < NO_LEAD_IN_PROBABILITY else int(rng.integers(self._step_count - len(episode) + 1))
        if offset == 0 and rng.random() < TRIMMED_PROBABILITY:
            episode = np.roll(episode, -np.argmax(episode[:, SHOUT_COLUMN] > 0), axis=0)
        parts = [lead_in[len(lead_in) - offset :], episode, dsp.choose_random(rng, negatives)]
        rows = np.concatenate(parts)[: self._step_count].astype(np.float32)

        is_shout = np.convolve(rows[:, SHOUT_COLUMN], np.ones(8))[: len(rows)] > 0
        shift = is_shout * UNSEEN_SHOUT_SHIFT * rng.uniform(-0.3, 1)
        shift += LOG_ODDS_NOISE * dsp.smooth_noise(rng, len(rows), 25)
        offsets = shift[:, None, None] * np.isin(KINDS, SHOUT_KINDS) + rng.normal(self._bias, LOG_ODDS_NOISE / 2)
        rows[:, :LEVEL_COLUMN] += offsets.reshape(len(rows), -1)
        rows[:, LEVEL_COLUMN] *= rng.uniform(*LEVEL_SCALE_RANGE)
        return rows

    def compute_loss(self, network: StatefulNetwork, batch: TensorDict, carry: TensorDict) -> tuple[Tensor, TensorDict]:
        shout, batch_size = batch["shout"], len(batch["shout"])
        # Carrying the LSTM state between batches trains the network for an unbounded stream.
        state = create_carried_state(network, batch_size, carry, 0.5)
        logits, state = network(batch["kind_logits"], batch["level"], state)
        danger = logits[..., 0]
        loss = (self._compute_delay_loss(danger, shout) + self._compute_false_alarm_loss(danger, shout)) / batch_size
        loss = loss + AMID_WEIGHT * self._compute_amid_loss(logits[..., 1:], batch["amid"])
        return loss, {"memory": state["memory"].detach()}

    def _compute_delay_loss(self, danger: Tensor, shout: Tensor) -> Tensor:
        is_dangerous = shout == DANGEROUS_SHOUT
        elapsed_ticks = (is_dangerous.cumsum(1) > 0).cumsum(1)
        running_max = danger.masked_fill(elapsed_ticks == 0, MASKED_LOG_ODDS).cummax(1).values
        min_ticks, max_ticks = map(self._count_ticks, DELAY_RANGE_S)
        is_penalised = (elapsed_ticks > min_ticks) & (elapsed_ticks <= max_ticks)
        should_hold = (elapsed_ticks > max_ticks // 2) & (self._sum_window_s(is_dangerous, HOLD_S) > 0)
        delay_loss = compute_gce_loss(running_max[is_penalised]).sum()
        return (delay_loss + HOLD_WEIGHT * compute_gce_loss(danger[should_hold]).sum()) / (max_ticks - min_ticks)

    def _compute_false_alarm_loss(self, danger: Tensor, shout: Tensor) -> Tensor:
        def compute_peak_loss(mask: Tensor) -> Tensor:
            masked = danger.masked_fill(~mask, MASKED_LOG_ODDS)
            return functional.softplus(functional.max_pool1d(masked, self._count_ticks(FALSE_ALARM_WINDOW_S))).sum()

        idle_loss = compute_peak_loss(self._sum_window_s(shout > 0, RELEASE_S) == 0)
        isolated_loss = compute_peak_loss(self._sum_window_s(shout == ISOLATED_SHOUT, RELEASE_S) > 0)
        return self._settings.false_alarm_cost * (idle_loss + ISOLATED_SHOUT_COST * isolated_loss)

    def _compute_amid_loss(self, logits: Tensor, activity: Tensor) -> Tensor:
        activity = activity.transpose(1, 2).flatten(0, 1)
        is_present = self._sum_window_s(activity, AMID_WINDOW_S) >= MIN_AMID_DURATION_S
        is_absent = self._sum_window_s(activity, 2 * AMID_WINDOW_S) == 0
        logits, weight = logits.transpose(1, 2).flatten(0, 1), (is_present | is_absent).float()
        return functional.binary_cross_entropy_with_logits(logits, is_present.float(), weight) * len(AMID_CLASSES)

    def _count_ticks(self, duration_s: float) -> int:
        return round(duration_s / self._tick_s)

    def _sum_window_s(self, activity: Tensor, window_s: float) -> Tensor:
        """Return, for each tick, the seconds of `activity` (0 to 1 for each tick) in the preceding `window_s`."""
        tick_count = self._count_ticks(window_s)
        return functional.avg_pool1d(functional.pad(activity.float(), (tick_count - 1, 0)), tick_count, 1) * window_s


def _splice_shouts(rng: Generator, source: FloatArray, negative: FloatArray) -> FloatArray:
    """Copy the shout rows of `source` into a copy of `negative`, at a random offset so that time predicts nothing."""
    shout_steps = np.flatnonzero(source[:, SHOUT_COLUMN])
    if len(shout_steps):
        source = np.roll(source, rng.integers(-shout_steps[0], len(source) - shout_steps[-1]), axis=0)
    is_shout = source[:, SHOUT_COLUMN] > 0
    rows = negative.copy()
    rows[is_shout, :AMID_COLUMN] = source[is_shout, :AMID_COLUMN]
    shout_level = source[is_shout, LEVEL_COLUMN] * rng.random()
    negative_level = negative[is_shout, LEVEL_COLUMN]
    rows[is_shout, LEVEL_COLUMN] = np.maximum(negative_level, shout_level)
    return rows


def _generate_episodes(
    sampler: SceneSampler, template: EpisodeTemplate, features: FeatureSettings, rng: Generator
) -> Iterator[FloatArray]:
    """Yield episodes with one row for each step: its features, then the columns from SHOUT_COLUMN on."""
    while True:
        scene = sample_episode(rng, sampler, template)
        rows = np.pad(compute_step_features(scene.audio, features), ((0, 0), (0, -SHOUT_COLUMN)))
        for event in scene.events:
            if event.kind in SHOUT_KINDS:
                steps = slice(max(event.start_frame, 0) // FRAMES_PER_STEP, event.stop_frame // FRAMES_PER_STEP + 1)
                rows[steps, SHOUT_COLUMN] = DANGEROUS_SHOUT if template.is_dangerous else ISOLATED_SHOUT
            elif event.kind in AMID_KINDS:
                is_audible = event.is_audible[: len(rows) * FRAMES_PER_STEP : FRAMES_PER_STEP]
                rows[is_audible, AMID_COLUMN + AMID_KINDS.index(event.kind)] = 1
        yield rows


@torch.no_grad()
def _score_episodes(episodes: Sequence[FloatArray], voice: VoiceNetwork) -> Iterator[FloatArray]:
    """Yield each of `episodes` with its features replaced by the logits of `voice` and the relative level."""
    device = select_device()
    network = deepcopy(voice).to(device)
    for batch in batched(episodes, SCORING_BATCH_SIZE, strict=False):
        rows = torch.from_numpy(np.stack(batch)).to(device).float()
        with device:
            log_mel = unpack_log_mel(rows[..., :SHOUT_COLUMN])
            logits, spectra, _, _ = network.compute_output(log_mel, network.create_state(len(rows)))
        level = SeverityNetwork.compute_level(spectra)
        columns = [logits.flatten(2), level - level.quantile(0.3, dim=1, keepdim=True), rows[..., SHOUT_COLUMN:]]
        yield from torch.cat(columns, dim=2).cpu().numpy()
