"""Reads the current state of incidents: from memory if they are cached, and otherwise by replaying their logs."""

import heapq
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import filterfalse, islice

from detector.dashboard.errors import EntryPoint, NotFoundError
from detector.dashboard.history.search import MAX_ROW_ID, UNBOUNDED_S
from detector.dashboard.incidents.incident import Incident, Stage
from detector.dashboard.incidents.repository import read_log
from detector.dashboard.incidents.state_machine import replay_log
from detector.dashboard.incidents.tracker import IncidentTracker
from detector.dashboard.storage.database import Database, Parameters, open_connection, read_rows

MAX_SKIPPED_ROW_COUNT = 500  # outside the period, after which the index on time finds the next id inside it


@dataclass(frozen=True, kw_only=True)
class IncidentFilter:
    """An empty value matches everything. The period includes `from_s`, and excludes `to_s`."""

    train: str = ""
    carriage: str = ""
    stages: Collection[Stage] = ()
    from_s: float = -UNBOUNDED_S
    to_s: float = UNBOUNDED_S

    def is_match(self, incident: Incident) -> bool:
        return (
            incident.merged_into is None
            and self.train in ("", incident.train)
            and self.carriage in ("", incident.carriage)
            and (not self.stages or incident.stage in self.stages)
            and self.from_s <= incident.span.start_s < self.to_s
        )


@dataclass(frozen=True)
class IncidentReader:
    """Thread-safe. It holds the lock only to copy the cache, and also returns what a full disk has not stored."""

    _database: Database
    _tracker: IncidentTracker

    def get_incident(self, incident_id: int) -> Incident:
        """Return `incident_id`, or the incident that has absorbed it."""
        cached = self._copy_cached()
        with closing(open_connection(self._database.path)) as connection:
            incident = cached.get(incident_id) or self._load_incident(connection, incident_id)
        if incident is None:
            raise NotFoundError(f"there is no incident {incident_id}; it may have passed the retention period")
        return incident if incident.merged_into is None else self.get_incident(incident.merged_into)

    def find_incidents(self, search: IncidentFilter, limit: int, before_id: int = MAX_ROW_ID) -> list[Incident]:
        """Return the `limit` matches with the highest ids below `before_id`, in descending order."""
        cached = self._copy_cached()
        cached_ids = sorted((incident_id for incident_id in cached if incident_id < before_id), reverse=True)
        includes_closed = not search.stages or "closed" in search.stages  # all others are cached
        with closing(open_connection(self._database.path)) as connection:
            saved_ids = _iterate_saved_ids(connection, search, before_id - 1) if includes_closed else ()
            uncached_ids = filterfalse(cached.__contains__, saved_ids)
            incidents = (
                cached.get(incident_id) or self._load_incident(connection, incident_id)
                for incident_id in heapq.merge(cached_ids, uncached_ids, reverse=True)
            )
            return list(islice(filter(search.is_match, filter(None, incidents)), limit))

    def _copy_cached(self) -> dict[int, Incident]:
        with self._database.lock:
            return self._tracker.copy_cached()

    def _load_incident(self, connection: sqlite3.Connection, incident_id: int) -> Incident | None:
        errors = self._database.errors

        def query_rows[T](row_type: type[T], query: str, parameters: Parameters) -> list[T]:
            return read_rows(connection.execute(query, parameters), row_type, errors)

        if log := read_log(query_rows, incident_id, errors):
            with errors.guard(EntryPoint.STORED_ROW):
                return replay_log(incident_id, log)
        return None


def _iterate_saved_ids(connection: sqlite3.Connection, search: IncidentFilter, max_id: int) -> Iterator[int]:
    """Yield the stored ids up to `max_id` that match the location and the period of `search`, in descending order."""
    conditions = ["number <= :max_id"]
    if search.train:
        conditions.append("train = :train")
    if search.carriage:  # the unary plus makes SQLite prefer the index on the train
        conditions.append("+carriage = :carriage" if search.train else "carriage = :carriage")
    query = f"""SELECT number, at_s >= :from_s AND at_s < :to_s FROM incidents
                WHERE {" AND ".join(conditions)} ORDER BY number DESC"""
    seek_query = "SELECT max(+number) FROM incidents WHERE at_s >= :from_s AND at_s < :to_s AND +number < :max_id"
    parameters = vars(search) | {"max_id": max_id}
    rows, skipped_count = connection.execute(query, parameters), 0
    while row := rows.fetchone():
        incident_id, is_in_period = row
        if is_in_period:
            yield incident_id
        elif (skipped_count := skipped_count + 1) == MAX_SKIPPED_ROW_COUNT:
            (next_id,) = connection.execute(seek_query, parameters | {"max_id": incident_id}).fetchone()
            rows, skipped_count = connection.execute(query, parameters | {"max_id": next_id}), 0  # NULL: no rows
