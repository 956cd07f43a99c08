"""Queues each change of an incident for its carriage's `incident` topic.

A topic retains one message, but a carriage can have several incidents. The retained message, which is also the last
one, describes the carriage's current incident: the latest open one, or else the latest closed one.
"""

import itertools
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from detector.dashboard.clock import Clock
from detector.dashboard.errors import EntryPoint
from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.log_entries import Entry
from detector.dashboard.incidents.public_view import PublicIncident, build_public_incident
from detector.dashboard.incidents.repository import IncidentRepository
from detector.dashboard.incidents.retained_states import CarriageKey, RetainedStateIndex
from detector.dashboard.incidents.tracker import IncidentTracker
from detector.dashboard.publish_queue import RETRY_DELAY_S, Publication, PublishQueue
from detector.dashboard.storage.database import Database, DocumentStore
from detector.protocol.codec import INCIDENT_TOPIC_LEVEL, EmptyMessage, Message, get_incident_topic, to_json_object
from detector.protocol.field_types import Time
from detector.settings.loader import Settings

DOCUMENT_KIND = "unpublished_incident"
RETAINED_TIMEOUT_S = 2.0  # for the broker's retained messages, after subscribing
MAX_PENDING_PER_INCIDENT = 100
MAX_CHECKS_PER_CALL = 10  # each may replay a log while it holds the lock
MAX_RETRY_RATE_HZ = 10.0
MISSING_ECHO_REASON = "it acknowledges them, but does not deliver them"


class _Subject(NamedTuple):
    """The carriage and the incident that a publication describes, or deletes."""

    key: CarriageKey
    incident_id: int


@dataclass(frozen=True)
class _Check:
    """A scheduled comparison of the broker's state of one carriage with the current incident."""

    due_at: float  # monotonic
    rejection: str | None = None  # the broker's reason, if this is a retry
    is_echo_check: bool = False  # then any received state confirms the publication, also a standby dashboard's


class IncidentStatePublisher:
    """The methods that IncidentChannel calls take the database's lock. Callers of the others hold it."""

    def __init__(
        self,
        database: Database,
        repository: IncidentRepository,
        tracker: IncidentTracker,
        queue: PublishQueue,
        settings: Settings,
        clock: Clock,
    ) -> None:
        self._database = database
        self._repository = repository
        self._tracker = tracker
        self._queue = queue
        self._mqtt = settings.mqtt
        self._page_url = settings.dashboard.page_url
        self._clock = clock
        self._retained = RetainedStateIndex(database, repository)
        self._unpublished_ids = DocumentStore(database, DOCUMENT_KIND, int)  # committed with the log entry
        self._pending: dict[Publication, _Subject] = {}  # oldest first
        self._pending_by_id: dict[int, list[Publication]] = {}
        self._checks: dict[CarriageKey, _Check] = {}  # the earliest first
        self._received: dict[CarriageKey, PublicIncident] = {}  # the latest, since the carriage was last queued
        self._requires_echo = False

    def handle_entry(self, previous: Incident | None, incident: Incident, _entry: Entry) -> None:
        """Queue `incident` if it has an alarm, and differs from `previous` in a published field."""
        if incident.has_alarm and not (previous and _is_same_state(*map(self._build_state, (previous, incident)))):
            self._unpublished_ids.save(str(incident.number), incident.number)
            self._enqueue_change(incident)

    def start_session(self, *, requires_echo: bool) -> None:
        """Queue the incidents that a restart left unpublished, and check each carriage: the broker may have lost it.

        With `requires_echo`, a state that does not come back counts as denied, whatever its PUBACK says.
        """
        with self._database.lock:
            self._requires_echo = requires_echo
            self._received = {}
            open_keys = [(incident.train, incident.carriage) for incident in self._tracker.list_open_alarms()]
            due_at = self._clock.get_monotonic_s() + RETAINED_TIMEOUT_S
            self._checks = {key: _Check(due_at) for key in (*open_keys, *self._retained.list_keys())}
            for name, incident_id in list(self._unpublished_ids.by_name.items()):
                if incident_id not in self._pending_by_id:
                    with self._database.errors.guard(EntryPoint.STORED_ROW):
                        self._enqueue_unpublished(name, incident_id)

    def discard_pending(self) -> None:
        """Empty the queue. The checks of the next session still restore each carriage's current state."""
        with self._database.lock:
            for publication in list(self._pending):
                self._remove_publication(publication)

    def handle_message(self, payload: bytes) -> None:
        """Record `payload` as the state that the broker holds."""
        with suppress(msgspec.DecodeError, ValueError, RecursionError):  # it then counts as absent
            state = msgspec.json.decode(payload, type=PublicIncident)
            Time(state.start)  # raises ValueError unless it is a timestamp
            if self._retained.get_incident_id(key := (state.train, state.carriage)) is not None:
                self._received[key] = state
                self._restore_take(key)

    def handle_heartbeat(self, key: CarriageKey) -> None:
        """Repeat a deletion for `key`, since its train is connected now."""
        if self._retained.record_heartbeat(key):
            self._checks.setdefault(key, _Check(self._clock.get_monotonic_s()))

    def schedule_expiry_checks(self) -> None:
        """Replace or delete each retained state whose incident has expired from the history."""
        for key in self._retained.list_expired_keys():
            if self._retained.get_incident_id(key) not in self._pending_by_id:
                self._checks.setdefault(key, _Check(self._clock.get_monotonic_s()))

    def list_due(self, limit: int, in_flight: Container[Publication]) -> list[Publication]:
        with self._database.lock:
            now = self._clock.get_monotonic_s()
            for key, check in list(itertools.islice(self._checks.items(), min(limit, MAX_CHECKS_PER_CALL))):
                if check.due_at <= now and len(self._pending) < limit:  # so that no backlog delays a change
                    del self._checks[key]
                    with self._database.errors.guard(EntryPoint.MQTT_PUBLISH):
                        self._run_check(key, check)
            return list(itertools.islice((item for item in self._pending if item not in in_flight), limit))

    def handle_puback(self, publication: Publication, rejection: str | None) -> None:
        """Remove `publication`. If there is a `rejection`, report it, and retry its carriage's state later."""
        with self._database.lock:
            if publication not in self._pending:
                return
            key, incident_id = self._pending[publication]
            self._remove_publication(publication)
            is_deletion = isinstance(publication.message, EmptyMessage)
            if is_deletion and not rejection and self._retained.get_incident_id(key) == incident_id:
                self._retained.record_deletion(key)
            self._checks.pop(key, None)  # the last publication of each change is the carriage's current state
            if rejection or (self._requires_echo and not is_deletion):
                due_at = self._clock.get_monotonic_s() + max(RETRY_DELAY_S, len(self._checks) / MAX_RETRY_RATE_HZ)
                self._checks[key] = _Check(due_at, rejection, is_echo_check=rejection is None)
            if rejection or not self._requires_echo:
                last_check = next(reversed(self._checks.values()), None)  # retries follow the other checks
                self._queue.record_rejection(INCIDENT_TOPIC_LEVEL, last_check.rejection if last_check else None)
            if not rejection:
                self._restore_take(key)  # a standby's state may have arrived between the echo and this PUBACK

    def _restore_take(self, key: CarriageKey) -> None:
        """Correct a standby dashboard's `new`. The correction is `taken`, so it cannot provoke another one."""
        received = self._received.get(key)
        if received and received.stage == "new" and (current := self._find_current(key)):
            is_taken = current.stage == "taken" and current.span.is_near(Time(received.start), 0)
            if is_taken and current.number not in self._pending_by_id:
                self._enqueue_state(current, is_retained=True)

    def _enqueue_unpublished(self, name: str, incident_id: int) -> None:
        if incident := self._tracker.get(incident_id):
            self._enqueue_change(incident)
        else:
            self._unpublished_ids.remove(name)

    def _enqueue_change(self, incident: Incident) -> None:
        current = self._find_current((incident.train, incident.carriage))
        if incident is not current:
            self._enqueue_state(incident, is_retained=False)
        if current:
            self._enqueue_state(current, is_retained=True)

    def _run_check(self, key: CarriageKey, check: _Check) -> None:
        received = self._received.get(key)
        if check.is_echo_check:
            self._queue.record_rejection(INCIDENT_TOPIC_LEVEL, None if received else MISSING_ECHO_REASON)
            if received:
                return
        if (current := self._find_current(key)) is None:
            self._delete_state(key, received)
        elif received and _is_same_state(received, self._build_state(current)):
            self._retained.record_state(key, current.number)
        else:
            self._enqueue_state(current, is_retained=True)

    def _delete_state(self, key: CarriageKey, received: PublicIncident | None) -> None:
        """Delete the retained message, unless `received` is an open incident that only another dashboard knows."""
        incident_id = self._retained.get_incident_id(key)
        if incident_id is None or (received and received.id != incident_id and received.stage != "closed"):
            self._retained.remove_carriage(key)
        else:
            message = EmptyMessage(self._get_topic(key), {})
            self._enqueue_publication(Publication(message.topic, message, True), _Subject(key, incident_id))

    def _enqueue_state(self, incident: Incident, *, is_retained: bool) -> None:
        key = (incident.train, incident.carriage)
        message = Message(self._get_topic(key), to_json_object(self._build_state(incident)))
        self._enqueue_publication(Publication(message.topic, message, is_retained), _Subject(key, incident.number))
        if is_retained:
            self._retained.record_state(key, incident.number)

    def _enqueue_publication(self, publication: Publication, subject: _Subject) -> None:
        self._pending[publication] = subject
        self._received.pop(subject.key, None)
        self._checks.pop(subject.key, None)  # its PUBACK schedules a new one, if that is needed
        publications = self._pending_by_id.setdefault(subject.incident_id, [])
        publications.append(publication)
        if len(publications) > MAX_PENDING_PER_INCIDENT:
            self._remove_publication(publications[0])

    def _remove_publication(self, publication: Publication) -> None:
        incident_id = self._pending.pop(publication).incident_id
        self._pending_by_id[incident_id].remove(publication)
        if not self._pending_by_id[incident_id]:
            del self._pending_by_id[incident_id]
            self._unpublished_ids.remove(str(incident_id))

    def _find_current(self, key: CarriageKey) -> Incident | None:
        train, carriage = key
        current = _select_current(self._tracker.list_cached(train), carriage)
        is_open = current is not None and current.stage != "closed"  # the cache holds every open incident
        if not is_open and (saved_id := self._repository.find_latest_alarm_id(train, carriage)) is not None:
            self._tracker.get(saved_id)  # adds it to the cache
            current = _select_current(self._tracker.list_cached(train), carriage)
        return current

    def _get_topic(self, key: CarriageKey) -> str:
        return get_incident_topic(self._mqtt.format_prefix(*key))

    def _build_state(self, incident: Incident) -> PublicIncident:
        return build_public_incident(incident, self._page_url)


def _select_current(incidents: Sequence[Incident], carriage: str) -> Incident | None:
    alarms = (incident for incident in incidents if incident.carriage == carriage and incident.has_alarm)
    return max(alarms, key=lambda item: (item.stage != "closed", item.span.start_s, item.number), default=None)


def _is_same_state(first: PublicIncident, second: PublicIncident) -> bool:
    """Compare all fields except `revision`, which grows with every score update and every note."""
    return replace(first, revision=second.revision) == second
