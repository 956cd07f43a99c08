"""The settings `roster_file` and `expiry_file`."""

from datetime import UTC, datetime

import pytest

from detector.dashboard.clock import DAY_S
from detector.dashboard.fleet.roster_file import apply_roster_file
from detector.errors import InputError
from tests.support.dashboard import FakeClock, create_harness

EXPIRY_S = datetime(2031, 6, 1, tzinfo=UTC).timestamp()
EXPIRY_TABLE = "name,kind,expires\nshore,certificate,2035-01-01\nT01/broker,revocation_list,2031-06-01\n"


@pytest.fixture
def table_path(tmp_path):
    return tmp_path / "table.csv"


@pytest.fixture
def harness(table_path):
    table_path.write_text("train,carriage\nT01,1\nT01,2\n")
    with create_harness(roster_file=table_path) as harness:
        yield harness


def test_roster_file_marks_carriages_as_missing(harness):
    assert harness.get_health() == ["missing", "missing"]


def test_changed_roster_file_applies_at_restart(harness, table_path):
    table_path.write_text("train,carriage\nT01,1\n")
    harness.restart()
    assert harness.get_health() == ["missing"]


def test_unchanged_roster_file_keeps_uploaded_roster(harness):
    harness.fleet.set_roster([("T09", "1")], "Ana")
    harness.restart(is_crash=True)
    assert harness.get_health() == ["missing"]


def test_roster_file_is_retried_after_storage_failure(harness, table_path):
    table_path.write_text("train,carriage\nT01,1\n")
    with harness.reject_writes():
        apply_roster_file(table_path, harness.fleet, harness.database)
    harness.restart(is_crash=True)
    assert harness.get_health() == ["missing"]


@pytest.mark.parametrize(
    ("key", "table"),
    [
        ("roster_file", "train,carriage\nT01,1\nT/1,1\n"),
        ("expiry_file", "name,kind,expires\na,certificate,2031-06-01\nb,certificate,soon\n"),
        ("expiry_file", "name,kind,expires\na,certificate,2031-06-01\na,certificate,2031-06-02\n"),
    ],
)
def test_invalid_row_is_rejected_with_its_line(table_path, key, table):
    table_path.write_text(table)
    with pytest.raises(InputError, match=r"table\.csv.*line 3"), create_harness(**{key: table_path}):
        pass


@pytest.mark.parametrize(("remaining_days", "expected_count"), [(91, 0), (90, 1), (-1, 1)])
def test_expiring_revocation_list_is_reported(table_path, remaining_days, expected_count):
    table_path.write_text(EXPIRY_TABLE)
    with create_harness(expiry_file=table_path, clock=FakeClock(EXPIRY_S - remaining_days * DAY_S)) as harness:
        problem = harness.get_snapshot().problems.credentials or ""
        assert problem.count("revocation list of T01/broker is valid only until 2031-06-01") == expected_count
        assert harness.get_metric("expiring_credentials") == expected_count
        labels = {"name": "T01/broker", "kind": "revocation_list"}
        samples = [sample for metric in harness.services.metrics.collect() for sample in metric.samples]
        assert [sample.value for sample in samples if sample.labels == labels] == [EXPIRY_S]
