"""The dashboard's persistent MQTT session. Its thread never waits for the disk."""

import threading
import time
from collections import deque
from contextlib import closing
from typing import NamedTuple

from detector.dashboard.errors import EntryPoint
from detector.dashboard.incidents.state_channel import IncidentChannel
from detector.dashboard.message_router import MessageRouter
from detector.dashboard.publish_queue import Publication, PublishQueue
from detector.dashboard.session_takeover import SpareSession
from detector.dashboard.storage.database import Database
from detector.dashboard.storage.identity import MqttIdentity, create_client_id
from detector.protocol.codec import get_subscriptions, is_incident_topic
from detector.protocol.mqtt.connection import (
    RECEIVE_MAXIMUM,
    BrokerError,
    Connection,
    ConnectionFactory,
    ReceivedMessage,
)
from detector.protocol.mqtt.in_flight import InFlightWindow
from detector.protocol.mqtt.reconnect import Reconnector
from detector.settings.broker import MqttSettings

IDLE_POLL_TIMEOUT_S = 0.1
COMMIT_POLL_TIMEOUT_S = 0.005
BATCH_DURATION_S = 0.02  # the messages of a burst share one update and one commit
MAX_IN_FLIGHT = 20
# A broker stops sending at its limit of unacknowledged messages. MQTT 3.1.1 does not report it; Mosquitto's is 20.
MAX_UNACKNOWLEDGED_BY_VERSION = {"5": RECEIVE_MAXIMUM // 2, "3.1.1": 10}
# Two dashboards with one client id evict each other within this time. Until then a new connection acknowledges only
# what it must, so that the broker sends each alert to both.
TAKEOVER_TIMEOUT_S = 3.0
TAKEOVER_ROUND_TRIPS = 6  # for the other dashboard's two connections
INSTABILITY_REMEDY = "check the network, and that no other client uses this dashboard's certificate"


class _Receipt(NamedTuple):
    packet_id: int
    content_hash: int
    required_count: int  # the database's `committed_count` from which the message is durable


class MqttSession:
    def __init__(
        self,
        factory: ConnectionFactory,
        identity: MqttIdentity,
        mqtt: MqttSettings,
        database: Database,
        router: MessageRouter,
        queue: PublishQueue,
        incident_channel: IncidentChannel,
    ) -> None:
        self._reconnector = Reconnector(factory.broker, database.errors)
        self._factory = factory
        self._identity = identity
        self._spare_session = SpareSession(factory, create_client_id(), self._adopt_client_id)
        self._mqtt = mqtt
        self._database = database
        self._router = router
        self._queue = queue
        self._incident_channel = incident_channel
        self._received: list[ReceivedMessage] = []
        self._unacknowledged: deque[_Receipt] = deque()
        self._redeliveries: dict[tuple[int, int], int] = {}  # the receipts that earlier connections left
        self._is_subscribed = False

    @property
    def problem(self) -> str | None:
        if instability := self._reconnector.instability:
            return f"{instability}; {INSTABILITY_REMEDY}"
        return self._reconnector.problem or (None if self._is_subscribed else "not subscribed yet")

    def run(self, stop_event: threading.Event) -> None:
        with closing(self._spare_session):
            self._reconnector.run(
                self._open_connection, lambda connection: self._serve_connection(connection, stop_event), stop_event
            )

    def _open_connection(self, timeout_s: float) -> Connection:
        if self._reconnector.short_connection_count:
            self._spare_session.open_connection(timeout_s)
        self._received = []  # the broker redelivers unacknowledged messages
        if self._unacknowledged:
            self._redeliveries = {(packet_id, digest): count for packet_id, digest, count in self._unacknowledged}
            self._unacknowledged.clear()
        return self._factory.connect(on_message=lambda message: self._received.append(message), timeout_s=timeout_s)

    def _adopt_client_id(self, client_id: str) -> None:
        self._identity.save_client_id(client_id)
        self._factory = self._factory.copy_with_client_id(client_id)

    def _serve_connection(self, connection: Connection, stop_event: threading.Event) -> None:
        subscriptions = get_subscriptions(self._mqtt)
        window = InFlightWindow[Publication](connection)
        try:
            connection.subscribe(subscriptions)
            self._is_subscribed = True
            self._exchange_messages(connection, window, stop_event)
        except BrokerError:
            # A broker may deny a packet by disconnecting. A new session would then abandon the queued alerts.
            if connection.denied_topics is not None and not window:
                self._spare_session.adopt_session_if_alive(subscriptions)
            raise
        finally:
            self._is_subscribed = False
            self._incident_channel.end_session(connection, window)

    def _exchange_messages(
        self, connection: Connection, window: InFlightWindow[Publication], stop_event: threading.Event
    ) -> None:
        contested_until = time.monotonic() + TAKEOVER_TIMEOUT_S + TAKEOVER_ROUND_TRIPS * connection.round_trip_s
        while not stop_event.is_set():
            self._publish_messages(window, self._queue.list_due(window.count_free(MAX_IN_FLIGHT), set(window)))
            self._publish_messages(window, self._incident_channel.list_due(connection, window))

            is_contested = time.monotonic() < contested_until
            is_committing = self._unacknowledged and self._database.problem is None
            pubacks = self._read_batch(window, COMMIT_POLL_TIMEOUT_S if is_committing else IDLE_POLL_TIMEOUT_S)
            self._route_received()
            self._acknowledge_durable(connection, is_contested=is_contested)
            for publication, rejection in pubacks:
                self._handle_puback(publication, rejection)
        self._acknowledge_durable(connection, is_contested=False)

    def _publish_messages(self, window: InFlightWindow[Publication], publications: list[Publication]) -> None:
        for publication in publications:
            with self._database.errors.guard(EntryPoint.MQTT_PUBLISH, propagate=(BrokerError,)) as result:
                topic, payload = publication.message.topic, publication.message.encode_payload()
                window.publish(publication, topic, payload, retain=publication.is_retained)
            if result.has_failed:
                self._handle_puback(publication, "it could not be sent")

    def _handle_puback(self, publication: Publication, rejection: str | None) -> None:
        source = self._incident_channel if is_incident_topic(publication.message.topic) else self._queue
        source.handle_puback(publication, rejection)

    def _route_received(self) -> None:
        """Apply the received messages, except those that were applied during an earlier connection."""
        messages, self._received = self._received, []
        keys = [(message.mid, hash(message.payload)) for message in messages]
        counts = [self._redeliveries.pop(key, None) for key in keys]
        new_count = self._router.handle_messages(
            [message for message, count in zip(messages, counts, strict=True) if count is None]
        )
        for message, key, count in zip(messages, keys, counts, strict=True):
            if message.qos:
                self._unacknowledged.append(_Receipt(*key, new_count if count is None else count))

    def _acknowledge_durable(self, connection: Connection, *, is_contested: bool) -> None:
        """Acknowledge committed messages. While storage fails, acknowledge the oldest too, so that alarms arrive.

        A crash then leaves a gap in the stored journal, which the box fills by a replay. No message may be skipped,
        because MQTT requires PUBACKs in the order of receipt [MQTT-4.6.0-2].
        """
        max_count = MAX_UNACKNOWLEDGED_BY_VERSION[connection.version]
        receipts = self._unacknowledged
        if not is_contested:
            self._redeliveries.clear()
        while len(receipts) > (max_count if is_contested else 0):
            is_blocking = self._database.problem is not None and len(receipts) > max_count
            if self._database.committed_count < receipts[0].required_count and not is_blocking:
                return
            connection.acknowledge(receipts.popleft().packet_id)

    def _read_batch(
        self, window: InFlightWindow[Publication], timeout_s: float
    ) -> list[tuple[Publication, str | None]]:
        """Read the available messages. Return each acknowledged publication, with the reason if it was rejected."""
        pubacks = window.poll(timeout_s)
        deadline = time.monotonic() + BATCH_DURATION_S
        message_count = 0
        while message_count < len(self._received) and time.monotonic() < deadline and not pubacks:
            message_count = len(self._received)
            pubacks = window.poll(0)
        return pubacks
