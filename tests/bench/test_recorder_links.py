from types import SimpleNamespace

import pytest

from detector.bench.findings import Findings
from detector.bench.recorder_links import check_notifications, check_onvif_event, validate_target_names
from detector.errors import InputError
from detector.protocol.mqtt import connection
from detector.settings.broker import BrokerAddress
from detector.settings.loader import Settings
from tests.support.broker import Mosquitto

CHANNEL = {"name": "nvr", "target": "nvr", "kind": "webhook", "events": ["opened"], "trains": None, "problem": None}


def create_dashboard(test_error=None, **changes):
    client = SimpleNamespace(
        get=lambda _path: [CHANNEL | changes],
        post_json=lambda _path, names: [{"name": name, "error": test_error} for name in names],
    )
    return SimpleNamespace(client=client, notification_problem=None)


@pytest.mark.parametrize(
    ("changes", "names", "expected"),
    [
        ({"test_error": "HTTP 503"}, ["nvr"], "failed: HTTP 503"),
        ({"trains": ["T2"]}, ["nvr"], "gets no alarm of train T1"),
        ({"events": ["test", "closed"]}, ["nvr"], "gets no alarm of train T1"),
        ({"problem": "HTTP 503\nPassed"}, [], "cannot notify nvr: HTTP 503 Passed"),
    ],
)
def test_target_that_would_miss_alarms_is_fault(changes, names, expected):
    findings = Findings()
    check_notifications(create_dashboard(**changes), "T1", names, findings)
    (fault,) = findings.faults
    assert expected in fault


def test_unknown_target_is_rejected():
    with pytest.raises(InputError, match="no target 'guards'; use 'nvr'"):
        validate_target_names(create_dashboard(), ["guards"])


def test_denied_onvif_topic_is_fault(enter_context, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "MIN_RESPONSE_TIMEOUT_S", 0.3)
    (tmp_path / "acl").write_text("topic read #\n")
    broker = enter_context(Mosquitto(tmp_path, f"allow_anonymous true\nacl_file {tmp_path / 'acl'}"))
    findings = Findings()
    check_onvif_event(Settings(broker=BrokerAddress(broker.url)), findings, is_requested=True)
    assert "does not come back" in findings.faults[0]
    assert not findings.parts[0].took_part
