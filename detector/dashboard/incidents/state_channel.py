"""The use of the `incident` topic on the dashboard's connection. A broker that denies it must block nothing else."""

import math

from detector.dashboard.clock import Clock
from detector.dashboard.incidents.state_publisher import IncidentStatePublisher
from detector.dashboard.publish_queue import Publication, PublishQueue
from detector.protocol.codec import INCIDENT_TOPIC_LEVEL, get_incident_topic, get_prefix_filter, is_incident_topic
from detector.protocol.mqtt.connection import Connection
from detector.protocol.mqtt.in_flight import InFlightWindow
from detector.settings.broker import MqttSettings

MAX_IN_FLIGHT = 10  # the remainder of the session's window is reserved for verdicts and requests
MAX_CONNECTION_LOSSES = 3
MIN_SUSPENSION_S = 60.0
MAX_SUSPENSION_S = 3600.0  # each further attempt may cost a reconnect, which delays alarms


class IncidentChannel:
    """Only the MQTT session's thread calls it."""

    def __init__(self, states: IncidentStatePublisher, queue: PublishQueue, mqtt: MqttSettings, clock: Clock) -> None:
        self._states = states
        self._queue = queue
        self._topic_filter = get_incident_topic(get_prefix_filter(mqtt))
        self._clock = clock
        self._is_started = False  # on the current connection
        self._loss_count = 0  # consecutive connections that were lost before a response on this topic
        self._resume_at = -math.inf
        self._suspension_s = MIN_SUSPENSION_S

    def list_due(self, connection: Connection, window: InFlightWindow[Publication]) -> list[Publication]:
        """Return the states that fit into `window`. The first call subscribes, without requiring the permission."""
        if not self._is_started:
            if self._clock.get_monotonic_s() < self._resume_at:
                self._queue.record_rejection(INCIDENT_TOPIC_LEVEL, "it closes the connection")  # renews the report
                return []
            self._states.start_session(requires_echo=connection.version == "3.1.1")  # its PUBACK hides a denial
            connection.subscribe({self._topic_filter: 0}, wait_for_ack=False)
            self._is_started = True
        return self._states.list_due(window.count_free(MAX_IN_FLIGHT), set(window))

    def handle_puback(self, publication: Publication, rejection: str | None) -> None:
        self._loss_count, self._suspension_s = 0, MIN_SUSPENSION_S
        self._states.handle_puback(publication, rejection)

    def end_session(self, connection: Connection, window: InFlightWindow[Publication]) -> None:
        """Suspend the topic if the broker seems to deny it by disconnecting, as MQTT 3.1.1 permits."""
        if not self._is_started:
            return
        self._is_started = False
        is_suback_pending = connection.denied_topics is None
        is_puback_pending = any(is_incident_topic(publication.message.topic) for publication in window)
        self._loss_count = self._loss_count + 1 if is_suback_pending or is_puback_pending else 0
        if self._loss_count >= MAX_CONNECTION_LOSSES:
            self._resume_at = self._clock.get_monotonic_s() + self._suspension_s
            self._suspension_s = min(2 * self._suspension_s, MAX_SUSPENSION_S)
            self._states.discard_pending()
