"""Scores the voice network on the corpus's held-out speakers and recordings."""

from copy import replace
from itertools import batched

import numpy as np
import torch
from torch.nn import functional

from detector.offline.training.audio_cache import AudioCache
from detector.offline.training.networks import combine_heads, compute_shout_log_odds
from detector.offline.training.onnx_graphs import StepGraph
from detector.offline.training.recipe import SHOUT_KINDS, Recipe
from detector.offline.training.scene_encoding import decode_scenes
from detector.offline.training.scene_sampler import SceneSampler
from detector.offline.training.voice_loss import (
    FALSE_ALARM_WINDOW_STEPS,
    find_peaks,
    get_shout_masks,
    smooth_log_odds,
)
from detector.offline.training.voice_objective import load_scenes

MAX_SCENE_COUNT = 800
BATCH_SIZE = 16


@torch.no_grad()
def validate_voice_network(graph: StepGraph, recipe: Recipe, cache: AudioCache) -> str:
    """Return a one-line report of recall and false positive rate on scenes of the unmodified clips in `cache`."""
    pools = {
        name: replace(pool, strain_probability=0, bend_octaves=0)
        for name, pool in recipe.sounds.items()
        if not pool.style and cache.corpus.select_clips(pool.labels, pool.sources)
    }
    if {pool.kind in SHOUT_KINDS for pool in pools.values()} != {True, False}:
        return "not validated: the held-out groups lack shouts or negative sounds"
    sampler = SceneSampler(recipe, cache, pools)
    scenes = load_scenes(sampler, cache, recipe.features, min(MAX_SCENE_COUNT, recipe.voice.steps + BATCH_SIZE))
    shouts, negatives = [], []
    for batch in batched(scenes, BATCH_SIZE, strict=False):
        log_mel, labels = decode_scenes(torch.from_numpy(np.stack(batch)))
        logits, _ = graph.voice(log_mel, graph.voice.create_state(len(log_mel)))
        log_odds = smooth_log_odds(combine_heads(compute_shout_log_odds(logits + graph.kind_bias)))
        masks = get_shout_masks(labels)
        shouts.append(find_peaks(log_odds, masks)[masks.any(2)])
        peaks = functional.max_pool1d(
            log_odds.masked_fill(labels.is_negative == 0, -torch.inf), FALSE_ALARM_WINDOW_STEPS
        )
        negatives.append(peaks[peaks.isfinite()])
    is_detected, is_false = (torch.cat(peaks).sigmoid() >= recipe.rule.threshold for peaks in (shouts, negatives))
    return (
        f"held-out recordings in mixed scenes: {is_detected.float().mean():.1%} of {len(is_detected)} shouts detected, "
        f"false positives in {is_false.float().mean():.1%} of {len(is_false)} negative windows"
    )
