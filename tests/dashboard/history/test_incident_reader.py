"""Lists of incidents, from the cache and from the history."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.dashboard.clock import DAY_S
from detector.dashboard.errors import NotFoundError
from detector.dashboard.history import incident_reader
from detector.dashboard.history.incident_reader import IncidentFilter
from detector.dashboard.history.search import MAX_ROW_ID
from tests.support.dashboard import create_harness

INCIDENT_COUNT = 24


def find_ids(harness, limit=100, before_id=MAX_ROW_ID, **filters):
    incidents = harness.services.incident_reader.find_incidents(IncidentFilter(**filters), limit, before_id)
    return [incident.number for incident in incidents]


@pytest.fixture(scope="module")
def history():
    """A harness, and its incidents at each stage, newest first. Their onsets are not in the order of their ids."""
    with create_harness() as harness:
        incidents = []
        for index in range(INCIDENT_COUNT):
            box = harness.create_box(f"T{index % 2}", str(index % 3))
            harness.receive(box.create_shout(1, "end", ago_s=100 * (index * 7 % INCIDENT_COUNT)))
            if index % 4:
                (harness.take_incident if index % 4 == 1 else harness.close_incident)(index + 1)
            incidents.insert(0, harness.services.incident_reader.get_incident(index + 1))
        harness.advance_time(60)
        yield harness, incidents


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    train=st.sampled_from(["", "T1"]),
    carriage=st.sampled_from(["", "2"]),
    stages=st.sets(st.sampled_from(["new", "taken", "closed"])),
    min_age_s=st.sampled_from([0, 461, 1500]),
    max_age_s=st.sampled_from([DAY_S, 1761, 800]),
    limit=st.integers(1, 5),
)
def test_pages_hold_each_match_once(history, train, carriage, stages, min_age_s, max_age_s, limit):
    harness, incidents = history
    from_s, to_s = (harness.clock.get_unix_s() - age_s for age_s in (max_age_s, min_age_s))
    filters = {"train": train, "carriage": carriage, "stages": stages, "from_s": from_s, "to_s": to_s}
    listed_ids = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(incident_reader, "MAX_SKIPPED_ROW_COUNT", 2)
        while page := find_ids(harness, limit, min(listed_ids, default=MAX_ROW_ID), **filters):
            listed_ids += page
    assert listed_ids == [
        incident.number
        for incident in incidents
        if incident.train == (train or incident.train) and incident.carriage == (carriage or incident.carriage)
        if incident.stage in (stages or [incident.stage]) and from_s <= incident.span.start_s < to_s
    ]


def test_list_includes_incident_that_full_disk_has_not_stored(harness):
    with harness.reject_writes():
        harness.receive(harness.create_box().create_shout())
        assert find_ids(harness) == [1]


@pytest.mark.parametrize("elapsed_s", [0, 60], ids=["cached", "stored"])
def test_merged_incident_resolves_to_its_target(harness, elapsed_s):
    box = harness.create_box()
    harness.receive(*(box.create_shout(index, "end", ago_s=ago_s) for index, ago_s in enumerate((50, 0, 25))))
    harness.advance_time(elapsed_s)
    assert harness.services.incident_reader.get_incident(2).number == 1
    assert find_ids(harness) == [1]


def test_purged_incident_is_not_found(enter_context):
    harness = enter_context(create_harness(retention_days=1))
    harness.receive(harness.create_box().create_shout(1, "end"))
    harness.close_incident()
    harness.advance_time(2 * DAY_S)
    harness.database.flush()
    with pytest.raises(NotFoundError, match="retention period"):
        harness.services.incident_reader.get_incident(1)


def count_query_steps(harness, monkeypatch, **options):
    """Return how many instructions SQLite runs for one page."""
    steps = []
    open_connection = incident_reader.open_connection

    def open_counting_connection(path):
        connection = open_connection(path)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(incident_reader, "open_connection", open_counting_connection)
        find_ids(harness, 1, **options)
    return len(steps)


def add_older_rows(harness, count):
    """Copy the row of incident 1 `count` times, to lower ids, another carriage and an earlier time."""
    connection = harness.database.connection
    row = connection.execute("SELECT * FROM incidents WHERE number = 1").fetchone()
    (min_id,) = connection.execute("SELECT min(number) FROM incidents").fetchone()
    rows = [(min_id - index, "T9", "9", 0.0, *row[4:]) for index in range(1, count + 1)]
    with connection:
        connection.executemany(f"INSERT INTO incidents VALUES ({', '.join('?' * len(row))})", rows)


@pytest.mark.parametrize(
    "filters",
    [{}, {"train": "T7"}, {"carriage": "7"}, {"train": "T7", "carriage": "9"}, {"stages": ["new"]}, {"from_s": 4e9}],
    ids=str,
)
def test_page_cost_is_independent_of_history_size(harness, monkeypatch, filters):
    harness.receive(harness.create_box().create_shout(1, "end"))
    harness.close_incident()
    harness.advance_time(60)
    add_older_rows(harness, 600)
    step_count = count_query_steps(harness, monkeypatch, **filters)
    add_older_rows(harness, 600)
    assert count_query_steps(harness, monkeypatch, **filters) == step_count
