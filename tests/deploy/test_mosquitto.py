"""The shipped brokers, bridge and ACLs, as `provision` generates them."""

import struct
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import soundfile

from detector.protocol.codec import Message
from detector.protocol.field_types import format_timestamp
from detector.protocol.mqtt.connection import BrokerError, ConnectionFactory
from detector.settings.broker import BrokerAddress, MqttSettings
from tests.support import audio
from tests.support.alerts import MESSAGE_FACTORY, make_alert
from tests.support.broker import TcpProxy
from tests.support.daemon import Daemon
from tests.support.machine import PROJECT_ROOT, wait_until
from tests.support.network import BrokerNetwork

OUTBOUND_TOPICS = {"shout", "status", "environment", "replay_result", "probe", "onvif-ej/x"}
INBOUND_TOPICS = {"desired", "replay", "self_test", "acknowledgement", "incident"}
QUEUED_ALERT_COUNT = 30


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return BrokerNetwork(tmp_path_factory.mktemp("network"))


@pytest.fixture(scope="module")
def brokers(network):
    """The shore's broker and T1's, without a bridge."""
    with network.create_shore_broker() as shore, network.create_train_broker() as train:
        yield {"shore": shore, "train": train}


class BridgedTrain(ExitStack):
    """Train T1, bridged to the shore through a radio link, with a subscriber at each end."""

    def __init__(self, network):
        super().__init__()
        with ExitStack() as stack:
            shore_broker = stack.enter_context(network.create_shore_broker())
            self.control_room = stack.enter_context(network.create_subscriber(shore_broker, "control-room"))
            self.radio_link = stack.enter_context(TcpProxy(shore_broker.port))
            self.broker = stack.enter_context(network.create_train_broker(shore_port=self.radio_link.port))
            self.security = stack.enter_context(network.create_subscriber(self.broker, "T1/security"))
            wait_until(lambda: 1 in self.control_room.get_payloads("/bridge"))
            # A bridge sends that notification before its subscriptions, and any other message after them.
            with closing(network.connect(self.broker, "T1/2")) as box:
                assert try_publish(box, MESSAGE_FACTORY.create_probe(time.time()))
            self.control_room.wait_for_message("probe")
            self.push(stack.pop_all())

    def disconnect_bridge(self):
        self.radio_link.rejects_connections = True
        wait_until(lambda: self.control_room.get_payloads("/bridge")[-1] == 0)


def try_publish(connection, message, **options):
    """Publish `message`, and return whether the broker accepted it."""
    connection.publish(message, **options)
    return not wait_until(lambda: connection.poll(0.1))[0][1].is_failure


@pytest.mark.parametrize(
    ("broker_name", "identity", "expected_topics"),
    [
        ("train", "T1/2", OUTBOUND_TOPICS),
        ("train", "T1/3", set()),
        ("train", "T1/security", {"acknowledgement", "replay"}),
        ("train", "T1/vehicle", set()),
        ("shore", "T1", OUTBOUND_TOPICS | {"acknowledgement"}),
        ("shore", "T2", set()),
        ("shore", "control-room", INBOUND_TOPICS),
        ("shore", "control-room.standby", INBOUND_TOPICS),
    ],
)
def test_acl_limits_writable_topics(network, brokers, broker_name, identity, expected_topics):
    with closing(network.connect(brokers[broker_name], identity)) as connection:
        topics = OUTBOUND_TOPICS | INBOUND_TOPICS
        accepted_topics = {topic for topic in topics if try_publish(connection, Message(f"metro/T1/2/{topic}", {}))}
    assert accepted_topics == expected_topics


def test_acl_limits_train_to_reading_its_topics(enter_context, network):
    shore_broker = enter_context(network.create_shore_broker())
    control_room = enter_context(network.create_subscriber(shore_broker, "control-room"))
    bridge = enter_context(network.create_subscriber(shore_broker, "T2"))
    for train in ("T1", "T2"):
        control_room.publish(f"metro/{train}/2/desired", {"revision": 1}, retain=True)
    bridge.wait_for_message("desired")
    assert [message.topic for message in bridge.received] == ["metro/T2/2/desired"]


def test_client_rejects_broker_of_another_authority(network, brokers):
    with pytest.raises(BrokerError, match="not trusted"):
        network.connect(brokers["train"], "T1/2", ca_file=network.get_tls_files("T1")["ca_file"])


def test_client_rejects_host_name_mismatch(network, brokers):
    with pytest.raises(BrokerError, match=r"not trusted.*mismatch"):
        network.connect(SimpleNamespace(url=f"mqtts://localhost:{brokers['train'].port}"), "T1/2")


def test_broker_rejects_client_without_certificate(network, brokers):
    with pytest.raises(BrokerError, match=r"sent no MQTT CONNACK|cannot reach"):
        network.connect(brokers["train"], "T1/2", cert_file=None, key_file=None)


@pytest.mark.parametrize(("broker_name", "identity"), [("train", "T2/2"), ("train", "control-room"), ("shore", "T1/2")])
def test_broker_rejects_client_of_another_authority(network, brokers, broker_name, identity):
    ca_file = network.get_tls_files("T1/2" if broker_name == "train" else "T1")["ca_file"]
    with pytest.raises(BrokerError, match=r"sent no MQTT CONNACK|cannot reach"):
        network.connect(brokers[broker_name], identity, ca_file=ca_file)


def open_session(network, broker, identity, client_id, on_message=lambda _: None, is_persistent=True):
    settings = MqttSettings(**network.get_tls_files(identity))
    factory = ConnectionFactory(BrokerAddress(broker.url), settings, client_id, is_persistent=is_persistent)
    return closing(factory.connect(on_message=on_message))


def queue_alerts(network, broker, identity, event_numbers):
    with closing(network.connect(broker, identity)) as connection:
        assert all(try_publish(connection, make_alert(event_number).message) for event_number in event_numbers)


def count_queued_alerts(network, broker, identity, client_id):
    received = []
    with open_session(network, broker, identity, client_id, received.append) as connection:
        connection.subscribe({"metro/+/+/shout": 1})  # the SUBACK follows the queued messages
    return len(received)


ROLES = {
    "shore": ("control-room", "T1", "T2"),
    "train": ("T1/security", "T1/2", "T1/3"),
}  # reader, writer, third client


@pytest.mark.parametrize("broker_name", ROLES)
def test_foreign_client_id_does_not_clear_queue(enter_context, network, broker_name):
    reader, writer, third_client = ROLES[broker_name]
    broker = enter_context(getattr(network, f"create_{broker_name}_broker")())
    count_queued_alerts(network, broker, reader, "reader")
    queue_alerts(network, broker, writer, range(5))
    for client_id in ("reader", reader.rpartition("/")[2]):
        with open_session(network, broker, third_client, client_id, is_persistent=False):
            pass
    assert count_queued_alerts(network, broker, reader, "reader") == 5


def restart_broker(broker, *, assigns_client_ids, while_stopped=lambda: None):
    broker.process.terminate()  # it saves its sessions
    broker.process.wait(30)
    while_stopped()
    config = broker.config_path.read_text()
    old, new = (f"use_username_as_clientid {value}" for value in ("false", "true")[:: 1 if assigns_client_ids else -1])
    broker.config_path.write_text(config.replace(old, new))
    broker.start()


def run_rename_script(*arguments):
    script_path = PROJECT_ROOT / "deploy" / "mosquitto" / "rename_sessions.py"
    return subprocess.run([sys.executable, script_path, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("is_renamed_late", [False, True])
@pytest.mark.parametrize("broker_name", ROLES)
def test_renamed_session_keeps_queue_across_upgrade(enter_context, network, broker_name, is_renamed_late):
    reader, writer, _ = ROLES[broker_name]
    broker = enter_context(getattr(network, f"create_{broker_name}_broker")())
    path = network.directory / f"data-{broker.port}" / "mosquitto.db"
    restart_broker(broker, assigns_client_ids=False)
    count_queued_alerts(network, broker, reader, "reader")
    queue_alerts(network, broker, writer, range(5))
    if is_renamed_late:  # the reader has a second session by then
        restart_broker(broker, assigns_client_ids=True)
        assert count_queued_alerts(network, broker, reader, "reader") == 0
    queue_alerts(network, broker, writer, range(5, 8))
    restart_broker(broker, assigns_client_ids=True, while_stopped=lambda: run_rename_script(path).check_returncode())
    queue_alerts(network, broker, writer, [8])
    assert count_queued_alerts(network, broker, reader, "reader") == 9


def encode_database(padding_bytes):
    """Return a persistence file with the session `id` of `user`. On i386 the session has no padding."""
    session = struct.pack(">qI4H", 0, 0, 0, 2, 0, 4) + bytes(padding_bytes) + b"iduser"
    return b"\x00\xb5\x00mosquitto db" + struct.pack(">4I", 0, 6, 6, len(session)) + session


@pytest.mark.parametrize(("skipped_user", "is_renamed"), [("user", False), ("other", True)])
def test_rename_script_keeps_sessions_of_skipped_user(tmp_path, skipped_user, is_renamed):
    (path := tmp_path / "mosquitto.db").write_bytes(encode_database(padding_bytes=4))
    run_rename_script(path, "--skip-user", skipped_user).check_returncode()
    assert path.read_bytes().endswith(b"useruser" if is_renamed else b"iduser")


@pytest.mark.parametrize(
    "content", [b"other", encode_database(4)[:-1], encode_database(0)], ids=["foreign", "truncated", "unpadded"]
)
def test_rename_script_leaves_unreadable_file_unchanged(tmp_path, content):
    (tmp_path / "other.db").write_bytes(content)
    result = run_rename_script(tmp_path / "other.db")
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


@pytest.fixture(scope="module")
def outage(network):
    """A train whose bridge has reconnected after an outage, during which both ends published."""
    with BridgedTrain(network) as train:
        train.disconnect_bridge()
        with closing(network.connect(train.broker, "T1/2")) as box:
            for event_number in range(QUEUED_ALERT_COUNT):
                assert try_publish(box, make_alert(event_number).message)
                status = MESSAGE_FACTORY.create_status(0, "online", {})
                assert try_publish(box, status, retain=True)
        train.security.publish("metro/T1/2/acknowledgement", {"id": "up", "verdict": "real"})
        train.control_room.publish("metro/T1/2/acknowledgement", {"id": "down", "verdict": "false"})
        train.control_room.publish("metro/T1/2/desired", {"revision": 1}, retain=True)
        assert not train.control_room.get_payloads("shout")
        train.radio_link.rejects_connections = False
        yield SimpleNamespace(control_room=train.control_room, security=train.security, latest_status=status)


def test_bridge_queues_alerts_during_outage(outage):
    wait_until(lambda: len({shout["id"] for shout in outage.control_room.get_payloads("shout")}) == QUEUED_ALERT_COUNT)


def test_bridge_queues_desired_state_during_outage(outage):
    assert outage.security.wait_for_message("desired") == {"revision": 1}


def test_bridge_sends_only_latest_status_after_outage(outage):
    assert outage.control_room.wait_for_message("status")["seq"] == outage.latest_status.payload["seq"]


def test_bridge_queues_verdicts_in_both_directions(outage):
    outage.control_room.wait_for_message("acknowledgement")
    outage.security.wait_for_message("acknowledgement")
    assert {verdict["id"] for verdict in outage.control_room.get_payloads("acknowledgement")} == {"up"}
    assert {verdict["id"] for verdict in outage.security.get_payloads("acknowledgement")} == {"down"}


@pytest.fixture(scope="module")
def control_room(network, tmp_path_factory):
    """A subscriber on shore. Behind the bridge runs a box that detects one scream, in a requested quiet period."""
    directory = tmp_path_factory.mktemp("box")
    soundfile.write(directory / "ride.wav", audio.mix_at_times(audio.make_ride(60), audio.make_scream(), 1.5), 16_000)
    environment = network.get_tls_environment("T1/2") | {"SHOUT_DETECTOR_REMOTE_CONTROL": "true"}
    with BridgedTrain(network) as train:
        desired_state = {"revision": 1, "quiet_until": format_timestamp(time.time() + 600)}
        train.control_room.publish("metro/T1/2/desired", desired_state, retain=True)
        with Daemon(directory, "--input", "ride.wav", "--broker", train.broker.url, environment=environment):
            train.control_room.wait_for_message("status", revision=1, state="online")
            yield train.control_room


def test_status_reports_certificate_expiry_across_bridge(control_room):
    status = control_room.wait_for_message("status", revision=1, state="online")
    assert status["certificate_expires"] > format_timestamp(time.time() + 800 * 86_400)


def test_replay_request_crosses_bridge(control_room):
    original = control_room.wait_for_message("shout", number=1)
    control_room.publish("metro/T1/2/replay", {"boot": original["boot"], "ranges": [[1, 1]]})
    assert control_room.wait_for_message("shout", replayed=True)["seq"] == original["seq"]
    assert control_room.wait_for_message("replay_result")["gone"] == []


def test_self_test_request_crosses_bridge(control_room):
    control_room.publish("metro/T1/2/self_test", {"id": "from shore"})
    assert control_room.wait_for_message("shout", test=True)["quiet"]


def test_box_with_wrong_certificate_reports_publish_denied(enter_context, network, tmp_path, write_wav, one_scream):
    arguments = ("--input", write_wav(one_scream), "--broker", enter_context(network.create_train_broker()).url)
    daemon = enter_context(Daemon(tmp_path, *arguments, environment=network.get_tls_environment("T1/3")))
    wait_until(lambda: "publish_denied" in daemon.get("/health")[1])


def test_box_with_misspelt_train_reports_bridge_mismatch(enter_context, network, tmp_path, write_wav, one_scream):
    train = enter_context(BridgedTrain(network))
    arguments = ("--input", write_wav(one_scream), "--broker", train.broker.url, "--train", "t1")
    enter_context(Daemon(tmp_path, *arguments, environment=network.get_tls_environment("T1/2")))
    assert "it forwards train T1" in train.security.wait_for_problem("bridge_mismatch")
