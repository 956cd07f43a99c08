"""Delivery to a real Mosquitto that is killed, suspended, unreachable or restricted."""

import logging
import signal
import time
from contextlib import suppress

import pytest

from detector.daemon.delivery import echo_check, mqtt_publisher
from detector.embedded_broker import run_embedded_broker
from detector.protocol.mqtt import connection, reconnect
from detector.protocol.mqtt.background_subscriber import subscribe_in_background
from detector.protocol.mqtt.connection import BrokerError, ConnectionFactory
from detector.protocol.mqtt.in_flight import InFlightWindow
from detector.settings.broker import BrokerAddress, MqttSettings
from detector.throttled_log import BURST_LINE_COUNT
from tests.support.alerts import MESSAGE_FACTORY, get_event_number, make_alert
from tests.support.broker import Mosquitto, Subscriber, TcpProxy, start_strict_mosquitto
from tests.support.machine import wait_until


def test_reconnect_sends_live_alert_before_late_backlog(enter_context, broker, subscriber, start_publisher):
    proxy = enter_context(TcpProxy(broker.port))
    proxy.drops_traffic = True
    publisher = start_publisher(proxy.url)
    for event_number in range(50):
        publisher.send_alert(make_alert(event_number, unix_s=1e9), time.monotonic() - 60)
    publisher.send_alert(make_alert(50), time.monotonic() + 60)
    proxy.drops_traffic = False
    wait_until(lambda: len(subscriber.get_payloads("shout")) == 51 and not publisher.pending_count)
    live_shout, *backlog = subscriber.get_payloads("shout")
    assert get_event_number(live_shout["id"]) == 50
    assert live_shout["late"] is False
    assert [get_event_number(shout["id"]) for shout in backlog] == list(range(50))
    assert {shout["late"] for shout in backlog} == {True}
    assert {shout["time"] for shout in backlog} == {"2001-09-09T01:46:40.000Z"}


def test_each_broker_start_receives_latest_retained_state(broker, start_publisher):
    broker.kill()
    publisher = start_publisher(broker.url)
    for phase in ("standby", "departure", "cruise"):
        publisher.publish_retained(MESSAGE_FACTORY.create_environment(0, phase, 0.9, "acoustic"))
    wait_until(lambda: "cannot reach" in publisher.connection_problem)
    for _ in range(2):
        broker.start()
        with Subscriber(broker.port) as subscriber:
            assert subscriber.wait_for_message("environment")["state"] == "cruise"
        broker.kill()


def test_alert_stays_pending_until_puback(broker, subscriber, start_publisher):
    publisher = start_publisher(broker.url)
    wait_until(lambda: not publisher.connection_problem)
    broker.suspend()
    publisher.send_alert(make_alert(1), time.monotonic())
    wait_until(lambda: publisher.connection_problem)
    assert publisher.pending_count == 1
    broker.resume()
    wait_until(lambda: not publisher.pending_count)
    assert get_event_number(subscriber.wait_for_message("shout")["id"]) == 1


def test_publisher_recovers_from_half_open_connection(enter_context, broker, subscriber, start_publisher):
    proxy = enter_context(TcpProxy(broker.port))
    publisher = start_publisher(proxy.url)
    publisher.publish_retained(MESSAGE_FACTORY.create_status(0, "online", {}))
    subscriber.wait_for_message("status")
    proxy.drops_traffic = True
    publisher.send_alert(make_alert(1), time.monotonic())
    wait_until(lambda: publisher.connection_problem)
    proxy.drops_traffic = False
    subscriber.wait_for_message("shout")
    wait_until(lambda: len(subscriber.get_payloads("status", state="online")) == 2)
    retained_status = enter_context(Subscriber(broker.port)).wait_for_message("status")
    assert retained_status["state"] == "online", "the will must not replace the current status"


def test_denied_alert_is_retried_until_acl_allows_it(enter_context, tmp_path, start_publisher):
    acl_path = tmp_path / "acl"
    acl_path.write_text("topic read #\ntopic write metro/+/+/status\n")
    broker = enter_context(Mosquitto(tmp_path, f"allow_anonymous true\nacl_file {acl_path}"))
    subscriber = enter_context(Subscriber(broker.port))
    publisher = start_publisher(broker.url)
    publisher.send_alert(make_alert(1), time.monotonic())
    assert "metro/T1/2/shout" in wait_until(lambda: publisher.problems.get("publish_denied"))
    assert publisher.pending_count == 1
    acl_path.write_text("topic readwrite #\n")
    broker.process.send_signal(signal.SIGHUP)
    subscriber.wait_for_message("shout")
    wait_until(lambda: not publisher.problems and not publisher.pending_count)


@pytest.fixture
def _short_timeouts(monkeypatch):
    monkeypatch.setattr(reconnect, "RECONNECT_DELAY_RANGE_S", (0.01, 0.01))
    monkeypatch.setattr(connection, "MIN_RESPONSE_TIMEOUT_S", 0.2)
    monkeypatch.setattr(mqtt_publisher, "POLL_TIMEOUT_S", 0.02)
    monkeypatch.setattr(echo_check, "RETRY_DELAY_RANGE_S", (0.05, 0.05))


@pytest.fixture
def start_acl_broker(enter_context, tmp_path):
    def start(rules):
        (tmp_path / "acl").write_text(rules)
        return enter_context(Mosquitto(tmp_path, f"allow_anonymous true\nacl_file {tmp_path / 'acl'}"))

    return start


@pytest.mark.usefixtures("_short_timeouts")
def test_silently_denied_alerts_wait_until_acl_allows_them(enter_context, tmp_path, start_acl_broker, start_publisher):
    broker = start_acl_broker("topic read #\ntopic write metro/+/+/status\n")
    subscriber = enter_context(Subscriber(broker.port))
    publisher = start_publisher(broker.url, protocol="3.1.1")
    for event_number in range(20):
        publisher.send_alert(make_alert(event_number), time.monotonic())
    assert "metro/T1/2/shout" in wait_until(lambda: publisher.problems.get("publish_denied"))
    assert publisher.pending_count == 20
    (tmp_path / "acl").write_text("topic readwrite #\n")
    broker.process.send_signal(signal.SIGHUP)
    wait_until(lambda: len({shout["id"] for shout in subscriber.get_payloads("shout")}) == 20)
    wait_until(lambda: not publisher.problems and not publisher.pending_count)


@pytest.mark.usefixtures("_short_timeouts")
def test_silently_denied_status_is_reported(start_acl_broker, start_publisher):
    publisher = start_publisher(start_acl_broker("topic read #\n").url, protocol="3.1.1")
    publisher.publish_retained(MESSAGE_FACTORY.create_status(0, "online", {}))
    assert "metro/T1/2/status" in wait_until(lambda: publisher.problems.get("publish_denied"))


@pytest.mark.usefixtures("_short_timeouts")
def test_unreadable_shout_topic_does_not_withhold_new_alerts(enter_context, start_acl_broker, start_publisher):
    broker = start_acl_broker("topic write #\nuser reader\ntopic read #\n")
    subscriber = enter_context(Subscriber(broker.port, login=("reader", "")))
    publisher = start_publisher(broker.url, protocol="3.1.1")
    publisher.send_alert(make_alert(1), time.monotonic())
    wait_until(lambda: publisher.problems)
    publisher.send_alert(make_alert(2), time.monotonic())
    subscriber.wait_for_message("shout", id=make_alert(2).event_id)


def test_embedded_broker_confirms_alerts_by_echo(enter_context, start_publisher):
    publisher = start_publisher(str(enter_context(run_embedded_broker())), protocol="3.1.1")
    publisher.send_alert(make_alert(1), time.monotonic())
    wait_until(lambda: not publisher.pending_count or publisher.problems)
    assert publisher.problems == {}


def test_denial_of_unused_topic_expires(start_acl_broker, start_publisher, monkeypatch):
    publisher = start_publisher(start_acl_broker("topic read #\n").url)
    publisher.publish_response(MESSAGE_FACTORY.create_replay_result(0, "boot", 0, ()))
    wait_until(lambda: "publish_denied" in publisher.problems)
    monkeypatch.setattr(mqtt_publisher, "REPORT_DURATION_S", 0)
    assert publisher.problems == {}


@pytest.mark.usefixtures("_short_timeouts")
def test_round_trip_above_initial_timeouts_delivers_alert(enter_context, broker, start_publisher, monkeypatch, caplog):
    monkeypatch.setattr(reconnect, "CONNECT_TIMEOUTS_S", (0.1, 10))
    proxy = enter_context(TcpProxy(broker.port))
    proxy.delay_s = 0.15
    publisher = start_publisher(proxy.url)
    publisher.send_alert(make_alert(1), time.monotonic())
    wait_until(lambda: not publisher.pending_count)
    assert "does not respond in time" in caplog.text
    assert "CONNACK" not in caplog.text


@pytest.fixture
def evicted_publisher(_short_timeouts, broker, start_publisher, caplog):
    """A publisher whose connection another client with its id has closed at least ten times."""
    caplog.set_level(logging.INFO, "detector")
    publisher = start_publisher(broker.url)

    def evict_publisher():
        with suppress(BrokerError):  # the publisher may reconnect meanwhile, and evict this client
            ConnectionFactory(BrokerAddress(broker.url), MqttSettings(), "box").connect().close()
        return publisher._reconnector.short_connection_count

    wait_until(lambda: evict_publisher() >= 10)
    return publisher


def test_flapping_connection_does_not_flood_log(evicted_publisher, caplog):
    assert len(caplog.get_records("setup")) == BURST_LINE_COUNT


def test_flapping_connection_is_reported_until_stable(evicted_publisher, monkeypatch):
    assert "certificate" in evicted_publisher.problems["connection_unstable"]
    monkeypatch.setattr(reconnect, "STABLE_DURATION_S", 0)
    assert evicted_publisher.problems == {}


def test_reconnect_rate_is_limited(enter_context, broker, start_publisher):
    broker.kill()
    proxy = enter_context(TcpProxy(broker.port))
    started_at = time.monotonic()
    start_publisher(proxy.url)
    wait_until(lambda: proxy.connection_count >= 3)
    assert proxy.connection_count <= 1 + 2 * (time.monotonic() - started_at)


@pytest.mark.parametrize("limit", ["retain_available false", "max_qos 0", "retain_available false\nmax_qos 0"])
def test_limited_broker_receives_alerts_with_reported_problem(enter_context, tmp_path, start_publisher, limit):
    broker = enter_context(Mosquitto(tmp_path, f"allow_anonymous true\n{limit}"))
    received = []
    factory = ConnectionFactory(BrokerAddress(broker.url), MqttSettings(), "reader")
    enter_context(subscribe_in_background(factory, ["metro/#"], received.append))
    publisher = start_publisher(broker.url)
    publisher.publish_retained(MESSAGE_FACTORY.create_status(0, "online", {}))
    for event_number in range(20):
        publisher.send_alert(make_alert(event_number), time.monotonic())
    wait_until(lambda: len(received) == 21 and not publisher.pending_count)
    assert "does not support" in publisher.problems["broker_limited"]


def test_denied_subscription_is_reported_without_blocking_alerts(enter_context, tmp_path, start_publisher):
    broker = enter_context(start_strict_mosquitto(tmp_path, "metro/#"))
    subscriber = enter_context(Subscriber(broker.port))
    publisher = start_publisher(broker.url)
    publisher.subscribe("metro/T1/2/replay", print)
    publisher.subscribe("vehicle/speed", print)
    publisher.subscribe("optional/topic", print, is_optional=True)
    publisher.send_alert(make_alert(1), time.monotonic())
    subscriber.wait_for_message("shout")
    assert "subscription to vehicle/speed;" in wait_until(lambda: publisher.problems.get("subscription_denied"))


def test_disconnect_on_subscribe_does_not_block_alerts(broker, subscriber, start_publisher, monkeypatch):
    monkeypatch.setattr(reconnect, "RECONNECT_DELAY_RANGE_S", (0.01, 0.01))
    broker.suspend()
    publisher = start_publisher(broker.url)
    publisher.subscribe("vehicle/\x01", print)  # Mosquitto disconnects on a control character
    publisher.send_alert(make_alert(1), time.monotonic())
    broker.resume()
    subscriber.wait_for_message("shout")
    assert "subscription_denied" in publisher.problems


def test_in_flight_count_respects_receive_maximum(enter_context, tmp_path, start_publisher, monkeypatch):
    broker = enter_context(Mosquitto(tmp_path, "allow_anonymous true\nmax_inflight_messages 2"))
    in_flight_counts = []
    original_poll = InFlightWindow.poll

    def count_then_poll(window, *arguments):
        in_flight_counts.append(len(window))
        return original_poll(window, *arguments)

    monkeypatch.setattr(InFlightWindow, "poll", count_then_poll)
    broker.suspend()
    publisher = start_publisher(broker.url)
    publisher.publish_retained(MESSAGE_FACTORY.create_status(0, "online", {}))
    for event_number in range(10):
        publisher.send_alert(make_alert(event_number), time.monotonic())
    broker.resume()
    wait_until(lambda: not publisher.pending_count)
    assert max(in_flight_counts) == 2


def test_overflow_is_reported_until_outbox_is_empty(broker, start_publisher):
    broker.kill()
    publisher = start_publisher(broker.url)
    for event_number in range(1003):
        publisher.send_alert(make_alert(event_number), time.monotonic())
    assert publisher.problems["outbox_overflow"].startswith("3 messages")
    broker.start()
    wait_until(lambda: not publisher.pending_count)
    wait_until(lambda: not publisher.problems)
    assert publisher.lost_count == 3
