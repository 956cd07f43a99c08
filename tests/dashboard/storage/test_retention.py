"""Retention under a wrong clock, and the erasure of expired notes from the history's files."""

import json
import random
import re
import sqlite3
from contextlib import closing

import pytest

from detector.dashboard.clock import DAY_S
from detector.dashboard.storage import database, maintenance
from detector.dashboard.storage.maintenance import StorageMaintenance

YEAR_S = 365 * DAY_S


def add_closed_incident(harness, train="T1", note=""):
    harness.receive(harness.create_box(train).create_shout(1, "end"))
    harness.close_incident(harness.find_events(train=train)[0].incident, note=note)


def run_for(harness, duration_s, step_count=3):
    for _ in range(step_count):
        harness.advance_time(duration_s / step_count)


def send_heartbeats(harness, *, is_synchronised):
    box = harness.create_box("T9")
    for _ in range(2):
        harness.receive(box.create_status(clock_synced=is_synchronised))
        harness.advance_time(6)


def find_stored_notes(harness):
    content = b"".join(path.read_bytes() for path in harness.state_directory.iterdir() if path.suffix != ".lock")
    return set(re.findall(rb"<note \d+>", content))


@pytest.fixture
def storage_maintenance(harness, monkeypatch):
    monkeypatch.setattr(maintenance, "MAX_RESERVE_BYTES", 100_000)
    return StorageMaintenance(harness.database, harness.clock)


@pytest.mark.parametrize("restart_count", [0, 1, 3])
def test_clock_a_year_ahead_purges_nothing(harness, restart_count):
    add_closed_incident(harness)
    harness.clock.offset_s = YEAR_S
    for _ in range(restart_count):
        harness.restart()
        run_for(harness, 60)
    run_for(harness, 89 * DAY_S)
    assert len(harness.find_events()) == 1
    run_for(harness, 2 * DAY_S)
    assert not harness.find_events()


@pytest.mark.parametrize("is_synchronised", [True, False])
def test_boxes_do_not_confirm_a_wrong_clock(harness, is_synchronised):
    add_closed_incident(harness)
    harness.clock.offset_s = YEAR_S
    send_heartbeats(harness, is_synchronised=is_synchronised)
    run_for(harness, DAY_S)
    assert len(harness.find_events()) == 1


def test_first_start_after_upgrade_distrusts_the_clock(harness):
    add_closed_incident(harness)
    harness.services.tasks.save_history()
    with harness.database.connection as connection:
        connection.execute("DELETE FROM documents WHERE kind = 'retention_clock'")
    harness.clock.offset_s = YEAR_S
    harness.restart(is_crash=True)
    run_for(harness, 60)
    assert len(harness.find_events()) == 1


@pytest.mark.parametrize("is_synchronised", [True, False])
def test_confirmed_downtime_counts_towards_retention(harness, is_synchronised):
    add_closed_incident(harness)
    harness.restart(downtime_s=91 * DAY_S)
    send_heartbeats(harness, is_synchronised=is_synchronised)
    assert not harness.find_events()


def test_unconfirmed_downtime_delays_retention_only_once(harness):
    harness.restart(downtime_s=YEAR_S)
    add_closed_incident(harness)
    run_for(harness, 92 * DAY_S, step_count=92)
    assert not harness.find_events()


def test_records_of_a_slow_clock_survive_its_correction(harness):
    harness.clock.offset_s = -YEAR_S
    send_heartbeats(harness, is_synchronised=True)
    add_closed_incident(harness)
    harness.clock.offset_s = 0
    send_heartbeats(harness, is_synchronised=True)
    run_for(harness, 89 * DAY_S)
    assert len(harness.find_events()) == 1
    run_for(harness, 2 * DAY_S)
    assert not harness.find_events()


def test_expired_notes_leave_no_trace_in_the_files(harness, storage_maintenance):
    rng = random.Random(0)
    storage_maintenance.maintain_files()
    harness.receive(*(harness.create_box(f"T{index}").create_shout(1, "end") for index in range(150)))
    incident_ids = rng.sample(range(1, 151), 150)
    for batch in (incident_ids[:100], incident_ids[100:]):
        for incident_id in batch:
            harness.close_incident(incident_id, note=f"<note {incident_id}>" + "x" * rng.randrange(400))
        harness.pop_published()
        run_for(harness, 50 * DAY_S)
    storage_maintenance.maintain_files()
    assert find_stored_notes(harness) == {f"<note {incident_id}>".encode() for incident_id in incident_ids[100:]}


def test_slow_vacuum_is_not_blamed_on_the_disk(harness, storage_maintenance, monkeypatch):
    monkeypatch.setattr(database, "STALL_TIMEOUT_S", 0)
    problem_by_statement = {}
    harness.database.connection.set_trace_callback(
        lambda statement: problem_by_statement.update({statement: harness.database.problem})
    )
    storage_maintenance.maintain_files()
    assert problem_by_statement["VACUUM"] == database.MAINTENANCE_STALL_CAUSE
    assert harness.database.problem is None


def test_notes_of_pending_verdicts_expire(harness, storage_maintenance):
    add_closed_incident(harness, note="<note 1>")  # no broker accepts this verdict
    verdict = {"type": "acknowledgement", "id": "unknown-event", "verdict": "false", "note": "<note 2>"}
    harness.receive_raw("metro/T1/2/acknowledgement", json.dumps(verdict).encode())
    harness.advance_time(6)
    assert find_stored_notes(harness) == {b"<note 1>", b"<note 2>"}
    run_for(harness, 91 * DAY_S)
    storage_maintenance.maintain_files()
    assert not find_stored_notes(harness)


def test_notes_that_an_earlier_release_deleted_are_erased(harness, storage_maintenance):
    with closing(sqlite3.connect(harness.database.path)) as connection:
        connection.executescript(
            """PRAGMA secure_delete = OFF;
               INSERT INTO log (incident, entry) VALUES (1, '<note 1>');
               DELETE FROM log WHERE incident = 1"""
        )
    assert find_stored_notes(harness)
    storage_maintenance.maintain_files()
    assert not find_stored_notes(harness)
