"""Caches the active incidents, appends to their logs, and runs their timers."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from detector.dashboard.clock import Clock
from detector.dashboard.errors import EntryPoint
from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.log_entries import (
    Acknowledged,
    Closed,
    ContactLost,
    Entry,
    Escalated,
    EventReceived,
    Shelved,
    Unshelved,
)
from detector.dashboard.incidents.repository import IncidentRepository
from detector.dashboard.incidents.state_machine import apply_entry, create_incident, is_visible_change
from detector.error_boundary import ErrorBoundary

CLOSED_VISIBLE_S = 10.0  # for undo, and in case the shouting resumes
# In descending order of urgency. Each category has its own limit, so that a flood in one hides nothing in another.
MAX_VISIBLE_BY_CATEGORY = {"escalated": 200, "waiting": 200, "in_hand": 200, "closed": 50}

type EntryListener = Callable[[Incident | None, Incident, Entry], None]
"""Receives an incident before and after an entry, and that entry. The first is None for the opening entry."""


@dataclass
class _CachedIncident:
    """The times are monotonic."""

    incident: Incident
    last_event_at: float
    waiting_since: float
    changed_at: float
    shelved_at: float


class IncidentTracker:
    """Caches the incidents that are open, recently changed or uncommitted. Callers hold the database's lock."""

    def __init__(
        self, repository: IncidentRepository, clock: Clock, errors: ErrorBoundary, escalate_after_s: float
    ) -> None:
        self._repository = repository
        self._clock = clock
        self._errors = errors
        self._escalate_after_s = escalate_after_s
        self._listeners: list[EntryListener] = []
        self._cache: dict[int, _CachedIncident] = {}
        self._cached_ids_by_train: defaultdict[str, set[int]] = defaultdict(set)
        self.verdict_counts: Counter[str] = Counter()
        for incident_id in repository.list_active_ids():
            self.get(incident_id)

    def add_listener(self, listener: EntryListener) -> None:
        """Call `listener` after each new entry, with the lock held. Its writes are committed with that entry."""
        self._listeners.append(listener)

    def get(self, incident_id: int) -> Incident | None:
        if incident_id not in self._cache:
            if (incident := self._repository.load_incident(incident_id)) is None:
                return None
            self._add_to_cache(incident)
        return self.get_cached(incident_id)

    def get_cached(self, incident_id: int) -> Incident:
        """Return an incident that has been opened or loaded during this hold of the lock."""
        return self._cache[incident_id].incident

    def copy_cached(self) -> dict[int, Incident]:
        """Return the cached incidents by number. They include all that are open, and all that are uncommitted."""
        return {incident_id: cached.incident for incident_id, cached in self._cache.items()}

    def list_cached(self, train: str) -> list[Incident]:
        incidents = map(self.get_cached, self._cached_ids_by_train.get(train, ()))
        return [incident for incident in incidents if incident.merged_into is None]

    def open_incident(self, incident_id: int, entry: EventReceived) -> Incident:
        incident = create_incident(incident_id, entry)
        self._add_to_cache(incident)
        self._repository.append_entry(incident, entry)
        self._call_listeners(None, incident, entry)
        return incident

    def append_entry(self, incident_id: int, entry: Entry) -> Incident:
        cached = self._cache[incident_id]
        previous = cached.incident
        cached.incident = incident = apply_entry(previous, entry)
        now = self._clock.get_monotonic_s()
        if is_visible_change(incident, entry):
            cached.changed_at = now
            if isinstance(entry, EventReceived):
                cached.last_event_at = now
        if incident.is_waiting and not previous.is_waiting:
            cached.waiting_since = now
        if isinstance(entry, Shelved):
            cached.shelved_at = now
        if isinstance(entry, Closed):
            self.verdict_counts[entry.verdict] += 1
        elif isinstance(entry, Acknowledged) and incident.verdict and not previous.verdict:
            self.verdict_counts[incident.verdict.verdict] += 1
        self._repository.append_entry(incident, entry)
        self._call_listeners(previous, incident, entry)
        return incident

    def run_timers(self, get_timeout_s: Callable[[str, str], float]) -> None:
        """Escalate, time out and evict incidents. `get_timeout_s(train, carriage)` limits the gap between updates."""
        for cached in list(self._cache.values()):
            with self._errors.guard(EntryPoint.PERIODIC_TASK):
                if cached.incident.merged_into is None:
                    self._run_incident_timers(cached, get_timeout_s)
                self._evict_if_idle(cached)

    def list_open_alarms(self) -> list[Incident]:
        incidents = (cached.incident for cached in self._cache.values())
        return [incident for incident in incidents if incident.stage != "closed" and incident.merged_into is None]

    def get_max_wait_s(self) -> float:
        start_times = (cached.waiting_since for cached in self._cache.values() if cached.incident.is_waiting)
        now = self._clock.get_monotonic_s()
        return now - min(start_times, default=now)

    def list_visible(self) -> list[Incident]:
        """Return the incidents for the live page, the most urgent first."""
        now = self._clock.get_monotonic_s()
        by_category: dict[str, list[Incident]] = {category: [] for category in MAX_VISIBLE_BY_CATEGORY}
        for cached in self._cache.values():
            if _is_visible(cached, now):
                by_category[_get_category(cached.incident)].append(cached.incident)
        return [
            incident
            for category, incidents in by_category.items()
            for incident in heapq.nsmallest(MAX_VISIBLE_BY_CATEGORY[category], incidents, key=_get_priority)
        ]

    def _call_listeners(self, previous: Incident | None, incident: Incident, entry: Entry) -> None:
        for listener in self._listeners:
            with self._errors.guard(EntryPoint.INCIDENT_LISTENER):
                listener(previous, incident, entry)

    def _run_incident_timers(self, cached: _CachedIncident, get_timeout_s: Callable[[str, str], float]) -> None:
        now, now_s = self._clock.get_monotonic_s(), self._clock.get_unix_s()
        incident = cached.incident
        if (shelved := incident.shelved) and now - cached.shelved_at >= shelved.until_s - shelved.at_s:
            self.append_entry(incident.number, Unshelved(at_s=now_s))
        if incident.is_waiting and not incident.is_escalated and now - cached.waiting_since > self._escalate_after_s:
            self.append_entry(incident.number, Escalated(at_s=now_s))
        is_going_on = incident.shouting == "going_on"
        if is_going_on and now - cached.last_event_at > get_timeout_s(incident.train, incident.carriage):
            self.append_entry(incident.number, ContactLost(at_s=now_s, cause="the box has sent no more updates"))

    def _evict_if_idle(self, cached: _CachedIncident) -> None:
        incident = cached.incident
        has_timer = incident.shelved is not None or (incident.shouting == "going_on" and incident.merged_into is None)
        is_recent = 0 <= self._clock.get_unix_s() - incident.updated_s < CLOSED_VISIBLE_S  # saves replays of its log
        is_idle = not (has_timer or is_recent or _is_visible(cached, self._clock.get_monotonic_s()))
        if is_idle and self._repository.is_saved(incident.number):
            del self._cache[incident.number]
            self._cached_ids_by_train[incident.train].discard(incident.number)

    def _add_to_cache(self, incident: Incident) -> None:
        to_monotonic_s = self._clock.to_monotonic_s
        self._cache[incident.number] = _CachedIncident(
            incident,
            last_event_at=to_monotonic_s(incident.changed_s),
            waiting_since=to_monotonic_s(incident.waiting_since_s),
            changed_at=to_monotonic_s(incident.changed_s),
            shelved_at=to_monotonic_s(incident.shelved.at_s) if incident.shelved else 0.0,
        )
        self._cached_ids_by_train[incident.train].add(incident.number)


def _is_visible(cached: _CachedIncident, now: float) -> bool:
    incident = cached.incident
    if not incident.has_alarm or incident.merged_into is not None:
        return False
    return incident.stage != "closed" or incident.shouting == "going_on" or now - cached.changed_at < CLOSED_VISIBLE_S


def _get_category(incident: Incident) -> str:
    if incident.is_waiting:
        return "escalated" if incident.is_escalated else "waiting"
    return "closed" if incident.verdict else "in_hand"


def _get_priority(incident: Incident) -> tuple[bool, bool, float]:
    """Return the sort key within a category: ongoing first, late last, and otherwise the most recent first."""
    is_quiet = incident.shouting != "going_on"
    if decision := None if incident.is_waiting else incident.verdict or incident.handling.taken or incident.shelved:
        return is_quiet, False, -decision.at_s
    return is_quiet, incident.latest.late, incident.waiting_since_s * (1 if incident.is_escalated else -1)
