"""Reads the SQLite outbox of release 0.1, so that its alerts are delivered after an upgrade."""

import contextlib
import shutil
import sqlite3
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from detector.daemon.delivery.outbox_codec import Entry, OutboxContents

WAL_FRAME_BYTES = 24 + 4096  # a frame header and one page
WAL_CHECKPOINT_FRAME_COUNT = 1000  # SQLite's default, after which it reuses the file from its start


def read_v1_outbox(paths: Sequence[Path]) -> OutboxContents:
    """Read the database and its write-ahead log from a copy of `paths`, because SQLite writes when it opens them."""
    contents = OutboxContents()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for path in paths:
            shutil.copy(path, temporary_directory)
        try:
            with contextlib.closing(sqlite3.connect(Path(temporary_directory, paths[0].name))) as database:
                if database.execute("PRAGMA user_version").fetchone() != (0,):  # otherwise it was never used
                    _read_rows(database, contents)
                contents.is_corrupt |= any(_has_skipped_frames(database, wal_path) for wal_path in paths[1:])
        except sqlite3.Error, ValueError:
            contents.is_corrupt = True
    return contents


def _read_rows(database: sqlite3.Connection, contents: OutboxContents) -> None:
    database.text_factory = bytes  # invalid UTF-8 would otherwise end the query
    for key, topic, payload, event_id, is_alarm in database.execute("SELECT * FROM alerts ORDER BY rowid"):
        try:
            single_line_payload = msgspec.Raw(msgspec.json.encode(msgspec.json.decode(payload, type=dict)))
            entry = Entry(key.decode(), topic.decode(), single_line_payload, event_id.decode(), bool(is_alarm))
            contents.pending[entry.key] = entry
        except msgspec.DecodeError, UnicodeError, TypeError, AttributeError:
            contents.is_corrupt = True
            contents.lost_count += 1


def _has_skipped_frames(database: sqlite3.Connection, wal_path: Path) -> bool:
    """Detect that SQLite silently stopped at a corrupt frame. A reused file ends with stale frames, which hide this."""
    _, read_count, _ = database.execute("PRAGMA wal_checkpoint").fetchone()
    frame_count = wal_path.stat().st_size // WAL_FRAME_BYTES
    return max(int(read_count), 0) < (frame_count if frame_count < WAL_CHECKPOINT_FRAME_COUNT else 1)
