"""Applies the verdicts that a train's security system, or another dashboard, publishes over MQTT."""

import hashlib
import uuid

from msgspec import Struct
from msgspec.structs import replace

from detector.dashboard.clock import Clock
from detector.dashboard.incidents.correlator import EventCorrelator
from detector.dashboard.incidents.events import LATE_THRESHOLD_S, Event
from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.log_entries import Acknowledged
from detector.dashboard.incidents.operations import MAX_NOTE_COUNT, MAX_NOTE_LENGTH
from detector.dashboard.incidents.repository import IncidentRepository
from detector.dashboard.incidents.tracker import IncidentTracker
from detector.dashboard.storage.database import Database, DocumentStore
from detector.protocol.messages import Acknowledgement

MAX_EARLY_EVENTS = 1000
MAX_EARLY_VERDICTS_PER_EVENT = 20
RECEIPT_LENGTH = 16


class EarlyVerdicts(Struct):
    """The acknowledgements that have arrived before their event."""

    entries: list[Acknowledged]


def compute_receipt(message: Acknowledgement) -> str:
    """Return the deduplication key of `message`. Keys are stored, so the hashed text must never change."""
    if message.time is None and not message.boot:  # a duplicate cannot be told from a new message
        return uuid.uuid4().hex[:RECEIPT_LENGTH]
    unix_s = None if message.time is None else float(message.time)
    text = (
        f"Acknowledgement(schema=1, id={message.id!r}, verdict={message.verdict!r}, train={message.train!r}, "
        f"carriage={message.carriage!r}, time={unix_s}, boot={message.boot!r}, seq={message.seq}, "
        f"note={message.note!r}, operator={message.operator!r}, source={message.source!r}, "
        f"incident={message.incident!r})"
    )
    return hashlib.sha256(text.encode()).hexdigest()[:RECEIPT_LENGTH]


class AcknowledgementHandler:
    """Callers hold the database's lock."""

    def __init__(
        self,
        database: Database,
        repository: IncidentRepository,
        tracker: IncidentTracker,
        correlator: EventCorrelator,
        clock: Clock,
    ) -> None:
        self._repository = repository
        self._tracker = tracker
        self._correlator = correlator
        self._clock = clock
        self._early_verdicts = DocumentStore(database, "early_verdict", EarlyVerdicts)

    def handle_message(self, message: Acknowledgement) -> None:
        key = (message.train or "", message.carriage or "", message.id)
        entry = _build_entry(message, self._clock.get_unix_s())
        if event := self._repository.get_event(key):
            # The shouting that has arrived precedes `entry`, even if the box's clock is ahead of the dashboard's.
            skew_s = min(max(event.end_s - entry.at_s, 0), LATE_THRESHOLD_S)
            self._append_entry(event, replace(entry, at_s=entry.at_s + skew_s))
            return
        name = "/".join(key)
        earlier = stored.entries if (stored := self._early_verdicts.get(name)) else []
        if not earlier and len(self._early_verdicts.by_name) >= MAX_EARLY_EVENTS:
            self._early_verdicts.remove(next(iter(self._early_verdicts.by_name)))
        self._early_verdicts.save(name, EarlyVerdicts([*earlier[1 - MAX_EARLY_VERDICTS_PER_EVENT :], entry]))

    def apply_early_verdicts(self, event: Event) -> None:
        name = "/".join(event.key)
        if stored := self._early_verdicts.get(name):
            self._early_verdicts.remove(name)
            for entry in stored.entries:
                self._append_entry(self._repository.get_event(event.key) or event, entry)

    def _append_entry(self, event: Event, entry: Acknowledged) -> None:
        incident = self._correlator.get_or_open_incident(event)
        if not (_is_duplicate(incident, entry) or _exceeds_limit(incident, entry)):
            self._tracker.append_entry(incident.number, entry)


def _build_entry(message: Acknowledgement, now_s: float) -> Acknowledged:
    sender = message.source or "the train's security system"
    return Acknowledged(
        at_s=now_s,
        author=f"{message.operator}, through {sender}" if message.operator else sender,
        event_id=message.id,
        verdict=message.verdict,
        receipt=compute_receipt(message),
        note=message.note[:MAX_NOTE_LENGTH],
        sent_s=None if message.time is None else float(message.time),
        duration_s=message.duration_s,
        boot=message.boot,
        seq=message.seq,
    )


def _is_duplicate(incident: Incident, entry: Acknowledged) -> bool:
    """Treat a repetition without a time or a boot as a duplicate too, so that it covers no further shouting."""
    stored = incident.train_verdicts.get(entry.event_id)
    if stored and entry.sent_s is None and not entry.boot:
        return replace(entry, at_s=stored.at_s, receipt=stored.receipt) == stored
    return entry.receipt in incident.receipts


def _exceeds_limit(incident: Incident, entry: Acknowledged) -> bool:
    """Limit the length of the log. A withdrawal still gets through, because it may reopen the incident."""
    stored = incident.train_verdicts.get(entry.event_id)
    if stored is None or (entry.verdict == "withdrawn" and stored.verdict != "withdrawn"):
        return False
    return len(incident.acknowledgements) >= MAX_NOTE_COUNT + len(incident.events)
