"""Compatibility with the models and recipes of earlier releases."""

import base64
import json
from typing import get_args

import msgspec
import numpy as np
import onnx
import pytest
import yaml

from detector.model import CONTEXT_GRAPH_KEY, Model, get_shipped_path
from detector.offline.simulation import noise_events, voice_groups, voice_styles
from detector.offline.training import export
from detector.offline.training.onnx_graphs import DetectorGraphs
from detector.offline.training.recipe import RETIRED_STYLES, Arrangement, Recipe, Style, Synthesiser
from detector.settings import parser
from detector.settings.detection import DetectionSettings
from tests.support import audio
from tests.support.corpus import write_corpus
from tests.support.machine import PROJECT_ROOT

RELEASED = PROJECT_ROOT / "tests" / "released"
FORMAT_1_MODEL = RELEASED / "model-1" / "tiny.onnx"


def load_recipe(name):
    return parser.parse_document(Recipe, parser.read_yaml(RELEASED / name / "recipe.yaml"))


def assert_released_scores(path, released_path):
    mfcc = np.random.default_rng(0).normal(0, 3, (1, 200, 64)).astype(np.float32)
    scores = Model(path).create_stream().compute_scores(mfcc)
    for name, expected in json.loads(released_path.with_name("scores.json").read_text()).items():
        np.testing.assert_allclose(getattr(scores, name)[0, 9::10], expected, atol=1e-4)


def assert_contains_document(actual, expected):
    """Assert that `actual` has every key and value of the YAML value `expected`."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains_document(actual[key], value)
    elif isinstance(actual, tuple):
        assert list(actual) == (expected if isinstance(expected, list) else [expected])
    else:
        assert actual == (str(expected) if isinstance(actual, str) else expected)


def test_format_1_model_scores_are_unchanged():
    assert_released_scores(FORMAT_1_MODEL, FORMAT_1_MODEL)


def test_format_1_model_uses_evidence_rule():
    assert (
        DetectionSettings(alarm_threshold=0.5).apply_to_rule(Model(FORMAT_1_MODEL).description.rule).alarm_threshold
        is None
    )


@pytest.mark.parametrize("name", ["model-1", "model-2"])
def test_restored_model_exports_with_same_scores(tmp_path, name):
    released_path = RELEASED / name / "tiny.onnx"
    export.export_detector(*export.restore_detector(released_path), tmp_path / "exported.onnx")
    assert_released_scores(tmp_path / "exported.onnx", released_path)


@pytest.mark.slow
def test_format_1_model_can_be_fine_tuned(run_cli, write_wav, tmp_path):
    path = write_wav(audio.make_ride(8))
    path.with_suffix(".txt").write_text("0\t8\tcruise\n")
    (tmp_path / "corpus").mkdir()
    options = ("--corpus", write_corpus(tmp_path / "corpus"), "--steps", 2, "--workers", 0)
    result = run_cli("train", "--from", FORMAT_1_MODEL, path, "--output", tmp_path / "line.onnx", *options)
    assert result.status == 0
    assert Model(tmp_path / "line.onnx").description.version == "tiny+line"


@pytest.mark.parametrize("name", ["recipe-1", "recipe-2"])
def test_released_recipe_loads_every_value(name):
    document, recipe = yaml.safe_load((RELEASED / name / "recipe.yaml").read_text()), load_recipe(name)
    assert list(recipe.sounds) == list(document["sounds"])
    assert_contains_document(msgspec.to_builtins(recipe), document)


def test_recipe_without_severity_section_has_no_severity_network():
    assert load_recipe("recipe-1").severity is None


def test_released_recipe_keys_map_to_fields():
    recipe = load_recipe("recipe-2")
    assert recipe.validation_fraction == 0.06
    assert recipe.voice.background_minutes == 120
    assert recipe.voice.mask_probability == 0.4
    assert recipe.sounds["excited_talk"].continuous_weight == 1.5
    assert recipe.sounds["excited_talk"].loudspeaker_probability == 0.08
    assert recipe.sounds["game_cries"].strain_probability == 0.3
    assert recipe.sounds["game_cries"].label_weight == 0.5


@pytest.mark.parametrize(
    ("key", "literal", "implemented"),
    [
        ("style", Style, {*voice_styles.STYLES, *voice_styles.RESAMPLING_STYLES, *RETIRED_STYLES}),
        ("arrangement", Arrangement, set(voice_groups.ARRANGEMENTS)),
        ("synthesiser", Synthesiser, {"syllables", *noise_events.SYNTHESISERS}),
    ],
)
def test_every_recipe_value_is_implemented_or_retired(key, literal, implemented):
    released = {getattr(pool, key) for pool in load_recipe("recipe-2").sounds.values()} - {None}
    assert released
    assert released <= implemented
    assert set(get_args(literal)) == implemented


def test_state_inputs_keep_released_names():
    graphs = DetectorGraphs(load_recipe("recipe-2"))
    convolutions = [f"voice_convolution{index}" for index in range(4)]
    assert list(graphs.step.create_state(1)) == ["voice_means", *convolutions, "voice_memory"]
    assert list(graphs.context.create_state(1)) == [
        "environment_means",
        "environment_memory",
        "severity_shouting",
        "severity_means",
        "severity_memory",
    ]


def test_weights_keep_released_names():
    graphs = DetectorGraphs(load_recipe("recipe-2"))
    modules = {name.rpartition(".")[0] for graph in (graphs.step, graphs.context) for name in graph.state_dict()}
    convolutions = {f"voice.convolution{index}.{layer}" for index in range(4) for layer in ("convolution", "norm")}
    classifiers = {
        f"{network}.memory.{layer}"
        for network in ("voice", "environment", "severity")
        for layer in ("dense.1", "dense.2", "lstm", "logits")
    }
    assert modules == {*convolutions, *classifiers, "environment.spectral.0", "environment.spectral.2"}


def test_exported_graphs_keep_released_onnx_format(tmp_path):
    export.export_detector(
        *export.restore_detector(get_shipped_path("shout-detector.onnx")), tmp_path / "exported.onnx"
    )
    step_graph = onnx.load(tmp_path / "exported.onnx")
    metadata = {entry.key: entry.value for entry in step_graph.metadata_props}
    for graph in (step_graph, onnx.load_from_string(base64.b64decode(metadata[CONTEXT_GRAPH_KEY]))):
        assert graph.ir_version == 8
        assert [opset.version for opset in graph.opset_import] == [17]
        assert "LSTM" in {node.op_type for node in graph.graph.node}
