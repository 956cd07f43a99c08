"""Assigns events to incidents, so that the result depends on the events and not on the order of their arrival."""

from dataclasses import dataclass

from msgspec.structs import replace

from detector.dashboard.clock import Clock
from detector.dashboard.incidents.events import Event, merge_events
from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.log_entries import EventReceived, Merged
from detector.dashboard.incidents.repository import IncidentRepository
from detector.dashboard.incidents.tracker import IncidentTracker


@dataclass(frozen=True)
class EventCorrelator:
    """An incident's log gets its own events, and the train's others near it. Callers hold the database's lock."""

    _repository: IncidentRepository
    _tracker: IncidentTracker
    _clock: Clock

    def record_event(self, update: Event, scores: tuple[float, ...] = ()) -> Event:
        """Merge `update`, the content of one message, into its event and its incident. Return the merged event."""
        stored = self._repository.get_event(update.key)
        event = merge_events(stored, update) if stored else replace(update, number=next(self._repository.event_numbers))
        if event == stored:
            return event
        entry = EventReceived(at_s=update.received_s, event=event, is_fresh=not update.late, scores=scores)
        if stored and update.seq <= stored.seq:  # an older message does not describe the current state
            entry = replace(entry, is_latest=False, scores=())
        return self._assign_event(entry, stored)

    def correct_event(self, stored: Event, corrected: Event) -> None:
        """Replace `stored` with `corrected`, which the dashboard has derived from it without a new message."""
        has_become_late = corrected.late and not stored.late
        now_s = self._clock.get_unix_s()
        self._assign_event(
            EventReceived(at_s=now_s, event=corrected, is_fresh=False, is_latest=has_become_late), stored
        )

    def get_or_open_incident(self, event: Event) -> Incident:
        """Return the incident of `event`. Open one if it has none, as for a verdict on a notice."""
        if event.incident is not None and (incident := self._tracker.get(event.incident)):
            return incident
        entry = EventReceived(at_s=self._clock.get_unix_s(), event=event, is_fresh=not event.late)
        incident_id = next(self._repository.incident_ids)
        self._store_event(entry, incident_id, self._find_incidents_near(event), is_new_incident=True)
        return self._tracker.get_cached(incident_id)

    def _assign_event(self, entry: EventReceived, stored: Event | None) -> Event:
        event = entry.event
        nearby = self._find_incidents_near(event)
        if stored and stored.at_s != event.at_s:  # the logs that hold its former onset need the correction too
            nearby |= self._find_incidents_near(stored)
            nearby |= {
                item.number: item for item in self._tracker.list_cached(event.train) if event.key in item.context
            }
        own = None if event.incident is None else self._tracker.get(event.incident)
        candidates = [incident for incident in nearby.values() if _can_join(event, incident) and incident is not own]
        if own:
            candidates.append(own)
        if not candidates:
            incident_id = next(self._repository.incident_ids) if event.is_alarm else None
            return self._store_event(entry, incident_id, nearby, is_new_incident=event.is_alarm)

        # An event can bridge incidents. Those that operators have worked on keep their numbers and their decisions.
        handled = [incident for incident in candidates if incident.has_operator_entry]
        if handled:
            target = max(handled, key=lambda incident: (incident is own, incident.number))
        else:
            target = min(candidates, key=lambda incident: (not incident.has_alarm, incident.number))
        for incident in candidates:
            if incident is not target and not incident.has_operator_entry:
                self._merge_incident(incident, target.number)
        return self._store_event(entry, target.number, nearby)

    def _merge_incident(self, source: Incident, target_id: int) -> None:
        now_s = self._clock.get_unix_s()
        self._tracker.append_entry(source.number, Merged(at_s=now_s, target=target_id))
        for event in source.events.values():
            scores = source.scores if event.id == source.latest.id else ()
            entry = EventReceived(at_s=now_s, event=event, is_fresh=not source.is_contact_lost, scores=scores)
            self._store_event(entry, target_id, self._find_incidents_near(event))
        for acknowledgement in source.acknowledgements:
            self._tracker.append_entry(target_id, acknowledgement)

    def _store_event(
        self,
        entry: EventReceived,
        incident_id: int | None,
        nearby: dict[int, Incident],
        *,
        is_new_incident: bool = False,
    ) -> Event:
        """Store the event of `entry` as part of `incident_id`, and as context of the other incidents in `nearby`."""
        event = replace(entry.event, incident=incident_id)
        entry = replace(entry, event=event)
        self._repository.save_event(event)
        if incident_id is not None and is_new_incident:
            self._add_context(self._tracker.open_incident(incident_id, entry), event, None)
        elif incident_id is not None:
            previous = self._tracker.get_cached(incident_id).events.get(event.id)
            self._add_context(self._tracker.append_entry(incident_id, entry), event, previous)
        for other_id in nearby.keys() - {incident_id}:
            if not event.test and self._tracker.get_cached(other_id).merged_into is None:
                self._tracker.append_entry(other_id, replace(entry, scores=()))
        return event

    def _add_context(self, incident: Incident, event: Event, previous: Event | None) -> None:
        """Log the train's events that have come within reach of `incident`, now that `previous` has become `event`."""
        start_s = event.at_s
        if previous and previous.at_s == event.at_s:
            if previous.duration_s == event.duration_s:
                return
            start_s = previous.end_s
        for other in self._repository.find_events_near(event.train, start_s, event.end_s):
            is_known = other.incident == incident.number or incident.context.get(other.key) == other
            if not (is_known or other.test) and incident.is_near(other):
                entry = EventReceived(at_s=incident.updated_s, event=other, is_fresh=not other.late)
                self._tracker.append_entry(incident.number, entry)

    def _find_incidents_near(self, event: Event) -> dict[int, Incident]:
        """Return the incidents of the whole train within MAX_GAP_S of `event`, by number."""
        if event.test:
            return {}
        saved_ids = self._repository.find_saved_ids_near(event)
        incidents = (*self._tracker.list_cached(event.train), *map(self._tracker.get, saved_ids))
        return {item.number: item for item in incidents if item and item.merged_into is None and item.is_near(event)}


def _can_join(event: Event, incident: Incident) -> bool:
    is_same_carriage = incident.carriage == event.carriage
    return event.is_alarm and incident.has_alarm and is_same_carriage and incident.is_near(event)
