"""Counts and rates. They count incidents that had an alarm, and not single events."""

import statistics
from collections import Counter

from msgspec import Struct

from detector.dashboard.clock import DAY_S, HOUR_S, MINUTE_S
from detector.dashboard.fleet.carriage import format_name
from detector.dashboard.fleet.inventory import FalseAlarmRate
from detector.dashboard.fleet.threshold_suggestion import JudgedIncident, Scores
from detector.dashboard.history.search import ALARM_INCIDENT_CONDITION, HistoryReader

MAX_RANKED_CARRIAGES = 25
ALARMS = "incidents INDEXED BY alarm_verdicts WHERE severity = 'alarm'"


class AlarmCounts(Struct):
    train: str
    carriage: str
    alarms: int
    false_alarms: int
    real_alarms: int


class OperatorVerdicts(Struct):
    name: str
    real: int
    false: int


class ShiftSummary(Struct):
    incidents: int
    real: int
    false: int
    open: int
    never_taken: int
    median_time_to_take_s: float | None
    longest_time_to_take_s: float | None
    carriage_hours: float
    rated_false_count: int  # since listening time has been recorded
    false_alarms_per_carriage_hour: float | None
    operators: list[OperatorVerdicts]


def rank_by_false_alarms(history: HistoryReader, from_s: float) -> list[AlarmCounts]:
    query = f"""SELECT train, carriage, count(*) AS alarms, total(verdict = 'false') AS false_alarms,
                       total(verdict = 'real') AS real_alarms
                FROM {ALARMS} AND at_s >= ?
                GROUP BY train, carriage HAVING false_alarms ORDER BY false_alarms DESC LIMIT ?"""
    return history.query_rows(AlarmCounts, query, (from_s, MAX_RANKED_CARRIAGES))


def summarize_shift(history: HistoryReader, from_s: float, to_s: float) -> ShiftSummary:
    """Summarize the incidents that began at or after `from_s`, and before `to_s`."""
    query = f"SELECT at_s, verdict, operator, taken_after_s FROM incidents WHERE {ALARM_INCIDENT_CONDITION}"
    period = {"from_s": from_s, "to_s": to_s}
    incidents = history.query_rows(tuple[float, str | None, str, float | None], query, period)
    query = "SELECT total(seconds) FROM fleet_listening WHERE minute BETWEEN ? AND ?"
    [(listening_s,)] = history.query_rows(tuple[float], query, (from_s // MINUTE_S, to_s // MINUTE_S))
    carriage_hours = listening_s / HOUR_S
    listening_start_s = _query_listening_start_s(history)
    rated_count = sum(verdict == "false" and at_s >= listening_start_s for at_s, verdict, _, _ in incidents)
    delays_s = [delay_s for *_, delay_s in incidents if delay_s is not None]
    verdicts = Counter(verdict for _, verdict, _, _ in incidents)
    by_operator = Counter((operator, verdict) for _, verdict, operator, _ in incidents if verdict)
    return ShiftSummary(
        incidents=len(incidents),
        real=verdicts["real"],
        false=verdicts["false"],
        open=verdicts[None],
        never_taken=len(incidents) - len(delays_s),
        median_time_to_take_s=statistics.median(delays_s) if delays_s else None,
        longest_time_to_take_s=max(delays_s, default=None),
        carriage_hours=carriage_hours,
        rated_false_count=rated_count,
        false_alarms_per_carriage_hour=rated_count / carriage_hours if carriage_hours else None,
        operators=[
            OperatorVerdicts(name, by_operator[name, "real"], by_operator[name, "false"])
            for name in sorted({name for name, _ in by_operator})
        ],
    )


def compute_false_alarm_rates(history: HistoryReader, from_s: float) -> dict[str, FalseAlarmRate]:
    """Return the rates by carriage name, from the start of the UTC day of `from_s`."""
    start_day = from_s // DAY_S
    start_s = max(start_day * DAY_S, _query_listening_start_s(history))
    query = f"SELECT train, carriage, count(*) FROM {ALARMS} AND at_s >= ? AND verdict = 'false' GROUP BY 1, 2"
    rows = history.query_rows(tuple[str, str, int], query, (start_s,))
    counts = {(train, carriage): count for train, carriage, count in rows}
    query = "SELECT train, carriage, total(seconds) AS s FROM carriage_listening WHERE day >= ? GROUP BY 1, 2 HAVING s"
    rates = {}
    for train, carriage, listening_s in history.query_rows(tuple[str, str, float], query, (start_day,)):
        count = counts.get((train, carriage), 0)
        hours = listening_s / HOUR_S
        rates[format_name(train, carriage)] = FalseAlarmRate(count, round(hours, 2), round(count / hours, 4))
    return rates


def find_judged_incidents(history: HistoryReader, train: str, carriage: str, from_s: float) -> list[JudgedIncident]:
    query = """SELECT number, at_s, verdict, note, confidence, danger FROM incidents
               WHERE train = ? AND carriage = ? AND at_s >= ? AND severity = 'alarm' AND verdict NOTNULL
               ORDER BY at_s DESC"""
    return history.query_rows(JudgedIncident, query, (train, carriage, from_s))


def find_real_scores(history: HistoryReader, from_s: float) -> list[Scores]:
    query = f"SELECT confidence, danger FROM {ALARMS} AND at_s >= ? AND verdict = 'real'"
    return history.query_rows(Scores, query, (from_s,))


def _query_listening_start_s(history: HistoryReader) -> float:
    """Return when listening time was first recorded. A history from 0.1.0 has incidents from before then."""
    [(minute,)] = history.query_rows(tuple[int], "SELECT coalesce(min(minute), 0) FROM fleet_listening")
    return (minute - 1) * MINUTE_S
