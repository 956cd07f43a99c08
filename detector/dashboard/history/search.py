"""Searches events and incidents. Each query has its own connection and takes no lock, so it delays no alarm."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from detector.dashboard.incidents.log_entries import Entry, Merged
from detector.dashboard.incidents.repository import IncidentRow, read_log
from detector.dashboard.incidents.serializers import EventView
from detector.dashboard.storage.database import Parameters, build_overlap_condition, open_connection, read_rows
from detector.dashboard.text_folding import fold_text
from detector.error_boundary import ErrorBoundary

PAGE_SIZE = 100
MAX_ROW_ID = 2**63 - 1
UNBOUNDED_S = 1e18
INCIDENT_NUMBER_PATTERN = re.compile(r"(?:incident\s*)?#?\s*(\d{1,18})", re.IGNORECASE)
SHORT_NUMBER_PATTERN = re.compile(r"\d{1,5}")  # occurs by chance in many of the events' hexadecimal ids

QueryText = Annotated[str, Field(max_length=128)]
_Lowercase = BeforeValidator(lambda value: value.strip().lower() or None if isinstance(value, str) else value)
EventKind = Literal["incident", "alarm_incident", "alarm", "notice", "late", "test", "quiet"]

# The incidents that summaries count. Each belongs to the one period in which it began.
ALARM_INCIDENT_CONDITION = "severity = 'alarm' AND at_s >= :from_s AND at_s < :to_s"
INCIDENT_KINDS = ("incident", "alarm_incident")
KIND_CONDITIONS = {
    **dict.fromkeys(INCIDENT_KINDS, "incident NOTNULL"),
    "alarm": "severity = 'alarm' AND NOT test AND NOT quiet",
    "notice": "severity = 'notice' AND NOT test",
    "late": "late",
    "test": "test",
    "quiet": "quiet",
}
VERDICT_CONDITIONS = {
    "open": "stage != 'closed' AND severity = 'alarm'",
    "real": "verdict = 'real'",
    "false": "verdict = 'false'",
}
TEXT_CONDITION = "instr(search_text, :text)"
TEXT_BEFORE_ID_CONDITION = "instr(search_text, :text) BETWEEN 1 AND instr(search_text, char(9))"
# Skip scans of the index on (train, carriage, id). Each ends with a NULL.
NAME_TABLES = """WITH RECURSIVE
    train_names(name) AS (
        SELECT min(train) FROM events UNION ALL
        SELECT (SELECT min(train) FROM events WHERE train > name) FROM train_names WHERE name NOTNULL),
    carriage_names(train_name, name) AS (
        SELECT name, (SELECT min(carriage) FROM events WHERE train = name) FROM train_names UNION ALL
        SELECT train_name, (SELECT min(carriage) FROM events WHERE train = train_name AND carriage > name)
        FROM carriage_names WHERE name NOTNULL)"""


class SearchFilter(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid", str_strip_whitespace=True)

    text: QueryText = ""
    train: QueryText = ""
    carriage: QueryText = ""
    kind: Annotated[EventKind | None, _Lowercase] = None
    verdict: Annotated[Literal["open", "real", "false"] | None, _Lowercase] = None
    from_s: float = -UNBOUNDED_S
    to_s: float = UNBOUNDED_S
    # The cursor: the time and the number of the previous page's last row.
    before_s: float = UNBOUNDED_S
    before: Annotated[int, Field(ge=0, le=MAX_ROW_ID)] = MAX_ROW_ID

    def advance_cursor(self, last_row: EventView | IncidentRow) -> Self:
        return self.model_copy(update={"before_s": last_row.at_s, "before": last_row.number})


class EventMatch(EventView, frozen=True, kw_only=True):
    """An event with the columns of its incident, which are None if it has none."""

    stage: str | None
    taken_by: str | None
    verdict: str | None
    note: str | None
    operator: str | None
    judged_s: float | None
    notes: str | None


@dataclass(frozen=True)
class HistoryReader:
    """Thread-safe. It reads committed rows only, and returns lists newest first."""

    _path: Path
    _errors: ErrorBoundary

    def query_rows[T](self, row_type: type[T], query: str, parameters: Parameters = ()) -> list[T]:
        with closing(open_connection(self._path)) as connection:
            return read_rows(connection.execute(query, parameters), row_type, self._errors)

    def read_log(self, incident_id: int) -> list[Entry]:
        return read_log(self.query_rows, incident_id, self._errors)

    def find_events(self, search: SearchFilter, limit: int = PAGE_SIZE) -> list[EventMatch]:
        conditions = [KIND_CONDITIONS[search.kind]] if search.kind else []
        if search.verdict:
            conditions.append(f"incident IN (SELECT number FROM incidents WHERE {VERDICT_CONDITIONS[search.verdict]})")
        if search.text:
            incident_ids = f"SELECT number FROM incidents WHERE {TEXT_CONDITION} OR number = :incident_id"
            conditions.append(f"({_get_event_condition(search.text)} OR incident IN ({incident_ids}))")
        return self._join_incidents(*self._build_query("events", search, conditions, limit))

    def find_incidents(self, search: SearchFilter, limit: int = PAGE_SIZE) -> list[IncidentRow]:
        conditions = [ALARM_INCIDENT_CONDITION] if search.kind == "alarm_incident" else []
        if search.verdict:
            conditions.append(VERDICT_CONDITIONS[search.verdict])
        if search.text:
            events = f"SELECT 1 FROM events WHERE incident = incidents.number AND {_get_event_condition(search.text)}"
            conditions.append(f"({TEXT_CONDITION} OR number = :incident_id OR EXISTS ({events}))")
        return self.query_rows(IncidentRow, *self._build_query("incidents", search, conditions, limit))

    def find_incident_events(self, incidents: Sequence[IncidentRow]) -> list[EventMatch]:
        query = "SELECT * FROM events WHERE incident IN (SELECT value FROM json_each(?))"
        return self._join_incidents(query, (json.dumps([incident.number for incident in incidents]),))

    def find_recent(self, limit: int) -> list[EventView | IncidentRow]:
        """Return the latest closed incidents and events without an incident."""
        event_query = "SELECT * FROM events NOT INDEXED WHERE incident ISNULL ORDER BY number DESC LIMIT ?"
        incident_query = "SELECT * FROM incidents WHERE stage = 'closed' ORDER BY number DESC LIMIT ?"
        rows: list[tuple[float, EventView | IncidentRow]] = [
            *((event.at_s, event) for event in self.query_rows(EventView, event_query, (limit,))),
            *((row.judged_s or row.at_s, row) for row in self.query_rows(IncidentRow, incident_query, (limit,))),
        ]
        return [row for _, row in sorted(rows, key=lambda pair: pair[0], reverse=True)[:limit]]

    def _join_incidents(self, event_query: str, parameters: Parameters) -> list[EventMatch]:
        query = f"""SELECT event.*, stage, taken_by, verdict, note, operator, judged_s, notes
                    FROM ({event_query}) AS event LEFT JOIN incidents ON incidents.number = event.incident
                    ORDER BY event.at_s DESC, event.number DESC"""
        return self.query_rows(EventMatch, query, parameters)

    def _build_query(
        self, table: str, search: SearchFilter, conditions: list[str], limit: int
    ) -> tuple[str, Parameters]:
        parameters = vars(search) | {
            "text": fold_text(search.text),
            "incident_id": self._find_incident_id(search.text),
            "to_s": min(search.to_s, math.nextafter(search.before_s, math.inf)),  # starts the index scan at the cursor
        }
        cursor_condition = "(at_s < :before_s OR number < :before)"
        conditions = [build_overlap_condition(table), "at_s < :to_s", cursor_condition, *conditions]
        for column, name in (("train", search.train), ("carriage", search.carriage)):
            if name:  # SQLite evaluates the first condition once, so a name without a match starts no scan
                conditions.append(f":{column} != '[]' AND {column} IN (SELECT value FROM json_each(:{column}))")
                parameters[column] = json.dumps(self._find_names(column, name))
        where = " AND ".join(conditions)
        return f"SELECT * FROM {table} WHERE {where} ORDER BY at_s DESC, number DESC LIMIT {limit}", parameters

    def _find_incident_id(self, text: str) -> int | None:
        """Return the incident whose number is `text`, or the one into which it was merged."""
        if not (match := INCIDENT_NUMBER_PATTERN.fullmatch(text)):
            return None
        incident_id = int(match[1])
        is_merged = self.query_rows(tuple[int], "SELECT 1 FROM merged_incidents WHERE number = ?", (incident_id,))
        if is_merged and (log := self.read_log(incident_id)) and isinstance(log[-1], Merged):
            return self._find_incident_id(str(log[-1].target))
        return incident_id

    def _find_names(self, column: str, text: str) -> list[str]:
        """Return the stored values of `column`, which is train or carriage, that equal `text` when folded."""
        query = f"{NAME_TABLES} SELECT DISTINCT name FROM {column}_names WHERE name NOTNULL"
        return [name for (name,) in self.query_rows(tuple[str], query) if fold_text(name) == fold_text(text)]


def _get_event_condition(text: str) -> str:
    """Return the SQL condition for the events that contain `text`."""
    return TEXT_BEFORE_ID_CONDITION if SHORT_NUMBER_PATTERN.fullmatch(text) else TEXT_CONDITION
