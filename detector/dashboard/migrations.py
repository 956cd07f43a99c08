"""Opens the database, and migrates it to the current format in one transaction."""

import itertools
import json
import logging
import sqlite3
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path

import msgspec
from msgspec import Struct

from detector.dashboard import publish_queue
from detector.dashboard.errors import EntryPoint
from detector.dashboard.fleet.carriage import DOCUMENT_KIND, Carriage, Report
from detector.dashboard.incidents.events import Event
from detector.dashboard.incidents.incident import MAX_GAP_S
from detector.dashboard.incidents.log_entries import Closed, Entry, EventReceived, Noted, Verdict
from detector.dashboard.incidents.repository import build_incident_row, build_log_row, read_log
from detector.dashboard.incidents.state_machine import replay_log
from detector.dashboard.storage.database import (
    SCHEMA_PATH,
    Database,
    Parameters,
    build_document_row,
    build_replace,
    read_rows,
)
from detector.dashboard.storage.identity import CLIENT_ID_NAME, IDENTITY_KIND
from detector.dashboard.storage.search_text import fill_search_text
from detector.error_boundary import ErrorBoundary
from detector.errors import InputError

log = logging.getLogger(__name__)

FORMAT = 3
FORMAT_2_UPGRADE_PATH = SCHEMA_PATH.with_name("upgrade_from_2.sql")
RELEASED_RESTART_CAUSE = "the box has restarted"  # how 0.2.0, which had no column is_restart, marked a restart
FORMAT_1_TABLES = ("identity", "carriages", "events", "samples")
FORMAT_1_EVENT_COLUMNS = (
    "number, train, carriage, id, at_s, received_s, seq, state, severity, confidence, duration_s, level_dbfs, "
    "microphone, environment, late, test"
)
FORMAT_1_GROUP_KEY = attrgetter("train", "carriage", "severity", "test", "verdict", "note", "operator", "judged_s")


class _Format1Event(Event, frozen=True, kw_only=True):
    verdict: Verdict | None
    note: str
    operator: str
    judged_s: float | None
    is_unpublished: bool


def open_database(state_directory: Path) -> Database:
    database = Database(state_directory, ErrorBoundary())
    try:
        _migrate_schema(database)
    except BaseException as error:
        database.close()
        if not isinstance(error, sqlite3.Error):
            raise
        is_corrupt = not isinstance(error, sqlite3.OperationalError)
        remedy = (
            "restore it from a backup, or move it away to start anew" if is_corrupt else "free the disk, or check it"
        )
        raise InputError(f"{database.path}: {error}; {remedy}") from None
    return database


def _migrate_schema(database: Database) -> None:
    connection = database.connection
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        raise InputError(f"{database.path} has format {version}, from a later release; upgrade shout-detector")
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
    if version == FORMAT:
        return
    if version:
        log.info("migrating %s to format %d; a million events take up to half a minute", database.path, FORMAT)
    with connection:
        if version == 2:
            connection.executescript(f"BEGIN; {FORMAT_2_UPGRADE_PATH.read_text(encoding='utf-8')}")
            _migrate_from_format_2(connection, database.errors)
        else:
            renames = "".join(f"ALTER TABLE {table} RENAME TO old_{table};" for table in FORMAT_1_TABLES if version)
            connection.executescript(f"BEGIN; {renames} {SCHEMA_PATH.read_text(encoding='utf-8')}")
            if version:
                _migrate_from_format_1(connection, database.errors)
        fill_search_text(connection)
        connection.execute(f"PRAGMA user_version = {FORMAT}")


def _migrate_from_format_2(connection: sqlite3.Connection, errors: ErrorBoundary) -> None:
    """Convert the rows that FORMAT_2_UPGRADE_PATH cannot convert in SQL."""
    _add_restart_column(connection)
    _rebuild_incident_rows(connection, errors)


def _rebuild_incident_rows(connection: sqlite3.Connection, errors: ErrorBoundary) -> None:
    """Rebuild the rows that lack the note of an earlier verdict, and those of notices whose verdict was undone."""

    def query_rows[T](row_type: type[T], query: str, parameters: Parameters) -> list[T]:
        return read_rows(connection.execute(query, parameters), row_type, errors)

    query = """SELECT number FROM incidents WHERE (severity = 'notice' AND stage != 'closed') OR (
                   SELECT count(*) FROM log WHERE incident = incidents.number AND entry LIKE '{"kind":"closed"%"note":%'
               ) > (note != '')"""
    for (incident_id,) in connection.execute(query).fetchall():
        with errors.guard(EntryPoint.STORED_ROW, propagate=(sqlite3.Error,)):
            incident = replay_log(incident_id, read_log(query_rows, incident_id, errors))
            _insert_row(connection, "incidents", build_incident_row(incident))


def _add_restart_column(connection: sqlite3.Connection) -> None:
    """Add `is_restart`, which only some files of format 2 have."""
    if connection.execute("SELECT 1 FROM pragma_table_info('health_changes') WHERE name = 'is_restart'").fetchall():
        return
    connection.execute("ALTER TABLE health_changes ADD COLUMN is_restart INTEGER NOT NULL DEFAULT 0")
    connection.execute("UPDATE health_changes SET is_restart = 1 WHERE instr(cause, ?)", (RELEASED_RESTART_CAUSE,))


def _migrate_from_format_1(connection: sqlite3.Connection, errors: ErrorBoundary) -> None:
    client_id = connection.execute("SELECT client_id FROM old_identity").fetchone()[0]
    _insert_row(connection, "documents", build_document_row(IDENTITY_KIND, CLIENT_ID_NAME, client_id))
    columns = FORMAT_1_EVENT_COLUMNS
    connection.execute(f"INSERT INTO events ({columns}) SELECT {columns} FROM old_events")
    query = """SELECT * FROM old_events WHERE (severity = 'alarm' AND NOT test) OR verdict NOTNULL
               ORDER BY train, carriage, at_s"""
    groups = _group_events(read_rows(connection.execute(query), _Format1Event, errors))
    for incident_id, rows in enumerate(sorted(groups, key=lambda rows: rows[0].at_s), 1):
        _add_incident(connection, incident_id, rows)
    connection.execute("INSERT INTO samples SELECT minute, train, carriage, at_s, phase, level_dbfs FROM old_samples")
    connection.execute(
        """INSERT INTO health_changes (train, carriage, at_s, health, cause)
           SELECT train, carriage, at_s, health, '' FROM (
               SELECT *, lag(health) OVER (PARTITION BY train, carriage ORDER BY at_s) AS before FROM old_samples)
           WHERE health IS NOT before"""
    )
    for (content,) in connection.execute("SELECT known FROM old_carriages").fetchall():
        with errors.guard(EntryPoint.STORED_ROW, propagate=(sqlite3.Error,)):
            _add_carriage(connection, content)
    for table in FORMAT_1_TABLES:
        connection.execute(f"DROP TABLE old_{table}")


def _group_events(rows: list[_Format1Event]) -> Iterator[list[_Format1Event]]:
    """Group adjacent `rows` that share a verdict into incidents, so that each event keeps its verdict."""
    for _, matching_rows in itertools.groupby(rows, key=FORMAT_1_GROUP_KEY):
        group: list[_Format1Event] = []
        end_s = 0.0
        for row in matching_rows:
            if group and row.at_s - end_s > MAX_GAP_S:
                yield group
                group = []
            group.append(row)
            end_s = max(end_s, row.end_s)
        yield group


def _add_incident(connection: sqlite3.Connection, incident_id: int, rows: list[_Format1Event]) -> None:
    events = [msgspec.convert(msgspec.structs.asdict(row) | {"incident": incident_id}, Event) for row in rows]
    entries: list[Entry] = [
        EventReceived(at_s=event.received_s, event=event, is_fresh=not event.late) for event in events
    ]
    first = rows[0]
    judged_s = first.judged_s or first.received_s
    if first.verdict:
        entries.append(Closed(at_s=judged_s, author=first.operator, verdict=first.verdict, note=first.note))
    elif first.judged_s:  # format 1 dropped the verdict on a notice that became an alarm, and retained its note
        text = f"Judged it while it was a notice. {first.note}".strip()
        entries.append(Noted(at_s=judged_s, author=first.operator, text=text))
    for entry in entries:
        _insert_row(connection, "log", build_log_row(incident_id, entry))
    _insert_row(connection, "incidents", build_incident_row(replay_log(incident_id, entries)))
    for row in rows:
        connection.execute("UPDATE events SET incident = ? WHERE number = ?", (incident_id, row.number))
        if row.is_unpublished and row.verdict:
            verdict = publish_queue.OutgoingVerdict(
                *row.key, incident_id, judged_s, row.verdict, row.note, row.operator
            )
            _insert_row(connection, "documents", build_document_row(publish_queue.DOCUMENT_KIND, verdict.name, verdict))


def _add_carriage(connection: sqlite3.Connection, content: str) -> None:
    fields = json.loads(content)
    report = Report(versions=fields.pop("versions"))
    problems = {detail: detail for detail in fields.pop("problems")}  # format 1 stored no problem codes
    carriage = Carriage(**fields, problems=problems, report=report)
    _insert_row(connection, "documents", build_document_row(DOCUMENT_KIND, carriage.name, carriage))


def _insert_row(connection: sqlite3.Connection, table: str, row: Struct | Mapping[str, object]) -> None:
    connection.execute(*build_replace(table, row))
