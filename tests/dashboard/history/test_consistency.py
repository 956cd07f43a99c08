"""A list, its count and its export agree."""

import pytest

from detector.dashboard.history import export, summaries
from detector.dashboard.history.search import SearchFilter
from detector.dashboard.incidents.log_entries import Closed
from tests.support.dashboard import FakeClock, create_harness

NOW_S = 1_800_000_000


@pytest.fixture(scope="module")
def incidents():
    """Four incidents. Each event lasts 1 s, unless stated.

    1: train A, from 1000 s to 400 s ago.
    2: train B, 521 s and 501 s ago. Only its second event has a next stop.
    3: train C, 300 s ago.
    4: a notice of train D, 200 s ago, that was judged false.
    """
    with create_harness(clock=FakeClock(NOW_S)) as harness:
        box = harness.create_box("B", "x")
        harness.receive(
            harness.create_box("A", "x").create_shout(1, "end", ago_s=400, duration_s=600, id="a2-3"),
            box.create_shout(1, "end", ago_s=520, id="b1"),
            box.create_shout(2, "end", ago_s=500, id="b2", next_stop="Nation"),
            harness.create_box("C", "x").create_shout(1, "end", ago_s=299, id="c"),
            harness.create_box("D", "x").create_shout(1, "end", "notice", ago_s=199, id="d"),
        )
        harness.services.incidents.close_event(5, Closed(at_s=NOW_S, author="Ana", verdict="false"))
        yield harness


def find_incident_ids(harness, **filters):
    return [row.number for row in harness.history.find_incidents(SearchFilter(**filters))]


@pytest.mark.parametrize("text", ["2", "#2", "Incident 2", "incident #02"])
@pytest.mark.parametrize("kind", ["incident", "alarm", None])
def test_incident_number_exports_its_events(incidents, text, kind):
    assert find_incident_ids(incidents, text=text) == [2]
    assert [row["id"] for row in incidents.export_events(text=text, kind=kind)] == ["b2", "b1"]


@pytest.mark.parametrize(
    ("filters", "expected_ids"),
    [
        ({"text": "nation"}, ["b2", "b1"]),
        ({"text": "a2-3"}, ["a2-3"]),
        ({"from_s": NOW_S - 512, "to_s": NOW_S - 510}, ["b2", "b1", "a2-3"]),
        ({"verdict": "false"}, ["d"]),
        ({}, ["d", "c", "b2", "b1", "a2-3"]),
    ],
)
def test_export_holds_all_events_of_listed_incidents(incidents, monkeypatch, filters, expected_ids):
    monkeypatch.setattr(export, "BATCH_SIZE", 1)
    rows = incidents.export_events(kind="incident", **filters)
    assert [row["id"] for row in rows] == expected_ids
    assert {int(row["incident"]) for row in rows} == set(find_incident_ids(incidents, **filters))


@pytest.mark.parametrize(("from_ago_s", "to_ago_s", "expected_ids"), [(600, 0, [3, 2]), (600, 300, [2]), (300, 0, [3])])
def test_shift_lists_the_incidents_that_it_counts(incidents, from_ago_s, to_ago_s, expected_ids):
    period = {"from_s": NOW_S - from_ago_s, "to_s": NOW_S - to_ago_s}
    assert find_incident_ids(incidents, kind="alarm_incident", **period) == expected_ids
    assert summaries.summarize_shift(incidents.history, **period).incidents == len(expected_ids)


def test_number_of_merged_incident_finds_its_target(harness):
    box = harness.create_box("A", "x")
    harness.receive(*(box.create_shout(index, "end", ago_s=ago_s) for index, ago_s in enumerate((100, 50, 75), 1)))
    assert find_incident_ids(harness, text="#2") == [1]


def test_notes_of_replaced_verdicts_are_exported(harness):
    harness.receive(harness.create_box().create_shout(1, "end"))
    harness.close_incident(note="undone note")
    harness.undo_decision()
    harness.close_incident(note="changed note")
    harness.close_incident(verdict="false", note="final note")
    for text in ("undone note", "changed note", "final note"):
        (row,) = harness.export_events(text=text, kind="incident")
        assert text in row["note"] + row["notes"]
