"""Authentication, roles, and the rejection of cross-site and invalid requests."""

import http.client
import json
import ssl
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import trustme

from detector.dashboard.server import run_dashboard
from detector.dashboard.storage.state_directory import read_access_token
from detector.settings.broker import BrokerAddress
from detector.settings.dashboard import DashboardSettings
from detector.settings.loader import Settings
from tests.support.broker import Mosquitto, Subscriber
from tests.support.browser import PASSWORD, FakeBox, add_account, open_publisher
from tests.support.machine import allocate_port, wait_until

CLOSE_PATH = "/api/incidents/1/close"
VERDICT_BODY = json.dumps({"revision": 1, "verdict": "real"})
LOGIN_BODY = json.dumps({"name": "operator", "password": PASSWORD})
JSON_HEADERS = {"Content-Type": "application/json"}
ROLE_PATHS = ("/", "/metrics", "/api/live", "/api/events.csv", "/api/fleet/inventory", "/%61pi/fleet/log")


def send_request(server, path, body=None, headers=None):
    """Return the status, headers and content of the response, after checking its security headers."""
    if server.tls:
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, timeout=30, context=server.tls)
    else:
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    headers = server.credential | (headers or {})
    with closing(connection):
        connection.request("POST" if body else "GET", path, body, (JSON_HEADERS if body else {}) | headers)
        response = connection.getresponse()
        assert not response.headers["Access-Control-Allow-Origin"]
        assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
        return SimpleNamespace(status=response.status, headers=response.headers, content=response.read())


def start_server(stack, directory, tls=None, **options):
    broker = stack.enter_context(Mosquitto(directory))
    port = allocate_port()
    dashboard = DashboardSettings(listen=str(port), **options)
    settings = Settings(broker=BrokerAddress(broker.url), state_dir=directory / "dashboard", dashboard=dashboard)
    url = stack.enter_context(run_dashboard(settings))
    send = stack.enter_context(open_publisher(broker.port))
    token = read_access_token(settings.state_dir)
    credential = {"Authorization": f"Bearer {token}"} if token else {}
    return SimpleNamespace(port=port, url=url, tls=tls, broker=broker, send=send, credential=credential)


def open_incident(server, train, headers=None):
    """Return the id of a new incident on `train`."""
    shout = FakeBox(train).create_shout()

    def find_incidents():
        server.send(shout)  # again, in case the dashboard has not subscribed yet
        return json.loads(send_request(server, f"/api/incidents?train={train}", headers=headers).content)

    return wait_until(find_incidents)[0]["number"]


def assert_incident_is_new(server):
    assert json.loads(send_request(server, "/api/incidents/1").content)["stage"] == "new"


@pytest.fixture(scope="module")
def open_server(tmp_path_factory):
    """A dashboard without accounts, with incident 1 open."""
    with ExitStack() as stack:
        server = start_server(stack, tmp_path_factory.mktemp("open"))
        open_incident(server, "T1")
        yield server


@pytest.fixture(scope="module")
def secure_server(tmp_path_factory):
    """A dashboard with TLS, and an account for each role."""
    directory = tmp_path_factory.mktemp("secure")
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "page.pem")
    tokens = {role: add_account(directory, role, role) for role in ("metrics", "reader", "operator", "supervisor")}
    with ExitStack() as stack:
        server = start_server(stack, directory, tls, cert_file=directory / "page.pem")
        server.tokens = tokens | {"none": "", "invalid": "wrong"}
        yield server


@pytest.mark.parametrize("authorization", ["", "Bearer ", "Bearer wrong", "Bearer \xe9"])
def test_loopback_request_needs_the_access_token(open_server, authorization):
    headers = {"Authorization": authorization}
    assert [send_request(open_server, path, None, headers).status for path in ROLE_PATHS] == [200] + [401] * 5
    assert send_request(open_server, CLOSE_PATH, VERDICT_BODY, headers).status == 401
    assert send_request(open_server, "/api/session", json.dumps({"name": "Eve"}), headers).status == 401
    assert_incident_is_new(open_server)


def test_access_token_reaches_every_path(open_server):
    assert [send_request(open_server, path).status for path in ROLE_PATHS] == [200] * 6


def test_wrong_login_link_sets_no_cookie(open_server):
    assert not send_request(open_server, "/api/session-link?token=wrong").headers["Set-Cookie"]


@pytest.mark.parametrize("headers", [{"Origin": "http://other.example"}, {"Sec-Fetch-Site": "same-site"}])
def test_cross_site_request_is_rejected(open_server, headers):
    assert send_request(open_server, "/api/events.csv", None, headers).status == 403
    assert send_request(open_server, CLOSE_PATH, VERDICT_BODY, headers).status == 403
    assert_incident_is_new(open_server)


@pytest.mark.parametrize(
    ("body", "headers", "expected_statuses"),
    [
        (VERDICT_BODY, {"Content-Type": "text/plain"}, {422}),
        ("x", {"Content-Length": "1000000000"}, {413}),
        ("{", {}, {400, 422}),
        ("[" * 20_000, {}, {400, 422}),
        ('{"revision": 1, "verdict": "real", "note": "\\ud800"}', {}, {400, 422}),
    ],
    ids=["content_type", "oversized", "truncated", "nested", "surrogate"],
)
def test_invalid_body_is_rejected(open_server, body, headers, expected_statuses):
    assert send_request(open_server, CLOSE_PATH, body, headers).status in expected_statuses
    assert_incident_is_new(open_server)


@pytest.mark.parametrize(
    "query", ["events.csv?zone=../x", "shift?from_s=2&to_s=1", "timeline?train=a&carriage=b&from_s=0&to_s=nan"]
)
def test_invalid_query_is_rejected(open_server, query):
    assert send_request(open_server, f"/api/{query}").status == 422


def test_repeated_verdict_is_a_conflict(open_server):
    path = f"/api/incidents/{open_incident(open_server, 'T2')}/close"
    assert send_request(open_server, path, VERDICT_BODY).status == 200
    assert send_request(open_server, path, VERDICT_BODY).status == 409


def test_url_uses_https_with_certificate(secure_server):
    assert secure_server.url == f"https://127.0.0.1:{secure_server.port}/"


@pytest.mark.parametrize(
    ("role", "expected_statuses"),
    [
        ("none", [200, 401, 401, 401, 401, 401]),
        ("invalid", [200, 401, 401, 401, 401, 401]),
        ("metrics", [200, 200, 403, 403, 403, 403]),
        ("reader", [200, 403, 403, 403, 403, 403]),
        ("operator", [200, 200, 200, 200, 403, 403]),
        ("supervisor", [200] * 6),
    ],
)
def test_role_reaches_only_its_paths(secure_server, role, expected_statuses):
    headers = {"Authorization": f"Bearer {secure_server.tokens[role]}", "Host": "dashboard.example"}
    assert [send_request(secure_server, path, None, headers).status for path in ROLE_PATHS] == expected_statuses


def test_cross_site_login_is_rejected(secure_server):
    assert send_request(secure_server, "/api/session", LOGIN_BODY, {"Origin": "https://other.example"}).status == 403


def test_session_cookie_has_security_attributes(secure_server):
    _, *attributes = send_request(secure_server, "/api/session", LOGIN_BODY).headers["Set-Cookie"].split("; ")
    assert set(attributes) == {"HttpOnly", "SameSite=strict", "Secure"}


def test_published_verdict_names_logged_in_operator(enter_context, secure_server):
    subscriber = enter_context(Subscriber(secure_server.broker.port))
    headers = {"Cookie": send_request(secure_server, "/api/session", LOGIN_BODY).headers["Set-Cookie"].split("; ")[0]}
    open_incident(secure_server, "T1", headers)
    assert send_request(secure_server, CLOSE_PATH, VERDICT_BODY, headers).status == 200
    assert subscriber.wait_for_message("acknowledgement")["operator"] == "operator"
