"""Deletes expired history in small batches, so that no commit takes long."""

from collections.abc import Sequence

from detector.dashboard.clock import DAY_S, MINUTE_S
from detector.dashboard.storage.database import Database
from detector.dashboard.storage.maintenance import RECORD_DELETION
from detector.dashboard.storage.retention_clock import RetentionTime

SAMPLE_RETENTION_S = DAY_S
MAX_BATCH_ROWS = 1000
MAX_BATCH_INCIDENTS = 100
INCIDENT_RECORDS = (("log", "incident"), ("notifications", "incident"))  # by table and column
# Verdicts that wait for their event or for the broker. They hold notes.
PENDING_VERDICTS = "kind IN ('early_verdict', 'outgoing_verdict') AND json_valid(content)"


def purge_history(database: Database, time: RetentionTime, retention_s: float) -> None:
    """Buffer one batch of deletions. A closed incident expires `retention_s` after its last entry."""
    cutoff_s = time.now_s - retention_s
    bounds = (cutoff_s, *time.exempt_period)
    _purge_incidents(database, bounds)
    _purge_pending_verdicts(database, time.now_s, bounds)
    expired_events = f"""SELECT number FROM events WHERE at_s < ?1 AND {_build_expiry_condition("received_s")}
                         AND incident ISNULL LIMIT {MAX_BATCH_ROWS}"""
    _erase_rows(database, f"DELETE FROM events WHERE number IN ({expired_events})", bounds)
    # A carriage's last change before the cutoff is retained: it gives the health at the cutoff.
    database.write(
        f"""DELETE FROM health_changes WHERE number IN (
                SELECT number FROM health_changes AS old WHERE {_build_expiry_condition("at_s")} AND EXISTS (
                    SELECT 1 FROM health_changes WHERE train = old.train AND carriage = old.carriage
                    AND at_s > old.at_s AND at_s < ?1)
                LIMIT {MAX_BATCH_ROWS})""",
        bounds,
    )
    database.write(
        "DELETE FROM samples WHERE minute = (SELECT min(minute) FROM samples) AND minute < ?",
        ((time.now_s - SAMPLE_RETENTION_S) // MINUTE_S,),
    )
    database.write("DELETE FROM carriage_listening WHERE day < ?", (cutoff_s // DAY_S,))
    database.write("DELETE FROM fleet_listening WHERE minute < ?", (cutoff_s // MINUTE_S,))


def _build_expiry_condition(column: str) -> str:
    """Build an SQL condition on the time in `column`. Its parameters are the cutoff and the exempt period."""
    return f"{column} < ?1 AND {column} NOT BETWEEN ?2 AND ?3"


def _purge_incidents(database: Database, bounds: Sequence[float]) -> None:
    closed = f"""SELECT number FROM incidents WHERE at_s < ?1 AND {_build_expiry_condition("updated_s")}
                 AND stage = 'closed' ORDER BY at_s LIMIT {MAX_BATCH_INCIDENTS}"""
    for table, column in (("events", "incident"), *INCIDENT_RECORDS, ("incidents", "number")):
        _erase_rows(database, f"DELETE FROM {table} WHERE {column} IN ({closed})", bounds)
    merged = f"SELECT number FROM merged_incidents WHERE {_build_expiry_condition('at_s')}"
    for table, column in (*INCIDENT_RECORDS, ("merged_incidents", "number")):
        _erase_rows(database, f"DELETE FROM {table} WHERE {column} IN ({merged})", bounds)


def _purge_pending_verdicts(database: Database, now_s: float, bounds: Sequence[float]) -> None:
    """Stamp new PENDING_VERDICTS with `now_s`, and delete those whose stamp has expired."""
    stored_s = f"CASE WHEN {PENDING_VERDICTS} THEN json_extract(content, '$.stored_s') END"
    stamp = "UPDATE documents SET content = json_set(content, '$.stored_s', ?)"
    database.write(f"{stamp} WHERE {PENDING_VERDICTS} AND {stored_s} ISNULL", (now_s,))
    _erase_rows(
        database, f"DELETE FROM documents WHERE {PENDING_VERDICTS} AND {_build_expiry_condition(stored_s)}", bounds
    )


def _erase_rows(database: Database, statement: str, parameters: Sequence[float]) -> None:
    """Buffer the deletion `statement`, and have StorageMaintenance remove every trace of its rows."""
    database.write(statement, parameters)
    database.write(RECORD_DELETION, ())
