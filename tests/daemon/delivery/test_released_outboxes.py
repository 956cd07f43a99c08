"""Outboxes that earlier releases wrote open completely."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from detector.daemon.delivery.outbox_codec import Record
from detector.daemon.delivery.outbox_store import load_outbox
from detector.daemon.delivery.outbox_v1_migration import WAL_CHECKPOINT_FRAME_COUNT, WAL_FRAME_BYTES
from tests.support.contract import validate_payload
from tests.support.machine import PROJECT_ROOT
from tests.support.outbox import get_queued_messages, reopen_outbox, write_outbox

RELEASED_DIRECTORY = PROJECT_ROOT / "tests" / "released"
V2_EXPECTED = json.loads((RELEASED_DIRECTORY / "outbox-2" / "expected.json").read_text(encoding="utf-8"))
"""What release 0.2.0 itself reads from its file."""


@pytest.fixture
def v1_directory(tmp_path):
    """The state directory of release 0.1 after a power cut."""
    return shutil.copytree(RELEASED_DIRECTORY / "outbox-1", tmp_path / "state")


@pytest.fixture
def v1_rows(tmp_path):
    directory = shutil.copytree(RELEASED_DIRECTORY / "outbox-1", tmp_path / "reference")
    with closing(sqlite3.connect(directory / "outbox.sqlite")) as database:
        return database.execute("SELECT topic, payload, is_alarm FROM alerts ORDER BY rowid").fetchall()


@pytest.fixture
def v1_messages(v1_rows):
    """The messages in `v1_directory`, as they must be published."""
    messages = [{"topic": topic, "payload": json.loads(payload)} for topic, payload, _ in v1_rows]
    for message in messages:
        if "late" in message["payload"]:
            message["payload"]["late"] = True
    return messages


@pytest.fixture
def v2_directory(tmp_path):
    shutil.copy(RELEASED_DIRECTORY / "outbox-2" / "outbox.log", tmp_path)
    return tmp_path


def test_v1_outbox_opens_completely(v1_directory, v1_messages):
    outbox = reopen_outbox(v1_directory)
    assert len(v1_messages) == 7
    assert get_queued_messages(outbox) == v1_messages
    assert outbox.problems == {}
    validate_payload(**v1_messages[0])


def test_v1_outbox_is_migrated_once(v1_directory, v1_messages):
    reopen_outbox(v1_directory)
    assert [path.name for path in v1_directory.iterdir()] == ["outbox.log"]
    outbox = reopen_outbox(v1_directory)
    assert get_queued_messages(outbox) == v1_messages
    assert outbox.problems == {}


def test_v1_migration_preserves_alarm_flags(v1_directory, v1_rows, errors):
    reopen_outbox(v1_directory)
    entries = load_outbox(v1_directory, errors).pending.values()
    assert [entry.is_alarm for entry in entries] == [is_alarm for _, _, is_alarm in v1_rows]


def test_v1_outbox_opens_on_read_only_disk(v1_directory, v1_messages, make_disk_read_only):
    make_disk_read_only()
    outbox = reopen_outbox(v1_directory)
    assert get_queued_messages(outbox) == v1_messages
    assert list(outbox.problems) == ["outbox_unwritable"]
    assert (v1_directory / "outbox.sqlite").exists()


@pytest.mark.parametrize("offset", [0, 5000, 30_000, 60_000])
def test_corrupt_v1_wal_is_reported(v1_directory, offset):
    with (v1_directory / "outbox.sqlite-wal").open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 100)
    assert list(reopen_outbox(v1_directory).problems) == ["outbox_corrupt"]
    assert list(v1_directory.glob("outbox.corrupt-*.sqlite-wal"))


def test_reused_v1_wal_is_not_reported(v1_directory, v1_messages, tmp_path):
    """After an automatic checkpoint, the file ends with stale frames that SQLite does not read."""
    wal_path = v1_directory / "outbox.sqlite-wal"
    with closing(sqlite3.connect(v1_directory / "outbox.sqlite", isolation_level=None)) as database:
        database.execute("PRAGMA synchronous = OFF")
        for _ in range(WAL_CHECKPOINT_FRAME_COUNT):
            database.execute("PRAGMA user_version = 1")
        assert database.execute("PRAGMA wal_checkpoint").fetchone()[1] < wal_path.stat().st_size // WAL_FRAME_BYTES
        power_cut_directory = shutil.copytree(v1_directory, tmp_path / "power-cut")
    outbox = reopen_outbox(power_cut_directory)
    assert get_queued_messages(outbox) == v1_messages
    assert outbox.problems == {}


@pytest.mark.parametrize("corrupt_bytes", [b"CREATE T\xffBLE", b"CREATE T\0BLE"])
def test_corrupt_v1_schema_does_not_block_storage(v1_directory, corrupt_bytes):
    path = v1_directory / "outbox.sqlite"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint")
    path.write_bytes(path.read_bytes().replace(b"CREATE TABLE", corrupt_bytes))
    assert list(reopen_outbox(v1_directory).problems) == ["outbox_corrupt"]
    write_outbox(v1_directory, 1)
    assert len(reopen_outbox(v1_directory)) == 1


@pytest.mark.parametrize("change", ["payload = '{'", "payload = CAST(x'ff' AS TEXT)", "topic = x'ff'"])
def test_malformed_v1_row_does_not_hide_others(v1_directory, v1_messages, change):
    with closing(sqlite3.connect(v1_directory / "outbox.sqlite")) as database, database:
        database.execute(f"UPDATE alerts SET {change} WHERE rowid = (SELECT min(rowid) FROM alerts)")
    outbox = reopen_outbox(v1_directory)
    assert get_queued_messages(outbox) == v1_messages[1:]
    assert outbox.lost_count == 1
    assert list(outbox.problems) == ["outbox_corrupt"]


def test_v2_sample_contains_every_record_type(v2_directory):
    lines = (v2_directory / "outbox.log").read_bytes().splitlines()
    tags = {json.loads(line.split(b" ", 2)[2])["type"] for line in lines}
    assert tags == {record_type.__struct_config__.tag for record_type in Record.__value__.__args__}


def test_v2_outbox_yields_all_pending_alerts(v2_directory):
    outbox = reopen_outbox(v2_directory)
    assert get_queued_messages(outbox) == V2_EXPECTED["pending"]
    assert outbox.problems == {}
    assert outbox.lost_count == 0


def test_v2_outbox_restores_journal_spans(v2_directory):
    spans = reopen_outbox(v2_directory, journal_capacity=4).journal_spans
    assert [{"boot": span.boot, "first": span.first, "last": span.last} for span in spans] == V2_EXPECTED["spans"]


def test_v2_journal_can_be_replayed(v2_directory):
    outbox = reopen_outbox(v2_directory, journal_capacity=4)
    for boot_id, expected_intervals in V2_EXPECTED["gone"].items():
        _, unrecoverable = outbox.queue_replay(boot_id, [(1, 99)])
        assert [list(interval) for interval in unrecoverable] == expected_intervals
    assert get_queued_messages(outbox) == V2_EXPECTED["pending"] + V2_EXPECTED["replayed"]
