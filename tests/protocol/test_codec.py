"""Encoding and validation of messages."""

import json

import pytest

from detector.protocol.codec import InvalidMessageError, Message, parse_message, to_json_object
from detector.protocol.problems import PROBLEMS_BY_CODE
from detector.protocol.reports import MicrophoneState, StatusFields
from detector.settings.broker import MqttSettings
from tests.support.alerts import MESSAGE_FACTORY, make_alert
from tests.support.contract import ASYNCAPI_DOCUMENT
from tests.support.machine import PROJECT_ROOT

CUSTOM_PREFIX_SETTINGS = MqttSettings(prefix="line4/t-{train}/{carriage}")
MINIMAL_ACKNOWLEDGEMENT = Message("line4/t-T1/2/acknowledgement", {"id": "b-1", "verdict": "real"})


def parse_with_changes(message, mqtt=None, **changes):
    return parse_message(message.topic, json.dumps(message.payload | changes).encode(), mqtt or MqttSettings())


def test_release_0_1_messages_parse_without_loss():
    lines = (PROJECT_ROOT / "tests" / "released" / "messages-1.jsonl").read_text().splitlines()
    payloads = [json.loads(line) for line in lines]
    assert {payload["type"] for payload in payloads} == {"shout", "status", "environment"}
    for payload in payloads:
        message = Message(payload.pop("topic"), payload)
        round_tripped = json.loads(json.dumps(to_json_object(parse_with_changes(message))))
        for key in ("problems", "microphones"):
            for original_item, parsed_item in zip(payload.pop(key, []), round_tripped.get(key, []), strict=True):
                assert original_item.items() <= parsed_item.items()
        assert payload.items() <= round_tripped.items()


def test_shout_accepts_unknown_fields_or_values():
    assert parse_with_changes(make_alert(1).message, colour="red", sound="howl", amid=["dogs"]).sound == "howl"


def test_unknown_problem_code_is_classified_by_group():
    problems = [{"code": "new"}, {"code": "newer", "group": "microphone", "since": 1}]
    status = parse_with_changes(MESSAGE_FACTORY.create_status(0, "degraded", {}), problems=problems)
    assert [problem.blocks_detection for problem in status.problems] == [False, True]


@pytest.mark.parametrize(
    ("microphone_codes", "box_code", "is_deaf"),
    [
        (["microphone_silent"], None, True),
        (["microphone_silent", None], None, False),
        (["microphone_silent", "microphone_stalled"], None, True),
        (["microphone_silent", "microphone_gaps"], None, False),
        ([None], "outbox_corrupt", False),
        ([None, None], "model_deaf", True),
    ],
)
def test_status_is_deaf_when_detection_is_impossible(microphone_codes, box_code, is_deaf):
    microphones = [MicrophoneState("m", None, {code: ""} if code else {}) for code in microphone_codes]
    problems = dict.fromkeys(filter(None, [*microphone_codes, box_code]), "")
    assert parse_with_changes(MESSAGE_FACTORY.create_status(0, "degraded", problems, microphones)).is_deaf == is_deaf


def test_acknowledgement_defaults_to_carriage_of_topic():
    acknowledgement = parse_with_changes(MINIMAL_ACKNOWLEDGEMENT, CUSTOM_PREFIX_SETTINGS)
    assert acknowledgement.train == "T1"
    assert acknowledgement.carriage == "2"


def test_acknowledgement_for_other_train_is_rejected():
    with pytest.raises(InvalidMessageError, match="wrong_topic"):
        parse_with_changes(MINIMAL_ACKNOWLEDGEMENT, CUSTOM_PREFIX_SETTINGS, train="T2")


@pytest.mark.parametrize("time", [0, "2027-01-05T04:30:00", "soon", None, []])
def test_time_without_zone_is_rejected(time):
    with pytest.raises(InvalidMessageError, match="malformed"):
        parse_with_changes(make_alert(1).message, time=time)


@pytest.mark.parametrize("payload", [b"", b"{", b"\xff", b'{"type": "shout", "train": "\xff"}', b"[" * 10_000])
def test_invalid_json_is_rejected_as_malformed(payload):
    with pytest.raises(InvalidMessageError, match="malformed"):
        parse_message("metro/T1/2/shout", payload, MqttSettings())


def test_largest_status_fits_payload_limit():
    names = [f"{index:064}" for index in range(32)]
    detection = dict.fromkeys(ASYNCAPI_DOCUMENT["components"]["schemas"]["detection"]["properties"], 0.123456)
    microphones = [MicrophoneState(name, -40, {"microphone_wrong_format": ""}) for name in names]
    problems = dict.fromkeys(list(PROBLEMS_BY_CODE)[:20], "\udc80" * 5000)
    fields = StatusFields(microphone_detection=dict.fromkeys(names, detection), installed_models=("m" * 100,) * 32)
    status = MESSAGE_FACTORY.create_status(0, "degraded", problems, microphones, fields)
    assert len(parse_with_changes(status).microphones) == 32


def test_late_flag_is_not_added_to_onvif_event():
    message = MESSAGE_FACTORY.create_onvif_event(make_alert(1)).message
    assert json.loads(message.encode_payload(late=True)).keys() == {"UtcTime", "Source", "Data"}
