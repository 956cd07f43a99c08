"""An exception in one message, stored row or periodic task is reported, and alarms are still shown."""

import json

import pytest

from detector.dashboard import live_updates, periodic_tasks
from detector.dashboard.fleet.desired_state import DesiredStateManager
from detector.dashboard.fleet.gap_tracker import GapTracker
from detector.dashboard.fleet.health import HealthMonitor
from detector.dashboard.fleet.health_recorder import HealthRecorder
from detector.dashboard.history import fleet_log
from detector.dashboard.history.search import HistoryReader
from detector.dashboard.incidents.acknowledgements import AcknowledgementHandler
from detector.dashboard.incidents.correlator import EventCorrelator
from detector.dashboard.incidents.serializers import build_details

DOCUMENT_KINDS = (
    "carriage",
    "journal",
    "wanted",
    "outgoing_verdict",
    "early_verdict",
    "retained_incident",
    "unpublished_incident",
    "clock_offsets",
    "moment",
    "identity",
)


def raise_error(*_, **__):
    raise RuntimeError("injected")


def assert_reported(harness, entry_point):
    assert entry_point in harness.get_snapshot().problems.internal
    assert harness.get_metric("internal_errors_total", entry_point=entry_point) >= 1


def assert_alarm_is_shown(harness):
    harness.receive(harness.create_box("T9").create_shout())
    assert "T9" in [card.train for card in harness.get_cards()]


def restart_after_sql(harness, statement, *parameters):
    harness.database.write(statement, parameters)
    harness.restart()


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (HealthMonitor, "handle_status"),
        (HealthMonitor, "handle_phase"),
        (GapTracker, "handle_shout"),
        (GapTracker, "handle_replay_result"),
        (DesiredStateManager, "handle_report"),
        (AcknowledgementHandler, "handle_message"),
    ],
)
def test_failing_message_handler_is_isolated_across_restart(harness, monkeypatch, caplog, owner, method):
    monkeypatch.setattr(owner, method, raise_error)
    box = harness.create_box()
    for _ in range(2):
        harness.receive(
            box.create_status(),
            box.create_phase("cruise"),
            box.create_shout(),
            box.message_factory.create_replay_result(0, "", 0, ()),
        )
        harness.receive_raw("metro/T1/2/acknowledgement", b'{"type": "acknowledgement", "id": "x", "verdict": "real"}')
        assert_reported(harness, "mqtt_message")
        assert_alarm_is_shown(harness)
        harness.restart()
    assert caplog.text.count("in mqtt_message: RuntimeError") == 2


@pytest.mark.parametrize(
    ("owner", "function"),
    [
        (HealthMonitor, "check_timeouts"),
        (HealthMonitor, "check_clock"),
        (GapTracker, "request_replays"),
        (HealthRecorder, "record_uptime"),
        (HistoryReader, "find_recent"),
        (periodic_tasks, "purge_history"),
    ],
)
def test_failing_periodic_task_is_isolated_across_restart(harness, monkeypatch, owner, function):
    monkeypatch.setattr(owner, function, raise_error)
    harness.restart()
    assert_alarm_is_shown(harness)
    harness.advance_time(61)
    assert harness.get_card().is_escalated
    assert_reported(harness, "periodic_task")


def test_failing_incident_timer_does_not_block_other_escalations(harness, monkeypatch):
    harness.receive(harness.create_box("T1").create_shout(), harness.create_box("T2").create_shout(state="end"))
    monkeypatch.setattr(periodic_tasks.PeriodicTasks, "_get_update_timeout_s", raise_error)
    harness.advance_time(61)
    assert [card.train for card in harness.get_cards() if card.is_escalated] == ["T1", "T2"]
    assert_reported(harness, "periodic_task")


def test_failing_card_does_not_hide_other_incidents(harness, monkeypatch):
    build_card = live_updates.build_card

    def build_card_or_fail(incident, camera_url):
        return raise_error() if incident.number == 1 else build_card(incident, camera_url)

    monkeypatch.setattr(live_updates, "build_card", build_card_or_fail)
    harness.receive(harness.create_box().create_shout())
    assert_alarm_is_shown(harness)
    assert_reported(harness, "live_update")


def test_failed_shout_is_requested_again(harness, monkeypatch):
    box = harness.create_box()
    with monkeypatch.context() as patch:
        patch.setattr(EventCorrelator, "record_event", raise_error)
        harness.receive(box.create_status(), box.create_shout(number=1))
    harness.receive(box.create_shout(state="end", number=2))
    harness.advance_time(3)
    assert [message.payload["ranges"] for message in harness.pop_published()] == [((1, 1),)]


@pytest.mark.parametrize("content", ["{", "[1]", b"\xff"])
@pytest.mark.parametrize("kind", DOCUMENT_KINDS)
def test_corrupt_document_is_skipped_at_each_start(harness, kind, content):
    harness.database.write("INSERT INTO documents VALUES (?, 'corrupt', ?)", (kind, content))
    for _ in range(2):
        harness.restart()
        assert_reported(harness, "stored_row")
        assert_alarm_is_shown(harness)


def test_unpublishable_stored_verdict_is_skipped(harness):
    harness.receive(harness.create_box("T1").create_shout(), harness.create_box("T2").create_shout())
    harness.close_incident(1)
    harness.close_incident(2)
    restart_after_sql(
        harness, "UPDATE documents SET content = json_set(content, '$.at_s', 1e300) WHERE name GLOB 'T1/2/*'"
    )
    assert [message.payload["train"] for message in harness.pop_published()] == ["T2"]
    assert_reported(harness, "stored_row")


def test_invalid_stored_settings_do_not_block_heartbeats(harness):
    box = harness.create_box()
    harness.receive(box.create_status(remote_control=True))
    harness.fleet.change_settings(["T1"], {"threshold": 0.9}, "", "Sam")
    statement = "UPDATE documents SET content = json_set(content, '$.values.threshold', 9) WHERE kind = 'wanted'"
    restart_after_sql(harness, statement)
    harness.advance_time(60)
    harness.receive(box.create_status(remote_control=True))
    assert harness.get_health() == ["online"]
    assert_reported(harness, "mqtt_message")


def test_corrupt_log_entry_does_not_hide_its_incident(harness):
    harness.receive(harness.create_box().create_shout())
    restart_after_sql(harness, "INSERT INTO log (incident, entry) VALUES (1, '{')")
    assert harness.get_card().stage == "new"
    assert_reported(harness, "stored_row")


def test_undo_of_corrupt_decision_does_not_hide_incident(harness):
    harness.receive(harness.create_box().create_shout())
    harness.take_incident()
    harness.undo_decision()
    restart_after_sql(harness, "REPLACE INTO log VALUES (2, 1, '{')")
    assert harness.get_card().stage == "new"
    assert_reported(harness, "stored_row")


def test_incident_without_readable_entry_is_shown(harness):
    harness.receive(harness.create_box().create_shout())
    restart_after_sql(harness, "REPLACE INTO log VALUES (1, 1, '{')")
    assert harness.get_card().stage == "new"
    assert_reported(harness, "stored_row")


def test_unrecoverable_incident_does_not_hide_other_incidents(harness):
    harness.receive(harness.create_box("T1").create_shout(), harness.create_box("T2").create_shout())
    harness.database.write("UPDATE events SET confidence = 'high' WHERE incident = 1", ())
    restart_after_sql(harness, """REPLACE INTO log VALUES (1, 1, '{"kind": "taken", "at_s": 1}')""")
    assert harness.get_card().train == "T2"
    assert_reported(harness, "stored_row")


def test_reopened_incident_with_corrupt_opening_entry_stays_open(harness):
    box = harness.create_box()
    harness.receive(box.create_shout())
    harness.close_incident()
    harness.receive(box.create_shout(state="end", duration_s=60))
    assert harness.get_card().stage == "new"
    restart_after_sql(harness, "REPLACE INTO log VALUES (1, 1, '{')")
    assert harness.get_card().stage == "new"


@pytest.fixture
def corrupt_opening(harness):
    """An incident in carriage 2 whose first readable log entry is a notice from carriage 3."""
    box = harness.create_box()
    harness.receive(harness.create_box(carriage="3").create_shout(severity="notice"))
    harness.receive(box.create_shout(), box.create_shout(state="end"))
    restart_after_sql(harness, "REPLACE INTO log VALUES (1, 1, '{')")


def test_corrupt_opening_entry_does_not_hide_incident(harness, corrupt_opening):
    card = harness.get_card()
    assert card.carriage == "2"
    assert card.neighbours == ["3"]
    assert card.stage == "new"


def test_incident_with_corrupt_opening_entry_has_details(harness, corrupt_opening):
    assert build_details(1, harness.history.read_log(1), None).carriage == "2"


def test_incident_is_published_after_failed_update(harness, monkeypatch):
    feed = harness.services.live.feed
    position = feed.position
    with monkeypatch.context() as patch:
        patch.setattr(feed, "append", raise_error)
        harness.receive(harness.create_box().create_shout())
    harness.advance_time(1)
    update = json.loads(bytes(feed.read_after(position)[1][0]))
    assert [card["number"] for card in update.get("incidents", [])] == [1]


def test_corrupt_event_row_is_skipped(harness):
    box = harness.create_box()
    harness.receive(box.create_shout(1, severity="notice"))
    restart_after_sql(harness, "UPDATE events SET confidence = 'high'")
    harness.receive(box.create_shout(2))
    assert harness.get_card().stage == "new"
    assert len(harness.export_events()) == 1
    assert_reported(harness, "stored_row")


@pytest.mark.parametrize("value", [float("nan"), 2**70, "\ud800", object()], ids=["null", "huge", "text", "object"])
def test_unstorable_row_does_not_block_later_commits(harness, value):
    harness.database.put("fleet_listening", {"minute": 1, "seconds": value})
    assert_alarm_is_shown(harness)
    assert len(harness.find_events()) == 1
    assert_reported(harness, "stored_row")


def test_change_that_fails_validation_stores_nothing(harness, monkeypatch):
    harness.receive(harness.create_box().create_status(remote_control=True))
    monkeypatch.setattr("detector.dashboard.fleet.desired_state.build_desired_state", raise_error)
    with pytest.raises(RuntimeError):
        harness.fleet.set_quiet_period(["T1"], 1, "Sam")
    harness.restart()
    assert fleet_log.list_entries(harness.history, 99) == []
    assert harness.find_inventory()[0].change is None
