"""Chooses the suppressor's templates from the steps of a line's recordings that score high without a shout."""

import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from tqdm import tqdm

from detector.core.features import FeatureSettings
from detector.core.types import FloatArray
from detector.offline.labels import Label
from detector.offline.simulation import dsp
from detector.offline.simulation.channel_effects import simulate_microphone
from detector.offline.training.fine_tuning import LineDataset
from detector.offline.training.networks import STEP_S, combine_heads, compute_shout_log_odds
from detector.offline.training.onnx_graphs import StepGraph
from detector.offline.training.recipe import Recipe
from detector.offline.training.scene_encoding import REVERB_STEPS, VOTE_STEPS, compute_log_mel
from detector.offline.training.scene_sampler import SceneSampler
from detector.offline.training.suppressor import (
    FULL_SIMILARITY,
    WINDOW_STEPS,
    MovingAverage,
    Suppressor,
    compute_suppression,
)

log = logging.getLogger(__name__)

WHITENING_SCENE_COUNT = 200
MIN_LOG_ODDS = 1.0  # a step that scores lower causes no alert
MAX_TEMPLATE_COUNT = 64  # added in one run
MAX_FALSE_STEP_COUNT = 6000  # the search for templates is quadratic in it
MIN_TOTAL_DURATION_S = 1800  # less audio is scored again through other microphones
MAX_PASS_COUNT = 3
MIN_AUDIO_DURATION_S = 0.1
PROTECTED_STEP_COUNT = 2 * VOTE_STEPS  # of each labelled shout must stay above the threshold


class Steps(NamedTuple):
    windows: Tensor  # (steps, inputs), as `MovingAverage` returns them
    log_odds: Tensor  # of a shout


@torch.no_grad()
def add_templates(graph: StepGraph, recipe: Recipe, line: LineDataset, sampler: SceneSampler) -> None:
    """Give `graph` templates of the false alerts in `line`. `sampler` provides shouts for a new suppressor."""
    rng = np.random.default_rng(recipe.seed)
    false_windows, shouts = _collect_steps(rng, graph, recipe.features, line)
    if len(false_windows) < VOTE_STEPS:
        log.info("the recordings cause no false alert, so the shout score is unchanged")
        return
    suppressor = graph.suppressor or _create_suppressor(rng, graph, recipe.features, sampler)
    guard = ShoutGuard(suppressor, shouts, math.log(recipe.rule.threshold / (1 - recipe.rule.threshold)))
    templates = list(_select_templates(suppressor.whiten_windows(false_windows), guard))
    log.info(
        "added %d templates of false alerts, and left out %d that would hide a labelled shout",
        *(len(templates), guard.rejected_count),
    )
    if templates:
        suppressor.templates = torch.cat([suppressor.templates, torch.stack(templates)])
        graph.suppressor = suppressor


class ShoutGuard:
    """Accepts a template only if each of `shouts` keeps enough steps at or above `min_log_odds`."""

    def __init__(self, suppressor: Suppressor, shouts: list[Steps], min_log_odds: float) -> None:
        self.rejected_count = 0
        self._vectors = [suppressor.whiten_windows(shout.windows) for shout in shouts]
        self._margins = [shout.log_odds - min_log_odds for shout in shouts]
        self._is_detected = [margin >= 0 for margin in self._margins]

    def try_template(self, template: Tensor) -> bool:
        """Return whether `template` is accepted, given those that were accepted before."""
        remaining = [
            is_detected & (compute_suppression(vectors @ template) <= margin)
            for vectors, margin, is_detected in zip(self._vectors, self._margins, self._is_detected, strict=True)
        ]
        pairs = zip(self._is_detected, remaining, strict=True)
        if any(after.sum() < before.sum().clamp(max=PROTECTED_STEP_COUNT) for before, after in pairs):
            self.rejected_count += 1
            return False
        self._is_detected = remaining
        return True


def _select_templates(vectors: Tensor, guard: ShoutGuard) -> Iterator[Tensor]:
    """Cover `vectors` greedily. A template averages only close neighbours, so that it matches no broad class."""
    is_neighbour = vectors @ vectors.T >= FULL_SIMILARITY
    is_uncovered, template_count = torch.ones(len(vectors), dtype=torch.bool), 0
    neighbour_counts = is_neighbour.sum(1)
    while template_count < MAX_TEMPLATE_COUNT and (neighbour_counts * is_uncovered).max() >= VOTE_STEPS:
        is_member = is_neighbour[(neighbour_counts * is_uncovered).argmax()] & is_uncovered
        template = torch.nn.functional.normalize(vectors[is_member].mean(0), dim=0)
        if guard.try_template(template):
            is_member |= is_uncovered & (vectors @ template >= FULL_SIMILARITY)
            template_count += 1
            yield template
        is_uncovered &= ~is_member
        neighbour_counts -= is_neighbour[is_member].sum(0)


def _create_suppressor(
    rng: Generator, graph: StepGraph, features: FeatureSettings, sampler: SceneSampler
) -> Suppressor:
    shout_windows = []
    for _ in tqdm(range(WHITENING_SCENE_COUNT), "scoring shouts", disable=None, leave=False):
        steps = _score_audio(graph, features, sampler.sample_scene(rng, quarrel_probability=1).audio)
        shout_windows.append(steps.windows[steps.log_odds >= steps.log_odds.median()])
    suppressor = Suppressor(0, shout_windows[0].shape[1])
    suppressor.fit_whitening(torch.cat(shout_windows))
    return suppressor


def _collect_steps(
    rng: Generator, graph: StepGraph, features: FeatureSettings, line: LineDataset
) -> tuple[Tensor, list[Steps]]:
    """Return a uniform sample of the windows that score high outside the shouts of `line`, and each shout's steps."""
    false_windows, priorities, shouts = torch.empty(0), torch.empty(0), []
    for audio, labels, is_original in _iterate_chunks(rng, line):
        steps = _score_audio(graph, features, audio)
        is_high = steps.log_odds >= MIN_LOG_ODDS
        is_false = is_high.clone()
        for label in (label for label in labels if label.is_shouting):
            span = label.get_step_slice(STEP_S)
            span = slice(max(span.start - WINDOW_STEPS, 0), span.stop + REVERB_STEPS)
            is_false[span] = False
            if is_original:
                shouts.append(Steps(*(column[span][is_high[span]] for column in steps)))
        priorities = torch.cat([priorities, torch.from_numpy(rng.random(int(is_false.sum()), np.float32))])
        priorities, indices = priorities.topk(min(len(priorities), MAX_FALSE_STEP_COUNT))
        false_windows = torch.cat([false_windows, steps.windows[is_false]])[indices]
    return false_windows, shouts


def _iterate_chunks(rng: Generator, line: LineDataset) -> Iterator[tuple[FloatArray, list[Label], bool]]:
    """Yield each chunk of `line` with its labels, and with whether it is unmodified."""
    duration_s = sum(map(len, line.chunks)) / dsp.RATE_HZ
    pass_count = min(math.ceil(MIN_TOTAL_DURATION_S / duration_s), MAX_PASS_COUNT)
    for chunk, labels in zip(tqdm(line.chunks, "scoring", disable=None, leave=False), line.labels, strict=True):
        if len(chunk) >= dsp.seconds_to_samples(MIN_AUDIO_DURATION_S):
            audio = chunk.astype(np.float32)
            yield audio, labels, True
            for _ in range(pass_count - 1):
                filtered = dsp.apply_filter(audio, dsp.sample_eq_db(rng, 1.5))
                yield simulate_microphone(rng, filtered, is_mild=True), labels, False


def _score_audio(graph: StepGraph, features: FeatureSettings, audio: FloatArray) -> Steps:
    """Score `audio` from a zero state. The log odds include the suppression of `graph`."""
    log_mel = torch.from_numpy(compute_log_mel(audio, features))[None]
    logits, _, activations, _ = graph.compute_logits(log_mel, iter(graph.create_state(1).values()))
    average = MovingAverage(activations.shape[2])
    windows, _ = average(activations, torch.zeros(1, *average.state_shape))
    return Steps(windows[0], combine_heads(compute_shout_log_odds(logits + graph.kind_bias))[0])
