"""The time by which history expires. A wall clock that is wrong must not make it expire early."""

import logging
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from detector.dashboard.clock import DAY_S, Clock
from detector.dashboard.storage.database import Database, DocumentStore

log = logging.getLogger(__name__)

DOCUMENT_KIND = "retention_clock"
DOCUMENT_NAME = "state"
TOLERANCE_FRACTION = 1 / 30  # of the retention period; a smaller step of the wall clock needs no confirmation


class BoxClock(NamedTuple):
    offset_s: float  # the dashboard's time minus the box's
    is_synchronised: bool


class _Step(Struct):
    """A forward step of the wall clock that no box has confirmed."""

    found_s: float
    size_s: float


class _Exemption(Struct):
    """The readings of a wall clock that was behind. Records with these times are younger than they look."""

    from_s: float
    to_s: float
    until_s: float


class _State(Struct):
    trusted_s: float
    step: _Step | None = None
    exemption: _Exemption | None = None


class RetentionTime(NamedTuple):
    now_s: float
    exempt_period: tuple[float, float] = (0.0, -1.0)  # records with a time in it do not expire


class RetentionClock:
    """Advances with monotonic time, and follows a step of the wall clock only if the boxes' clocks confirm it.

    Downtime looks like such a step. Without confirmation, a step is accepted after one retention period, when all
    the records that precede it have expired in any case. Callers hold the database's lock.
    """

    def __init__(self, database: Database, clock: Clock, retention_s: float, last_running_s: float) -> None:
        """`last_running_s` is the initial time for a file of an earlier release, or 0 if it is unknown."""
        self._clock = clock
        self._retention_s = retention_s
        self._tolerance_s = TOLERANCE_FRACTION * retention_s
        self._documents = DocumentStore(database, DOCUMENT_KIND, _State)
        self._updated_at = clock.get_monotonic_s()
        self._state = self._documents.get(DOCUMENT_NAME) or _State(
            last_running_s or _get_last_event_s(database) or clock.get_unix_s()
        )
        self.update_time([])

    def update_time(self, box_clocks: Sequence[BoxClock]) -> RetentionTime:
        """Advance and store the trusted time. `box_clocks` are those of the boxes that are in contact."""
        state, wall_s, now = self._state, self._clock.get_unix_s(), self._clock.get_monotonic_s()
        state.trusted_s += now - self._updated_at
        self._updated_at = now
        if (offset_s := self._estimate_offset_s(box_clocks)) is not None:
            state.trusted_s = wall_s - offset_s
        self._follow_step(wall_s)
        is_behind = wall_s < state.trusted_s - self._tolerance_s
        self._update_exemption(wall_s, is_behind=is_behind)
        self._documents.save(DOCUMENT_NAME, state)
        now_s = min(wall_s, state.trusted_s)
        if state.exemption and not is_behind:  # while the clock stays behind, its own records have their true age
            return RetentionTime(now_s, (state.exemption.from_s, state.exemption.to_s))
        return RetentionTime(now_s)

    def _estimate_offset_s(self, box_clocks: Sequence[BoxClock]) -> float | None:
        """Return the wall clock's error. Unsynchronised boxes can confirm the wall clock, but not contradict it."""
        if offsets_s := [box.offset_s for box in box_clocks if box.is_synchronised]:
            return statistics.median_high(offsets_s)
        agreeing_count = sum(abs(box.offset_s) <= self._tolerance_s for box in box_clocks)
        return 0.0 if agreeing_count > len(box_clocks) / 2 else None

    def _follow_step(self, wall_s: float) -> None:
        state = self._state
        lead_s = wall_s - state.trusted_s
        if lead_s <= self._tolerance_s:
            state.trusted_s = max(state.trusted_s, wall_s)
            state.step = None
        elif state.step is None:
            state.step = _Step(state.trusted_s, lead_s)
            log.warning("the clock has moved %.1f days ahead; history expires by it once boxes agree", lead_s / DAY_S)
        elif state.trusted_s - state.step.found_s > self._retention_s:
            state.trusted_s += min(lead_s, state.step.size_s)
            state.step = None

    def _update_exemption(self, wall_s: float, *, is_behind: bool) -> None:
        state = self._state
        until_s = state.trusted_s + self._retention_s
        if is_behind:
            previous = state.exemption or _Exemption(wall_s, wall_s, until_s)
            # The margins cover records that were written between two updates.
            from_s, to_s = wall_s - self._tolerance_s, wall_s + self._tolerance_s
            state.exemption = _Exemption(min(previous.from_s, from_s), max(previous.to_s, to_s), until_s)
        elif state.exemption and state.exemption.until_s > state.trusted_s:
            state.exemption.until_s = min(state.exemption.until_s, until_s)
        else:
            state.exemption = None


def _get_last_event_s(database: Database) -> float:
    rows = database.query_rows(tuple[float], "SELECT received_s FROM events ORDER BY number DESC LIMIT 1")
    return rows[0][0] if rows else 0.0
