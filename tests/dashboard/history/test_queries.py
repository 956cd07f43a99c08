"""Searches, the export, summaries, timelines and retention."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from detector.dashboard.clock import DAY_S
from detector.dashboard.fleet import health
from detector.dashboard.history import export, summaries
from detector.dashboard.history.search import HistoryReader, SearchFilter
from detector.dashboard.history.timeline import build_timeline
from tests.support.dashboard import create_harness


def test_export_batches_include_each_event_once(harness, monkeypatch):
    monkeypatch.setattr(export, "BATCH_SIZE", 3)
    simultaneous_shouts = [harness.create_box(carriage=str(index)).create_shout() for index in range(10)]
    harness.receive(*simultaneous_shouts)
    assert [row["carriage"] for row in harness.export_events()] == list("9876543210")


def test_search_matches_wildcards_literally(harness):
    harness.receive(harness.create_box("T1").create_shout(), harness.create_box("T2").create_shout())
    harness.close_incident(2, note="50% [a*]")
    for text, expected_count in {"%": 1, "[A*]": 1, "*": 1, "?": 0, "_": 0, "' OR 1 --": 0}.items():
        assert len(harness.find_events(text=text)) == expected_count, text


@pytest.mark.parametrize("find", [HistoryReader.find_events, HistoryReader.find_incidents])
def test_filters_match_whole_names_in_any_case(harness, find):
    harness.receive(harness.create_box("Été", "A").create_shout(), harness.create_box("T2").create_shout())
    assert [row.train for row in find(harness.history, SearchFilter(train="éTÉ", carriage="a", verdict="Open"))] == [
        "Été"
    ]
    assert find(harness.history, SearchFilter(train="ét")) == []


EQUIVALENT_SPELLINGS = [
    ("République", "REPUBLIQUE"),
    ("Republique", "république"),
    ("Re\u0301publique", "République"),
    ("Châtelet", "cha\u0302telet"),
    ("Hauptstraße", "HAUPTSTRASSE"),
    ("Sacré-Cœur", "sacre-coeur"),
    ("Place d\u2019Italie", "place\u00a0 d'italie"),
    ("Łódź", "lodz"),
    ("İzmir", "izmir"),
    ("Πειραιάς", "ΠΕΙΡΑΙΑΣ"),
    ("ｼﾌﾞﾔ", "シブヤ"),
]


@pytest.fixture(scope="module")
def accented_history():
    """Three incidents for each stored spelling: it is the carriage's name, the next stop, and the note."""
    with create_harness() as harness:
        for index, (stored, _) in enumerate(EQUIVALENT_SPELLINGS):
            box = harness.create_box(stored, stored)
            harness.receive(box.create_status(), box.create_shout())
            harness.receive(harness.create_box(f"stop {index}").create_shout(next_stop=f"To {stored}"))
            harness.receive(harness.create_box(f"note {index}").create_shout())
            harness.close_incident(3 * index + 3, note=f"Guard at {stored}")
        yield harness


@pytest.mark.parametrize("find", [HistoryReader.find_events, HistoryReader.find_incidents])
def test_search_matches_equivalent_spellings(accented_history, find):
    for index, (stored, typed) in enumerate(EQUIVALENT_SPELLINGS):
        trains = {row.train for row in find(accented_history.history, SearchFilter(text=typed))}
        assert trains >= {stored, f"stop {index}", f"note {index}"}, typed
        assert len(trains) == (9 if index < 3 else 3), typed


def test_name_filters_match_equivalent_spellings(accented_history):
    for stored, typed in EQUIVALENT_SPELLINGS:
        assert stored in [event.train for event in accented_history.find_events(train=typed, carriage=typed)]


def test_inventory_search_matches_equivalent_spellings(accented_history):
    for stored, typed in EQUIVALENT_SPELLINGS:
        assert stored in [row.train for row in accented_history.find_inventory(typed)]


def test_search_does_not_match_across_columns(harness):
    harness.receive(harness.create_box("T1", "A").create_shout())
    assert [text for text in ("T1", "T1A", "T1 A", "T1\nA") if harness.find_events(text=text)] == ["T1"]


@pytest.mark.parametrize("find", [HistoryReader.find_events, HistoryReader.find_incidents])
def test_period_filter_matches_overlapping_rows(harness, find):
    harness.receive(
        harness.create_box("T1").create_shout(1, "end", duration_s=600),
        harness.create_box("T2").create_shout(1, "end", ago_s=400),
    )
    from_s = harness.clock.get_unix_s() - 300
    assert [row.train for row in find(harness.history, SearchFilter(from_s=from_s, to_s=from_s + 1))] == ["T1"]


def test_export_has_local_time_with_offset(harness):
    harness.receive(harness.create_box().create_shout())
    (row,) = harness.export_events(ZoneInfo("Asia/Kolkata"))
    assert row["local_time"].endswith("+05:30")
    assert datetime.fromisoformat(row["local_time"]) == datetime.fromisoformat(row["time"])


def test_retention_spares_open_incidents(harness):
    harness.receive(harness.create_box("open").create_shout(), harness.create_box("closed").create_shout(1, "end"))
    harness.receive(harness.create_box().create_shout(severity="notice"))
    harness.close_incident(2)
    harness.advance_time(89 * DAY_S)
    assert len(harness.find_events()) == 3
    harness.advance_time(2 * DAY_S)
    assert [event.train for event in harness.find_events()] == ["open"]


def test_retention_period_starts_at_closing(harness):
    harness.receive(harness.create_box().create_status(), harness.create_box().create_shout())
    harness.advance_time(91 * DAY_S)
    harness.close_incident()
    harness.advance_time(89 * DAY_S)
    assert len(harness.find_events()) == 1
    harness.advance_time(2 * DAY_S)
    for table in ("events", "log", "incidents", "samples"):
        assert harness.history.query_rows(tuple, f"SELECT * FROM {table}") == [], table


@pytest.fixture(scope="module")
def shift():
    """Half an hour of two carriages: four events in two false incidents on T1, and an open incident on T2."""
    with create_harness() as harness:
        start_s, noisy_box, other_box = harness.clock.get_unix_s(), harness.create_box("T1"), harness.create_box("T2")
        for index in range(181):
            harness.receive(noisy_box.create_status(), other_box.create_status())
            if index in (10, 11, 12, 50):
                harness.receive(noisy_box.create_shout(index, "end"))
            if index in (13, 51):
                harness.close_incident(1 if index == 13 else 2, "false")
            if index == 100:
                harness.receive(other_box.create_shout(index, "end"))
            harness.advance_time(10)
        harness.services.tasks.save_history()
        yield harness.history, start_s, harness.clock.get_unix_s()


def test_ranking_counts_incidents(shift):
    history, start_s, _ = shift
    (row,) = summaries.rank_by_false_alarms(history, start_s)
    assert row.train == "T1"
    assert row.false_alarms == 2


def test_shift_summary_counts_incidents(shift):
    summary = summaries.summarize_shift(*shift)
    assert summary.incidents == 3
    assert summary.false == 2
    assert summary.open == 1
    assert summary.median_time_to_take_s == 20
    assert summary.false_alarms_per_carriage_hour == pytest.approx(2)


def test_false_alarm_rate_uses_listening_time(shift):
    history, start_s, _ = shift
    assert summaries.compute_false_alarm_rates(history, start_s)["T1/2"].false_alarms_per_hour == pytest.approx(4)


def test_outage_causes_outlast_level_samples(harness, monkeypatch):
    monkeypatch.setattr(health, "RESTART_CAUSE", "any wording")
    start_s, box, neighbour = harness.clock.get_unix_s(), harness.create_box(), harness.create_box(carriage="3")

    def run_minute(*boxes):
        for _ in range(6):
            harness.receive(*(sender.create_status() for sender in boxes))
            harness.advance_time(10)

    run_minute(box, neighbour)
    run_minute()
    run_minute(box, neighbour)
    harness.receive(box.create_status("lost"))
    run_minute(neighbour)
    box = harness.create_box()
    run_minute(box, neighbour)
    harness.restart(downtime_s=300)
    run_minute(box, neighbour)
    end_s = harness.clock.get_unix_s() - 10
    for _ in range(15):
        harness.advance_time(DAY_S)
    timeline = build_timeline(harness.history, "T1", "2", start_s, end_s - 1, harness.clock.get_unix_s())
    assert not timeline.samples
    assert [period.cause for period in timeline.periods if period.health != "online"] == [
        "the whole train was out of contact",
        "the box lost power, or its program ended",
        "the dashboard was not running",
    ]
