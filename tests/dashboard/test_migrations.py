"""Migrations of released histories. Most tests use the file of format 1 that release 0.1.0 wrote, with its export."""

import csv
import shutil
import sqlite3
from contextlib import closing

import pytest

from detector.dashboard import migrations
from detector.dashboard.history.timeline import build_timeline
from detector.errors import InputError
from tests.support.dashboard import DashboardHarness, FakeClock
from tests.support.machine import PROJECT_ROOT

RELEASED = PROJECT_ROOT / "tests" / "released"
WRITTEN_S = 1_799_084_065


@pytest.fixture
def database_path(tmp_path):
    return shutil.copy(RELEASED / "dashboard-history-1.sqlite", tmp_path / "dashboard.sqlite")


@pytest.fixture
def migrated(enter_context, database_path):
    harness = enter_context(DashboardHarness(database_path.parent, FakeClock(WRITTEN_S)))
    harness.restart()
    return harness


def run_sql(database_path, statement):
    with closing(sqlite3.connect(database_path)) as connection, connection:
        connection.execute(statement)


def test_export_matches_released_export(migrated):
    with (RELEASED / "dashboard-events-1.csv").open(encoding="utf-8-sig") as file:
        expected = [list(row.items()) for row in csv.DictReader(file)]
    assert [list(row.items())[: len(expected[0])] for row in migrated.export_events()] == expected


def test_open_alarms_become_incidents(migrated):
    assert [(card.train, card.carriage, card.late, card.shouting) for card in migrated.get_cards()] == [
        ("T1", "3", False, "ended"),
        ("Été 2", "1", True, "unknown"),
    ]


def test_events_judged_together_share_one_incident(migrated):
    first, second = migrated.find_events(text="guard sent")
    assert first.incident == second.incident is not None


def test_migrated_events_are_found_without_accents(migrated):
    assert {event.train for event in migrated.find_events(text="ETE")} == {"Été 2"}


def test_unpublished_verdict_is_published(migrated):
    (message,) = migrated.pop_published()
    assert message.payload["id"] == "077041c851f6460d-3"
    assert message.payload["note"] == "Door alarm"


def test_client_id_is_preserved(migrated):
    assert migrated.services.identity.client_id == "dash20113888587dcad7"


def test_carriages_are_preserved(migrated):
    assert migrated.get_health() == ["online", "deaf", "lost"]
    assert [row.software for row in migrated.find_inventory()] == ["0.1.0"] * 3


def test_timeline_is_preserved(migrated):
    timeline = build_timeline(migrated.history, "Été 2", "1", WRITTEN_S - 60, WRITTEN_S, WRITTEN_S)
    assert [period.health for period in timeline.periods] == ["online", "lost"]
    assert len(timeline.samples) == 2


def test_event_numbers_continue(migrated):
    migrated.receive(migrated.create_box("T9").create_shout())
    assert migrated.find_events(train="T9")[0].number == 11


def test_failed_migration_leaves_file_unchanged(database_path, monkeypatch):
    def dump_database():
        with closing(sqlite3.connect(database_path)) as connection:
            return list(connection.iterdump())

    def raise_disk_full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    expected = dump_database()
    monkeypatch.setattr(migrations, "_add_carriage", raise_disk_full)
    with pytest.raises(InputError, match="free the disk"):
        migrations.open_database(database_path.parent)
    assert dump_database() == expected


def test_corrupt_carriage_does_not_stop_migration(enter_context, database_path):
    run_sql(database_path, "UPDATE carriages SET known = '{' WHERE known LIKE '%deaf%'")
    snapshot = enter_context(DashboardHarness(database_path.parent, FakeClock(WRITTEN_S))).get_snapshot()
    assert len(snapshot.carriages) == 2
    assert "stored_row" in snapshot.problems.internal


def test_note_on_notice_that_became_alarm_is_preserved(enter_context, database_path):
    run_sql(database_path, "UPDATE events SET severity = 'alarm', verdict = NULL WHERE note = 'Busker'")
    (event,) = enter_context(DashboardHarness(database_path.parent, FakeClock(WRITTEN_S))).find_events(text="busker")
    assert event.stage == "new"
    assert event.notes == "desk 1: Judged it while it was a notice. Busker"


def describe_schema(directory):
    """Return the columns of each table and index, and the name of each trigger."""
    query = """SELECT object.name, info.name, info.type, info."notnull", info.dflt_value, info.pk, indexed.name
               FROM sqlite_schema AS object LEFT JOIN pragma_table_info(object.name) AS info
               LEFT JOIN pragma_index_info(object.name) AS indexed"""
    with closing(migrations.open_database(directory)) as database:
        return set(database.connection.execute(query))


def test_upgraded_format_2_has_current_schema(tmp_path):
    shutil.copy(RELEASED / "dashboard-history-2" / "dashboard.sqlite", tmp_path)
    assert describe_schema(tmp_path) == describe_schema(tmp_path / "new")


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Format 2, with a verdict that was replaced in incident 1, and one on a notice that was undone in incident 4."""
    directory = tmp_path_factory.mktemp("upgraded")
    path = shutil.copy(RELEASED / "dashboard-history-2" / "dashboard.sqlite", directory)
    closed = '{"kind":"closed","at_s":1799400270,"author":"Cy","verdict":"false"}'
    undone = '{"kind":"undone","at_s":1799400270,"author":"Cy"}'
    run_sql(path, f"INSERT INTO log (incident, entry) VALUES (1, '{closed}'), (4, '{undone}')")
    run_sql(path, "UPDATE incidents SET note = '', verdict = 'false' WHERE number = 1")
    run_sql(path, "UPDATE incidents SET note = '', verdict = NULL, stage = 'new' WHERE number = 4")
    run_sql(path, "UPDATE events SET next_stop = 'République' WHERE incident = 2")
    run_sql(path, "UPDATE events SET next_stop = CAST(x'ff' AS TEXT) WHERE test")
    run_sql(path, "UPDATE incidents SET notes = 'Zoë: sent a guard' WHERE number = 3")
    with DashboardHarness(directory, FakeClock(1_799_400_272)) as harness:
        yield harness


def test_upgrade_restores_note_of_replaced_verdict(upgraded):
    assert [event.incident for event in upgraded.find_events(text="a fight")] == [1]


@pytest.mark.parametrize(("text", "expected_id"), [("republique", 2), ("zoe", 3)])
def test_upgraded_history_is_found_without_accents(upgraded, text, expected_id):
    assert {event.incident for event in upgraded.find_events(text=text)} == {expected_id}


def test_upgrade_closes_notice_whose_verdict_was_undone(upgraded):
    (event,) = upgraded.find_events(text="busker")
    assert (event.stage, event.verdict) == ("closed", None)
