"""The embedded broker shuts down in whatever state its clients have left it."""

import logging
import socket
import struct
from contextlib import ExitStack, closing

import pytest

from detector.embedded_broker import run_embedded_broker
from detector.protocol.mqtt.connection import ConnectionFactory
from detector.settings.broker import MqttSettings
from tests.support.machine import is_listening


@pytest.mark.parametrize("client_state", ["connected", "reset", "no_handshake"])
def test_shutdown_completes_with_unclosed_client(client_state, caplog):
    with ExitStack() as clients, run_embedded_broker() as broker:
        if client_state == "no_handshake":
            clients.enter_context(socket.create_connection((broker.host, broker.port)))
        factory = ConnectionFactory(broker, MqttSettings(protocol="3.1.1"), "box")
        connection = clients.enter_context(closing(factory.connect()))
        if client_state == "reset":
            connection._client.socket().setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.abort()
    assert not is_listening(broker.port)
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR] == []
