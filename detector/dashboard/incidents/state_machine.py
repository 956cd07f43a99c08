"""An incident as a pure function of its log. This module uses no clock, disk or thread.

Whether the shouting goes on, who has taken the incident, and the verdict are three separate facts.
"""

from collections.abc import Iterable
from functools import reduce

from msgspec.structs import replace

from detector.dashboard.incidents import coverage
from detector.dashboard.incidents.events import Event
from detector.dashboard.incidents.incident import AlarmVersion, Handling, Incident, Span
from detector.dashboard.incidents.log_entries import (
    Acknowledged,
    Closed,
    ContactLost,
    Decision,
    Entry,
    Escalated,
    EventReceived,
    Merged,
    Noted,
    Shelved,
    Taken,
    Undone,
    Unshelved,
)

MAX_UNDO_DEPTH = 20


def create_incident(incident_id: int, entry: EventReceived) -> Incident:
    event = entry.event
    initial = Incident(
        number=incident_id,
        train=event.train,
        carriage=event.carriage,
        opened_s=entry.at_s,
        updated_s=entry.at_s,
        changed_s=entry.at_s,
        span=Span(event.at_s, event.end_s),
        latest=event,
        current=event,
    )
    return apply_entry(initial, entry)


def replay_log(incident_id: int, log: Iterable[Entry]) -> Incident:
    first, *rest = log
    if not isinstance(first, EventReceived):
        raise ValueError(f"the log of incident {incident_id} starts with {type(first).__name__}; expected an event")
    return reduce(apply_entry, rest, create_incident(incident_id, first))


def apply_entry(previous: Incident, entry: Entry) -> Incident:
    incident = replace(previous, updated_s=entry.at_s, revision=previous.revision + 1)
    if is_visible_change(incident, entry):
        incident = replace(incident, changed_s=entry.at_s)
    if isinstance(entry, EventReceived) and entry.event.incident != incident.number:
        return _apply_nearby_event(incident, entry)
    if entry.request_id:
        incident = replace(incident, request_ids=(*incident.request_ids, entry.request_id))
    if isinstance(entry, Noted | Closed | Undone | Acknowledged) and entry.receipt:
        incident = replace(incident, receipts=incident.receipts | {entry.receipt})
    incident = _update_verdict(_apply_change(incident, entry), is_event=isinstance(entry, EventReceived))
    if (incident.handling, incident.verdict) != (previous.handling, previous.verdict):
        incident = replace(incident, decided_revision=incident.revision, decided_by=entry.author)
    return _update_waiting(incident, entry.at_s)


def is_visible_change(incident: Incident, entry: Entry) -> bool:
    """Return whether `entry` makes `incident` visible again if it is closed."""
    if isinstance(entry, EventReceived):
        return entry.event.carriage == incident.carriage
    return not isinstance(entry, Unshelved)


def find_conflict(incident: Incident, decision: Decision, seen_revision: int) -> str | None:
    """Return why a user who last saw `seen_revision` may not make `decision`, or None."""
    if incident.merged_into is not None:
        return f"meanwhile it has become part of incident {incident.merged_into}; look again"
    if not max(incident.decided_revision, 1) <= seen_revision <= incident.revision:
        return f"meanwhile {_describe_stage(incident)}; look again"
    if isinstance(decision, Taken | Shelved) and not incident.has_alarm:
        return "it has raised no alarm; give it a verdict, or leave it"
    if isinstance(decision, Taken) and incident.stage == "closed":
        return f"{_describe_stage(incident)}; undo that first"
    if isinstance(decision, Undone) and not incident.can_undo:
        return "there is nothing to undo"
    if isinstance(decision, Unshelved) and not incident.shelved:
        return "its silence has already ended"
    return None


def _describe_stage(incident: Incident) -> str:
    if closed := incident.verdict:
        return f"{closed.author or 'someone'} has closed it as {closed.verdict}"
    if taken := incident.handling.taken:
        return f"{taken.author} has taken it"
    return "it has opened again"


def _apply_change(incident: Incident, entry: Entry) -> Incident:
    match entry:
        case EventReceived():
            return _apply_own_event(_update_current(incident, entry), entry)
        case ContactLost():
            return replace(incident, is_contact_lost=True)
        case Escalated():
            return replace(incident, is_escalated=True, alert_count=incident.alert_count + 1)
        case Merged():
            return replace(incident, merged_into=entry.target)
        case Noted():
            return replace(incident, remarks=(*incident.remarks, entry))
        case Acknowledged():
            return _apply_acknowledgement(incident, entry)
        case _:
            return _apply_decision(incident, entry)


def _apply_nearby_event(incident: Incident, entry: EventReceived) -> Incident:
    """Record an event that is not the incident's own. A notice in its carriage updates `shouting`."""
    event = entry.event
    if event.key == incident.current.key or (event.carriage == incident.carriage and incident.is_near(event)):
        incident = _update_current(incident, entry)
    return replace(incident, context=incident.context | {event.key: event})


def _update_current(incident: Incident, entry: EventReceived) -> Incident:
    event = entry.event
    if not _is_same_or_later(event, incident.current):
        return incident
    is_latest = entry.is_latest or event.id != incident.current.id
    is_contact_lost = not entry.is_fresh if is_latest else incident.is_contact_lost
    return replace(incident, current=event, is_contact_lost=is_contact_lost)


def _is_same_or_later(event: Event, other: Event) -> bool:
    if event.id == other.id:
        return True
    if event.boot and event.boot == other.boot:
        return event.seq >= other.seq
    return (event.end_s, event.seq) >= (other.end_s, other.seq)


def _apply_own_event(incident: Incident, entry: EventReceived) -> Incident:
    event = entry.event
    stored = incident.events.get(event.id)
    incident = replace(incident, events=incident.events | {event.id: event})
    if event.key in incident.context:
        incident = replace(incident, context={key: item for key, item in incident.context.items() if key != event.key})
    if _is_same_or_later(event, incident.latest):
        scores = entry.scores or (incident.scores if event.id == incident.latest.id else ())
        incident = replace(incident, latest=event, scores=scores if event.is_alarm else ())
    if event.is_alarm and not (stored and stored.is_alarm and stored.duration_s == event.duration_s):
        version = AlarmVersion(incident.revision, event.id, event.duration_s)
        incident = replace(incident, alarm_versions=(*incident.alarm_versions, version))
    if stored and stored.at_s != event.at_s:  # its onset was corrected, so the spans may shrink
        initial = replace(incident, span=Span(event.at_s, event.end_s), box_span=None)
        return reduce(_extend_spans, incident.events.values(), initial)
    return _extend_spans(incident, event)


def _extend_spans(incident: Incident, event: Event) -> Incident:
    def extend_span(span: Span | None, start_s: float) -> Span:
        end_s = start_s + event.duration_s
        return Span(min(span.start_s, start_s), max(span.end_s, end_s)) if span else Span(start_s, end_s)

    box_span = incident.box_span if event.box_at_s is None else extend_span(incident.box_span, event.box_at_s)
    return replace(incident, span=extend_span(incident.span, event.at_s), box_span=box_span)


def _apply_acknowledgement(incident: Incident, entry: Acknowledged) -> Incident:
    incident = replace(incident, acknowledgements=(*incident.acknowledgements, entry))
    stored = incident.train_verdicts.get(entry.event_id)
    if stored and not coverage.is_superseded(stored, entry):
        return incident
    incident = replace(incident, train_verdicts=incident.train_verdicts | {entry.event_id: entry})
    if (closed := incident.handling.closed) is None:
        return incident
    if closed.receipt and entry.verdict == "withdrawn":  # format 2 logged the train's verdict as a decision
        return replace(incident, handling=Handling(incident.handling.taken), undo_stack=())
    return replace(incident, overruled_receipts=incident.overruled_receipts | {entry.receipt})


def _apply_decision(incident: Incident, decision: Decision) -> Incident:
    incident = replace(incident, first_taken_s=incident.first_taken_s or decision.at_s)
    match decision:
        case Shelved():
            return replace(incident, shelved=decision)
        case Unshelved():
            return replace(incident, shelved=None)
        case Undone():
            return _apply_undo(incident)
        case Taken():
            if decision.covers is None:
                decision = replace(decision, covers=coverage.get_coverage(incident, incident.revision))
            handling = Handling(taken=decision)
        case Closed():
            if decision.covers is None:
                decision = replace(decision, covers=coverage.get_format_2_coverage(incident, decision))
            if decision.note:
                incident = replace(incident, remarks=(*incident.remarks, decision))
            handling = Handling(incident.handling.taken, decision)
    undo_stack = (*incident.undo_stack[1 - MAX_UNDO_DEPTH :], incident.handling)
    return replace(incident, handling=handling, undo_stack=undo_stack)


def _apply_undo(incident: Incident) -> Incident:
    if incident.verdict and not incident.handling.closed:
        receipts = {entry.receipt for entry in incident.train_verdicts.values()}
        return replace(incident, overruled_receipts=incident.overruled_receipts | receipts)
    if not incident.undo_stack:  # the decision's log entry was unreadable, and was skipped
        return incident
    return replace(incident, handling=incident.undo_stack[-1], undo_stack=incident.undo_stack[:-1])


def _update_verdict(incident: Incident, *, is_event: bool) -> Incident:
    """Derive `verdict`. If an alarm exceeds what the verdict covers, the incident starts anew, with no owner."""
    closed = incident.handling.closed
    if closed and not coverage.is_covered(incident, closed):
        incident = replace(incident, handling=Handling(), undo_stack=(), overridden_verdict=closed)
    verdict = incident.handling.closed or coverage.find_train_verdict(incident)
    if is_event and incident.verdict and not verdict:
        incident = replace(incident, handling=Handling(), undo_stack=())
    return replace(incident, verdict=verdict)


def _update_waiting(incident: Incident, at_s: float) -> Incident:
    taken = incident.handling.taken
    is_seen = taken is not None and coverage.is_covered(incident, taken)
    if incident.stage == "closed" or is_seen or incident.shelved or incident.merged_into is not None:
        return replace(incident, is_waiting=False, is_escalated=False)
    if incident.is_waiting:
        return incident
    return replace(incident, is_waiting=True, waiting_since_s=at_s, alert_count=incident.alert_count + 1)
