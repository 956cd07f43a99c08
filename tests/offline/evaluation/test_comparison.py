"""`evaluate` with several --model flags, and its confidence intervals."""

import re

import numpy as np
import pytest
import soundfile
from scipy.stats import binomtest

from detector.offline.evaluation.comparison import estimate_difference, estimate_proportion
from tests.support.models import SHOUT_AND_SPEECH_SWAPPED, save_model_variant

SCREAM_COUNT = 6


@pytest.mark.parametrize(("count", "total"), [(0, 5), (5, 5), (3, 10), (430, 704)])
def test_proportion_has_the_wilson_interval(count, total):
    estimate = estimate_proportion(count, total)
    expected = binomtest(count, total).proportion_ci(method="wilson")
    assert estimate.value == count / total
    assert estimate.low_95 == pytest.approx(expected.low)
    assert estimate.high_95 == pytest.approx(expected.high)


def test_difference_has_the_newcombe_interval():
    """56 of 70 against 48 of 80 is the usual worked example of the method."""
    difference = estimate_difference(estimate_proportion(48, 80), estimate_proportion(56, 70))
    assert difference.value == pytest.approx(0.2)
    assert difference.low_95 == pytest.approx(0.0524, abs=1e-4)
    assert difference.high_95 == pytest.approx(0.3339, abs=1e-4)


@pytest.fixture(scope="module")
def recording_path(tmp_path_factory, one_scream):
    path = tmp_path_factory.mktemp("line") / "ride.wav"
    period = np.concatenate([one_scream, np.tile(one_scream[:16_000], 8)])
    soundfile.write(path, np.tile(period, SCREAM_COUNT), 16_000)
    starts_s = [1.5 + 12 * index for index in range(SCREAM_COUNT)]
    path.with_suffix(".txt").write_text("".join(f"{start_s}\t{start_s + 1}\tscream\n" for start_s in starts_s))
    return path


@pytest.fixture(scope="module")
def deaf_model(tmp_path_factory):
    return save_model_variant(tmp_path_factory.mktemp("models") / "$deaf_$.onnx", SHOUT_AND_SPEECH_SWAPPED)


def test_table_shows_the_models_side_by_side(run_cli, recording_path, deaf_model):
    output = run_cli("evaluate", recording_path, "--model", "shipped", "--model", deaf_model).out
    assert re.search(r"shouts found +6 of 6 +0 of 6", output)
    assert re.search(r"recall +100.0% \(61.0% to 100.0%\) +0.0% \(0.0% to 39.0%\)", output)
    assert f"Compared with shipped, {deaf_model} is worse in recall" in output


def test_identical_models_show_no_difference(run_cli, recording_path):
    output = run_cli("evaluate", recording_path, "--model", "shipped", "--model", "shipped").out
    assert output.endswith("These recordings are not enough to tell shipped from shipped.\n")


def test_json_holds_differences_from_the_first_model(run_cli, recording_path, deaf_model):
    (result,) = run_cli("evaluate", recording_path, "--model", deaf_model, "--model", "shipped", "--json").lines
    assert result["models"] == [str(deaf_model), "shipped"]
    assert [evaluation["events"]["found"] for evaluation in result["evaluations"]] == [0, SCREAM_COUNT]
    baseline, difference = result["metrics"]["recall"]["differences"]
    assert baseline is None
    assert difference["value"] == 1
    assert 0 < difference["low_95"] < difference["high_95"]


def test_html_report_plots_the_comparison(run_cli, recording_path, deaf_model, tmp_path):
    run_cli("evaluate", recording_path, "--model", deaf_model, "--model", "shipped", "--html", tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    assert "shipped is better in recall" in report
    assert report.count("data:image/svg") == 1


def test_recall_is_absent_without_labelled_shouts(run_cli, write_wav, one_scream, deaf_model):
    path = write_wav(one_scream)
    path.with_suffix(".txt").touch()
    output = run_cli("evaluate", path, "--model", "shipped", "--model", deaf_model).out
    assert re.search(r"recall +- +-\n", output)
    assert re.search(r"false alerts +1 in [\d.]+ h +0 in", output)


def test_missing_first_model_is_reported(run_cli, recording_path, tmp_path):
    result = run_cli("evaluate", recording_path, "--model", tmp_path / "missing.onnx", "--model", "shipped")
    assert result.status == 2
    assert "missing.onnx" in result.errors[0]
