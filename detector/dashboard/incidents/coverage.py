"""Decides which alarms a decision applies to: only those that its author had been shown."""

from detector.core.shout_tracker import UPDATE_INTERVAL_S
from detector.dashboard.incidents.events import Event
from detector.dashboard.incidents.incident import MAX_GAP_S, Incident
from detector.dashboard.incidents.log_entries import Acknowledged, Closed, Coverage, Taken

ROUNDING_S = 0.05
# Whoever takes an ongoing alarm, or judges it real, expects it to continue for a while.
TAKE_TOLERANCE_S = MAX_GAP_S
# A box reports ongoing shouting every UPDATE_INTERVAL_S, so a shorter extension is the end of what was shown.
TOLERANCE_S_BY_VERDICT = {"real": TAKE_TOLERANCE_S, "false": UPDATE_INTERVAL_S - ROUNDING_S}
FORMAT_2_TOLERANCE_S = 10.0


def get_coverage(incident: Incident, revision: int) -> Coverage:
    """Return the alarms of `incident` as they were at `revision`."""
    return {version.event_id: version.duration_s for version in incident.alarm_versions if version.revision <= revision}


def get_format_2_coverage(incident: Incident, closed: Closed) -> Coverage:
    """Return the coverage of `closed`, which names none. Such a verdict held until FORMAT_2_TOLERANCE_S after it."""
    until_s = incident.span.end_s + FORMAT_2_TOLERANCE_S + ROUNDING_S - TOLERANCE_S_BY_VERDICT[closed.verdict]
    return {event.id: until_s - event.at_s for event in incident.events.values() if event.is_alarm}


def is_covered(incident: Incident, decision: Taken | Closed) -> bool:
    """Return whether `decision` names every alarm of `incident`, and none has grown by its tolerance since."""
    return all(_is_event_covered(event, decision) for event in reversed(incident.events.values()))


def is_superseded(stored: Acknowledged, received: Acknowledged) -> bool:
    """Return whether `received` was sent after `stored`. If they have no comparable fields, arrival decides."""
    if stored.boot and stored.boot == received.boot and stored.seq != received.seq:
        return received.seq > stored.seq
    if stored.sent_s is None or received.sent_s is None:
        return True
    return (received.sent_s, received.seq) >= (stored.sent_s, stored.seq)


def get_acknowledgement_key(entry: Acknowledged) -> tuple[float, float, int, str, str]:
    """Return a sort key that does not depend on the order of simultaneous arrivals."""
    return entry.at_s, entry.sent_s or 0.0, entry.seq, entry.event_id, entry.author


def find_train_verdict(incident: Incident) -> Closed | None:
    """Return the verdict of the acknowledgements, if they cover every alarm that no operator has judged."""
    verdicts = {
        event_id: entry
        for event_id, entry in incident.train_verdicts.items()
        if entry.verdict != "withdrawn"
        and entry.receipt not in incident.overruled_receipts
        and event_id in incident.events
        and _is_event_acknowledged(incident.events[event_id], entry)
    }
    if not verdicts:
        return None
    overridden = incident.overridden_verdict
    if not all(_is_event_covered(event, overridden) for event in _list_unacknowledged(incident, verdicts)):
        return None
    entry = max(verdicts.values(), key=lambda entry: (entry.verdict == "real", get_acknowledgement_key(entry)))
    is_real = entry.verdict == "real"
    if overridden and overridden.verdict == "real" and not is_real:  # the train never overturns an operator
        return None
    return Closed(
        at_s=entry.at_s,
        author=entry.author,
        verdict="real" if is_real else "false",
        note=entry.note,
        receipt=entry.receipt,
    )


def _list_unacknowledged(incident: Incident, verdicts: dict[str, Acknowledged]) -> list[Event]:
    """Return the events that `verdicts`, by event id, omit. A real alarm includes the earlier ones of its boot."""
    real_events = (incident.events[event_id] for event_id, entry in verdicts.items() if entry.verdict == "real")
    max_seq_by_boot = dict(sorted((event.boot, event.seq) for event in real_events if event.is_alarm))
    return [
        event
        for event in incident.events.values()
        if event.id not in verdicts and event.seq >= max_seq_by_boot.get(event.boot, 0)
    ]


def _is_event_covered(event: Event, decision: Taken | Closed | None) -> bool:
    if not event.is_alarm:
        return True
    if decision is None or not decision.covers or event.id not in decision.covers:
        return False
    tolerance_s = TAKE_TOLERANCE_S if isinstance(decision, Taken) else TOLERANCE_S_BY_VERDICT[decision.verdict]
    return event.duration_s < decision.covers[event.id] + tolerance_s


def _is_event_acknowledged(event: Event, entry: Acknowledged) -> bool:
    """Return whether the alarm and the shouting of `event` precede `entry`."""
    if not event.is_alarm:
        return True
    is_sender_clock_plausible = entry.sent_s is not None and event.at_s <= entry.sent_s <= entry.at_s
    elapsed_s = (entry.sent_s if entry.sent_s and is_sender_clock_plausible else entry.at_s) - event.at_s
    shown_s = elapsed_s if entry.duration_s is None else entry.duration_s
    was_alarm = (event.alarm_after_s or 0.0) <= elapsed_s + ROUNDING_S
    return was_alarm and event.duration_s < shown_s + TOLERANCE_S_BY_VERDICT[entry.verdict]
