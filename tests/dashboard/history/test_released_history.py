"""A format 2 history that release 0.2.0 wrote, compared with what that release read from it."""

import json
import shutil
from datetime import UTC
from types import SimpleNamespace

import msgspec
import pytest

from detector.dashboard.accounts.sessions import SessionManager
from detector.dashboard.accounts.store import AccountStore
from detector.dashboard.clock import HOUR_S
from detector.dashboard.fleet.inventory import format_inventory_csv
from detector.dashboard.history import fleet_log, summaries
from detector.dashboard.history.export import export_events
from detector.dashboard.history.search import SearchFilter
from detector.dashboard.history.timeline import build_timeline
from detector.dashboard.incidents.repository import build_incident_row
from detector.dashboard.incidents.state_machine import replay_log
from tests.support.dashboard import DashboardHarness, FakeClock
from tests.support.machine import PROJECT_ROOT

RELEASED = PROJECT_ROOT / "tests" / "released" / "dashboard-history-2"
EXPECTED = json.loads((RELEASED / "expected.json").read_text(encoding="utf-8"))
EXPECTED["incidents"] = [row | {"has_clock_offset": False} for row in EXPECTED["incidents"]]  # a column of format 3
START_S, WRITTEN_S = EXPECTED["started_s"], EXPECTED["written_s"]


@pytest.fixture
def released(enter_context, tmp_path):
    shutil.copy(RELEASED / "dashboard.sqlite", tmp_path)
    harness = enter_context(DashboardHarness(tmp_path, FakeClock(WRITTEN_S)))
    yield harness
    assert harness.database.errors.error_counts == {}


def to_json(value):
    return json.loads(msgspec.json.encode(value))


def test_export_is_unchanged(released):
    assert (
        "".join(export_events(released.history, SearchFilter(), UTC)).encode() == (RELEASED / "events.csv").read_bytes()
    )


def test_inventory_is_unchanged(released):
    rows = released.services.inventory.find_rows("", summaries.compute_false_alarm_rates(released.history, START_S))
    assert format_inventory_csv(rows).encode() == (RELEASED / "inventory.csv").read_bytes()


def test_incident_rows_are_unchanged(released):
    assert to_json(released.history.find_incidents(SearchFilter())) == EXPECTED["incidents"]


def test_logs_replay_to_stored_incidents(released):
    for expected in EXPECTED["incidents"]:
        incident = replay_log(expected["number"], released.history.read_log(expected["number"]))
        assert to_json(build_incident_row(incident)) == expected


def test_open_incidents_are_visible(released):
    assert [(card.number, card.stage) for card in released.get_cards() if not card.verdict] == [
        (2, "new"),
        (3, "taken"),
    ]


def test_fleet_log_is_unchanged(released):
    entries = fleet_log.list_entries(released.history, 99)
    assert to_json([fleet_log.read_entry(released.history, entry.number) for entry in entries]) == EXPECTED["fleet_log"]


def test_shift_summary_is_unchanged(released):
    summary = to_json(summaries.summarize_shift(released.history, START_S, WRITTEN_S))
    summary["false_while_counting"] = summary.pop("rated_false_count")  # the key in 0.2.0
    assert summary == EXPECTED["shift"]


def test_stored_restart_still_explains_outage(released):
    periods = build_timeline(released.history, "T1", "3", START_S, WRITTEN_S, WRITTEN_S).periods
    assert [period.cause for period in periods] == [period["cause"] for period in EXPECTED["periods"]]


def test_journals_are_unchanged(released):
    snapshot = released.get_snapshot()
    assert to_json(snapshot.losses) == EXPECTED["losses"]
    assert snapshot.alerts_missing == EXPECTED["alerts_missing"]


def test_pending_messages_are_published(released):
    released.advance_time(3)
    released.receive(released.create_box("T1", "3").create_status(remote_control=True))
    published = [{"topic": message.topic, "payload": message.payload} for message in released.pop_published()]
    changed_fields = {
        # The release disclosed its client id.
        "acknowledgement": {"boot": released.services.identity.sender_id, "duration_s": None},
        "replay": {"list_earlier": False},
    }
    expected = [
        message | {"payload": message["payload"] | changed_fields.get(message["payload"]["type"], {})}
        for message in EXPECTED["published"]
    ]
    assert to_json(published) == expected


def test_client_id_is_unchanged(released):
    assert released.services.identity.client_id == EXPECTED["client_id"]


def test_session_without_a_credential_is_invalid(released):
    sessions = SessionManager(AccountStore(released.state_directory), released.database, released.clock, HOUR_S)
    assert sessions.authenticate_request(EXPECTED["session_cookie"], "") is None


@pytest.mark.parametrize("message", EXPECTED["acknowledgements"][:2], ids=["note", "verdict"])
def test_stored_receipt_deduplicates_acknowledgement(released, message):
    released.receive(SimpleNamespace(**message))
    assert to_json(released.history.find_incidents(SearchFilter())) == EXPECTED["incidents"]
    released.receive(SimpleNamespace(**message), seq=99)
    assert to_json(released.history.find_incidents(SearchFilter())) != EXPECTED["incidents"]


def test_early_verdict_applies_to_its_event(released):
    released.receive(SimpleNamespace(**EXPECTED["overtaken_shout"]))
    assert len(released.find_events(text="a drill", verdict="false")) == 1
