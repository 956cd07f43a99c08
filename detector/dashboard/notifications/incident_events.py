"""Derives notifications from an entry of an incident's log."""

from collections.abc import Iterator

from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.log_entries import Entry, Escalated, EventReceived, Merged, Taken, Unshelved
from detector.dashboard.incidents.public_view import build_public_incident
from detector.dashboard.notifications.notification import Notification
from detector.settings.notifications import NotificationEvent


def derive_notifications(
    previous: Incident | None, incident: Incident, entry: Entry, page_url: str
) -> Iterator[Notification]:
    """Yield the notifications for `entry`, which has turned `previous` into `incident`."""
    if not incident.has_alarm:  # a notice, a test or a quiet event
        return
    previous = previous if previous and previous.has_alarm else None
    for event in _derive_events(previous, incident, entry):
        data = build_public_incident(incident, page_url)
        # After a crash before the commit, the broker redelivers the alarm. The key then recurs only with the same
        # incident number, and an incident that reuses the number has another first event.
        key = f"{event}/{data.id}/{data.revision}/{data.verdict}/{'/'.join(incident.first.key)}"
        is_follow_up = event == "repeated" and previous is not None and _is_follow_up(previous, incident, entry)
        yield Notification(
            key=key,
            event=event,
            at_s=entry.at_s,
            incident=data,
            is_late=isinstance(entry, EventReceived) and not entry.is_fresh,
            is_follow_up=is_follow_up,
            is_webhook_only=isinstance(entry, Merged) or (is_follow_up and not incident.is_waiting),
        )


def _derive_events(previous: Incident | None, incident: Incident, entry: Entry) -> Iterator[NotificationEvent]:
    """Yield the events of `entry`. `previous` is None if it had no alarm."""
    if isinstance(entry, Merged):
        yield "closed"
        return
    if previous is None:
        yield "opened"
    elif _is_reopened(previous, incident, entry) or _has_further_alarm(previous, incident, entry):
        yield "repeated"
    if isinstance(entry, Escalated):
        yield "escalated"
    if previous and _is_newly_taken(previous, incident, entry):
        yield "taken"
    previous_verdict = previous.verdict.verdict if previous and previous.verdict else None
    if incident.verdict and incident.verdict.verdict != previous_verdict:
        yield "closed"


def _is_reopened(previous: Incident, incident: Incident, entry: Entry) -> bool:
    """Return whether `entry` has exceeded or undone a decision. The end of a silence leads only to an escalation."""
    if incident.stage == "new" and previous.stage != "new":
        return True
    return incident.is_waiting and not previous.is_waiting and not isinstance(entry, Unshelved)


def _is_follow_up(previous: Incident, incident: Incident, entry: Entry) -> bool:
    """Return False if `entry` reopens `incident`, or is the first alarm on time after late ones."""
    is_first_on_time = incident.is_waiting and previous.is_late and not incident.is_late
    return not (is_first_on_time or _is_reopened(previous, incident, entry))


def _has_further_alarm(previous: Incident, incident: Incident, entry: Entry) -> bool:
    if not isinstance(entry, EventReceived) or entry.event.incident != incident.number or not entry.event.is_alarm:
        return False
    stored = previous.events.get(entry.event.id)
    return stored is None or not stored.is_alarm


def _is_newly_taken(previous: Incident, incident: Incident, entry: Entry) -> bool:
    owner, previous_owner = incident.handling.taken, previous.handling.taken
    if incident.stage != "taken" or owner is None:
        return False
    if previous.stage != "taken" or previous_owner is None or owner.author != previous_owner.author:
        return True
    return isinstance(entry, Taken) and previous.is_waiting
