"""The voice network's heads, labels and loss."""

from copy import replace

import numpy as np
import pytest
import torch

from detector.core.features import FeatureSettings, MfccFramer
from detector.errors import InputError
from detector.offline.corpus import Corpus
from detector.offline.training.audio_cache import AudioCache
from detector.offline.training.episodes import TEMPLATES, sample_episode
from detector.offline.training.networks import POOLED_WINDOW_STEPS, combine_heads
from detector.offline.training.onnx_graphs import StepGraph
from detector.offline.training.plain_scenes import PlainSceneSampler
from detector.offline.training.recipe import KINDS, Recipe
from detector.offline.training.scene import Scene, SoundEvent
from detector.offline.training.scene_encoding import ONSET_STEPS, VOTE_STEPS, decode_scenes, encode_scene
from detector.offline.training.scene_sampler import SceneSampler
from detector.offline.training.voice_loss import compute_pooled_loss, compute_step_loss
from detector.settings import parser
from tests.support import audio
from tests.support.corpus import write_corpus

STEP_COUNT = 160
SCREAM_STEPS = slice(50, 76)


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="module")
def recipe(corpus_directory):
    return parser.parse_document(Recipe, parser.read_yaml(corpus_directory / "recipe.yaml"))


@pytest.fixture(scope="module")
def cache(corpus_directory):
    return AudioCache(Corpus.open(corpus_directory), corpus_directory / "cache", 0)


@pytest.fixture(scope="module")
def labels():
    """The labels of a scene with talk from 1 to 2.4 s, and a scream from 2 to 3 s."""
    frames = np.arange(STEP_COUNT * 4)
    events = [
        SoundEvent(kind, start, stop, ((frames >= start) & (frames < stop)).astype(np.float32))
        for kind, start, stop in (("scream", 200, 300), ("speech", 100, 240))
    ]
    rows = encode_scene(Scene(audio.make_ride(6.4), events), FeatureSettings())
    return decode_scenes(torch.from_numpy(rows)[None])[1]


def score_shouts(recipe, **biases):
    """Return the shout score of an untrained graph, which has the same weights at each call."""
    torch.manual_seed(0)
    graph = StepGraph(replace(recipe, **biases)).eval()
    mfcc = torch.from_numpy(MfccFramer(recipe.features).push(audio.make_ride(2))[None, :160])
    with torch.no_grad():
        return graph(mfcc, *graph.create_state(1).values())[0][0, :, 0]


def compute_loss(labels, head, steps, trust=1.0):
    """Return the loss if `head` predicts a scream at `steps`, and the background elsewhere."""
    logits = torch.zeros(1, STEP_COUNT, len(KINDS))
    logits[..., KINDS.index("background")] = 8
    logits[0, steps, KINDS.index("scream")] = 16
    if head == "pooled":
        return compute_pooled_loss(logits, labels)
    return compute_step_loss(logits, labels, torch.full((1, STEP_COUNT), trust), 1.0)


def test_shout_label_overwrites_overlapping_speech(labels):
    assert labels.kind[0, 40] == KINDS.index("speech")
    assert labels.kind[0, 55] == KINDS.index("scream")


def test_shout_span_includes_vote_delay(labels):
    assert labels.shout_number[0].nonzero().flatten().tolist() == list(range(50, SCREAM_STEPS.stop + VOTE_STEPS))


def test_onset_covers_first_steps_of_shout(labels):
    assert labels.is_onset[0].nonzero().flatten().tolist() == list(range(50, 50 + ONSET_STEPS))


@pytest.mark.parametrize("head", ["step", "pooled"])
def test_detection_lowers_loss(labels, head):
    assert compute_loss(labels, head, slice(58, 76)) < compute_loss(labels, head, slice(0))


@pytest.mark.parametrize("head", ["step", "pooled"])
def test_false_alarm_raises_loss(labels, head):
    assert compute_loss(labels, head, slice(130, 150)) > compute_loss(labels, head, slice(0)) + 0.5


def test_early_detection_has_lower_loss_than_late(labels):
    assert compute_loss(labels, "step", slice(53, 59)) < compute_loss(labels, "step", slice(68, 74)) - 0.5


def test_pooled_head_may_respond_within_its_window(labels):
    steps = slice(SCREAM_STEPS.stop + 13, SCREAM_STEPS.stop + 10 + POOLED_WINDOW_STEPS)
    assert compute_loss(labels, "pooled", steps) == pytest.approx(compute_loss(labels, "pooled", slice(0)))
    assert compute_loss(labels, "step", steps) > compute_loss(labels, "step", slice(0)) + 1


def test_scream_labels_only_its_loudest_windows(labels):
    is_labelled = (labels.window_kind[0] == KINDS.index("scream")) & (labels.window_weight[0] > 0)
    assert is_labelled.nonzero().flatten().tolist() == list(range(55, 79))
    assert labels.window_weight[0, is_labelled].sum() == pytest.approx(1, abs=0.03)


def test_zero_trust_removes_loss(labels):
    assert compute_loss(labels, "step", slice(130, 136), trust=0.0) == 0


@pytest.mark.parametrize("kind", ["scream", "shout"])
def test_bias_of_each_kind_raises_shout_score(recipe, kind):
    suppressed = {"scream": -10.0, "shout": -10.0}
    assert score_shouts(recipe, bias=suppressed, pooled_bias=suppressed).max() < 0.01
    assert score_shouts(recipe, bias=suppressed | {kind: 10.0}, pooled_bias=suppressed).min() > 0.9


def test_pooled_bias_raises_shout_score(recipe):
    assert (score_shouts(recipe, pooled_bias={"scream": 8.0}) > score_shouts(recipe) + 0.2).all()


@pytest.mark.parametrize(("log_odds", "expected"), [([4, -6], 4), ([2, 4], 3), ([-6, 5], 3), ([-2], -2)])
def test_pooled_head_only_raises_log_odds(log_odds, expected):
    assert combine_heads(torch.tensor([[log_odds]]).float()) == expected


def test_plain_scenes_use_only_weighted_pools(recipe, cache):
    sampler, rng = PlainSceneSampler(SceneSampler(recipe, cache), recipe.pooled.weights), np.random.default_rng(0)
    names = {list(recipe.sounds)[event.pool_index] for _ in range(10) for event in sampler.sample_scene(rng).events}
    assert names == {"screams", "talk"}


def test_plain_scenes_without_clips_are_refused(recipe, cache):
    with pytest.raises(InputError, match="the corpus has no clips"):
        PlainSceneSampler(SceneSampler(recipe, cache), {"talk": 0})


def test_weight_of_unknown_pool_is_refused(recipe):
    with pytest.raises(ValueError, match="no pool 'yells'"):
        replace(recipe, pooled=replace(recipe.pooled, weights={"yells": 1}))


@pytest.mark.parametrize(("name", "pool_name"), [("panic", "panic"), ("attack", "screams")])
def test_episode_uses_only_pools_of_its_template(recipe, cache, name, pool_name):
    sampler, rng = SceneSampler(recipe, cache), np.random.default_rng(0)
    events = [event for _ in range(3) for event in sample_episode(rng, sampler, TEMPLATES[name]).events]
    assert {list(recipe.sounds)[event.pool_index] for event in events if event.kind == "scream"} == {pool_name}


def test_changed_trust_reuses_cached_scenes(recipe, cache):
    def get_cache_key(**changes):
        sounds = recipe.sounds | {"talk": replace(recipe.sounds["talk"], **changes)}
        return SceneSampler(replace(recipe, sounds=sounds), cache).cache_key

    assert get_cache_key(label_weight=0.5) == get_cache_key()
    assert get_cache_key(weight=5.0) != get_cache_key()
