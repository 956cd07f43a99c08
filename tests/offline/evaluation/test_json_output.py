"""The keys of `evaluate --json`. They are the field names of the result classes, and users' scripts read them."""

import contextlib
import io
import json

import pytest
import soundfile

from detector.cli import main

CURVE_POINT_KEYS = "threshold recall false_alarms_per_hour delay_median_s alarms false_alarms_of_alarm_severity"
FRAME_METRICS_KEYS = "decided_as confusion_s classes accuracy mean_recall"
RELEASED_KEYS = {
    (): "model rule recordings hours events curve advice protocol voice environment task data_to_parameters",
    ("rule",): "threshold release vote_s hold_s alarm_evidence_s level_floor_dbfs alarm_threshold",
    ("events",): """
        threshold shouts found recall delay_median_s delay_p90_s alarms alarm_delay_median_s ordinary_hours
        false_alarms false_alarms_of_alarm_severity false_alarms_per_hour false_alarms_per_hour_95
        false_alarms_of_alarm_severity_per_hour false_alarms_of_alarm_severity_per_hour_95 mistakes""",
    ("events", "mistakes", 0): "kind file at_s severity",
    ("curve", 0): CURVE_POINT_KEYS,
    ("advice",): "choice budget_per_hour is_within_budget is_confirmed",
    ("advice", "choice"): CURVE_POINT_KEYS,
    ("protocol",): "is_pre_segmented smoothing",
    ("voice",): FRAME_METRICS_KEYS,
    ("voice", "classes", "shout"): "seconds precision recall f_score false_detection_rate",
    ("environment",): FRAME_METRICS_KEYS,
}


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory, one_scream):
    """The result for a recording whose only label lies before its scream: one miss and one false alert."""
    path = tmp_path_factory.mktemp("evaluation") / "ride.wav"
    soundfile.write(path, one_scream, 16_000)
    path.with_suffix(".txt").write_text("0.1\t0.2\tshout\n")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["evaluate", str(path), "--json"]) == 0
    return json.loads(output.getvalue())


@pytest.mark.parametrize("key_path", RELEASED_KEYS, ids=str)
def test_json_output_has_released_keys(evaluation, key_path):
    node = evaluation
    for key in key_path:
        node = node[key]
    assert node.keys() >= set(RELEASED_KEYS[key_path].split())


def test_json_output_has_released_mistake_kinds(evaluation):
    assert [mistake["kind"] for mistake in evaluation["events"]["mistakes"]] == ["false alarm", "miss"]
