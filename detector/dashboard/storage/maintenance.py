"""Keeps deleted rows unreadable in the history's files, and keeps a reserve of space inside those files.

`secure_delete` overwrites a deleted row, but not its copies in the write-ahead log (WAL), or those that a page split
left behind. Only truncating the WAL and a VACUUM remove them.

The reserve consists of free pages and a preallocated WAL. SQLite overwrites both in place, so commits succeed on a full
disk, and no other program can take the space.
"""

import logging
import math
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from detector.dashboard.clock import DAY_S, MINUTE_S, Clock
from detector.dashboard.errors import EntryPoint
from detector.dashboard.storage.database import Database
from detector.throttled_log import ThrottledLogger

log = logging.getLogger(__name__)

MIB = 1024 * 1024
CHECK_INTERVAL_S = 2.0
RETRY_INTERVAL_S = 10 * MINUTE_S
MAX_RESERVE_BYTES = 8 * MIB  # of free pages, and again of WAL
MAX_RESERVE_FRACTION = 1 / 8  # of the disk's size; a fraction of its free space would vanish as the disk fills
RESERVE_ROW_BYTES = 64 * 1024  # SQLite allocates a whole row, and glibc keeps the memory of a large one
# A file is rewritten at once up to the first size, and otherwise so seldom that the mean rate stays within the second.
MAX_UNTHROTTLED_VACUUM_BYTES = 4 * MIB
VACUUM_BYTES_PER_S = 20_000

# The document holds a new random number after each deletion, and CLEAN after a VACUUM. Earlier releases wrote none.
CLEAN = "null"
RECORD_DELETION = "REPLACE INTO documents SELECT 'erasure', 'pending', random() WHERE changes()"
_RECORD_CLEAN = f"REPLACE INTO documents VALUES ('erasure', 'pending', '{CLEAN}')"
_READ_MARK = "SELECT content FROM documents WHERE kind = 'erasure' AND name = 'pending'"


class StorageMaintenance:
    """Call `maintain_files` regularly, on one thread, and `close` before the database is closed."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._wal_path = database.path.with_name(f"{database.path.name}-wal")
        self._vacuumed_at = clock.get_monotonic_s()
        self._retry_at = -math.inf
        self._truncated_mark: str | None = CLEAN  # the mark as of the last truncation of the WAL
        self._disk_log = ThrottledLogger(log)
        disk_bytes = shutil.disk_usage(database.path.parent).total
        self._reserve_bytes = min(MAX_RESERVE_BYTES, int(disk_bytes * MAX_RESERVE_FRACTION))
        # Checkpoints are so frequent that the WAL never outgrows its reserve.
        (page_size,) = database.connection.execute("PRAGMA page_size").fetchone()
        database.connection.execute(f"PRAGMA wal_autocheckpoint = {max(self._reserve_bytes // page_size // 4, 1)}")
        # Otherwise SQLite deletes the WAL at exit, and a start on a full disk cannot create it again.
        database.connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, True)

    def run_maintenance(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(CHECK_INTERVAL_S):
            self.maintain_files()

    def maintain_files(self) -> None:
        with self._report_errors():
            free_bytes = self._check_disk()
            if self._database.is_disk_full or self._database.problem or self._clock.get_monotonic_s() < self._retry_at:
                return
            with self._database.lock_writer() as connection:
                self._erase_deleted_rows(connection, free_bytes)
                self._reserve_pages(connection)
                self._reserve_wal()

    def close(self) -> None:
        """Move all commits into the main file, so that a copy of that file alone is complete."""
        self._database.connection.interrupt()  # a VACUUM that outlasted its thread's timeout
        with self._report_errors(), self._database.lock_writer() as connection:
            self._check_disk()
            if self._database.is_disk_full:
                connection.execute("PRAGMA wal_checkpoint(FULL)")
            else:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                self._reserve_wal()

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            with self._database.errors.guard(EntryPoint.PERIODIC_TASK, propagate=(sqlite3.Error, OSError)):
                yield
        except (sqlite3.Error, OSError) as error:
            is_busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            if not (is_busy or isinstance(error, TimeoutError)):
                self._retry_at = self._clock.get_monotonic_s() + RETRY_INTERVAL_S
                log.error("%s: cannot compact it or reserve space: %s; check the disk", self._database.path, error)

    def _check_disk(self) -> int:
        """Update the database's `is_disk_full`, and return the disk's free bytes."""
        directory = self._database.path.parent
        free_bytes = shutil.disk_usage(directory).free
        is_full = free_bytes < 2 * self._reserve_bytes  # so the reserve could not be allocated again
        if is_full and not self._database.is_disk_full:
            self._disk_log.log_line(
                logging.ERROR, f"{directory}: the disk is full; free it before the reserve runs out"
            )
        elif self._database.is_disk_full and not is_full:
            self._disk_log.log_line(logging.INFO, f"{directory}: the disk has space again")
        self._database.is_disk_full = is_full
        return free_bytes

    def _erase_deleted_rows(self, connection: sqlite3.Connection, free_bytes: int) -> None:
        (mark,) = connection.execute(_READ_MARK).fetchone() or (None,)
        if mark == CLEAN:
            return
        used_bytes = _get_bytes(connection, "page_count") - _get_bytes(connection, "freelist_count")
        interval_s = min((used_bytes - MAX_UNTHROTTLED_VACUUM_BYTES) / VACUUM_BYTES_PER_S, DAY_S)
        is_due = self._clock.get_monotonic_s() - self._vacuumed_at >= interval_s
        is_first = mark is None and self._truncated_mark == CLEAN
        should_vacuum = (is_due or is_first) and free_bytes > 3 * used_bytes  # for a temporary copy, and for the WAL
        if should_vacuum:
            self._vacuumed_at = self._clock.get_monotonic_s()
            connection.execute("VACUUM")
        if not should_vacuum and mark == self._truncated_mark:
            return
        is_blocked, *_ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()  # by a reader
        self._truncated_mark = "" if is_blocked else mark
        if should_vacuum and not is_blocked:
            with connection:
                connection.execute(_RECORD_CLEAN)

    def _reserve_pages(self, connection: sqlite3.Connection) -> None:
        if _get_bytes(connection, "freelist_count") < self._reserve_bytes // 2:
            with connection:
                rows = ((index, RESERVE_ROW_BYTES) for index in range(self._reserve_bytes // RESERVE_ROW_BYTES))
                connection.executemany("REPLACE INTO documents VALUES ('reserve', ?, zeroblob(?))", rows)
                connection.execute("DELETE FROM documents WHERE kind = 'reserve'")
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)")  # allocates the pages in the main file

    def _reserve_wal(self) -> None:
        """Preallocate the WAL. SQLite ignores the padding."""
        with self._wal_path.open("r+b") as file:
            if os.fstat(file.fileno()).st_size < self._reserve_bytes:
                os.posix_fallocate(file.fileno(), 0, self._reserve_bytes)


def _get_bytes(connection: sqlite3.Connection, pragma: str) -> int:
    """Return the size of the pages that `pragma` counts."""
    return int(connection.execute(f"SELECT {pragma} * page_size FROM pragma_{pragma}, pragma_page_size").fetchone()[0])
