"""A running dashboard shows alarms while a commit, a search or a login is blocked, or a request fails."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from detector.dashboard import server
from detector.dashboard.accounts.sessions import SessionManager
from detector.dashboard.fleet_client.client import DashboardClient
from detector.dashboard.history.search import EventMatch, HistoryReader
from detector.dashboard.storage import database
from detector.dashboard.storage.state_directory import read_access_token
from detector.errors import InputError
from detector.protocol.mqtt.connection import Connection
from detector.settings.broker import BrokerAddress, MqttSettings
from detector.settings.dashboard import DashboardSettings
from detector.settings.loader import Settings
from tests.support.browser import FakeBox
from tests.support.machine import allocate_port, wait_until


class Gate:
    """Blocks the threads that call `block`, until it is opened."""

    def __init__(self):
        self.is_reached = threading.Event()
        self.is_open = threading.Event()

    def block(self):
        self.is_reached.set()
        self.is_open.wait(120)


@pytest.fixture
def app(enter_context, tmp_path, broker, monkeypatch):
    """A dashboard in this process, on MQTT 3.1.1, where Mosquitto sends only 20 unacknowledged messages."""
    app = SimpleNamespace(gate=Gate(), acknowledged=[], pool=enter_context(ThreadPoolExecutor()))
    open_original, acknowledge = server.open_database, Connection.acknowledge

    def capture_database(state_directory):
        app.database = open_original(state_directory)
        return app.database

    def record_acknowledgement(connection, message):
        app.acknowledged.append(message)
        acknowledge(connection, message)

    monkeypatch.setattr(server, "open_database", capture_database)
    monkeypatch.setattr(Connection, "acknowledge", record_acknowledgement)
    monkeypatch.setattr(database, "STALL_TIMEOUT_S", 120)
    monkeypatch.setattr("detector.dashboard.mqtt_session.TAKEOVER_TIMEOUT_S", 0)
    options = DashboardSettings(listen=str(allocate_port()))
    mqtt = MqttSettings(protocol="3.1.1")
    url = enter_context(
        server.run_dashboard(
            Settings(broker=BrokerAddress(broker.url), mqtt=mqtt, state_dir=tmp_path, dashboard=options)
        )
    )
    app.client = DashboardClient(url, None, None)
    wait_until(lambda: get_snapshot(app)["problems"]["broker"] is None)
    yield app
    app.gate.is_open.set()


def get_snapshot(app):
    return app.client.get("live")["updates"][0]


def wait_for_alarms(app, count):
    wait_until(lambda: len(get_snapshot(app)["incidents"]) == count)


def block_statement(app, prefix):
    app.database.connection.set_trace_callback(lambda sql: sql.startswith(prefix) and app.gate.block())


def raise_error(*_, **__):
    raise RuntimeError("injected")


def test_blocked_commit_does_not_delay_alarms(app, send):
    block_statement(app, "COMMIT")
    send(FakeBox("T1").create_shout())
    assert app.gate.is_reached.wait(30)
    send(FakeBox("T2").create_shout())
    wait_for_alarms(app, 2)


def test_alert_is_acknowledged_only_after_its_commit(app, send):
    block_statement(app, "COMMIT")
    send(*(FakeBox(f"T{index}").create_shout() for index in range(15)))
    wait_for_alarms(app, 15)
    send(FakeBox("T99").create_shout())
    wait_for_alarms(app, 16)  # so the session has had its chance to acknowledge the first 15
    assert app.acknowledged == []
    app.gate.is_open.set()
    wait_until(lambda: len(app.acknowledged) == 16)
    with closing(sqlite3.connect(app.database.path)) as connection:
        assert connection.execute("SELECT count(*) FROM incidents").fetchone() == (16,)


def test_stalled_disk_does_not_exhaust_broker_window(app, send, monkeypatch):
    monkeypatch.setattr(database, "STALL_TIMEOUT_S", 0.01)
    block_statement(app, "COMMIT")
    send(*(FakeBox(f"T{index}").create_shout() for index in range(30)))
    wait_for_alarms(app, 30)
    assert get_snapshot(app)["problems"]["storage"] == "the disk does not respond"


def test_stalled_disk_keeps_acknowledgements_in_order(app, send, monkeypatch):
    monkeypatch.setattr(database, "STALL_TIMEOUT_S", 0.01)
    block_statement(app, "COMMIT")
    send(*(FakeBox(f"T{index}").create_shout(severity="notice" if index % 5 else "alarm") for index in range(30)))
    wait_until(lambda: len(app.acknowledged) >= 20)
    assert app.acknowledged == list(range(1, 21))  # Mosquitto numbers its packets from 1


def test_blocked_purge_does_not_delay_alarms(app, send, monkeypatch):
    block_statement(app, "DELETE FROM samples")
    monkeypatch.setattr("detector.dashboard.periodic_tasks.SAVE_INTERVAL_S", 0)
    assert app.gate.is_reached.wait(30)
    send(FakeBox().create_shout())
    wait_for_alarms(app, 1)


def test_login_waiting_for_disk_does_not_delay_alarms(app, send):
    block_statement(app, "REPLACE INTO documents (kind, name, content) VALUES ('session'")
    token = read_access_token(app.database.path.parent)
    login = app.pool.submit(app.client.post_json, "session", name="Ana", password=token)
    assert app.gate.is_reached.wait(30)
    send(FakeBox().create_shout())
    wait_for_alarms(app, 1)
    assert not login.done()


def test_blocked_search_does_not_delay_alarms(app, send, monkeypatch):
    def read_while_blocked(cursor, row_type, errors):
        if row_type is EventMatch:
            app.gate.block()  # inside the query's read transaction
        return database.read_rows(cursor, row_type, errors)

    send(FakeBox("T1").create_shout(), FakeBox("T2").create_shout())
    wait_until(lambda: len(app.acknowledged) == 2)
    monkeypatch.setattr("detector.dashboard.history.search.read_rows", read_while_blocked)
    search = app.pool.submit(app.client.get, "events")
    assert app.gate.is_reached.wait(30)
    send(FakeBox("T3").create_shout())
    wait_for_alarms(app, 3)
    wait_until(lambda: len(app.acknowledged) == 3)
    assert not search.done()


@pytest.mark.parametrize(
    ("owner", "method"), [(HistoryReader, "find_events"), (SessionManager, "authenticate_request")]
)
def test_failing_request_is_reported(app, send, monkeypatch, owner, method):
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, raise_error)
        with pytest.raises(InputError, match="internal error; see its log"):
            app.client.get("events")
    send(FakeBox().create_shout())
    wait_for_alarms(app, 1)
    assert "http_request" in get_snapshot(app)["problems"]["internal"]


def test_database_error_in_request_is_reported(app, monkeypatch):
    monkeypatch.setattr(
        HistoryReader, "find_events", lambda reader, _: reader.query_rows(tuple, "SELECT * FROM absent")
    )
    with pytest.raises(InputError, match="check the server's disk"):
        app.client.get("events")
    wait_until(lambda: "http_request" in (get_snapshot(app)["problems"]["internal"] or ""))


def test_failing_publication_is_reported(app, send, monkeypatch):
    send(FakeBox("T1").create_shout())
    wait_for_alarms(app, 1)
    monkeypatch.setattr(Connection, "publish_payload", raise_error)
    app.client.post_json("incidents/1/close", revision=1, verdict="real")
    wait_until(lambda: "mqtt_publish" in (get_snapshot(app)["problems"]["internal"] or ""))
    send(FakeBox("T2").create_shout())
    wait_until(lambda: get_snapshot(app)["open_alarms"] == 1)
