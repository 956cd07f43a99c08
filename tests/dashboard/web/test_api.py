"""`/api/v1` on the real server. Each test has its own train."""

import codecs
import itertools
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import requests
import yaml

from detector.dashboard.accounts.store import Account, edit_accounts
from detector.dashboard.server import run_dashboard
from detector.settings.broker import BrokerAddress
from detector.settings.dashboard import DashboardSettings
from detector.settings.loader import Settings
from tests.support.broker import Mosquitto, Subscriber
from tests.support.browser import FakeBox, open_publisher
from tests.support.machine import allocate_port, wait_until
from tests.support.openapi_document import DOCUMENT_PATH

ACTION_BODIES = {"take": {}, "note": {"text": "guard sent"}, "close": {"verdict": "false", "note": "children"}}
train_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("api")
    with edit_accounts(directory / "dashboard") as accounts:
        roles = ("metrics", "reader", "operator", "supervisor")
        tokens = {role: accounts.setdefault(role, Account(role, role)).renew_token() for role in roles}
    with ExitStack() as stack:
        broker = stack.enter_context(Mosquitto(directory))
        options = DashboardSettings(listen=str(allocate_port()))
        settings = Settings(broker=BrokerAddress(broker.url), state_dir=directory / "dashboard", dashboard=options)
        url = stack.enter_context(run_dashboard(settings))
        send = stack.enter_context(open_publisher(broker.port))
        yield SimpleNamespace(url=url, broker=broker, send=send, tokens=tokens | {"invalid": "wrong"})


def send_request(server, method, path, role="operator", headers=None, **options):
    headers = (headers or {}) | ({"Authorization": f"Bearer {server.tokens[role]}"} if role else {})
    url = f"{server.url}api/v1/{path}"
    return requests.request(method, url, headers=headers, allow_redirects=False, timeout=30, **options)


def get_json(server, path, **query):
    response = send_request(server, "GET", path, params=query)
    assert response.status_code == 200, response.text
    return response.json()


def post_action(server, incident, action, role="operator", key=None, **fields):
    path, headers = f"incidents/{incident['id']}/{action}", {"Idempotency-Key": key} if key else None
    return send_request(server, "POST", path, role, headers, json=ACTION_BODIES[action] | fields)


def receive_alarm(server, box, event_number=1, **options):
    """Publish an ended alarm, and return the incident once it has changed."""
    shout = box.create_shout(event_number, "end", **options)
    query = {"train": shout.payload["train"], "carriage": shout.payload["carriage"], "limit": 1}
    previous = get_json(server, "incidents", **query)["incidents"]

    def find_changed_incidents():
        server.send(shout)  # again, in case the dashboard has not subscribed yet
        incidents = get_json(server, "incidents", **query)["incidents"]
        return incidents != previous and incidents

    return wait_until(find_changed_incidents)[0]


def assert_error(response, status, cause=""):
    assert response.status_code == status
    ((key, detail),) = response.json().items()
    assert key == "detail"
    assert cause in detail
    assert "; " in detail


@pytest.fixture
def train():
    return f"T{next(train_numbers)}"


@pytest.fixture
def box(train):
    return FakeBox(train)


@pytest.fixture
def incident(server, box):
    return receive_alarm(server, box)


def test_record_extends_listed_incident(server, incident):
    additions = {"taken_by": None, "closed_by": None, "verdict_note": None, "notes": []}
    assert get_json(server, f"incidents/{incident['id']}") == incident | additions
    assert incident["url"] == f"{server.url}#incident?number={incident['id']}"


def test_cursor_is_stable_while_incidents_arrive(server, train, box):
    expected_ids = [receive_alarm(server, box, index, ago_s=100 * index)["id"] for index in (1, 2, 3)][::-1]
    first_page = get_json(server, "incidents", train=train, limit=2)
    receive_alarm(server, box, 4, ago_s=400)
    last_page = get_json(server, "incidents", train=train, limit=2, cursor=first_page["next_cursor"])
    assert [item["id"] for item in first_page["incidents"] + last_page["incidents"]] == expected_ids
    assert last_page["next_cursor"] is None


@pytest.mark.parametrize(
    ("query", "is_listed"),
    [
        ("stage=taken&stage=new", True),
        ("stage=closed", False),
        ("carriage=9", False),
        ("since={start}", True),
        ("until={start}", False),
        ("since=2020-01-01T00:00:00+01:00", True),
    ],
)
def test_filter_selects_incident(server, train, incident, query, is_listed):
    page = get_json(server, f"incidents?train={train}&{query.format_map(incident)}")
    assert page["incidents"] == [incident] * is_listed


@pytest.mark.parametrize("action", ACTION_BODIES)
@pytest.mark.parametrize("key", [None, "first"])
def test_retried_action_gives_same_response(server, incident, action, key):
    first, second = (post_action(server, incident, action, key=key) for _ in range(2))
    assert (first.status_code, second.status_code) == (200, 200)
    assert first.json() == second.json()
    assert second.json()["revision"] == incident["revision"] + 1


def test_listed_revision_is_valid_from_take_to_verdict(server, box, incident):
    revision = receive_alarm(server, box, 2)["revision"]
    assert not post_action(server, incident, "take", revision=revision).json()["needs_attention"]
    post_action(server, incident, "note")
    assert post_action(server, incident, "close", revision=revision).json()["stage"] == "closed"


def test_new_key_repeats_a_note(server, incident):
    responses = [post_action(server, incident, "note", key=key) for key in ("first", "second")]
    assert [note["text"] for note in responses[-1].json()["notes"]] == ["guard sent"] * 2


def test_key_of_another_action_is_a_conflict(server, incident):
    post_action(server, incident, "note", key="first")
    assert_error(post_action(server, incident, "close", key="first"), 409, "Idempotency-Key")


def test_key_is_private_to_its_account(server, incident):
    responses = [post_action(server, incident, "note", role, "first") for role in ("operator", "supervisor")]
    assert [note["author"] for note in responses[-1].json()["notes"]] == ["operator", "supervisor"]


@pytest.mark.parametrize(("options", "expected_status"), [({}, 409), ({"key": "first"}, 200), ({"revision": 1.0}, 200)])
def test_retried_verdict_leaves_later_alarm_open(server, box, incident, options, expected_status):
    assert post_action(server, incident, "close", **options).json()["stage"] == "closed"
    reopened = receive_alarm(server, box, 2)
    assert post_action(server, incident, "close", **options).status_code == expected_status
    assert reopened.items() <= get_json(server, f"incidents/{incident['id']}").items()
    assert reopened["needs_attention"]


def test_verdict_reaches_the_train(enter_context, server, train, incident):
    subscriber = enter_context(Subscriber(server.broker.port))
    post_action(server, incident, "close")
    assert subscriber.wait_for_message("acknowledgement")["operator"] == "operator"


def test_take_needs_no_body(server, incident):
    assert send_request(server, "POST", f"incidents/{incident['id']}/take").json()["taken_by"] == "operator"


@pytest.mark.parametrize(
    "body", [b'{"verdict": "real"}', codecs.BOM_UTF8 + b'{"verdict": "real"}\r\n', iter([b'{"verdict": ', b'"real"}'])]
)
def test_body_needs_no_json_media_type(server, incident, body):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = send_request(server, "POST", f"incidents/{incident['id']}/close", headers=headers, data=body)
    assert response.json()["verdict"] == "real"


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("GET", "incidents?limit=501", None, 422, "'limit'"),
        ("GET", "incidents?stage=open", None, 422, "'stage'"),
        ("GET", "incidents?since=2027-01-08", None, 422, "not a time with a zone"),
        ("GET", "incidents?trian=T1", None, 422, "'trian'"),
        ("GET", "incidents?train=T1&train=T2", None, 422, "more than once"),
        ("GET", "incidents/", None, 404, "no such path"),
        ("GET", "incidents/99999", None, 404, "retention period"),
        ("GET", "incidents/1/take", None, 405, "method"),
        ("POST", "incidents/1/take?revision=1", None, 422, "JSON body"),
        ("POST", "incidents/1/close", None, 422, "verdict"),
        ("POST", "incidents/1/close", b"verdict=real", 422, "send JSON"),
        ("POST", "incidents/1/note", b'{"text": " "}', 422, "text"),
        ("POST", "incidents/1/note", b'{"text": "\xe9"}', 422, "UTF-8"),
        ("POST", "incidents/1/note", b"[" * 20_000, 422, "body is invalid"),
        ("POST", "incidents/1/note", b" " * 40_000, 413, "32 KiB"),
        ("POST", "incidents/1/note", iter([b" " * 40_000]), 413, "32 KiB"),
    ],
    ids=lambda value: "" if not isinstance(value, str) else value,
)
def test_invalid_request_gets_cause_with_remedy(server, method, path, body, status, cause):
    assert_error(send_request(server, method, path, data=body), status, cause)


@pytest.mark.parametrize(
    ("role", "read_status", "action_status"),
    [(None, 401, 401), ("invalid", 401, 401), ("metrics", 403, 403), ("reader", 200, 403), ("supervisor", 200, 200)],
)
def test_role_limits_requests(server, incident, role, read_status, action_status):
    paths = ("incidents", f"incidents/{incident['id']}", "carriages", "openapi.json")
    assert {send_request(server, "GET", path, role).status_code for path in paths} == {read_status}
    assert {post_action(server, incident, action, role).status_code for action in ACTION_BODIES} == {action_status}


def test_carriage_pages_report_health(server, train, incident):
    problems = {"microphone_silent": "digital silence"}
    server.send(FakeBox(train, "2").create_status(), FakeBox(train, "é &").create_status(problems=problems))
    wait_until(lambda: get_json(server, "carriages", train=train, health="deaf")["carriages"])
    first_page = get_json(server, "carriages", train=train, limit=1)
    last_page = get_json(server, f"carriages?cursor={first_page['next_cursor']}", train=train, limit=1)
    online, deaf = first_page["carriages"] + last_page["carriages"]
    assert (online["health"], online["listening"], online["problems"]) == ("online", True, [])
    assert (deaf["carriage"], deaf["listening"], deaf["problems"][0]["code"]) == ("é &", False, "microphone_silent")
    assert last_page["next_cursor"] is None


def test_committed_document_is_current(server):
    """After a change to the API, run `python -m tests.support.openapi_document`."""
    assert yaml.safe_load(DOCUMENT_PATH.read_text(encoding="utf-8")) == get_json(server, "openapi.json")


@pytest.mark.slow
def test_server_conforms_to_its_document(server, incident, tmp_path):
    options = "--checks all --max-examples 5 --seed 1 --generation-database none --no-shrink --no-color"
    header = f"Authorization: Bearer {server.tokens['supervisor']}"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}api/v1/openapi.json", "--header", header]
    result = subprocess.run([*command, *options.split()], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Tested: 6" in result.stdout
