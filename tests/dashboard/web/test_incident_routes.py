"""The HTTP routes of incidents, on the real dashboard."""

import json
import urllib.error
import urllib.request

import pytest

from tests.support.broker import Mosquitto
from tests.support.browser import DashboardProcess, FakeBox, add_account, open_publisher
from tests.support.machine import wait_until


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("routes")


@pytest.fixture(scope="module")
def dashboard(directory):
    """A dashboard whose incident 1 has absorbed incident 2."""
    box = FakeBox()
    first, second, third = (box.create_shout(index, "end", ago_s=50 - 25 * index) for index in range(3))
    with (
        Mosquitto(directory) as broker,
        DashboardProcess(directory, broker.url) as process,
        open_publisher(broker.port) as send,
    ):
        send(first, third, second)
        wait_until(lambda: [row["outbursts"] for row in process.get("/api/incidents")] == [3])
        yield process


def get_rejection_status(dashboard, path, body, headers):
    headers = headers | {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{dashboard.url}api/incidents/{path}", json.dumps(body).encode(), headers)
    with pytest.raises(urllib.error.HTTPError) as rejection:
        urllib.request.urlopen(request)
    with rejection.value as response:
        return response.code


def test_merged_incident_leads_to_joint_record(dashboard):
    assert dashboard.get("/api/incidents/2") == dashboard.get("/api/incidents/1")


@pytest.mark.parametrize(
    ("path", "fields", "expected_status"),
    [
        ("1/shelve", {"minutes": 0}, 422),
        ("1/shelve", {"minutes": 61}, 422),
        ("1/take", {"related": {str(2**70): 1}}, 422),
        ("1/take", {"related": {"9": 1}}, 404),
        ("1/take", {"revision": 999}, 409),
        ("1/unshelve", {}, 409),
    ],
)
def test_invalid_decision_is_rejected(dashboard, path, fields, expected_status):
    assert get_rejection_status(dashboard, path, {"revision": 1} | fields, dashboard.headers) == expected_status


def test_operator_cannot_close_in_bulk(directory, dashboard):
    headers = {"Authorization": f"Bearer {add_account(directory, 'Ana')}"}
    body = {"revisions": {"1": 1}, "verdict": "false"}
    assert get_rejection_status(dashboard, "close", body, headers) == 403
