"""Protocol negotiation and socket options, against real brokers."""

import socket
import tracemalloc
from contextlib import closing

import pytest

from detector.embedded_broker import run_embedded_broker
from detector.protocol.codec import MAX_PAYLOAD_BYTES
from detector.protocol.mqtt.connection import BrokerError, ConnectionFactory
from detector.settings.broker import BrokerAddress, MqttSettings


def open_connection(url, **settings):
    return closing(ConnectionFactory(BrokerAddress(url), MqttSettings(**settings), "box").connect())


@pytest.fixture
def mqtt_311_url(enter_context):
    return str(enter_context(run_embedded_broker()))


def test_auto_protocol_prefers_mqtt_5(broker):
    with open_connection(broker.url) as connection:
        assert connection.version == "5"


def test_auto_protocol_falls_back_to_mqtt_311(mqtt_311_url):
    with open_connection(mqtt_311_url) as connection:
        assert connection.version == "3.1.1"


def test_explicit_protocol_does_not_fall_back(mqtt_311_url):
    with pytest.raises(BrokerError, match=r"mqtt\.protocol"):
        open_connection(mqtt_311_url, protocol="5")


def test_connection_disables_nagle_algorithm(broker):
    with open_connection(broker.url) as connection:
        assert connection._client.socket().getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_huge_message_is_truncated_in_bounded_memory(broker, protocol):
    received = []
    factory = ConnectionFactory(BrokerAddress(broker.url), MqttSettings(protocol=protocol), "reader")
    with closing(factory.connect(on_message=received.append)) as reader, open_connection(broker.url) as writer:
        reader.subscribe({"topic": 1})
        for payload in (bytes(8_000_000), b"next"):
            writer.publish_payload("topic", payload)
            while not writer.poll(1):
                pass
        tracemalloc.start()
        try:
            while not (received and received[-1].payload == b"next"):
                reader.poll(1)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak_bytes < 2_000_000
    assert [len(message.payload) > MAX_PAYLOAD_BYTES for message in received[:-1]] == [True]
