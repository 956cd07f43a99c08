"""Names that users' programs and stored files depend on. A rename must keep each spelling here working."""

import dataclasses
import inspect
import re

import pytest

import detector
from detector.api.facade import DetectionKeywords
from detector.core.features import FeatureSettings
from detector.core.shout_tracker import ShoutRule
from detector.model import ModelDescription
from detector.settings import parser
from detector.settings.loader import Settings

DETECTION_KEYS = "threshold release vote_s hold_s alarm_evidence_s level_floor_dbfs alarm_threshold"
FEATURE_KEYS = "sample_rate_hz window_samples hop_samples fft_samples mel_bands coefficients low_hz high_hz preemphasis"
DESCRIPTION_KEYS = (
    "version frames_per_step voice_classes environment_classes task context_frames data_to_parameters steps_per_tick"
)
SETTINGS_KEYS_BY_PREFIX = {
    "": "format train carriage input broker metrics state_dir model models_dir remote_control microphones",
    "microphone.": "name rate_hz channels sample_format block_ms calm_block_ms quiet_dbfs muffled_db patience_s "
    "ca_file",
    "detection.": DETECTION_KEYS,
    "mqtt.": "prefix protocol username password_file ca_file cert_file key_file outbox_messages journal_messages onvif",
    "vehicle.": "speed_topic speed_field speed_unit doors_topic doors_field fresh_s next_stop_topic next_stop_field "
    "position_topic latitude_field longitude_field",
    "remote_limits.": f"{DETECTION_KEYS} quiet_hours",
    "self_test.": "every_hours loudspeaker",
    "dashboard.": "listen retention_days escalate_after_s session_hours camera_url cert_file key_file password_file",
}
SHOUT_ATTRIBUTES = "type start_s alert_s alarm_s end_s confidence severity sound amid level_dbfs danger"
COMMAND_NAMES = "demo run scan devices doctor dashboard accounts fleet bench simulate train evaluate calibrate"


@pytest.mark.parametrize(
    ("document_type", "keys_by_prefix"),
    [
        (Settings, SETTINGS_KEYS_BY_PREFIX),
        (ShoutRule, {"": DETECTION_KEYS}),
        (FeatureSettings, {"": FEATURE_KEYS}),
        (ModelDescription, {"": DESCRIPTION_KEYS, "features.": FEATURE_KEYS, "rule.": DETECTION_KEYS}),
    ],
)
def test_document_type_accepts_released_keys(document_type, keys_by_prefix):
    released_keys = {prefix + key for prefix, keys in keys_by_prefix.items() for key in keys.split()}
    assert released_keys - set(parser.list_keys(document_type)) == set()


@pytest.mark.parametrize(
    ("class_name", "attributes"),
    [
        ("ShoutEvent", f"{SHOUT_ATTRIBUTES} state at_s"),
        ("FoundShout", f"{SHOUT_ATTRIBUTES} file"),
        ("PhaseEvent", "type state at_s confidence"),
        ("FoundPhase", "type start_s end_s state file"),
    ],
)
def test_api_event_has_released_attributes(class_name, attributes):
    field_names = {field.name for field in dataclasses.fields(getattr(detector, class_name))}
    assert set(attributes.split()) - field_names == set()


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (detector.Detector, "rate_hz model config detection"),
        (detector.Detector.push, "self samples"),
        (detector.Detector.flush, "self"),
        (detector.scan, "path model config detection"),
    ],
)
def test_api_function_has_released_parameters(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters.split()


def test_api_accepts_released_detection_keywords():
    assert set(DETECTION_KEYS.split()) - DetectionKeywords.__optional_keys__ == set()


def test_detector_has_released_rate_attribute():
    assert detector.Detector(48_000).rate_hz == 48_000


def test_help_lists_released_commands(run_cli, capsys):
    with pytest.raises(SystemExit):
        run_cli("--help")
    listed_commands = re.findall(r"(?m)^    (\w+) +\w", capsys.readouterr().out)
    assert set(COMMAND_NAMES.split()) - set(listed_commands) == set()
