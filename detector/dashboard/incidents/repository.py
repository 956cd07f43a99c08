"""Stores events and incidents. Reads of events also see the writes that are still buffered."""

import itertools

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from detector.dashboard.errors import EntryPoint
from detector.dashboard.incidents.events import Event, get_max_score
from detector.dashboard.incidents.incident import MAX_GAP_S, Incident, Shouting, Stage
from detector.dashboard.incidents.log_entries import Entry, EventReceived, Merged, Verdict
from detector.dashboard.incidents.notes import list_notes
from detector.dashboard.incidents.state_machine import replay_log
from detector.dashboard.storage.database import Database, RowQuery, build_overlap_condition
from detector.error_boundary import ErrorBoundary

_entry_decoder: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)


class IncidentRow(Struct, frozen=True, kw_only=True):
    """A row of the table `incidents`."""

    number: int
    train: str
    carriage: str
    at_s: float
    duration_s: float
    updated_s: float
    severity: str
    outbursts: int  # the count of events
    confidence: float
    danger: float | None
    microphone: str
    environment: str
    late: bool
    box_at_s: float | None
    has_clock_offset: bool
    stage: Stage
    shouting: Shouting
    taken_by: str
    taken_after_s: float | None
    verdict: Verdict | None
    note: str  # of the verdict in force
    operator: str
    judged_s: float | None
    notes: str  # all others, one on each line


def read_log(query_rows: RowQuery, incident_id: int, errors: ErrorBoundary) -> list[Entry]:
    """Return the committed entries of `incident_id`. An invalid one is skipped, so that it hides no incident."""
    log: list[Entry] = []
    query = "SELECT CAST(entry AS BLOB) FROM log WHERE incident = ? ORDER BY number"
    for (content,) in query_rows(tuple[bytes], query, (incident_id,)):
        try:
            log.append(_entry_decoder.decode(content))
        except (ValueError, RecursionError) as error:
            errors.record_error(EntryPoint.STORED_ROW, error)
    updates = [entry for entry in log if isinstance(entry, EventReceived) and entry.event.incident == incident_id]
    if updates and updates[0] is log[0]:
        return log
    # The opening entry was skipped. A substitute precedes the others, which may describe another carriage.
    if updates:  # as a notice, so that an earlier decision cannot suppress the alarm
        return [replace(updates[0], event=replace(updates[0].event, severity="notice")), *log]
    events = query_rows(Event, "SELECT * FROM events WHERE incident = ?", (incident_id,))
    return (
        [EventReceived(at_s=events[0].received_s, event=events[0], is_fresh=not events[0].late), *log] if events else []
    )


def build_log_row(incident_id: int, entry: Entry) -> dict[str, object]:
    return {"incident": incident_id, "entry": msgspec.json.encode(entry).decode()}


def build_incident_row(incident: Incident) -> IncidentRow:
    first = incident.first
    taken = incident.handling.taken
    closed = incident.verdict
    events = incident.events.values()
    decided_s = incident.first_taken_s or (closed.at_s if closed else None)
    return IncidentRow(
        number=incident.number,
        train=first.train,
        carriage=first.carriage,
        at_s=incident.span.start_s,
        duration_s=incident.span.end_s - incident.span.start_s,
        updated_s=incident.updated_s,
        severity="alarm" if incident.has_alarm else "notice",
        outbursts=len(events),
        confidence=max(event.confidence for event in events),
        danger=get_max_score(*(event.danger for event in events)),
        microphone=first.microphone,
        environment=first.environment,
        late=incident.is_late,
        box_at_s=first.box_at_s,
        has_clock_offset=first.has_clock_offset,
        stage=incident.stage,
        shouting=incident.shouting,
        taken_by=taken.author if taken else "",
        taken_after_s=decided_s and max(decided_s - incident.opened_s, 0),
        verdict=closed.verdict if closed else None,
        note=closed.note if closed else "",
        operator=closed.author if closed else "",
        judged_s=closed.at_s if closed else None,
        notes="\n".join(f"{note.author}: {note.text}" for note in list_notes(incident)),
    )


class IncidentRepository:
    """Callers hold the database's lock."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.event_numbers = itertools.count(database.get_next_id("events"))
        self.incident_ids = itertools.count(database.get_next_id("incidents"))

    def get_event(self, key: tuple[str, str, str]) -> Event | None:
        if isinstance(event := self._database.get_pending_row("events", key), Event):
            return event
        query = "SELECT * FROM events WHERE train = ? AND carriage = ? AND id = ?"
        return next(iter(self._database.try_query_rows(Event, query, key)), None)

    def get_event_by_number(self, event_number: int) -> Event | None:
        query = "SELECT train, carriage, id FROM events WHERE number = ?"
        keys = self._database.query_rows(tuple[str, str, str], query, (event_number,))
        return self.get_event(keys[0]) if keys else None

    def find_events_near(self, train: str, start_s: float, end_s: float) -> list[Event]:
        """Return the events of `train` within MAX_GAP_S of the period from `start_s` to `end_s`, oldest first."""
        by_number = {event.number: event for event in self._query_near(Event, "*", "events", train, start_s, end_s)}
        for event in self._database.list_pending_rows(Event):
            is_near = event.train == train and max(event.at_s - end_s, start_s - event.end_s) <= MAX_GAP_S
            if is_near or event.number in by_number:
                by_number[event.number] = event
        return sorted(by_number.values(), key=lambda event: event.at_s)

    def save_event(self, event: Event) -> None:
        self._database.put("events", event, event.key)

    def load_incident(self, incident_id: int) -> Incident | None:
        """Replay the committed entries of `incident_id`. Return None if there are none, or if that fails."""
        errors = self._database.errors
        with errors.guard(EntryPoint.STORED_ROW):
            if log := read_log(self._database.try_query_rows, incident_id, errors):
                return replay_log(incident_id, log)
        return None

    def find_saved_ids_near(self, event: Event) -> list[int]:
        rows = self._query_near(tuple[int], "number", "incidents", event.train, event.at_s, event.end_s)
        return [incident_id for (incident_id,) in rows]

    def list_active_ids(self) -> list[int]:
        query = "SELECT number FROM incidents WHERE stage != 'closed' OR shouting = 'going_on'"
        return [incident_id for (incident_id,) in self._database.query_rows(tuple[int], query)]

    def find_deleted_ids(self, incident_ids: list[int]) -> set[int]:
        """Return those of `incident_ids` that have neither a committed nor a buffered row."""
        query = "SELECT value FROM json_each(?) WHERE NOT EXISTS (SELECT 1 FROM incidents WHERE number = value)"
        rows = self._database.try_query_rows(tuple[int], query, (msgspec.json.encode(incident_ids).decode(),))
        return {incident_id for (incident_id,) in rows if self.is_saved(incident_id)}

    def find_latest_alarm_id(self, train: str, carriage: str) -> int | None:
        """Return the committed incident of `carriage` that has an alarm and the latest start."""
        query = """SELECT number FROM incidents WHERE train = ? AND carriage = ? AND severity = 'alarm'
                   ORDER BY at_s DESC, number DESC LIMIT 1"""
        rows = self._database.try_query_rows(tuple[int], query, (train, carriage))
        return rows[0][0] if rows else None

    def append_entry(self, incident: Incident, entry: Entry) -> None:
        """Store `entry`, and `incident`, to which it has been applied."""
        self._database.put("log", build_log_row(incident.number, entry))
        self._database.put("incidents", build_incident_row(incident), incident.number)
        if isinstance(entry, Merged):  # the row is written first, so that its number is never reused
            self._database.write("DELETE FROM incidents WHERE number = ?", (incident.number,))
            self._database.put("merged_incidents", {"number": incident.number, "at_s": entry.at_s})

    def is_saved(self, incident_id: int) -> bool:
        return self._database.get_pending_row("incidents", incident_id) is None

    def _query_near[T](
        self, row_type: type[T], columns: str, table: str, train: str, start_s: float, end_s: float
    ) -> list[T]:
        query = f"SELECT {columns} FROM {table} WHERE train = :train AND {build_overlap_condition(table)}"
        parameters = {"train": train, "from_s": start_s - MAX_GAP_S, "to_s": end_s + MAX_GAP_S}
        return self._database.try_query_rows(row_type, query, parameters)
