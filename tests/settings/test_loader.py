import json
import re
from dataclasses import astuple
from functools import reduce
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.errors import InputError
from detector.settings import parser
from detector.settings.loader import Settings, load_settings
from detector.settings.validators import parse_listen_address
from tests.support.machine import PROJECT_ROOT

CHANNEL_SETTINGS = "input: USB\nmicrophones: [{name: Door-A, channel: 1}, {name: b, channel: 2}]"


@pytest.fixture(scope="module")
def load_text(tmp_path_factory):
    def load_from_file(text, flags=None, environment=None, encoding="utf-8"):
        path = tmp_path_factory.getbasetemp() / "box.yaml"
        path.write_bytes(text.encode(encoding))
        return load_settings(path, flags or {}, environment or {})

    return load_from_file


def test_later_source_overrides_earlier_source(load_text):
    environment = {"SHOUT_DETECTOR_TRAIN": "env", "SHOUT_DETECTOR_CARRIAGE": "env", "SHOUT_DETECTOR_MQTT_ONVIF": "on"}
    flags = {"train": "flag", "input": None}
    settings = load_text("train: file\ncarriage: file\ninput: file\nmqtt:\n", flags, environment)
    assert settings.train == "flag"
    assert settings.carriage == "env"
    assert settings.input == "file"
    assert settings.mqtt.onvif is True


def test_string_values_are_not_coerced(load_text):
    settings = load_text("train: no\ncarriage: 01\nmetrics: off\n")
    assert settings.topic_prefix == "metro/no/01"
    assert parse_listen_address(settings.metrics) is None


def test_common_scalar_spellings_are_accepted(load_text):
    settings = load_text("detection: {threshold: .5, hold_s: +4.}\nmqtt: {outbox_messages: 1_000, onvif: Yes}")
    assert settings.detection.threshold == 0.5
    assert settings.detection.hold_s == 4
    assert settings.mqtt.outbox_messages == 1000
    assert settings.mqtt.onvif is True


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_on_windows_is_loaded(load_text, encoding):
    settings = load_text("Train: Zürich\r\n\r\nState-Dir: /data\r\n", encoding=encoding)
    assert settings.train == "Zürich"
    assert settings.state_directory == Path("/data")


def test_calibrate_output_can_be_appended_to_example(load_text):
    example = (PROJECT_ROOT / "deploy" / "config.yaml").read_text()
    assert load_text(f"{example}detection:\n  threshold: 0.7\n").detection.threshold == 0.7


def test_paths_are_relative_to_settings_file(load_text, tmp_path_factory):
    assert load_text("model: site.onnx").model == tmp_path_factory.getbasetemp() / "site.onnx"


def test_listen_host_defaults_to_loopback():
    assert {parse_listen_address(text)[0] for text in (Settings().metrics, "9000", ":9000")} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("brokr: x", "unknown key 'brokr'; the nearest valid one is 'broker'"),
        ("detection: {treshold: 0.5}", "'detection.treshold'; the nearest valid one is 'detection.threshold'"),
        ("threshold: 0.5", "the nearest valid one is 'detection.threshold'"),
        ("detection: {threshold: 1.5}", "detection.threshold: 1.5 is out of range; use 0.001 to"),
        ("detection: {threshold: nan}", "out of range"),
        ("detection:\n  threshold: 0,5", "detection.threshold: '0,5' is not valid; write a number such as 0.5"),
        ("microphone: {rate_hz: " + "9" * 400 + "}", "out of range"),
        ("mqtt: {protocol: 3.1}", "mqtt.protocol: '3.1' is not valid; use auto or 5 or 3.1.1"),
        ("format: 2", "format: '2' is not valid"),
        ("train: a\ntrain: b", "line 2: 'train' is given twice"),
        ("carriage: a/b", "carriage: 'a/b' cannot be part of a topic"),
        ("train: '#'", "cannot be part of a topic"),
        ("train:", "cannot be part of a topic"),
        ("mqtt: {prefix: '{train.__class__}'}", "unknown placeholder"),
        ("mqtt: yes", "mqtt: this is a section"),
        ("train: [a]", "train: give a single value"),
        ("broker: http://example.org", "broker: not a broker's address"),
        ("broker: mqtt://x\nmqtt: {ca_file: ca.pem}", "start it with mqtts://"),
        ("metrics: 99999", "metrics: '99999' is not an address"),
        ("a: &a [x]\nb: *a", "line 2: aliases"),
        ("a: " + "[" * 5000, "nested deeper"),
        ("#" * 70_000, "larger than 64 KiB"),
        ("mqtt:\n\tonvif: true", "line 2: found character '\\t'"),
        ("input: [a", "expected ',' or ']', but got '<stream end>'"),
        ("remote_limits: {hold_s: [9, 2]}", "remote_limits.hold_s: the minimum 9 exceeds the maximum 2"),
        ("remote_limits: {quiet_hours: 13}", "remote_limits.quiet_hours: 13.0 is out of range; use 0 to 12"),
        ("remote_limits: {hold_s: 2}", "remote_limits.hold_s: give a list of 2 values, not 1"),
        ("microphone: {patience_s: 0}", "microphone.patience_s: 0.0 is out of range; use 1 to 86400"),
        ("microphone: {fault_delay_s: 60}", "unknown key 'microphone.fault_delay_s'"),
        ("microphone: {block_ms: 4.5}", "microphone.block_ms: '4.5' is not valid; write an integer"),
        ("microphones: [{channel: 1}]", "microphones.name is missing; add it"),
        ("remote_control: maybe", "remote_control: 'maybe' is not valid; use true or false"),
        ("state_dir: [a]", "state_dir: give a single value"),
        ("train: T\u200b1", "train: 'T\\u200b1' cannot be part of a topic"),
        ('train: "T\\uFDD0"', "cannot be part of a topic"),  # a broker disconnects on a Unicode noncharacter
        ('mqtt: {prefix: "metro/\\uFFFF"}', "is not a topic"),
        ('vehicle: {speed_topic: "speed\\U000E0001"}', "is not a topic"),
        ('train: "T1\\n"', "train: 'T1\\n' cannot be part of a topic"),
        ("dashboard: {listen: page}", "dashboard.listen: 'page' is not an address"),
        ("just words", "no settings found"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_setting_error_names_cause(load_text, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_text(text)


def test_unknown_variable_error_suggests_nearest(load_text):
    with pytest.raises(InputError, match="the nearest valid one is SHOUT_DETECTOR_BROKER"):
        load_text("", environment={"SHOUT_DETECTOR_BROKR": "x"})


def test_url_as_settings_path_is_redacted():
    with pytest.raises(InputError, match=r"^the settings file: No such file"):
        load_settings(Path("rtsp://admin:hunter2@cam/x"), {}, {})


@pytest.mark.parametrize(
    "text",
    [
        "broker: mqtt://box:hunter2@host:port",
        "broker: 'mqtt://box:hunter2@host",
        "broker: mqtt://box:hunter2/x@host",
        "broker: mqtt://hunter2:1#x@host",
        "input:rtsp://admin:hunter2@cam/a: x",
        "microphones: [{name: a, input: admin:x,hunter2@cam}]",
        "microphones: [{name: 'rtsp://a:hunter2@cam'}]",
        "metrics: rtsp://a:hunter2@cam",
        "model: https://a:hunter2@host/line.onnx",
        "state_dir: smb://a:hunter2@host/state",
        "microphone: {rate_hz: 'cam?pw=hunter2'}",
        "input: !hunter2!x",
        "mqtt: {prefix: 'a:hunter2@cam/#'}",
        "a:hunter2@cam: x\na:hunter2@cam: x",
    ],
)
def test_error_message_contains_no_password(load_text, text):
    with pytest.raises(InputError) as raised:
        load_text(text)
    assert "hunter2" not in str(raised.value)


@given(
    st.lists(st.sampled_from([*"[]{}:,-?#&*!|>'\"\0é1 \n\n", ": ", "  ", "!!int ", "train", "mqtt", "model", "prefix"]))
)
def test_arbitrary_text_gives_settings_or_one_line_error(load_text, tokens):
    try:
        outcome = load_text("".join(tokens)).topic_prefix
    except InputError as error:
        outcome = str(error)
    assert len(outcome.splitlines()) == 1


def read_uncommented_example(file_name):
    return re.sub(r"(?m)^( *)# (\w+:)", r"\1\2", (PROJECT_ROOT / "deploy" / file_name).read_text())


@pytest.mark.parametrize(("file_name", "is_dashboard"), [("config.yaml", False), ("dashboard.yaml", True)])
def test_example_lists_every_key(file_name, is_dashboard):
    keys = {key for key in parser.list_keys(Settings) if key.startswith("dashboard.") == is_dashboard}
    listed_names = set(re.findall(r"(?m)^ *(\w+):", read_uncommented_example(file_name)))
    assert listed_names >= {key.rpartition(".")[2] for key in keys}


@pytest.mark.parametrize(("file_name", "train"), [("config.yaml", "T01"), ("dashboard.yaml", Settings().train)])
def test_example_shows_default_values(load_text, file_name, train):
    example = load_text(read_uncommented_example(file_name))
    assert example == Settings(train=train, broker=example.broker, state_dir=example.state_dir)


def test_single_input_flag_keeps_channel_selection(load_text):
    placements = load_text(CHANNEL_SETTINGS, {"input": ["a.wav"]}).placements
    assert list(map(astuple, placements)) == [("Door-A", "a.wav", 1), ("b", "a.wav", 2)]


def test_single_input_flag_replaces_microphone_inputs(load_text):
    assert load_text("microphones: [{name: a, input: USB}]", {"input": ["a.wav"]}).inputs == ["a.wav"]


def test_repeated_input_flag_creates_numbered_microphones(load_text):
    placements = load_text(CHANNEL_SETTINGS, {"input": ["x", "y"]}).placements
    assert [placement.name for placement in placements] == ["1", "2"]


@pytest.mark.parametrize("name", ["example", "every-key"])
def test_released_configuration_keeps_its_values(name):
    directory = PROJECT_ROOT / "tests" / "released" / "configuration-1"
    settings = load_settings(directory / f"{name}.yaml", {"train": "T01"}, {})
    document = msgspec.to_builtins(settings, enc_hook=str)
    for key, expected in json.loads((directory / f"{name}.json").read_text()).items():
        value = reduce(dict.__getitem__, key.split("."), document)
        if key == "microphones":
            value = [list(placement.values()) for placement in value]
        assert value == expected, key
