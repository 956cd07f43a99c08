"""The representation of an incident that leaves the dashboard, and the base of its link."""

import socket
from pathlib import Path

import msgspec
import pytest

from detector.dashboard.incidents.public_view import build_public_incident
from detector.dashboard.incidents.state_machine import replay_log
from detector.protocol.field_types import format_timestamp
from detector.settings.dashboard import DashboardSettings

PAGE_URL = "https://room.example/shout/"


def test_public_incident_has_documented_fields(harness, box):
    harness.receive(box.create_shout(sound="scream", next_stop="Central"))
    assert msgspec.to_builtins(build_public_incident(harness.take_incident(), PAGE_URL)) == {
        "id": 1,
        "train": "T1",
        "carriage": "2",
        "stage": "taken",
        "shouting": "going_on",
        "sound": "scream",
        "start": format_timestamp(harness.clock.get_unix_s() - 1),
        "verdict": None,
        "url": "https://room.example/shout/#incident?number=1",
        "revision": 2,
        "end": None,
        "severity": "alarm",
        "needs_attention": False,
        "escalated": False,
        "late": False,
        "undated": False,
        "next_stop": "Central",
        "merged_into": None,
    }


def test_merged_incident_is_closed(harness, box):
    harness.receive(*(box.create_shout(index, "end", ago_s=ago_s) for index, ago_s in enumerate((50, 0, 25))))
    harness.database.flush()
    incident = build_public_incident(replay_log(2, harness.history.read_log(2)), PAGE_URL)
    assert (incident.stage, incident.needs_attention, incident.merged_into) == ("closed", False, 1)


def test_public_incident_omits_verdict_note(harness, alarm):
    incident = build_public_incident(harness.close_incident(note="a passenger in a red coat"), PAGE_URL)
    assert incident.verdict == "real"
    assert b"coat" not in msgspec.json.encode(incident)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"public_url": "https://room.example/shout"}, PAGE_URL),
        ({"public_url": PAGE_URL}, PAGE_URL),
        ({"public_url": "http://[fd00::1]:8443"}, "http://[fd00::1]:8443/"),
        ({}, "http://127.0.0.1:8080/"),
        ({"listen": "[::1]:81"}, "http://[::1]:81/"),
        ({"listen": "0.0.0.0:8443", "cert_file": Path("room.pem")}, f"https://{socket.gethostname()}:8443/"),
    ],
)
def test_page_url_is_public_url_or_listen_address(options, expected):
    assert DashboardSettings(**options).page_url == expected


@pytest.mark.parametrize(
    "url",
    [
        "",
        "room.example/shout",
        "javascript:alert(1)",
        "https://",
        "https://ana:secret@room.example/",
        "https://room.example/?token=secret",
        "https://room.example/#live",
        "https://room.example/a b",
        "https://room.example:99999/",
        "https://room.example/\n",
    ],
)
def test_invalid_public_url_is_rejected_without_its_value(url):
    with pytest.raises(ValueError, match=r"^public_url: ") as error:
        DashboardSettings(public_url=url)
    assert "secret" not in str(error.value)
