"""One dashboard with two webhooks: `recorder` is tested, and `hanging` never responds."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from standardwebhooks import Webhook

from detector.cli import main
from tests.support.broker import Mosquitto
from tests.support.browser import DashboardProcess, FakeBox, open_publisher
from tests.support.machine import wait_until
from tests.support.notifications import SECRET, Receiver, respond_never, respond_with, write_config


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    """The dashboard was killed while the recorder's request for the first of three incidents had no response."""
    directory = tmp_path_factory.mktemp("notifications")
    with ExitStack() as stack:
        recorder, hanging = (stack.enter_context(Receiver(respond_never)) for _ in range(2))
        broker = stack.enter_context(Mosquitto(directory))
        config_path = write_config(directory, {"recorder": recorder.url, "hanging": hanging.url}, escalate_after_s=3600)
        dashboard = stack.enter_context(DashboardProcess(directory, broker.url, "--config", config_path))
        send = stack.enter_context(open_publisher(broker.port))
        send(FakeBox("T1").create_shout(state="end"))
        wait_until(lambda: recorder.requests)
        dashboard.close_incidents([1], "real")
        send(FakeBox("T2").create_shout(state="end"))
        dashboard.kill()
        send(FakeBox("T3").create_shout(state="end"))
        recorder.respond = respond_with(204)
        dashboard.start()
        wait_until(lambda: len({request.headers["webhook-id"] for request in recorder.requests}) >= 4)
        dashboard.close_incidents([2, 3], "false")
        wait_until(lambda: len({request.headers["webhook-id"] for request in recorder.requests}) >= 6)
        yield SimpleNamespace(
            directory=directory, dashboard=dashboard, recorder=recorder, requests=recorder.requests[:]
        )


@pytest.fixture
def dashboard(system):
    system.recorder.respond = respond_with(204)
    return system.dashboard


def test_kill_loses_no_notification(system):
    payloads = [Webhook(SECRET).verify(request.body, request.headers) for request in system.requests]
    for train in ("T1", "T2", "T3"):
        types = [payload["type"] for payload in payloads if payload["data"]["train"] == train]
        assert list(dict.fromkeys(types)) == ["incident.opened", "incident.closed"]


def test_retry_after_kill_keeps_id(system):
    first, *others = system.requests
    assert {other.headers["webhook-id"] for other in others if other.body == first.body} == {
        first.headers["webhook-id"]
    }


@pytest.mark.parametrize(("status", "exit_code", "output"), [(200, 0, "sent"), (500, 1, "HTTP 500")])
def test_command_reports_test_result(system, dashboard, capsys, status, exit_code, output):
    system.recorder.respond = respond_with(status)
    assert main(["fleet", "test-notification", "recorder", "--url", dashboard.url]) == exit_code
    assert capsys.readouterr().out == f"recorder: {output}\n"


def test_command_lists_pending_counts(dashboard, capsys):
    assert main(["fleet", "notifications", "--url", dashboard.url]) == 0
    assert capsys.readouterr().out.splitlines()[2].split()[:3] == ["hanging", "webhook", "6"]


def test_record_lists_notified_targets(open_page):
    log = open_page("#incident?number=1").locator("#incident-log")
    expect(log).to_contain_text("Notified recorder: closed.")
    expect(log).to_contain_text("Not yet delivered to hanging: opened.")


def test_failed_test_from_page_shows_in_banner(system, open_page):
    system.recorder.respond = respond_with(503)
    page = open_page("#fleet")
    page.locator("button[data-target=recorder]").click()
    expect(page.locator("#notification-state")).to_have_text("The test to recorder failed: HTTP 503.")
    expect(page.locator("#subline")).to_contain_text("cannot notify recorder (HTTP 503)")
