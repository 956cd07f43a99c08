"""Tells the train about the control room's verdicts, and withdraws those that no longer hold."""

from dataclasses import dataclass

from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.log_entries import Closed, Entry, EventReceived, Undone
from detector.dashboard.publish_queue import OutgoingVerdict, PublishQueue

REOPENING_NOTE = "The incident is open again, because there was more shouting."


@dataclass(frozen=True)
class VerdictPublisher:
    """Callers hold the database's lock."""

    _publish_queue: PublishQueue

    def handle_entry(self, previous: Incident | None, incident: Incident, entry: Entry) -> None:
        """Publish the verdict on each event, if `entry` is a decision that changes it or an alarm that overrides it."""
        verdict = incident.verdict
        if previous is None or verdict == previous.verdict:
            return
        is_overridden = isinstance(entry, EventReceived) and previous.verdict and not previous.verdict.receipt
        if not (is_overridden or isinstance(entry, Closed | Undone)):
            return
        covers = (verdict and verdict.covers) or {}
        withdrawal_note = REOPENING_NOTE if is_overridden else ""
        for event_id in sorted(previous.events):
            outgoing = OutgoingVerdict(
                train=incident.train,
                carriage=incident.carriage,
                event_id=event_id,
                incident=incident.number,
                at_s=entry.at_s,
                verdict=verdict.verdict if verdict else "withdrawn",
                note=verdict.note if verdict else withdrawal_note,
                operator=(verdict or entry).author,
                duration_s=max(covers[event_id], 0) if event_id in covers else None,  # format 2's can be negative
            )
            self._publish_queue.add_verdict(outgoing)
