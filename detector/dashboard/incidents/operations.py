"""The operators' actions on incidents."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from detector.dashboard.errors import ConflictError, NotFoundError, RequestError, StorageError
from detector.dashboard.incidents.api_decisions import prepare_decision
from detector.dashboard.incidents.correlator import EventCorrelator
from detector.dashboard.incidents.coverage import get_coverage, is_covered
from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.log_entries import Closed, Decision, Entry, Noted, Taken
from detector.dashboard.incidents.repository import IncidentRepository
from detector.dashboard.incidents.state_machine import find_conflict
from detector.dashboard.incidents.tracker import IncidentTracker
from detector.dashboard.storage.database import Database

MAX_NOTE_LENGTH = 500
MAX_NOTE_COUNT = 200


@dataclass(frozen=True)
class IncidentOperations:
    """Thread-safe. An action takes effect even on a full disk, and returns the immutable incident after it.

    An entry whose `request_id` the incident's log already holds is a retry: it succeeds, and changes nothing.
    """

    _database: Database
    _repository: IncidentRepository
    _tracker: IncidentTracker
    _correlator: EventCorrelator
    _on_change: Callable[[], None]

    def add_note(self, incident_id: int, note: Noted, related_ids: Iterable[int] = ()) -> Incident:
        """Add `note` to `incident_id` and to each of `related_ids`, or to none."""
        with self._run_transaction():
            incident = self._resolve_incident(incident_id)
            targets = {item.number: item for item in (incident, *map(self._resolve_incident, related_ids))}
            pending = _select_pending(incident, targets.values(), note)
            for target in pending:
                if len(target.remarks) >= MAX_NOTE_COUNT:
                    raise RequestError(f"incident {target.number} has {MAX_NOTE_COUNT} notes, which is the limit")
            for target in pending:
                self._tracker.append_entry(target.number, note)
            return self._tracker.get_cached(incident.number)

    def apply_decision(
        self, incident_id: int, decision: Decision, seen_revision: int, related: Mapping[int, int] | None = None
    ) -> Incident:
        """Apply `decision` to `incident_id` as it was at `seen_revision`.

        `related` maps further incidents of the train to their seen revisions. It applies to all of them, or to none.
        """
        revisions = {**(related or {}), incident_id: seen_revision}
        with self._run_transaction():
            pending = _select_pending(self._get_incident(incident_id), map(self._get_incident, revisions), decision)
            for incident in pending:
                if reason := find_conflict(incident, decision, revisions[incident.number]):
                    raise ConflictError(reason)
            for incident in pending:
                self._append_decision(incident, decision, revisions[incident.number])
            return self._tracker.get_cached(incident_id)

    def apply_api_decision(self, incident_id: int, decision: Taken | Closed, seen_revision: int | None) -> Incident:
        """Apply a program's `decision` to `incident_id`. `prepare_decision` says how it differs from the page's."""
        with self._run_transaction():
            incident = self._get_incident(incident_id)
            if _is_retry(incident, decision) or not (prepared := prepare_decision(incident, decision, seen_revision)):
                return incident
            return self._tracker.append_entry(incident_id, prepared)

    def close_incidents(self, seen_revisions: Mapping[int, int], verdict: Closed) -> list[int]:
        """Give `verdict` on each incident of `seen_revisions` that has had no decision or further alarm since.

        Return the numbers of the others.
        """
        skipped_ids = []
        with self._run_transaction():
            for incident_id, revision in seen_revisions.items():
                incident = self._tracker.get(incident_id)
                if incident and _is_retry(incident, verdict):
                    continue
                if incident and _can_close(incident, verdict, revision):
                    self._append_decision(incident, verdict, revision)
                else:
                    skipped_ids.append(incident_id)
        return skipped_ids

    def close_event(self, event_number: int, verdict: Closed) -> Incident:
        """Give `verdict` on an event that raised no alarm, which makes it an incident."""
        with self._run_transaction():
            event = self._repository.get_event_by_number(event_number)
            if event is None:
                raise NotFoundError(f"there is no event {event_number}; it may have passed the retention period")
            incident = self._correlator.get_or_open_incident(event)
            if _is_retry(incident, verdict):
                return incident
            if incident.has_alarm or incident.verdict:
                raise ConflictError(f"meanwhile it has become part of incident {incident.number}; open that")
            return self._append_decision(incident, verdict, incident.revision)

    def ensure_saved(self, incident_id: int) -> None:
        if not self._repository.is_saved(incident_id) and not self._database.flush():
            raise StorageError("this incident is not on disk yet; handle it on the live page, and free the disk")

    @contextmanager
    def _run_transaction(self) -> Iterator[None]:
        with self._database.lock:
            yield
            self._on_change()
        self._database.try_flush()

    def _get_incident(self, incident_id: int) -> Incident:
        if incident := self._tracker.get(incident_id):
            return incident
        raise NotFoundError("there is no such incident; it may have passed the retention period")

    def _resolve_incident(self, incident_id: int) -> Incident:
        """Return `incident_id`, or the incident that has absorbed it."""
        incident = self._get_incident(incident_id)
        while incident.merged_into is not None:
            incident = self._get_incident(incident.merged_into)
        return incident

    def _append_decision(self, incident: Incident, decision: Decision, seen_revision: int) -> Incident:
        if isinstance(decision, Taken | Closed):
            decision = replace(decision, covers=get_coverage(incident, seen_revision))
        return self._tracker.append_entry(incident.number, decision)


def _is_retry(incident: Incident, entry: Entry) -> bool:
    return entry.request_id in incident.request_ids


def _can_close(incident: Incident, verdict: Closed, seen_revision: int) -> bool:
    has_no_further_alarm = is_covered(incident, replace(verdict, covers=get_coverage(incident, seen_revision)))
    return has_no_further_alarm and find_conflict(incident, verdict, seen_revision) is None


def _select_pending(addressed: Incident, targets: Iterable[Incident], entry: Entry) -> list[Incident]:
    """Return the `targets` that lack `entry`. They must be on the train of `addressed`."""
    pending = [incident for incident in targets if not _is_retry(incident, entry)]
    for incident in pending:
        if incident.train != addressed.train:
            raise RequestError(f"incident {incident.number} is on another train; handle it separately")
    return pending
