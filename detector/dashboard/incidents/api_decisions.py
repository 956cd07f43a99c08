"""Decides what a program's take or verdict covers. Unlike the page, a program may omit the revision that it saw."""

from msgspec.structs import replace

from detector.dashboard.errors import ConflictError
from detector.dashboard.incidents.coverage import TAKE_TOLERANCE_S, get_coverage, is_covered
from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.log_entries import Closed, Coverage, Taken
from detector.dashboard.incidents.state_machine import find_conflict

REVISION_REMEDY = "get the incident, and give its revision"


def prepare_decision(incident: Incident, decision: Taken | Closed, seen_revision: int | None) -> Taken | Closed | None:
    """Return `decision` with its coverage, or None if it is in force already.

    Raises ConflictError if the page would, and also for a verdict that would leave `incident` open.
    """
    if seen_revision is not None and seen_revision > incident.revision:
        raise ConflictError(f"it has no revision {seen_revision}; {REVISION_REMEDY}")
    if _is_in_force(incident, decision, seen_revision):
        return None
    if reason := find_conflict(incident, decision, _get_known_revision(incident, decision, seen_revision)):
        raise ConflictError(reason)
    if seen_revision is not None:
        decision = replace(decision, covers=get_coverage(incident, seen_revision))
    elif incident.overridden_verdict and not _get_own_take(incident, decision.author):
        raise ConflictError(f"it has opened again after a verdict; {REVISION_REMEDY}")
    else:
        decision = replace(decision, covers=_get_implied_coverage(incident, decision.author))
    if isinstance(decision, Closed) and not is_covered(incident, decision):
        raise ConflictError(f"it has more shouting than this verdict covers; {REVISION_REMEDY}")
    return decision


def _get_own_take(incident: Incident, author: str) -> Taken | None:
    taken = incident.handling.taken
    return taken if taken and taken.author == author and incident.stage == "taken" else None


def _is_in_force(incident: Incident, decision: Taken | Closed, seen_revision: int | None) -> bool:
    if isinstance(decision, Closed):
        closed = incident.handling.closed
        expected = (decision.author, decision.verdict, decision.note)
        return closed is not None and (closed.author, closed.verdict, closed.note) == expected
    if (taken := _get_own_take(incident, decision.author)) is None:
        return False
    covers = taken.covers or {}
    seen = {} if seen_revision is None else get_coverage(incident, seen_revision)
    return all(event_id in covers and duration_s <= covers[event_id] for event_id, duration_s in seen.items())


def _get_known_revision(incident: Incident, decision: Taken | Closed, seen_revision: int | None) -> int:
    """Return the revision up to which the author of `decision` knows the earlier decisions, including their own take.

    Without `seen_revision`, it conflicts if `decision` would replace a verdict or another take.
    """
    if seen_revision is not None:
        is_own_take_latest = incident.decided_by == decision.author and _get_own_take(incident, decision.author)
        return incident.revision if is_own_take_latest else seen_revision
    replaces_decision = incident.verdict or (isinstance(decision, Taken) and incident.handling.taken)
    return 0 if replaces_decision else incident.revision


def _get_implied_coverage(incident: Incident, author: str) -> Coverage:
    """Return the alarms that `author` must know of: those of their own take, or else the one that opened `incident`.

    Each counts as far as it has got, up to the continuation that a take expects.
    """
    if taken := _get_own_take(incident, author):
        known = taken.covers or {}
    else:
        known = {version.event_id: version.duration_s for version in incident.alarm_versions[:1]}
    return {
        event.id: min(event.duration_s, known[event.id] + TAKE_TOLERANCE_S)
        for event in incident.events.values()
        if event.id in known
    }
