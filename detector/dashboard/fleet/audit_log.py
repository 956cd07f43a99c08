"""Appends to the audit log of fleet operations and lost alerts."""

import itertools

from detector.dashboard.clock import Clock
from detector.dashboard.storage.database import Database


class AuditLog:
    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._entry_ids = itertools.count(database.get_next_id("fleet_log"))

    def add_entry(self, author: str, action: str, description: str) -> int:
        entry_id = next(self._entry_ids)
        row = {"number": entry_id, "at_s": self._clock.get_unix_s(), "author": author, "action": action}
        self._database.put("fleet_log", row | {"description": description})
        return entry_id

    def add_loss(self, carriage_name: str, lost_count: int) -> None:
        if lost_count:
            self.add_entry("", "lost", f"{carriage_name}: {lost_count} of its alerts cannot be recovered")
