"""The dashboard's SQLite file, behind a write buffer.

Writes stay in memory until `flush` commits them in one transaction. After a failed commit they stay buffered, so the
dashboard keeps working on a full disk, and stores everything once there is space.
"""

import fcntl
import logging
import math
import sqlite3
import threading
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
from msgspec import Struct

from detector.dashboard.errors import EntryPoint
from detector.dashboard.storage.search_text import SEARCHED_COLUMNS, build_search_text
from detector.dashboard.storage.state_directory import LOCK_FILE_NAME
from detector.error_boundary import ErrorBoundary
from detector.errors import InputError
from detector.throttled_log import ThrottledLogger

log = logging.getLogger(__name__)

FILE_NAME = "dashboard.sqlite"
SCHEMA_PATH = Path(__file__).with_name("schema.sql")
MAX_PENDING_WRITES = 50_000
BUSY_TIMEOUT_S = 0.2
STALL_TIMEOUT_S = 5.0  # a commit that takes longer is reported as a storage problem
COMMIT_STALL_CAUSE = "the disk does not respond"
MAINTENANCE_STALL_CAUSE = "erasing expired records is taking long"
WRITER_POLL_INTERVAL_S = 0.1

type Parameters = Sequence[object] | Mapping[str, object]

# The files whose WAL index is in memory. POSIX locks belong to the process, so all its connections must agree on this.
_exclusive_paths: set[Path] = set()


class RowQuery(Protocol):
    def __call__[T](self, row_type: type[T], query: str, parameters: Parameters) -> list[T]: ...


class _Write(NamedTuple):
    statement: str
    parameters: Sequence[object]
    row: object = None


def open_connection(path: Path, timeout_s: float = 5.0) -> sqlite3.Connection:
    uri = path.absolute().as_uri() + ("?vfs=unix-excl" if path in _exclusive_paths else "")
    return sqlite3.connect(uri, timeout=timeout_s, check_same_thread=False, uri=True)


def _open_writer(path: Path) -> sqlite3.Connection:
    """Connect to `path`. If the disk has no room for the file of the WAL index, keep that index in memory."""
    _exclusive_paths.discard(path)
    connection = open_connection(path, BUSY_TIMEOUT_S)
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, True)
    try:
        connection.execute("PRAGMA user_version").fetchall()
    except sqlite3.Error as error:  # the caller meets any other error again, and reports it
        if error.sqlite_errorcode in (sqlite3.SQLITE_IOERR_SHMOPEN, sqlite3.SQLITE_IOERR_SHMSIZE):
            connection.close()
            log.warning("%s: the disk is full; backups cannot open the file until the dashboard restarts", path)
            _exclusive_paths.add(path)
            connection = open_connection(path, BUSY_TIMEOUT_S)
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, False)
    connection.execute("PRAGMA secure_delete = ON")
    return connection


def read_rows[T](cursor: sqlite3.Cursor, row_type: type[T], errors: ErrorBoundary) -> list[T]:
    """Convert each row to `row_type`, a Struct or a tuple type. Report an invalid row to `errors`, and skip it."""
    columns = [column[0] for column in cursor.description]
    is_struct = isinstance(row_type, msgspec.StructMeta)
    rows = []
    for values in cursor:
        try:
            row = dict(zip(columns, values, strict=True)) if is_struct else values
            rows.append(msgspec.convert(row, row_type, strict=False))
        except msgspec.ValidationError as error:
            errors.record_error(EntryPoint.STORED_ROW, error)
    return rows


def build_overlap_condition(table: str) -> str:
    """Build an indexable SQL condition for the rows of `table` that overlap the period from `:from_s` to `:to_s`."""
    max_duration_s = f"coalesce((SELECT max(duration_s) FROM {table} WHERE duration_s > 60), 60)"  # as in schema.sql
    return f"at_s BETWEEN :from_s - {max_duration_s} AND :to_s AND at_s + duration_s >= :from_s"


def build_replace(table: str, row: Struct | Mapping[str, object]) -> tuple[str, tuple[object, ...]]:
    """Build the statement and the parameters that store `row` in `table`."""
    values = msgspec.structs.asdict(row) if isinstance(row, Struct) else row
    if columns := SEARCHED_COLUMNS.get(table):
        values = {**values, "search_text": build_search_text(*(values[column] for column in columns))}
    return _format_replace(table, tuple(values)), tuple(values.values())


@cache
def _format_replace(table: str, columns: tuple[str, ...]) -> str:
    return f"REPLACE INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"


class Database:
    """Thread-safe. `lock` guards the write buffer and the in-memory state that mirrors it.

    Writes made during one hold of `lock` are committed together. A commit runs without `lock`, so a slow disk blocks
    only the callers of `flush`, which must not hold `lock`.
    """

    def __init__(self, state_directory: Path, errors: ErrorBoundary) -> None:
        state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path = state_directory / FILE_NAME
        self._lock_file = (state_directory / LOCK_FILE_NAME).open("w")
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock_file.close()
            remedy = "stop that one, or give another --state-dir"
            raise InputError(f"{state_directory}: another dashboard uses it; {remedy}") from None
        self.path.touch(0o600)
        self.errors = errors
        self.lock = threading.RLock()
        self.connection = _open_writer(self.path)
        self.is_disk_full = False  # commits may still succeed, in the reserve that StorageMaintenance keeps
        self.write_count = 0
        self.committed_count = 0  # the first this many writes are durable
        self._read_connection = open_connection(self.path, BUSY_TIMEOUT_S)
        self._commit_lock = threading.Lock()
        self._commit_deadline = math.inf
        self._stall_cause = COMMIT_STALL_CAUSE
        self._flush_requested = threading.Event()
        self._error_message: str | None = None
        self._error_log = ThrottledLogger(log)
        self._writes: dict[tuple[str, Hashable], _Write] = {}

    def close(self) -> None:
        self._read_connection.close()
        self.connection.close()
        self._lock_file.close()

    @property
    def problem(self) -> str | None:
        """Why commits fail or stall, or None."""
        return self._stall_cause if time.monotonic() > self._commit_deadline else self._error_message

    @property
    def warning(self) -> str | None:
        """`problem`, or else the notice that the disk is full."""
        return self.problem or ("the disk is full, and only a small reserve is left" if self.is_disk_full else None)

    @property
    def is_buffer_full(self) -> bool:
        """Whether the remaining memory is reserved for alarms and operator actions."""
        return self.problem is not None and len(self._writes) >= MAX_PENDING_WRITES

    def query_rows[T](self, row_type: type[T], query: str, parameters: Parameters = ()) -> list[T]:
        """Read committed rows. `query` must be fast, because it holds `lock`."""
        with self.lock:
            return read_rows(self._read_connection.execute(query, parameters), row_type, self.errors)

    def try_query_rows[T](self, row_type: type[T], query: str, parameters: Parameters) -> list[T]:
        """Like `query_rows`, but report a read error as `problem` and return no rows, so that an alarm goes on."""
        try:
            return self.query_rows(row_type, query, parameters)
        except sqlite3.Error as error:
            self._report_error(error)
            return []

    def get_next_id(self, table: str) -> int:
        """Return an id above all that `table` has ever held."""
        rows = self.query_rows(tuple[int], "SELECT seq FROM sqlite_sequence WHERE name = ?", (table,))
        return rows[0][0] + 1 if rows else 1

    def write(self, statement: str, parameters: Sequence[object], table: str = "", key: Hashable = None) -> None:
        """Buffer `statement`, replacing any pending write with the same `table` and `key`."""
        self._buffer_write(table, key, _Write(statement, parameters))

    def put(self, table: str, row: Struct | Mapping[str, object], key: Hashable = None) -> None:
        """Buffer `row`. With a `key`, `get_pending_row` returns it until it is committed."""
        self._buffer_write(table, key, _Write(*build_replace(table, row), row))

    def get_pending_row(self, table: str, key: Hashable) -> object:
        with self.lock:
            return write.row if (write := self._writes.get((table, key))) else None

    def list_pending_rows[T](self, row_type: type[T]) -> list[T]:
        with self.lock:
            return [write.row for write in self._writes.values() if isinstance(write.row, row_type)]

    def flush(self) -> bool:
        """Commit the buffered writes, and return whether they are durable."""
        if not self._commit_lock.acquire(timeout=STALL_TIMEOUT_S):
            return False
        try:
            with self.lock:
                writes = dict(self._writes)
                write_count = self.write_count
            if writes and not self._commit_writes(writes.values()):
                return False
            with self.lock:
                self._writes = {key: write for key, write in self._writes.items() if writes.get(key) is not write}
                self.committed_count = write_count
            return True
        finally:
            self._commit_lock.release()

    @contextmanager
    def lock_writer(self) -> Iterator[sqlite3.Connection]:
        """Yield the writing connection between two commits. Holding it for long counts as a stalled commit."""
        if not self._commit_lock.acquire(timeout=STALL_TIMEOUT_S):
            raise TimeoutError(f"a commit has taken more than {STALL_TIMEOUT_S} s")
        try:
            with self._detect_stall(MAINTENANCE_STALL_CAUSE):
                yield self.connection
        finally:
            self._commit_lock.release()

    def try_flush(self) -> None:
        """Flush unless storage is failing: each attempt repeats the whole buffer, so retries are periodic."""
        if self.problem is None:
            self.flush()

    def request_flush(self) -> None:
        """Make `run_writer` flush, without waiting for it."""
        self._flush_requested.set()

    def run_writer(self, stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            if self._flush_requested.wait(WRITER_POLL_INTERVAL_S):
                self._flush_requested.clear()
                with self.errors.guard(EntryPoint.PERIODIC_TASK):
                    self.try_flush()

    def _buffer_write(self, table: str, key: Hashable, write: _Write) -> None:
        with self.lock:
            self.write_count += 1
            self._writes[("", self.write_count) if key is None else (table, key)] = write

    @contextmanager
    def _detect_stall(self, cause: str) -> Iterator[None]:
        """Report `cause` as `problem` while the block exceeds STALL_TIMEOUT_S."""
        self._stall_cause = cause
        self._commit_deadline = time.monotonic() + STALL_TIMEOUT_S
        try:
            yield
        finally:
            self._commit_deadline = math.inf

    def _commit_writes(self, writes: Iterable[_Write]) -> bool:
        try:
            with self._detect_stall(COMMIT_STALL_CAUSE), self.connection:
                for write in writes:
                    self._execute_write(write)
        except sqlite3.Error as error:
            self._report_error(error)
            return False
        if self._error_message:
            self._error_log.log_line(logging.INFO, f"{self.path} can be written again")
        self._error_message = None
        return True

    def _execute_write(self, write: _Write) -> None:
        """Drop `write` if SQLite can never store its values, because it would block every later commit."""
        try:
            self.connection.execute(write.statement, write.parameters)
        except Exception as error:
            error_code = getattr(error, "sqlite_errorcode", None)  # absent if a value could not be bound
            if error_code not in (None, sqlite3.SQLITE_CONSTRAINT_NOTNULL, sqlite3.SQLITE_MISMATCH):
                raise
            self.errors.record_error(EntryPoint.STORED_ROW, error)

    def _report_error(self, error: sqlite3.Error) -> None:
        if not self._error_message:
            self._error_log.log_line(logging.ERROR, f"{self.path}: {error}; free the disk, or check it")
        self._error_message = str(error)


class DocumentStore[T]:
    """The JSON documents of one `kind`, cached in memory. An invalid one is reported, and left on disk."""

    def __init__(self, database: Database, kind: str, document_type: type[T]) -> None:
        self._database = database
        self._kind = kind
        self.by_name: dict[str, T] = {}
        query = "SELECT name, CAST(content AS BLOB) FROM documents WHERE kind = ?"
        for name, content in database.query_rows(tuple[str, bytes], query, (kind,)):
            with database.errors.guard(EntryPoint.STORED_ROW):
                self.by_name[name] = msgspec.json.decode(content, type=document_type)

    def get(self, name: str) -> T | None:
        return self.by_name.get(name)

    def save(self, name: str, document: T) -> None:
        self._database.put("documents", build_document_row(self._kind, name, document), (self._kind, name))
        self.by_name[name] = document

    def remove(self, name: str) -> None:
        if self.by_name.pop(name, None) is not None:
            key = (self._kind, name)
            self._database.write("DELETE FROM documents WHERE kind = ? AND name = ?", key, "documents", key)


def build_document_row(kind: str, name: str, document: object) -> dict[str, str]:
    return {"kind": kind, "name": name, "content": msgspec.json.encode(document).decode()}
