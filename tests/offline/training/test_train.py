import copy
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from detector.core.features import MfccFramer
from detector.core.types import PHASES
from detector.errors import InputError
from detector.model import CONTEXT_GRAPH_KEY, FORMAT_KEY, Model, get_shipped_path
from detector.offline.corpus import Clip, Corpus
from detector.offline.training import export, jobs, trainer
from detector.offline.training.ragged_array import RaggedArrayFile
from detector.offline.training.recipe import Recipe
from detector.offline.training.voice_objective import VoiceObjective
from detector.settings import parser
from tests.support import audio
from tests.support.corpus import write_corpus
from tests.support.machine import require_corpus as real_corpus

SHIPPED = get_shipped_path("shout-detector.onnx")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture
def train(run_cli, corpus, tmp_path):
    def run(name, *arguments, worker_options=("--workers", 0)):
        recipe = ("--recipe", corpus / "recipe.yaml")
        return run_cli("train", "--corpus", corpus, *recipe, "--output", tmp_path / name, *worker_options, *arguments)

    return run


def test_trained_model_scores_scream_above_background(train, run_cli, tmp_path, write_wav):
    result = train("tiny.onnx")
    assert result.status == 0
    assert "held-out" in result.log
    ride = audio.mix_at_times(audio.make_ride(6, seed=50), audio.make_scream(50), 3, snr_db=20)
    assert run_cli("scan", "--model", tmp_path / "tiny.onnx", write_wav(ride)).status == 0
    stream = Model(tmp_path / "tiny.onnx").create_stream()
    scores = stream.compute_scores(MfccFramer(stream.features).push(ride)[None, :580]).voice[0, :, 0]
    assert scores[78:98].mean() > 3 * scores[25:70].mean()


def test_pool_of_retired_style_is_skipped(train, corpus, tmp_path):
    pool = "  drones: {kind: machine, weight: 9, lasting_weight: 9, labels: scream, style: drone}\n"
    (tmp_path / "recipe.yaml").write_text((corpus / "recipe.yaml").read_text() + pool)
    result = train("tiny.onnx", "--recipe", tmp_path / "recipe.yaml", "--steps", 2)
    assert result.status == 0
    assert "['drones'] are skipped" in result.log


def test_resumed_training_writes_identical_model(train, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "STEPS_PER_ROUND", 3)
    assert train("uninterrupted.onnx", "--steps", 6).status == 0
    losses, compute_logit_loss = [], VoiceObjective.compute_logit_loss

    def interrupt_fourth_step(*arguments):
        losses.append(compute_logit_loss(*arguments))
        if len(losses) == 4:
            raise KeyboardInterrupt
        return losses[-1]

    monkeypatch.setattr(VoiceObjective, "compute_logit_loss", interrupt_fourth_step)
    assert train("resumed.onnx", "--steps", 6).status == 130
    assert train("resumed.onnx", "--steps", 6).status == 0
    assert len(losses) == 7
    assert (tmp_path / "resumed.onnx").read_bytes() == (tmp_path / "uninterrupted.onnx").read_bytes()


def test_upgrade_reuses_no_checkpoint_or_audio(train, tmp_path, monkeypatch):
    assert train("tiny.onnx", "--steps", 2).status == 0
    cached_paths = [*tmp_path.rglob("*.pt"), *tmp_path.rglob("*.npz")]
    assert {path.suffix for path in cached_paths} == {".pt", ".npz"}
    for path in cached_paths:
        path.write_bytes(b"unreadable")
    monkeypatch.setattr(jobs, "version", lambda _: "99.0.0")
    assert train("tiny.onnx", "--steps", 2).status == 0


@pytest.mark.parametrize("worker_options", [(), ("--workers", 2)])
def test_worker_count_does_not_change_model(train, tmp_path, worker_options):
    assert train("workers.onnx", "--steps", 4, worker_options=worker_options).status == 0
    assert train("main.onnx", "--steps", 4).status == 0
    assert (tmp_path / "workers.onnx").read_bytes() == (tmp_path / "main.onnx").read_bytes()


def test_pickled_array_file_maps_data_without_copying(tmp_path):
    path = tmp_path / "audio.f16"
    RaggedArrayFile.write(path, [np.zeros(100_000), np.zeros(3)])
    payload = pickle.dumps(RaggedArrayFile(path))
    assert len(payload) < 1000
    arrays = pickle.loads(payload)
    np.memmap(path, np.float16, "r+")[-3:] = 1
    assert arrays[1].tolist() == [1, 1, 1]


def test_stepwise_onnx_scores_match_pytorch_sequence_scores():
    graphs, recipe = export.restore_detector(SHIPPED)
    mfcc = MfccFramer(recipe.features).push(audio.mix_at_times(audio.make_ride(21), audio.make_scream(), 3, 12))[:2000]
    with torch.no_grad():
        voice, _, summary, *_ = graphs.step(torch.from_numpy(mfcc)[None], *graphs.step.create_state(1).values())
        context, *_ = graphs.context(summary, *graphs.context.create_state(1).values())
    stream = audio.load_shipped_model().create_stream()
    stepwise = np.concatenate([np.dstack(stream.compute_scores(step[None]))[0] for step in np.split(mfcc, 500)])
    assert stepwise[:, 0].max() > 0.8
    np.testing.assert_allclose(stepwise[:, :3], voice[0], atol=1e-4)
    np.testing.assert_allclose(np.delete(stepwise[4::5, 3:], len(PHASES), axis=1), context[0], atol=1e-4)


def test_shipped_model_embeds_shipped_recipe():
    assert export.restore_detector(SHIPPED)[1] == parser.parse_document(
        Recipe, parser.read_yaml(get_shipped_path("recipe.yaml"))
    )


@pytest.mark.parametrize("network_name", ["voice", "environment", "severity"])
def test_export_rejects_graph_that_differs_from_network(tmp_path, monkeypatch, network_name):
    graphs, recipe = export.restore_detector(SHIPPED)
    trace_graph = export._trace_graph

    def trace_modified_graph(graph, *arguments):
        modified = copy.deepcopy(graph)
        if hasattr(modified, network_name):
            getattr(modified, network_name).memory.logits.bias.data[0] += 0.5
        return trace_graph(modified, *arguments)

    monkeypatch.setattr(export, "_trace_graph", trace_modified_graph)
    (tmp_path / "model.onnx").write_text("the old model")
    with pytest.raises(export.ExportError):
        export.export_detector(graphs, recipe, tmp_path / "model.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the old model"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (FORMAT_KEY, "other", "not a shout-detector model"),
        ("2", "3", "upgrade"),
        (CONTEXT_GRAPH_KEY, "other", "does not work"),
        ('"coefficients": 64', '"coefficients": 13', "does not work"),
        ('"speech"', '"talk"', "classes"),
    ],
)
def test_model_with_invalid_metadata_is_rejected(tmp_path, old, new, cause):
    graph = onnx.load(SHIPPED)
    for entry in graph.metadata_props:
        entry.key, entry.value = entry.key.replace(old, new), entry.value.replace(old, new)
    onnx.save(graph, tmp_path / "model.onnx")
    with pytest.raises(InputError, match=cause):
        Model(tmp_path / "model.onnx")


def test_start_from_changes_trained_model(train, tmp_path):
    assert train("first.onnx", "--steps", 2).status == 0
    assert train("second.onnx", "--steps", 2, "--start-from", tmp_path / "first.onnx").status == 0
    assert (tmp_path / "first.onnx").read_bytes() != (tmp_path / "second.onnx").read_bytes()


def test_start_from_rejects_different_layer_sizes(train):
    assert "layer sizes differ" in train("tiny.onnx", "--start-from", "shipped").errors[0]


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("rule", {"threshold": "90"}, "rule.threshold: 90.* is out of range"),
        ("rule", {"hold_s": "-4"}, "rule.hold_s: -4.* is out of range"),
        ("rule", {"alarm_threshold": ""}, "require each other"),
        ("features", {"sample_rate_hz": "48000"}, "keep sample_rate_hz 16000"),
        ("features", {"mel_bands": "70"}, "multiple of 8"),
        ("sounds", {"x": {"kind": "crowd", "weight": "1", "arrangement": "cheer", "voices": "y"}}, "no pool 'y'"),
        ("sounds", {"x": {"kind": "baby", "weight": "1", "labels": "baby", "speed": ["2", "1"]}}, "speed .* reversed"),
    ],
)
def test_invalid_recipe_is_rejected_with_cause(section, change, cause):
    recipe = parser.read_yaml(get_shipped_path("recipe.yaml"))
    recipe[section] = recipe.get(section, {}) | change
    with pytest.raises(InputError, match=cause):
        parser.parse_document(Recipe, recipe)


def test_corpus_split_keeps_speakers_disjoint():
    parts = Corpus.open(real_corpus("train")).split_by_group(0.2)
    training, validation = (
        {clip.group for clip in part.select_clips(["speech"], ["speechocean762"])} for part in parts
    )
    assert len(validation) > 15
    assert not training & validation


def test_label_with_few_groups_is_not_split():
    clips = [Clip("", "ride", "", group=str(index)) for index in range(5)]
    assert Corpus(Path(), clips).split_by_group(0.5)[0].clips == clips
