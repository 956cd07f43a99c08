"""The dashboard's start-up, and its session with a real Mosquitto."""

import os
import socket
import sqlite3
from contextlib import closing

import pytest

from detector.dashboard.server import check_dashboard_files, run_dashboard
from detector.errors import InputError
from detector.settings.broker import BrokerAddress
from detector.settings.dashboard import DashboardSettings
from detector.settings.loader import Settings, load_settings
from tests.support.broker import Mosquitto, Subscriber
from tests.support.browser import DashboardProcess, FakeBox, open_publisher
from tests.support.machine import allocate_port, wait_until


def write_config(directory, text):
    (directory / "dashboard.yaml").write_text(text)
    return directory / "dashboard.yaml"


def start_dashboard(broker, state_directory):
    options = DashboardSettings(listen=str(allocate_port()))
    return run_dashboard(Settings(broker=BrokerAddress(broker.url), state_dir=state_directory, dashboard=options))


@pytest.mark.parametrize(
    ("section", "expected_error"),
    [
        ("{key_file: a.key}", "key_file is set without cert_file"),
        ("{cert_file: nowhere.pem, listen: '127.0.0.1:0'}", "give readable, unencrypted PEM files"),
        ("{password_file: password}", "accounts add"),
        ("{listen: '0.0.0.0:8080', cert_file: a.pem}", "accounts add"),
        ("{camera_url: 'javascript:alert(1)'}", "not a link"),
        ("{camera_url: 'https://video.example/{train.__class__}'}", "unknown placeholder"),
    ],
)
def test_invalid_setting_gives_one_error_line(run_cli, tmp_path, section, expected_error):
    result = run_cli("dashboard", "--config", write_config(tmp_path, f"dashboard: {section}"), "--state-dir", tmp_path)
    assert result.status == 2
    assert expected_error in result.errors[0]


@pytest.mark.parametrize(
    "text",
    [
        "dashboard: {notifications: [{name: a, webhook: 'http://127.0.0.1:9/', secret_file: absent}]}",
        "dashboard: {cert_file: absent}",
        "dashboard: {roster_file: absent}",
        "dashboard: {roster_file: headerless.csv}",
        "dashboard: {expiry_file: absent}",
        "mqtt: {username: a, password_file: absent}",
        "mqtt: {ca_file: absent}\nbroker: mqtts://127.0.0.1:9",
    ],
)
def test_unusable_file_is_rejected_before_database_opens(tmp_path, text):
    (tmp_path / "headerless.csv").write_text("T01,1\n")
    settings = load_settings(write_config(tmp_path, text), {"state_dir": tmp_path, "dashboard.listen": "127.0.0.1:0"})
    with pytest.raises(InputError) as check_error:
        check_dashboard_files(settings)
    with pytest.raises(InputError) as start_error, run_dashboard(settings):
        pass
    assert str(check_error.value) == str(start_error.value)
    assert not (tmp_path / "dashboard.sqlite").exists()


def test_dashboard_notifies_systemd(enter_context, broker, tmp_path, monkeypatch):
    systemd = enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(f"\0shout-dashboard-{os.getpid()}")
    systemd.settimeout(30)
    monkeypatch.setenv("NOTIFY_SOCKET", f"@shout-dashboard-{os.getpid()}")
    enter_context(DashboardProcess(tmp_path, broker.url))
    assert systemd.recv(100) == b"READY=1"


def test_second_dashboard_on_same_directory_is_rejected(enter_context, broker, tmp_path):
    enter_context(start_dashboard(broker, tmp_path))
    with pytest.raises(InputError, match="another dashboard"), start_dashboard(broker, tmp_path):
        pass


def test_database_of_later_format_is_rejected(broker, tmp_path):
    with closing(sqlite3.connect(tmp_path / "dashboard.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="later release"), start_dashboard(broker, tmp_path):
        pass


def test_corrupt_database_is_rejected_unmodified(broker, tmp_path):
    content = "no database" * 100
    (tmp_path / "dashboard.sqlite").write_text(content)
    with pytest.raises(InputError, match="backup"), start_dashboard(broker, tmp_path):
        pass
    assert (tmp_path / "dashboard.sqlite").read_text() == content


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_heartbeats_do_not_evict_queued_alarm(enter_context, tmp_path, protocol):
    broker = enter_context(Mosquitto(tmp_path, "allow_anonymous true\nmax_queued_messages 20"))
    config_path = write_config(tmp_path, f"mqtt: {{protocol: {protocol}}}")
    dashboard = enter_context(DashboardProcess(tmp_path, broker.url, "--config", config_path))
    dashboard.process.terminate()
    assert dashboard.process.wait(30) == 0
    box = FakeBox()
    enter_context(open_publisher(broker.port))(*(box.create_status() for _ in range(100)), box.create_shout())
    dashboard.start()
    wait_until(lambda: dashboard.get_metric("open_alarms") and dashboard.get_metric('carriages{health="online"}'))


def test_verdict_during_broker_outage_is_published_after_restart(enter_context, broker, dashboard):
    with open_publisher(broker.port) as send:
        send(FakeBox().create_shout())
    wait_until(lambda: dashboard.get_metric("open_alarms"))
    broker.kill()
    dashboard.close_incidents([1], "false", "a child")
    dashboard.kill()
    broker.start()
    subscriber = enter_context(Subscriber(broker.port))
    dashboard.start()
    assert subscriber.wait_for_message("metro/T1/2/acknowledgement")["note"] == "a child"


def test_latest_unstored_alarms_are_redelivered_after_crash(enter_context, tmp_path, broker, send):
    config_path = write_config(tmp_path, "mqtt: {protocol: 3.1.1}")  # Mosquitto then allows 20 unacknowledged messages
    dashboard = enter_context(DashboardProcess(tmp_path, broker.url, "--config", config_path))
    with closing(sqlite3.connect(tmp_path / "dashboard" / "dashboard.sqlite")) as connection:
        connection.execute("CREATE TRIGGER full BEFORE INSERT ON events BEGIN SELECT raise(ABORT, 'disk full'); END")
        send(*(FakeBox(f"T{index}").create_shout() for index in range(30)))
        wait_until(lambda: dashboard.get_metric("open_alarms") == 30)
        assert not dashboard.get_metric("storage_writable")
        dashboard.kill()
        connection.execute("DROP TRIGGER full")
    dashboard.start()
    wait_until(lambda: dashboard.get_metric("open_alarms") >= 10)


def test_quiet_period_survives_restart(run_cli, dashboard, subscriber, send):
    box = FakeBox()
    send(box.create_status(remote_control=True))
    wait_until(lambda: dashboard.get_metric('carriages{health="online"}'))
    assert run_cli("fleet", "quiet", "T1", "--hours", 1, "--url", dashboard.url).status == 0
    assert subscriber.wait_for_message("metro/T1/2/desired")["quiet_until"]
    dashboard.kill()
    dashboard.start()
    send(box.create_status(remote_control=True), box.create_shout())
    wait_until(lambda: dashboard.get_metric("open_alarms"))
    assert dashboard.get("/api/fleet/inventory")[0]["change_state"] == "pending"
    assert dashboard.get_metric("internal_errors_total") == 0


def test_fleet_routes_map_to_logged_actions(dashboard, send):
    send(FakeBox().create_status())
    wait_until(lambda: dashboard.get_metric('carriages{health="online"}'))
    for action in ("self_test", "retire", "restore", "replace"):
        assert dashboard.post(f"api/fleet/{action}", targets=["T1"])["action"] == action
