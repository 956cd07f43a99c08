"""The queue of messages to publish. Verdicts have priority and are stored; other messages are regenerated."""

import itertools
import logging
from collections.abc import Container
from dataclasses import dataclass

from msgspec import Struct

from detector.dashboard.clock import Clock
from detector.dashboard.errors import EntryPoint
from detector.dashboard.storage.database import Database, DocumentStore
from detector.dashboard.storage.identity import MqttIdentity
from detector.error_boundary import REPORT_DURATION_S
from detector.protocol.codec import Message
from detector.protocol.desired_state import DesiredState
from detector.protocol.field_types import MAX_SHORT_TEXT_LENGTH, Time
from detector.protocol.messages import Acknowledgement, MessageBody, Verdict
from detector.settings.broker import MqttSettings
from detector.throttled_log import ThrottledLogger

log = logging.getLogger(__name__)

RETRY_DELAY_S = 10.0
REJECTION_REMEDY = "check this dashboard's permissions in the broker's ACL"
SOURCE_NAME = "dashboard"
DOCUMENT_KIND = "outgoing_verdict"


class OutgoingVerdict(Struct, frozen=True):
    train: str
    carriage: str
    event_id: str
    incident: int
    at_s: float
    verdict: Verdict
    note: str
    operator: str
    duration_s: float | None = None

    @property
    def name(self) -> str:
        return f"{self.train}/{self.carriage}/{self.event_id}"


@dataclass(frozen=True, eq=False)
class Publication:
    key: str  # a newer publication with the same key replaces it
    message: Message
    is_retained: bool = False


class PublishQueue:
    """Callers of `problem` and of the `add_` methods hold the database's lock. The other methods take it."""

    def __init__(self, database: Database, mqtt: MqttSettings, identity: MqttIdentity, clock: Clock) -> None:
        self._lock = database.lock
        self._mqtt = mqtt
        self._identity = identity
        self._clock = clock
        self._documents = DocumentStore(database, DOCUMENT_KIND, OutgoingVerdict)
        self._verdicts: dict[str, Publication] = {}
        self._requests: dict[str, Publication] = {}
        self._retry_verdicts_at = 0.0
        self._rejections: dict[str, tuple[str, float]] = {}  # the reason and its monotonic time, by message type
        self._rejection_log = ThrottledLogger(log)
        for verdict in self._documents.by_name.values():
            with database.errors.guard(EntryPoint.STORED_ROW):
                self._verdicts[verdict.name] = self._build_publication(verdict)

    @property
    def problem(self) -> str | None:
        """The recent rejections. They expire, because a rejected request may never be sent again."""
        cutoff = self._clock.get_monotonic_s() - REPORT_DURATION_S
        rejections = self._rejections.items()
        causes = [f"the broker refuses {name} messages: {reason}" for name, (reason, at) in rejections if at > cutoff]
        return "; ".join([*causes, REJECTION_REMEDY]) if causes else None

    def record_rejection(self, message_type: str, rejection: str | None) -> None:
        """Report `rejection`, the broker's reason, in `problem` and in the log. None ends the report."""
        with self._lock:
            if rejection is None:
                self._rejections.pop(message_type, None)
                return
            is_new = message_type not in self._rejections
            self._rejections[message_type] = rejection, self._clock.get_monotonic_s()
            if is_new and (problem := self.problem):
                self._rejection_log.log_line(logging.WARNING, problem)

    def is_echo(self, message: Acknowledgement) -> bool:
        return message.boot in (self._identity.sender_id, self._identity.client_id)  # release 0.2 sent the latter

    def add_verdict(self, verdict: OutgoingVerdict) -> None:
        self._verdicts[verdict.name] = self._build_publication(verdict)
        self._documents.save(verdict.name, verdict)

    def add_request(self, train: str, carriage: str, body: MessageBody) -> None:
        message = Message.from_body(self._mqtt.format_prefix(train, carriage), body)
        self._requests[message.topic] = Publication(message.topic, message)

    def add_desired_state(self, train: str, carriage: str, desired_state: DesiredState) -> None:
        message = desired_state.to_message(self._mqtt.format_prefix(train, carriage))
        self._requests[message.topic] = Publication(message.topic, message, is_retained=True)

    def list_due(self, limit: int, in_flight: Container[Publication]) -> list[Publication]:
        with self._lock:
            verdicts = self._verdicts if self._clock.get_monotonic_s() >= self._retry_verdicts_at else {}
            pending = itertools.chain(verdicts.values(), self._requests.values())
            return list(itertools.islice((item for item in pending if item not in in_flight), limit))

    def handle_puback(self, publication: Publication, rejection: str | None) -> None:
        """Remove `publication`. If there is a `rejection`, report it, and retry a verdict later."""
        with self._lock:
            self.record_rejection(publication.message.payload["type"], rejection)
            if self._requests.get(publication.key) is publication:
                del self._requests[publication.key]
            elif self._verdicts.get(publication.key) is publication:
                del self._verdicts[publication.key]
                if rejection:
                    self._retry_verdicts_at = self._clock.get_monotonic_s() + RETRY_DELAY_S
                    self._verdicts[publication.key] = publication  # at the end of the queue
                else:
                    self._documents.remove(publication.key)

    def _build_publication(self, verdict: OutgoingVerdict) -> Publication:
        body = Acknowledgement(
            train=verdict.train,
            carriage=verdict.carriage,
            id=verdict.event_id,
            time=Time(verdict.at_s),
            boot=self._identity.sender_id,
            seq=round(verdict.at_s * 1000),  # increases across restarts
            verdict=verdict.verdict,
            note=verdict.note,
            operator=verdict.operator[:MAX_SHORT_TEXT_LENGTH],
            source=SOURCE_NAME,
            incident=str(verdict.incident),
            duration_s=verdict.duration_s,
        )
        return Publication(
            verdict.name, Message.from_body(self._mqtt.format_prefix(verdict.train, verdict.carriage), body)
        )
