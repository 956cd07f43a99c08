"""The dashboard's persistent session, beside a copy of the dashboard, and on a broker that denies a topic."""

import shutil
import signal
import socket
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from detector.dashboard.clock import DAY_S
from detector.dashboard.mqtt_session import MqttSession
from detector.dashboard.publish_queue import RETRY_DELAY_S
from detector.error_boundary import REPORT_DURATION_S
from detector.protocol.codec import Message, get_subscriptions
from detector.protocol.messages import SelfTestRequest
from detector.protocol.mqtt import reconnect
from detector.protocol.mqtt.connection import ConnectionFactory
from detector.settings.broker import BrokerAddress, MqttSettings
from detector.threads import run_in_background
from tests.support.broker import Mosquitto, Subscriber, TcpProxy
from tests.support.browser import FakeBox, open_publisher
from tests.support.dashboard import DashboardHarness
from tests.support.machine import wait_until
from tests.support.network import BrokerNetwork


@pytest.fixture
def start_dashboard(enter_context, tmp_path, monkeypatch):
    """A function that starts a dashboard, by default from a copy of one state directory."""
    monkeypatch.setattr(reconnect, "RECONNECT_DELAY_RANGE_S", (0.05, 0.1))
    with DashboardHarness(tmp_path / "backup"):
        pass

    def start(name, url, is_copy=True, **settings):
        mqtt = MqttSettings(**settings)
        if is_copy:
            shutil.copytree(tmp_path / "backup", tmp_path / name)
        harness = enter_context(DashboardHarness(tmp_path / name, mqtt=mqtt))
        services = harness.services
        factory = ConnectionFactory(BrokerAddress(url), mqtt, services.identity.client_id, is_persistent=True)
        queues = (services.publish_queue, services.incident_channel)
        session = MqttSession(factory, services.identity, mqtt, harness.database, services.router, *queues)
        for target in (harness.database.run_writer, session.run):
            enter_context(run_in_background(target))
        wait_until(lambda: session.problem is None or "within seconds" in session.problem)
        return SimpleNamespace(harness=harness, session=session, identity=services.identity)

    return start


def create_alarms(count):
    return [FakeBox("T1", str(index)).create_shout() for index in range(count)]


def wait_for_alarms(dashboards, count):
    wait_until(lambda: all(dashboard.harness.get_metric("open_alarms") == count for dashboard in dashboards))


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_restored_copy_takes_its_own_session(start_dashboard, broker, protocol):
    dashboards = [start_dashboard(name, broker.url, protocol=protocol) for name in ("primary", "standby")]
    wait_until(lambda: len({dashboard.identity.client_id for dashboard in dashboards}) == 2)
    with open_publisher(broker.port) as send:
        send(*create_alarms(20))
    wait_for_alarms(dashboards, 20)


def test_copies_with_one_certificate_both_receive_every_alarm(enter_context, start_dashboard, tmp_path):
    network = BrokerNetwork(tmp_path)
    broker = enter_context(network.create_shore_broker())
    tls_files = network.get_tls_files("control-room")
    dashboards = [start_dashboard(name, broker.url, **tls_files) for name in ("primary", "standby")]
    with closing(network.connect(broker, "T1")) as bridge:
        for alarm in create_alarms(20):
            bridge.publish(alarm)
            wait_until(lambda: bridge.poll(0.1))
    wait_for_alarms(dashboards, 20)
    wait_until(lambda: all("certificate" in (dashboard.session.problem or "") for dashboard in dashboards))


def test_flapping_link_keeps_session(enter_context, start_dashboard, broker):
    proxy = enter_context(TcpProxy(broker.port))
    dashboard = start_dashboard("primary", proxy.url)
    client_id = dashboard.identity.client_id
    with open_publisher(broker.port) as send:
        for count, alarm in enumerate(create_alarms(3), 1):
            proxy.rejects_connections = True
            wait_until(lambda: dashboard.session.problem)
            send(alarm)
            proxy.rejects_connections = False
            wait_for_alarms([dashboard], count)
    assert dashboard.identity.client_id == client_id


def wait_with_retries(harness, condition):
    def advance_and_check():
        harness.advance_time(RETRY_DELAY_S)
        return condition()

    wait_until(advance_and_check)


@pytest.fixture(params=["5", "3.1.1"])
def denied_state(request, enter_context, start_dashboard, tmp_path):
    """A dashboard with another topic prefix, whose broker has denied the state of its first incident."""
    (acl_path := tmp_path / "shore.acl").write_text(
        "topic read #\ntopic write +/+/+/shout\ntopic +/+/+/acknowledgement\n"
    )
    broker = enter_context(Mosquitto(tmp_path, f"allow_anonymous true\nacl_file {acl_path}"))
    subscriber = enter_context(Subscriber(broker.port))
    prefix = "metro/north/{train}-{carriage}"
    harness = start_dashboard("primary", broker.url, prefix=prefix, protocol=request.param).harness
    with open_publisher(broker.port) as send:
        send(Message("metro/north/T1-2/shout", harness.create_box().create_shout().payload))
    wait_with_retries(harness, lambda: "incident" in (harness.get_snapshot().problems.publishing or ""))
    return SimpleNamespace(harness=harness, broker=broker, subscriber=subscriber, acl_path=acl_path)


def test_denied_incident_state_blocks_no_verdict(denied_state):
    denied_state.harness.close_incident()
    assert denied_state.subscriber.wait_for_message("acknowledgement")["verdict"] == "real"


def test_incident_state_arrives_after_acl_is_reloaded(denied_state):
    denied_state.acl_path.write_text("topic #\n")
    denied_state.broker.process.send_signal(signal.SIGHUP)
    harness, subscriber = denied_state.harness, denied_state.subscriber
    wait_with_retries(harness, lambda: subscriber.get_payloads("metro/north/T1-2/incident", stage="new"))
    wait_with_retries(harness, lambda: harness.get_snapshot().problems.publishing is None)


def test_take_stays_retained_beside_standby(start_dashboard, broker, enter_context):
    subscriber = enter_context(Subscriber(broker.port))
    primary, standby = (start_dashboard(name, broker.url, is_copy=False).harness for name in ("primary", "standby"))
    with open_publisher(broker.port) as send:
        send(FakeBox().create_shout())
    wait_until(lambda: len(subscriber.get_payloads("incident", stage="new")) == 2)
    primary.take_incident()
    subscriber.wait_for_message("incident", stage="taken")
    standby.advance_time(61)  # it escalates the incident
    subscriber.wait_for_message("incident", escalated=True)
    wait_until(lambda: subscriber.get_payloads("incident")[-1]["stage"] == "taken")


def test_verdict_does_not_contain_client_id(harness):
    harness.receive(harness.create_box().create_shout())
    harness.close_incident()
    (verdict,) = harness.pop_published()
    assert harness.services.identity.client_id[-8:] not in verdict.encode_payload()


def test_rejection_of_single_request_expires(harness):
    harness.services.publish_queue.add_request("T1", "2", SelfTestRequest())
    harness.pop_published(rejection="Not authorized")
    assert "self_test" in harness.get_snapshot().problems.publishing
    harness.advance_time(REPORT_DURATION_S + 1)
    assert harness.get_snapshot().problems.publishing is None


class DenyingProxy(TcpProxy):
    """Closes a connection whose client sends `denied_bytes`, as a broker of MQTT 3.1.1 may."""

    def __init__(self, target_port, denied_bytes):
        self._denied_bytes = denied_bytes
        super().__init__(target_port)

    def _forward_data(self, sock):
        with suppress(OSError):
            if sock.getsockname()[1] == self.port and self._denied_bytes in sock.recv(1 << 16, socket.MSG_PEEK):
                sock.recv(1 << 16)
                sock.shutdown(socket.SHUT_RDWR)
        super()._forward_data(sock)


@pytest.mark.parametrize("denied_bytes", [b"+/incident", b"/2/incident"], ids=["on_subscribe", "on_publish"])
def test_denial_by_disconnect_loses_no_alarm(enter_context, start_dashboard, broker, tmp_path, denied_bytes):
    with DashboardHarness(tmp_path / "backup") as backup:
        client_id = backup.services.identity.client_id
    factory = ConnectionFactory(BrokerAddress(broker.url), MqttSettings(), client_id, is_persistent=True)
    with closing(factory.connect()) as connection:
        connection.subscribe(get_subscriptions(MqttSettings()))
    with open_publisher(broker.port) as send:
        send(*(FakeBox(f"T{index}").create_shout() for index in range(100)))  # a backlog in the persistent session
    proxy = enter_context(DenyingProxy(broker.port, denied_bytes))
    dashboard = start_dashboard("primary", proxy.url, protocol="3.1.1")
    wait_until(lambda: "closes the connection" in (dashboard.harness.get_snapshot().problems.publishing or ""))
    wait_for_alarms([dashboard], 100)
    assert dashboard.identity.client_id == client_id


def test_expired_state_is_deleted_from_train_after_tunnel(enter_context, start_dashboard, tmp_path):
    def list_retained_topics(broker, identity):
        received, mqtt = [], MqttSettings(**network.get_tls_files(identity))
        factory = ConnectionFactory(BrokerAddress(broker.url), mqtt, "")
        with closing(factory.connect(on_message=received.append)) as connection:
            for _ in range(2):  # the second SUBACK follows the retained messages of the first subscription
                connection.subscribe({"metro/+/+/incident": 0})
        return {message.topic for message in received if message.retain}

    network = BrokerNetwork(tmp_path)
    shore = enter_context(network.create_shore_broker())
    radio_link = enter_context(TcpProxy(shore.port))
    train = enter_context(network.create_train_broker("T1", radio_link.port))
    harness = start_dashboard("primary", shore.url, **network.get_tls_files("control-room")).harness
    harness.receive(harness.create_box().create_shout(1, "end"))
    harness.close_incident()
    wait_until(lambda: list_retained_topics(train, "T1/security"))
    radio_link.rejects_connections = True
    harness.advance_time(91 * DAY_S)
    wait_with_retries(harness, lambda: not list_retained_topics(shore, "control-room.standby"))
    radio_link.rejects_connections = False
    with closing(network.connect(train, "T1/2")) as box:
        box.publish(harness.create_box().create_status(), retain=True)
        wait_until(lambda: box.poll(0.1))
    wait_until(lambda: not list_retained_topics(train, "T1/security"))
