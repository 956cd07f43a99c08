"""One carriage's levels, events and outages over a period."""

import json

from msgspec import Struct

from detector.dashboard.clock import MINUTE_S
from detector.dashboard.fleet.carriage import REACHABLE_STATES
from detector.dashboard.fleet.health import HEARTBEAT_TIMEOUT_S
from detector.dashboard.fleet.health_recorder import DASHBOARD_OFFLINE
from detector.dashboard.history.search import EventMatch, HistoryReader, SearchFilter

MAX_EVENT_COUNT = 1000
MAX_PERIOD_COUNT = 1000
MAX_SAMPLED_MINUTES = 2 * 24 * 60


class Sample(Struct):
    at_s: float
    phase: str
    level_dbfs: float | None


class Period(Struct):
    from_s: float
    to_s: float
    health: str
    cause: str
    ends_with_restart: bool


class Timeline(Struct):
    from_s: float
    to_s: float
    samples: list[Sample]
    periods: list[Period]
    events: list[EventMatch]
    is_truncated: bool


def build_timeline(
    history: HistoryReader, train: str, carriage: str, from_s: float, to_s: float, now_s: float
) -> Timeline:
    search = SearchFilter(train=train, carriage=carriage, from_s=from_s, to_s=to_s)
    events = history.find_events(search, MAX_EVENT_COUNT)
    periods = _query_periods(history, train, carriage, from_s, to_s, now_s)
    if any(period.health in ("silent", "lost") for period in periods):
        _fill_outage_causes(history, train, carriage, periods, now_s)
    minutes = range(int(from_s // MINUTE_S), int(min(to_s, now_s) // MINUTE_S) + 1)[-MAX_SAMPLED_MINUTES:]
    query = """SELECT at_s, phase, level_dbfs FROM samples
               WHERE minute IN (SELECT value FROM json_each(?)) AND train = ? AND carriage = ? ORDER BY minute, at_s"""
    samples = history.query_rows(Sample, query, (json.dumps(list(minutes)), train, carriage))
    is_truncated = len(events) == MAX_EVENT_COUNT or len(periods) >= MAX_PERIOD_COUNT
    return Timeline(from_s, to_s, samples, periods, events, is_truncated)


def _query_periods(
    history: HistoryReader, train: str, carriage: str, from_s: float, to_s: float, now_s: float
) -> list[Period]:
    """Return the periods of constant health that overlap `from_s` to `to_s`, unclipped and oldest first."""
    changes = "FROM health_changes WHERE train = :train AND carriage = :carriage"
    query = f"""SELECT at_s AS from_s, lead(at_s, 1, :now_s) OVER by_time AS to_s, health, cause,
                       lead(is_restart, 1, 0) OVER by_time AS ends_with_restart {changes}
                AND at_s >= coalesce((SELECT max(at_s) {changes} AND at_s <= :from_s), :from_s)
                AND at_s <= coalesce((SELECT min(at_s) {changes} AND at_s >= :to_s), :to_s)
                WINDOW by_time AS (ORDER BY at_s, number)
                ORDER BY at_s DESC, number DESC LIMIT {MAX_PERIOD_COUNT + 1}"""
    parameters = {"train": train, "carriage": carriage, "from_s": from_s, "to_s": to_s, "now_s": now_s}
    return [period for period in reversed(history.query_rows(Period, query, parameters)) if period.from_s <= to_s]


def _fill_outage_causes(history: HistoryReader, train: str, carriage: str, periods: list[Period], now_s: float) -> None:
    window = (periods[0].from_s, periods[-1].to_s, now_s)
    offline = [period for period in _query_periods(history, "", "", *window) if period.health == DASHBOARD_OFFLINE]
    names = history.query_rows(tuple[str], "SELECT DISTINCT carriage FROM health_changes WHERE train = ?", (train,))
    neighbours = [_query_periods(history, train, name, *window) for (name,) in names if name != carriage]
    for period in periods:
        if period.health == "silent" or (period.health == "lost" and not period.cause):
            period.cause = _infer_cause(period, offline, neighbours)


def _infer_cause(outage: Period, dashboard_outages: list[Period], neighbours: list[list[Period]]) -> str:
    # Heartbeats are not synchronised, so the other carriages are sampled shortly after the outage began.
    sample_s = min(outage.from_s + HEARTBEAT_TIMEOUT_S, (outage.from_s + outage.to_s) / 2)
    if (dashboard_outage := _find_period(dashboard_outages, sample_s)) and outage.health == "silent":
        return dashboard_outage.cause
    others = [period for periods in neighbours if (period := _find_period(periods, sample_s))]
    if others and not any(period.health in REACHABLE_STATES for period in others):
        return "the whole train was switched off" if outage.ends_with_restart else "the whole train was out of contact"
    if outage.ends_with_restart:
        return "the box lost power, or its program ended"
    return "only this box of the train was out of contact" if others else "the box was out of contact"


def _find_period(periods: list[Period], at_s: float) -> Period | None:
    return next((period for period in periods if period.from_s <= at_s <= period.to_s), None)
