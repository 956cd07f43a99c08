"""Applies a box's shout and status messages to its events and incidents."""

from collections import defaultdict, deque

from msgspec.structs import replace

from detector.dashboard.clock import Clock
from detector.dashboard.fleet.carriage import Carriage, format_name
from detector.dashboard.fleet.health import HealthMonitor
from detector.dashboard.incidents.correlator import EventCorrelator
from detector.dashboard.incidents.events import Event, build_event, correct_onset
from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.log_entries import ContactLost
from detector.dashboard.incidents.repository import IncidentRepository
from detector.dashboard.incidents.tracker import IncidentTracker
from detector.dashboard.ingestion.clock_offsets import ClockOffsets
from detector.protocol.messages import ShoutMessage, StatusMessage

CONTACT_LOSS_CAUSES = {"lost": "the box has disconnected", "stopped": "the box was shut down"}
MAX_DEAFNESS_DELAY_S = 10.0  # from the last shout that a failing microphone delivers until the box reports the fault
MAX_PROVISIONAL_EVENTS = 1000  # for each carriage


class BoxMessageHandler:
    """Callers hold the database's lock."""

    def __init__(
        self,
        repository: IncidentRepository,
        tracker: IncidentTracker,
        correlator: EventCorrelator,
        offsets: ClockOffsets,
        health: HealthMonitor,
        clock: Clock,
    ) -> None:
        self._repository = repository
        self._tracker = tracker
        self._correlator = correlator
        self._offsets = offsets
        self._health = health
        self._clock = clock
        # By carriage name, the events whose time was estimated before their clock's offset was confirmed.
        self._provisional_ids: defaultdict[str, deque[str]] = defaultdict(lambda: deque(maxlen=MAX_PROVISIONAL_EVENTS))

    def handle_shout(self, message: ShoutMessage) -> Event:
        """Record `message`, and return its event as merged with the earlier messages."""
        name = format_name(message.train, message.carriage)
        is_clock_shared = message.clock_synced and not self._health.is_clock_wrong
        offset_s = None if is_clock_shared else self._offsets.get_offset_s(message)
        update = build_event(message, self._clock.get_unix_s(), offset_s)
        if _is_ended_by_deafness(update, self._health.carriages.get(name)):
            update = replace(update, interrupted=True)
        if not (
            message.clock_synced or self._offsets.is_confirmed(message) or message.id in self._provisional_ids[name]
        ):
            self._provisional_ids[name].append(message.id)
        return self._correlator.record_event(update, message.scores)

    def handle_status(self, status: StatusMessage, carriage: Carriage, *, is_retained: bool, is_restart: bool) -> None:
        """Apply `status`, which has already updated `carriage`. `is_restart` means that its boot is a new one."""
        if not is_retained and status.state != "lost":
            self._offsets.record_heartbeat(status)
            if carriage.name in self._provisional_ids:
                self._correct_onsets(status, carriage.name)
        for incident in self._tracker.list_cached(status.train):
            if incident.carriage != status.carriage:
                continue
            if incident.shouting == "going_on" and (cause := _find_loss_cause(incident, status, is_restart=is_restart)):
                self._tracker.append_entry(incident.number, ContactLost(at_s=self._clock.get_unix_s(), cause=cause))
            elif _is_ended_by_deafness(incident.current, carriage):
                self._mark_interrupted(incident.current.key)

    def _mark_interrupted(self, key: tuple[str, str, str]) -> None:
        if (event := self._repository.get_event(key)) and not event.interrupted:
            self._correlator.correct_event(event, replace(event, interrupted=True))

    def _correct_onsets(self, status: StatusMessage, name: str) -> None:
        offset_s = None if status.clock_synced else self._offsets.get_offset_s(status)  # synchronising steps the clock
        ended_boots = {span.boot for span in status.journal} - {status.boot}
        for event_id in self._provisional_ids[name]:
            if not (event := self._repository.get_event((status.train, status.carriage, event_id))):
                continue
            corrected = event
            if event.boot == status.boot and offset_s is not None:
                corrected = correct_onset(event, offset_s)
            elif event.boot in ended_boots and event.is_undated:  # a bridge does not flag what it has queued
                corrected = replace(event, late=True)
            if corrected != event:
                self._correlator.correct_event(event, corrected)
        if self._offsets.is_confirmed(status):
            del self._provisional_ids[name]


def _find_loss_cause(incident: Incident, status: StatusMessage, *, is_restart: bool) -> str | None:
    """Return why `status` means that the ongoing event of `incident` gets no more updates, or None."""
    if cause := CONTACT_LOSS_CAUSES.get(status.state):
        return cause
    if status.boot != incident.current.boot:
        return "the box has restarted" if is_restart else None
    return "the box has become deaf" if status.is_deaf and status.seq > incident.current.seq else None


def _is_ended_by_deafness(event: Event, carriage: Carriage | None) -> bool:
    """Return whether `event` may have ended only because its box has stopped hearing."""
    if carriage is None or carriage.health != "deaf" or carriage.boot != event.boot or event.state != "end":
        return False
    return event.at_s <= carriage.since_s <= event.end_s + MAX_DEAFNESS_DELAY_S
