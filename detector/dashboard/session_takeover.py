"""Gives a dashboard a session of its own when another client, such as a restored backup, uses its client id."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing, suppress

from detector.protocol.mqtt.connection import BrokerError, Connection, ConnectionFactory

log = logging.getLogger(__name__)


class SpareSession:
    """Distinguishes a takeover from a network failure, in which the old session's queue must be kept.

    A second connection, under `client_id`, is opened before the main one. If it outlives the main one, the broker has
    closed that for another client. A broker that assigns client ids closes the spare connection, so nothing changes.
    """

    def __init__(self, factory: ConnectionFactory, client_id: str, on_adopted: Callable[[str], None]) -> None:
        self._factory = factory.copy_with_client_id(client_id)
        self._client_id = client_id
        self._on_adopted = on_adopted
        self._connection: Connection | None = None
        self._is_adopted = False  # at most once, so that no fault can fill the broker with sessions

    def open_connection(self, timeout_s: float) -> None:
        self.close()
        if not self._is_adopted:
            self._connection = self._factory.connect(timeout_s=timeout_s)

    def adopt_session_if_alive(self, qos_by_topic: Mapping[str, int]) -> None:
        """Call this when the main connection is lost. The spare session then queues `qos_by_topic` from now on."""
        connection, self._connection = self._connection, None
        if connection is None:
            return
        with closing(connection), suppress(BrokerError):
            connection.subscribe(qos_by_topic)
            if connection.denied_topics is not None:  # the SUBACK has arrived
                log.warning("another client, such as a copy of this dashboard, uses its MQTT session; taking a new one")
                self._is_adopted = True
                self._on_adopted(self._client_id)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
