"""The bodies that `/api/v1` returns. Never rename or remove a field."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict

from detector.dashboard.fleet.carriage import LISTENING_STATES, Carriage, Health
from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.notes import list_notes
from detector.dashboard.incidents.public_view import PublicIncident, Timestamp, build_public_incident
from detector.protocol.field_types import format_timestamp

NextCursor = Annotated[str | None, Meta(description="Give it as `cursor` for the next page. Null on the last page.")]


class Error(Struct, frozen=True):
    detail: Annotated[str, Meta(description="The cause, a semicolon, and the remedy.")]


class Note(Struct, frozen=True):
    time: Timestamp
    author: str
    text: str


class IncidentRecord(PublicIncident, frozen=True, kw_only=True):
    """An incident, with the names and the notes of those who have handled it."""

    taken_by: str | None
    closed_by: str | None
    verdict_note: str | None
    notes: Annotated[list[Note], Meta(description="Oldest first. It includes the notes of earlier verdicts.")]


class IncidentPage(Struct, frozen=True):
    incidents: list[PublicIncident]
    next_cursor: NextCursor


class CarriageProblem(Struct, frozen=True):
    code: str
    detail: str


class CarriageHealth(Struct, frozen=True, kw_only=True):
    train: str
    carriage: str
    health: Health
    listening: Annotated[bool, Meta(description="`health` is `online` or `degraded`.")]
    since: Annotated[Timestamp, Meta(description="When `health` last changed.")]
    last_heard: Annotated[Timestamp | None, Meta(description="When its last heartbeat arrived.")]
    phase: str
    problems: list[CarriageProblem]
    quiet_until: Annotated[Timestamp | None, Meta(description="Until then, its shouts raise no alarm.")]


class CarriagePage(Struct, frozen=True):
    carriages: list[CarriageHealth]
    next_cursor: NextCursor


def build_incident_record(incident: Incident, page_url: str) -> IncidentRecord:
    taken, closed = incident.handling.taken, incident.verdict
    return IncidentRecord(
        **asdict(build_public_incident(incident, page_url)),
        taken_by=taken.author if taken else None,
        closed_by=closed.author or None if closed else None,
        verdict_note=closed.note or None if closed else None,
        notes=[Note(format_timestamp(note.at_s), note.author, note.text) for note in list_notes(incident)],
    )


def build_carriage_health(carriage: Carriage) -> CarriageHealth:
    quiet_until_s = carriage.report.quiet_until_s
    return CarriageHealth(
        train=carriage.train,
        carriage=carriage.carriage,
        health=carriage.health,
        listening=carriage.health in LISTENING_STATES,
        since=format_timestamp(carriage.since_s),
        last_heard=format_timestamp(carriage.seen_s) if carriage.seen_s else None,
        phase=carriage.current_phase,
        problems=[CarriageProblem(code, detail) for code, detail in carriage.problems.items()],
        quiet_until=format_timestamp(quiet_until_s) if quiet_until_s else None,
    )
