"""A format-2 model that release 0.2.0 trained, with the description and the scores that the same release read."""

import json

import msgspec
import numpy as np
import pytest

from detector.model import Model
from tests.support.machine import PROJECT_ROOT

MODEL_DIRECTORY = PROJECT_ROOT / "tests" / "released" / "model-2"


@pytest.fixture(scope="module")
def model():
    return Model(MODEL_DIRECTORY / "tiny.onnx")


def test_format_2_model_keeps_its_description(model):
    expected = json.loads((MODEL_DIRECTORY / "description.json").read_text())
    assert json.loads(msgspec.json.encode(model.description)) == expected


@pytest.mark.parametrize("output_name", ["voice", "environment", "details"])
def test_format_2_model_keeps_its_scores(model, output_name):
    expected = json.loads((MODEL_DIRECTORY / "scores.json").read_text())[output_name]
    mfcc = np.random.default_rng(0).normal(0, 3, (1, 200, 64)).astype(np.float32)
    scores = model.create_stream().compute_scores(mfcc)
    np.testing.assert_allclose(getattr(scores, output_name)[0, 9::10], expected, atol=1e-4)
