"""The outbox's copy on disk. It has its own thread, so a slow, full or failing disk delays no alert."""

import contextlib
import fcntl
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from detector.atomic_file import create_private_directory, write_atomically
from detector.daemon.delivery.outbox_codec import Entry, Header, OutboxContents, Record, decode_records, encode_records
from detector.error_boundary import ErrorBoundary
from detector.errors import format_exception_cause
from detector.protocol.problems import DeliveryProblem

FILE_NAME = "outbox.log"
V1_FILE_NAMES = ("outbox.sqlite", "outbox.sqlite-wal")
RETRY_INTERVAL_S = 5.0
CORRUPTION_REPORT_DURATION_S = 3600.0
COMPACTION_SLACK_LINES = 2000  # the file is compacted once it exceeds twice its minimal line count by this


def load_outbox(directory: Path, errors: ErrorBoundary) -> OutboxContents:
    """Read the outbox in `directory`, in either format, without modifying it."""
    try:
        with (directory / FILE_NAME).open("rb") as file:
            contents = decode_records(file, errors)
    except FileNotFoundError:
        contents = OutboxContents()
    if v1_paths := _find_v1_files(directory):
        from detector.daemon.delivery.outbox_v1_migration import read_v1_outbox  # importing SQLite costs memory

        v1_contents = read_v1_outbox(v1_paths)
        contents.pending = v1_contents.pending | contents.pending
        contents.is_corrupt |= v1_contents.is_corrupt
        contents.lost_count += v1_contents.lost_count
    return contents


def lock_directory(directory: Path) -> int:
    """Lock `directory` against a second daemon until the returned descriptor is closed."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise OSError("it is locked by another daemon") from None
    return descriptor


def _find_v1_files(directory: Path) -> list[Path]:
    return [directory / name for name in V1_FILE_NAMES if (directory / name).exists()]


class OutboxStore:
    """Loads and appends on its own thread, which also runs the callbacks.

    `on_loaded` receives what earlier runs stored, and `on_saved` the key of each entry that has reached the disk.
    `create_snapshot` returns the records that describe the current state.
    """

    def __init__(
        self,
        directory: Path,
        on_loaded: Callable[[OutboxContents], None],
        on_saved: Callable[[str], None],
        create_snapshot: Callable[[], list[Record]],
        errors: ErrorBoundary,
    ) -> None:
        self._path = directory / FILE_NAME
        self._on_loaded = on_loaded
        self._on_saved = on_saved
        self._create_snapshot = create_snapshot
        self._errors = errors
        self._stop_event = threading.Event()
        self._condition = threading.Condition()  # guards the next five, which other threads use
        self._unwritten: list[Record] = []
        self._is_loaded = False
        self._write_error: str | None = None
        self._corruption: str | None = None
        self._loaded_at = 0.0
        self._lock_descriptor: int | None = None
        self._needs_rewrite = False
        self._snapshot_keys: set[str] = set()  # entries that are both in the last snapshot and in `_unwritten`
        self._size_bytes = 0
        self._alert_count = 0
        self._line_count = 0
        self._max_line_count = COMPACTION_SLACK_LINES
        self._thread = threading.Thread(target=self._run_writer, name="store", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def problems(self) -> dict[str, str]:
        with self._condition:
            is_recent = time.monotonic() - self._loaded_at < CORRUPTION_REPORT_DURATION_S
            causes = {
                DeliveryProblem.OUTBOX_UNWRITABLE: self._write_error,
                DeliveryProblem.OUTBOX_CORRUPT: self._corruption if is_recent else None,
            }
        return {code: code.format_detail(cause) for code, cause in causes.items() if cause}

    @property
    def has_attempted_load(self) -> bool:
        with self._condition:
            return self._is_loaded or self._write_error is not None

    def append_record(self, record: Record) -> None:
        with self._condition:
            self._unwritten.append(record)
            self._condition.notify()

    def close(self, timeout_s: float) -> None:
        self._stop_event.set()
        with self._condition:
            self._condition.notify()
        self._thread.join(timeout_s)

    def _run_writer(self) -> None:
        while True:
            is_stopping = self._stop_event.is_set()
            self._flush_records()
            if is_stopping:
                break
            if self._write_error:
                self._stop_event.wait(RETRY_INTERVAL_S)
            with self._condition:
                self._condition.wait_for(lambda: self._unwritten or self._write_error or self._stop_event.is_set())
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)

    def _flush_records(self) -> None:
        with self._condition:
            batch, self._unwritten = self._unwritten, []
        try:
            if not self._is_loaded:
                self._load_file()
            self._write_batch(batch)
        except OSError as error:
            self._requeue_batch(batch, format_exception_cause(error))
        except Exception as error:
            self._errors.record_error("outbox_store", error)
            self._requeue_batch(batch, f"unexpected {type(error).__name__}")
        else:
            with self._condition:
                self._write_error = None
            for record in batch:
                if isinstance(record, Entry):
                    self._on_saved(record.key)

    def _requeue_batch(self, batch: list[Record], cause: str) -> None:
        with self._condition:
            self._write_error = f"{self._path}: {cause}"
            self._unwritten[:0] = batch
            if len(self._unwritten) > COMPACTION_SLACK_LINES:  # a snapshot is equivalent, and bounded in size
                self._unwritten = []
                self._needs_rewrite = True

    def _load_file(self) -> None:
        directory = self._path.parent
        if self._lock_descriptor is None:
            create_private_directory(directory)
            self._lock_descriptor = lock_directory(directory)
        contents = load_outbox(directory, self._errors)
        self._size_bytes = contents.valid_bytes
        self._alert_count = contents.alert_count
        self._line_count = contents.line_count
        self._needs_rewrite |= contents.is_corrupt or bool(_find_v1_files(directory))
        self._on_loaded(contents)
        with self._condition:
            self._is_loaded = True
            self._loaded_at = time.monotonic()
            if contents.is_corrupt:
                count = contents.lost_count
                loss = f"about {count} of its messages are lost" if count else "messages may be lost"
                self._corruption = f"the outbox in {directory} was corrupt, and {loss}"
        if contents.is_corrupt:
            self._copy_corrupt_files()
        self._max_line_count = 2 * len(self._create_snapshot()) + COMPACTION_SLACK_LINES

    def _copy_corrupt_files(self) -> None:
        timestamp_ns = time.time_ns()
        for path in (self._path, *_find_v1_files(self._path.parent)):
            with contextlib.suppress(OSError):
                shutil.copyfile(path, path.with_name(f"outbox.corrupt-{timestamp_ns}{path.suffix}"))

    def _write_batch(self, batch: list[Record]) -> None:
        is_truncated = not self._path.exists() or self._path.stat().st_size < self._size_bytes
        if self._needs_rewrite or is_truncated or not self._size_bytes or self._line_count > self._max_line_count:
            self._rewrite_file()
            return
        batch = [record for record in batch if not (isinstance(record, Entry) and record.key in self._snapshot_keys)]
        lines, alert_count = encode_records(batch, self._alert_count)
        with self._path.open("ab") as file:  # even for an empty batch, this detects a read-only disk
            if file.tell() > self._size_bytes:  # the rest is an incomplete line
                file.truncate(self._size_bytes)
            file.write(lines)
            file.flush()
            if alert_count > self._alert_count:  # a lost Delivered record only causes a duplicate, so spare the flash
                os.fsync(file.fileno())
        self._size_bytes += len(lines)
        self._alert_count = alert_count
        self._line_count += len(batch)

    def _rewrite_file(self) -> None:
        records = [Header(), *self._create_snapshot()]
        lines, alert_count = encode_records(records, 0)
        self._needs_rewrite = True  # until it has succeeded
        create_private_directory(self._path.parent)  # it may have been deleted
        write_atomically(self._path, lines)
        for path in reversed(_find_v1_files(self._path.parent)):
            path.unlink()
        self._needs_rewrite = False
        with self._condition:
            unwritten_keys = {record.key for record in self._unwritten if isinstance(record, Entry)}
        self._snapshot_keys = {record.key for record in records if isinstance(record, Entry)} & unwritten_keys
        self._size_bytes = len(lines)
        self._alert_count = alert_count
        self._line_count = len(records)
        self._max_line_count = 2 * len(records) + COMPACTION_SLACK_LINES
