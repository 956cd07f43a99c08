"""Reads the audit log of fleet operations. `fleet --json` prints these records, so their fields are released."""

from typing import get_args

from msgspec import Struct
from msgspec.structs import asdict

from detector.dashboard.errors import NotFoundError
from detector.dashboard.fleet.reconciler import ChangeState
from detector.dashboard.history.search import HistoryReader

PAGE_SIZE = 50


class FleetLogEntry(Struct):
    """For a change of settings, the last four fields count the carriages in each state."""

    number: int
    at_s: float
    author: str
    action: str
    description: str
    pending: int
    applied: int
    refused: int
    superseded: int


class ChangeTarget(Struct):
    train: str
    carriage: str
    state: ChangeState
    reason: str


class FleetLogDetails(FleetLogEntry):
    targets: list[ChangeTarget]  # refused first, then pending


def list_entries(history: HistoryReader, before_id: int, limit: int = PAGE_SIZE) -> list[FleetLogEntry]:
    counts = ", ".join(f"total(state = '{state}') AS {state}" for state in get_args(ChangeState))
    query = f"""SELECT entry.*, {counts}
                FROM (SELECT * FROM fleet_log WHERE number < ? ORDER BY number DESC LIMIT ?) AS entry
                LEFT JOIN change_targets ON change = number GROUP BY number ORDER BY number DESC"""
    return history.query_rows(FleetLogEntry, query, (before_id, limit))


def read_entry(history: HistoryReader, entry_id: int) -> FleetLogDetails:
    entries = list_entries(history, entry_id + 1, 1)
    if not entries or entries[0].number != entry_id:
        raise NotFoundError(f"the log has no entry {entry_id}; see the list of changes")
    query = """SELECT train, carriage, state, reason FROM change_targets WHERE change = ?
               ORDER BY state != 'refused', state != 'pending', train, carriage"""
    return FleetLogDetails(**asdict(entries[0]), targets=history.query_rows(ChangeTarget, query, (entry_id,)))
