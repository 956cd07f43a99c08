import re
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from detector.offline.evaluation import recall_estimation
from detector.offline.evaluation.score_traces import trace_recording
from detector.offline.simulation import dsp
from detector.offline.simulation.mixing import mix_at_snr
from detector.settings.loader import load_settings
from tests.support import audio


@pytest.fixture(scope="module", autouse=True)
def reduced_mixture_counts():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(recall_estimation, "SINGLE_VOCALISATION_COUNT", 24)
        monkeypatch.setattr(recall_estimation, "QUARREL_COUNT", 2)
        yield


@pytest.fixture(scope="module")
def ride_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("line") / "ride.wav"
    soundfile.write(path, np.tile(audio.make_ride(40), 3), 16_000)
    return path


@pytest.fixture(scope="module")
def estimate_recall(ride_path):
    """A function that estimates the recall of the shipped rule with some of its fields replaced."""
    model = audio.load_shipped_model()
    rule = model.description.rule
    estimator = recall_estimation.RecallEstimator([(trace_recording(ride_path, model, rule), [])], model, {})
    return lambda **overrides: estimator.estimate_recall(replace(rule, **overrides))


@pytest.mark.parametrize(("min_noise_power", "expected_db"), [(0, 10), (1e-2, 30)])
def test_mixture_has_the_requested_snr(min_noise_power, expected_db):
    rng = np.random.default_rng(0)
    noise = dsp.normalise_band_power(dsp.generate_noise(rng, 48_000)) * 0.01
    mixture = noise.copy()
    mix_at_snr(mixture, dsp.generate_noise(rng, 16_000), 1, 10, min_noise_power)
    added_power = dsp.measure_band_power((mixture - noise)[16_000:32_000]).mean()
    assert 10 * np.log10(added_power / 1e-4) == pytest.approx(expected_db, abs=0.3)


def test_default_rule_detects_the_majority_promptly(estimate_recall):
    estimate = estimate_recall()
    assert estimate.detected_count > estimate.vocalisation_count / 2
    assert 0.1 < estimate.delay_median_s < 1


def test_high_threshold_lowers_recall(estimate_recall):
    assert estimate_recall(threshold=0.999999).detected_count < estimate_recall().detected_count / 2


def test_low_level_floor_changes_nothing(estimate_recall):
    assert estimate_recall(level_floor_dbfs=-60) == estimate_recall()


def test_high_level_floor_blocks_every_detection(estimate_recall):
    assert estimate_recall(level_floor_dbfs=-5).detected_count == 0


def test_calibrate_prints_a_commented_loadable_section(run_cli, ride_path, write_wav, tmp_path):
    (tmp_path / "box.yaml").write_text("detection: {hold_s: 2}")
    write_wav(audio.make_scream(), "scream.wav")
    (tmp_path / "clips.csv").write_text("file,label\nscream.wav,scream\n")
    result = run_cli("calibrate", ride_path, "--budget", 60, "--config", tmp_path / "box.yaml", "--corpus", tmp_path)
    assert "measured with real shouts" in result.out
    assert re.search(r"mixed-in shouts found +\d+ of 24 +\d+ of 24", result.out)
    (tmp_path / "new.yaml").write_text(result.out)
    detection = load_settings(tmp_path / "new.yaml", {}, {}).detection
    assert detection.hold_s == 2
    assert detection.alarm_threshold == audio.load_shipped_model().description.rule.alarm_threshold


def test_generous_alarm_budget_lowers_the_printed_alarm_threshold(run_cli, ride_path):
    output = run_cli("calibrate", ride_path, "--budget", 200, "--alarm-budget", 150).out
    before, after = map(float, re.search(r"# alarm threshold +([\d.]+) +([\d.]+)", output).groups())
    assert after < before
    assert f"\n  alarm_threshold: {after:g}\n" in output


def test_calibrate_prints_no_settings_that_boxes_reject(run_cli, ride_path, tmp_path):
    (tmp_path / "box.yaml").write_text("detection: {alarm_evidence_s: 10}")
    result = run_cli("calibrate", ride_path, "--budget", 60, "--config", tmp_path / "box.yaml")
    assert (result.status, result.out) == (2, "")
    assert "would fail a box's built-in check" in result.errors[0]


def test_calibrate_prints_no_settings_with_low_recall(run_cli, ride_path, tmp_path):
    (tmp_path / "box.yaml").write_text("detection: {threshold: 0.999999}")
    result = run_cli("calibrate", ride_path, "--budget", 60, "--config", tmp_path / "box.yaml")
    assert result.status == 2
    assert result.out == ""
    assert "of 24 shouts" in result.errors[0]
