"""The `fleet` command, against a running dashboard."""

import csv
import io
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.broker import Mosquitto, Subscriber
from tests.support.browser import DashboardProcess, FakeBox, add_account, open_publisher
from tests.support.machine import allocate_port, wait_until


def write_token_files(directory):
    for role in ("operator", "supervisor"):
        (directory / role).write_text(f"{add_account(directory, role, role)}\r\n", encoding="utf-8-sig")


def start_boxes(send):
    boxes = [FakeBox("T1", "1", box="a"), FakeBox("T1", "2", box="b"), FakeBox("=T2", "1")]
    send(*(box.create_status(remote_control=True) for box in boxes))
    return boxes


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A dashboard with accounts and three boxes. T1/1 has had three false incidents and a real one."""
    directory = tmp_path_factory.mktemp("fleet")
    with ExitStack() as stack:
        broker = stack.enter_context(Mosquitto(directory))
        dashboard = stack.enter_context(DashboardProcess(directory, broker.url))
        send = stack.enter_context(open_publisher(broker.port))
        subscriber = stack.enter_context(Subscriber(broker.port))
        boxes = start_boxes(send)
        for event_number, danger in enumerate((0.6, 0.6, 0.7, 0.95), 1):
            send(boxes[0].create_shout(event_number, "end", ago_s=1000 - 100 * event_number, danger=danger))
        wait_until(lambda: dashboard.get_metric("open_alarms") == 4)
        dashboard.close_incidents([1, 2, 3], "false")
        dashboard.close_incidents([4], "real")
        write_token_files(directory)
        yield SimpleNamespace(directory=directory, url=dashboard.url, send=send, subscriber=subscriber, boxes=boxes)


@pytest.fixture
def run_fleet(run_cli, fleet):
    def run_command(*arguments, role="supervisor"):
        return run_cli("fleet", *arguments, "--url", fleet.url, "--token-file", fleet.directory / role)

    return run_command


def test_missing_token_error_names_the_flag(run_cli, fleet):
    assert "--token-file" in run_cli("fleet", "list", "--url", fleet.url).errors[0]


def test_operator_token_is_rejected(run_fleet):
    assert "needs the role supervisor" in run_fleet("list", role="operator").errors[0]


def test_set_requires_a_selection(run_fleet):
    assert "in one way" in run_fleet("set", "--detection", "threshold=0.95").errors[0]


def test_suggest_prints_a_threshold_above_the_false_incidents(run_fleet):
    assert "alarm_threshold=0.701" in run_fleet("suggest", "T1/1").out


def test_change_is_pending_until_boxes_report_its_revision(run_fleet, fleet):
    pending = run_fleet("set", "--find", "t1", "--detection", "threshold=0.95", "--wait", "0.1")
    assert pending.status == 1
    assert "T1/2: pending" in pending.out
    revision = fleet.subscriber.wait_for_message("T1/2/desired")["revision"]
    fleet.send(*(box.create_status(remote_control=True, revision=revision) for box in fleet.boxes[:2]))
    applied = run_fleet("changes", "1", "--wait", "30", "--json")
    assert applied.status == 0
    assert applied.lines[0]["applied"] == 2
    assert applied.lines[0]["author"] == "supervisor"


def test_every_action_reaches_the_inventory(run_cli, tmp_path, dashboard, send):
    start_boxes(send)
    wait_until(lambda: dashboard.get_metric('carriages{health="online"}') == 3)
    write_token_files(tmp_path)
    (tmp_path / "roster.csv").write_text("train,carriage\nT1,1\nT3,1\n")

    def run_action(*arguments):
        result = run_cli("fleet", *arguments, "--url", dashboard.url, "--token-file", tmp_path / "supervisor")
        assert result.status == 0, result.errors
        return result.out

    run_action("set", "T1", "--detection", "threshold=0.95")
    run_action("go-back", 1)
    run_action("quiet", "--all", "--hours", 1)
    run_action("self-test", "T1")
    run_action("roster", tmp_path / "roster.csv")
    run_action("retire", "T1/2")
    run_action("replace", "T1/1")
    rows = csv.DictReader(io.StringIO(run_action("list", "--csv").removeprefix("\ufeff")))
    expected_rows = [("'=T2", "online"), ("T1", "missing"), ("T1", "retired"), ("T3", "missing")]
    assert [(row["train"], row["health"]) for row in rows] == expected_rows
    assert len(run_action("changes").splitlines()) == 7
    assert "T3/1" in run_action("list", "--find", "missing")


@pytest.mark.parametrize(
    ("url", "expected_error"),
    [
        ("127.0.0.1:{port}", "cannot reach"),
        ("ftp://room.invalid", "not a dashboard's address"),
        ("http://room.invalid", "unencrypted"),
    ],
)
def test_unusable_url_is_reported(run_cli, tmp_path, url, expected_error):
    (tmp_path / "token").write_text("abc")
    result = run_cli("fleet", "list", "--url", url.format(port=allocate_port()), "--token-file", tmp_path / "token")
    assert expected_error in result.errors[0]
