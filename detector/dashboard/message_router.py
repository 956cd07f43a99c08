"""Parses incoming MQTT messages, and applies them to the incidents and the fleet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from detector.dashboard.clock import Clock
from detector.dashboard.errors import EntryPoint
from detector.dashboard.fleet.audit_log import AuditLog
from detector.dashboard.fleet.carriage import format_name
from detector.dashboard.fleet.desired_state import DesiredStateManager
from detector.dashboard.fleet.gap_tracker import GapTracker
from detector.dashboard.fleet.health import HealthMonitor
from detector.dashboard.incidents.acknowledgements import AcknowledgementHandler
from detector.dashboard.incidents.state_publisher import IncidentStatePublisher
from detector.dashboard.ingestion.box_messages import BoxMessageHandler
from detector.dashboard.live_updates import LivePublisher
from detector.dashboard.publish_queue import PublishQueue
from detector.dashboard.storage.database import Database
from detector.protocol import codec
from detector.protocol.messages import (
    HEARTBEAT_INTERVAL_S,
    Acknowledgement,
    EnvironmentMessage,
    ReplayResult,
    ShoutMessage,
    StatusMessage,
)
from detector.protocol.mqtt.connection import ReceivedMessage
from detector.settings.broker import MqttSettings


@dataclass(frozen=True)
class MessageRouter:
    _database: Database
    _box_messages: BoxMessageHandler
    _acknowledgements: AcknowledgementHandler
    _incident_states: IncidentStatePublisher
    _health: HealthMonitor
    _gaps: GapTracker
    _desired_states: DesiredStateManager
    _audit_log: AuditLog
    _publish_queue: PublishQueue
    _live: LivePublisher
    _message_counts: Counter[str]  # "received", and each reason for skipping
    _mqtt: MqttSettings
    _clock: Clock

    def handle_messages(self, messages: Sequence[ReceivedMessage]) -> int:
        """Apply `messages`, and publish their alarms to the page without waiting for the disk.

        Return the database's `committed_count` from which their alerts are durable, or 0 if they hold none.
        """
        has_alerts = False
        with self._database.lock:
            for message in messages:
                try:
                    has_alerts |= self._route_message(message)
                except codec.InvalidMessageError as reason:
                    self._message_counts[str(reason)] += 1
                except Exception as error:
                    has_alerts = True  # it may have changed an incident before it failed
                    self._database.errors.record_error(EntryPoint.MQTT_MESSAGE, error)
            if not has_alerts:
                return 0
            self._live.publish_incidents()
            self._database.request_flush()
            return self._database.write_count

    def _route_message(self, received: ReceivedMessage) -> bool:
        """Return whether `received` is an alert, which must be durable before it is acknowledged."""
        if codec.is_incident_topic(received.topic):  # mostly the echo of this dashboard's own, so it is not counted
            self._incident_states.handle_message(bytes(received.payload))
            return False
        self._message_counts["received"] += 1
        if not received.payload:
            self._handle_cleared_status(received.topic)
            return False
        match message := codec.parse_message(received.topic, bytes(received.payload), self._mqtt):
            case ShoutMessage():
                self._handle_shout(message)
                return True
            case Acknowledgement() if not (self._publish_queue.is_echo(message) or received.retain):
                self._acknowledgements.handle_message(message)
                return True
            case StatusMessage():
                self._handle_status(message, is_retained=received.retain)
            case EnvironmentMessage():
                self._health.handle_phase(message)
            case ReplayResult():
                name = format_name(message.train, message.carriage)
                is_duplicated = self._health.has_duplicate_box(name)
                self._audit_log.add_loss(
                    name, self._gaps.handle_replay_result(message, has_duplicate_box=is_duplicated)
                )
        return False

    def _handle_cleared_status(self, topic: str) -> None:
        """Remove the carriage whose retained status on `topic` was cleared, unless it is on the roster."""
        if not topic.endswith(codec.get_topic("", StatusMessage)):
            raise codec.InvalidMessageError("malformed")
        for carriage in self._health.list_in_service():
            if topic == codec.get_topic(self._mqtt.format_prefix(carriage.train, carriage.carriage), StatusMessage):
                if carriage.is_on_roster:
                    self._health.set_health(carriage, "missing", "its status was cleared")
                else:
                    self._health.remove_carriage(carriage.name)
                    self._audit_log.add_loss(carriage.name, self._gaps.mark_all_lost(carriage.name))

    def _handle_shout(self, message: ShoutMessage) -> None:
        if self._database.is_buffer_full and message.severity != "alarm":  # it leaves a gap, and is replayed later
            return
        self._acknowledgements.apply_early_verdicts(self._box_messages.handle_shout(message))
        self._gaps.handle_shout(message)
        if not message.test:
            return
        # A test alert reaches the page as fast as an alarm, so that `bench` can measure the latency.
        self._live.feed.append({"test": {"id": message.id, "state": message.state, "severity": message.severity}})
        carriage = self._health.carriages.get(format_name(message.train, message.carriage))
        if carriage and carriage.boot == message.boot and carriage.delivered_test_id != message.id:
            carriage.delivered_test_id = message.id
            self._health.save_carriage(carriage)

    def _handle_status(self, status: StatusMessage, *, is_retained: bool) -> None:
        previous = self._health.carriages.get(format_name(status.train, status.carriage))
        was_reachable = previous is not None and previous.is_reachable
        is_restart = previous is None or previous.boot != status.boot
        carriage = self._health.handle_status(status, is_retained=is_retained)
        if carriage is None:
            return
        self._box_messages.handle_status(status, carriage, is_retained=is_retained, is_restart=is_restart)
        if status.state == "lost":
            return
        if not is_retained:
            self._incident_states.handle_heartbeat((status.train, status.carriage))
        self._gaps.handle_status(status, is_first=not carriage.has_listed_journal)
        # A box that has just started may not have read its journal yet, and release 0.1.0 has none.
        has_empty_journal = (
            status.box and was_reachable and self._clock.get_unix_s() - carriage.since_s > HEARTBEAT_INTERVAL_S
        )
        if (status.journal or has_empty_journal) and not carriage.has_listed_journal:
            carriage.has_listed_journal = True
            self._health.save_carriage(carriage)
        if not was_reachable:
            self._gaps.reset_backoff(carriage.name)
        self._desired_states.handle_report(carriage)
