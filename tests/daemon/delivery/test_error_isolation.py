"""An exception at any entry point of delivery is logged and counted, and alerts still reach a real broker."""

import logging
import time
import zlib

import pytest
from msgspec import Raw

from detector.daemon.delivery import mqtt_publisher, outbox_store
from detector.daemon.delivery.journal import Journal
from detector.daemon.delivery.mqtt_publisher import MqttPublisher
from detector.daemon.delivery.outbox import Outbox
from detector.daemon.delivery.outbox_codec import Entry, encode_records
from detector.daemon.delivery.subscriptions import SubscriptionManager
from detector.protocol.codec import Message
from detector.protocol.mqtt import reconnect
from detector.protocol.mqtt.connection import Connection
from detector.protocol.mqtt.in_flight import InFlightWindow
from detector.throttled_log import BURST_LINE_COUNT
from tests.support.alerts import MESSAGE_FACTORY, get_event_number, make_alert
from tests.support.machine import wait_until
from tests.support.outbox import get_queued_events, open_outbox, reopen_outbox, write_outbox


def raise_error(*_, **__):
    raise RuntimeError("injected")


def inject_single_error(monkeypatch, owner, name):
    """Make only the next call of `owner.name` raise."""
    original = getattr(owner, name)

    def restore_then_raise(*_, **__):
        setattr(owner, name, original)
        raise_error()

    monkeypatch.setattr(owner, name, restore_then_raise)


def wait_for_events(subscriber, expected_numbers):
    wait_until(
        lambda: {get_event_number(shout["id"]) for shout in subscriber.get_payloads("shout")} == expected_numbers
    )


@pytest.fixture(autouse=True)
def _short_delays(monkeypatch):
    monkeypatch.setattr(reconnect, "RECONNECT_DELAY_RANGE_S", (0.01, 0.01))
    monkeypatch.setattr(mqtt_publisher, "RETRY_DELAY_S", 0.05)
    monkeypatch.setattr(mqtt_publisher, "POLL_TIMEOUT_S", 0.05)


@pytest.mark.parametrize(
    ("owner", "name", "entry_point"),
    [
        (Entry, "encode_with_flags", "outbox_record"),
        (Journal, "extend_span", "outbox_journal"),
        (Journal, "add_entry", "outbox_journal"),
        (Journal, "restore_boots", "outbox_journal"),
        (outbox_store, "encode_records", "outbox_store"),
        (SubscriptionManager, "subscribe_if_due", "publisher_task"),
        (MqttPublisher, "_send_retained", "publisher_task"),
        (MqttPublisher, "_send_responses", "publisher_task"),
        (MESSAGE_FACTORY, "create_status", "mqtt_will"),
    ],
)
def test_persistent_error_blocks_no_alert_across_restarts(
    broker, subscriber, start_publisher, tmp_path, errors, monkeypatch, caplog, owner, name, entry_point
):
    write_outbox(tmp_path, 1)
    monkeypatch.setattr(owner, name, raise_error)
    for event_number in (1, 2):
        publisher = start_publisher(broker.url)
        publisher.send_alert(make_alert(event_number), time.monotonic())
        wait_for_events(subscriber, set(range(event_number + 1)))
        publisher.close(20)
    assert errors.recent_errors == {entry_point: "RuntimeError"}
    assert errors.error_counts[entry_point] >= 2
    assert f"in {entry_point}: RuntimeError" in caplog.text


@pytest.mark.parametrize(
    ("owner", "name", "entry_point"),
    [
        (outbox_store, "load_outbox", "outbox_store"),
        (Outbox, "get_transmissions", "publisher_task"),
        (Connection, "publish_payload", "publisher_message"),
        (Outbox, "mark_delivered", "publisher_puback"),
        (InFlightWindow, "poll", "mqtt_session"),
    ],
)
def test_transient_error_loses_no_alert(
    broker, subscriber, start_publisher, tmp_path, errors, monkeypatch, owner, name, entry_point
):
    write_outbox(tmp_path, 1)
    inject_single_error(monkeypatch, owner, name)
    publisher = start_publisher(broker.url)
    publisher.send_alert(make_alert(1), time.monotonic())
    wait_for_events(subscriber, {0, 1})
    wait_until(lambda: not publisher.pending_count)
    assert errors.error_counts == {entry_point: 1}


def test_persistent_session_error_does_not_flood_log(broker, start_publisher, errors, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "detector")
    monkeypatch.setattr(InFlightWindow, "poll", raise_error)
    start_publisher(broker.url)
    wait_until(lambda: errors.error_counts.get("mqtt_session", 0) >= 10)
    assert caplog.text.count("connected to") == BURST_LINE_COUNT


def test_failing_retained_message_handler_survives_restart(broker, subscriber, start_publisher, errors):
    topic = "metro/T1/2/desired"
    subscriber.publish(topic, {"revision": 1}, retain=True)
    for run_number in (1, 2):
        publisher = start_publisher(broker.url)
        publisher.subscribe(topic, raise_error)
        wait_until(lambda count=run_number: errors.error_counts == {"mqtt_message": count})
        publisher.send_alert(make_alert(run_number), time.monotonic())
        wait_for_events(subscriber, set(range(1, run_number + 1)))
        publisher.close(20)
    assert errors.error_counts == {"mqtt_message": 2}
    assert subscriber.get_payloads("status", state="lost") == []


@pytest.mark.parametrize("retry_delay_s", [0.05, 0.0001])
def test_unpublishable_entries_do_not_block_backlog(
    broker, subscriber, start_publisher, tmp_path, errors, monkeypatch, retry_delay_s
):
    """With the shorter delay, the first entries are due again before the last one has been attempted."""
    monkeypatch.setattr(mqtt_publisher, "RETRY_DELAY_S", retry_delay_s)
    invalid_entries = [Entry(f"key-{index}", "metro/#/shout", Raw(b"{}"), "event", True) for index in range(50)]
    lines, _ = encode_records([*invalid_entries, Entry.from_alert(make_alert(1), 0)], 0)
    (tmp_path / "outbox.log").write_bytes(lines)
    publisher = start_publisher(broker.url)
    wait_for_events(subscriber, {1})
    wait_until(lambda: publisher.pending_count == 50)
    assert errors.recent_errors == {"publisher_message": "ValueError"}


def test_unencodable_retained_message_does_not_block_others(broker, subscriber, start_publisher, errors):
    publisher = start_publisher(broker.url)
    publisher.publish_retained(Message("metro/T1/2/environment", {"state": object()}))
    publisher.publish_retained(MESSAGE_FACTORY.create_status(0, "online", {}))
    subscriber.wait_for_message("status", state="online")
    assert errors.recent_errors == {"publisher_message": "TypeError"}


@pytest.mark.parametrize("body", [b'1 {"type":"alert","key":7}', b'1 {"type":"unknown"}', b"1 {", b"no count"])
def test_undecodable_record_does_not_hide_others(tmp_path, errors, body):
    path = write_outbox(tmp_path, 2)
    header, *entries = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([header, b"%08x %s\n" % (zlib.crc32(body), body), *entries]))
    for expected_problems in (["outbox_corrupt"], []):
        outbox = reopen_outbox(tmp_path, errors=errors)
        assert get_queued_events(outbox) == [(0, True), (1, True)]
        assert list(outbox.problems) == expected_problems
    assert errors.error_counts == {"outbox_record": 1}


def test_failing_milestone_observer_loses_no_alert(tmp_path, errors):
    outbox = open_outbox(tmp_path, errors=errors, on_milestone=raise_error)
    outbox.add_alert(make_alert(0), 0)
    assert get_queued_events(outbox) == [(0, False)]
    outbox.close(10)
    assert errors.error_counts == {"outbox_milestone": 2}
    assert get_queued_events(reopen_outbox(tmp_path)) == [(0, True)]
