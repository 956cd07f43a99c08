"""An incident from its first event to its verdict."""

import sqlite3
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.dashboard import metrics
from detector.dashboard.errors import ConflictError
from detector.dashboard.incidents.log_entries import Closed, Noted
from detector.dashboard.incidents.repository import IncidentRepository
from detector.protocol.messages import Position
from tests.support.dashboard import create_harness
from tests.support.incidents import assert_card, continue_shout, shelve_incident


def test_alarms_within_max_gap_share_incident(harness, box, alarm):
    harness.advance_time(29)
    harness.receive(box.create_shout(2, "end"))
    harness.advance_time(32)
    harness.receive(box.create_shout(3, "end"))
    assert {card.number: card.outbursts for card in harness.get_cards()} == {1: 2, 2: 1}


def test_notice_opens_no_incident(harness, box):
    harness.receive(box.create_shout(severity="notice"))
    assert harness.get_cards() == []


def test_self_test_alarm_opens_no_incident(harness):
    harness.receive(harness.create_box(is_test=True).create_shout())
    assert harness.get_cards() == []


def test_closed_incident_stays_visible_during_shouting(harness, box, alarm):
    harness.close_incident()
    harness.receive(box.create_shout(2, severity="notice"))
    harness.advance_time(12)
    assert_card(harness, stage="closed", shouting="going_on", alert_count=1)


def test_continued_shouting_reopens_incident(harness, box):
    harness.receive(box.create_shout(duration_s=2))
    harness.close_incident(verdict="false", note="a game")
    continue_shout(harness, box, 2, 40)
    assert_card(harness, stage="new", shouting="going_on", alert_count=2, verdict=None)
    assert harness.get_card().overridden_verdict.note == "a game"


def test_duplicate_alarm_does_not_reopen_incident(harness, alarm):
    harness.close_incident()
    harness.advance_time(15)
    assert not harness.get_cards()
    harness.receive(alarm, replayed=True)
    assert not harness.get_cards()


def test_notice_does_not_reopen_incident(harness, box, alarm):
    harness.close_incident()
    harness.advance_time(15)
    harness.receive(box.create_shout(2, "end", "notice"))
    assert harness.get_snapshot().open_alarms == 0


def test_new_alarm_reopens_incident_after_restart(harness, box, alarm):
    harness.close_incident()
    harness.restart(downtime_s=15)
    harness.receive(box.create_shout(3))
    assert_card(harness, number=1, stage="new", alert_count=2)


@pytest.mark.parametrize("cause", ["timeout", "lost", "stopped"])
def test_interrupted_alarm_is_unknown_until_its_end(harness, box, cause):
    harness.receive(box.create_status(), box.create_shout())
    end = box.create_shout(state="end", duration_s=3)
    if cause == "timeout":
        harness.advance_time(18)
    else:
        harness.receive(box.create_status(cause))
    assert_card(harness, shouting="unknown")
    harness.receive(end, late=True)
    assert_card(harness, shouting="ended")


def test_event_after_reboot_decides_whether_shouting_goes_on(harness, box):
    harness.receive(box.create_status(), box.create_shout())
    harness.advance_time(8)
    rebooted = harness.create_box()
    harness.receive(rebooted.create_status())
    assert_card(harness, shouting="unknown")
    harness.receive(rebooted.create_shout())
    assert_card(harness, shouting="going_on")
    harness.receive(rebooted.create_shout(state="end"))
    assert_card(harness, shouting="ended", outbursts=2)


def test_interrupted_end_leaves_outcome_unknown(harness, box):
    harness.receive(box.create_shout(), box.create_shout(state="end", interrupted=True))
    assert_card(harness, shouting="unknown")


@pytest.mark.parametrize("step", [1, -1], ids=["end first", "status first"])
@pytest.mark.parametrize(("delay_s", "expected"), [(4, "unknown"), (20, "ended")])
def test_deafness_right_after_shouting_leaves_outcome_unknown(harness, box, step, delay_s, expected):
    harness.receive(box.create_status(), box.create_shout())
    end = box.create_shout(state="end")
    harness.advance_time(delay_s)
    harness.receive(*[end, box.create_status("degraded", {"microphone_silent": "every sample is zero"})][::step])
    assert_card(harness, shouting=expected)


def test_neighbour_does_not_bring_back_closed_card(harness, alarm):
    neighbour = harness.create_box(carriage="3")
    harness.close_incident()
    harness.advance_time(11)
    harness.receive(neighbour.create_shout(severity="notice"))
    harness.restart()
    harness.receive(neighbour.create_shout(state="end", severity="notice"))
    assert harness.get_cards() == []


def test_escalation_timer_survives_restart(harness, box):
    harness.receive(box.create_shout())
    continue_shout(harness, box, 0, 30)
    harness.restart()
    continue_shout(harness, box, 30, 70)
    assert harness.get_metric("alarm_waiting_seconds") == 70
    assert_card(harness, is_escalated=True, alert_count=2)


def test_taking_incident_ends_its_wait(harness, alarm):
    harness.advance_time(70)
    harness.take_incident()
    assert harness.get_metric("alarm_waiting_seconds") == 0


def test_undo_reverts_one_decision_at_a_time(harness, alarm):
    harness.take_incident()
    harness.close_incident()
    assert harness.undo_decision().stage == "taken"
    assert harness.undo_decision().stage == "new"
    with pytest.raises(ConflictError, match="nothing to undo"):
        harness.undo_decision()


def test_verdict_is_published(harness, alarm):
    harness.close_incident(verdict="false", note="a child")
    (message,) = harness.pop_published()
    assert message.payload["verdict"] == "false"
    assert message.payload["note"] == "a child"


def test_undone_verdict_is_published_as_withdrawn(harness, alarm):
    harness.close_incident()
    harness.pop_published()
    harness.undo_decision()
    assert [message.payload["verdict"] for message in harness.pop_published()] == ["withdrawn"]


def test_verdict_on_stale_revision_is_rejected(harness, alarm):
    revision = harness.get_card().revision
    harness.close_incident()
    with pytest.raises(ConflictError, match="Ana has closed it as real"):
        harness.close_incident(verdict="false", author="Ben", revision=revision)


def test_log_is_append_only(harness, alarm):
    with pytest.raises(sqlite3.IntegrityError, match="append-only"):
        harness.database.connection.execute("UPDATE log SET entry = ''")


def test_judged_notice_reopens_when_it_becomes_alarm(harness, box):
    harness.receive(box.create_shout(severity="notice"))
    harness.services.incidents.close_event(1, Closed(at_s=harness.clock.get_unix_s(), author="Ana", verdict="false"))
    assert harness.get_cards() == []
    assert harness.find_events()[0].verdict == "false"
    harness.receive(box.create_shout(state="update"))
    assert_card(harness, number=1, stage="new")


def test_echo_of_published_verdict_is_ignored(harness, alarm):
    harness.close_incident()
    (echo,) = harness.pop_published()
    harness.undo_decision()
    harness.receive(echo)
    assert_card(harness, stage="new")


def test_rejected_verdict_is_reported_until_retry_succeeds(harness, alarm):
    harness.close_incident()
    assert harness.pop_published(rejection="Not authorized")
    assert "Not authorized" in harness.get_snapshot().problems.publishing
    assert not harness.pop_published()
    harness.advance_time(11)
    assert harness.pop_published()
    assert harness.get_snapshot().problems.publishing is None


def test_card_includes_alert_context(harness, box):
    location = {"next_stop": "Harbour", "position": Position(latitude=48.85, longitude=2.35)}
    harness.receive(box.create_shout(sound="scream", amid=("singing",), scores=(0.1, 0.9), **location))
    assert_card(harness, sound="scream", amid=["singing"], scores=(0.1, 0.9))
    assert_card(harness, next_stop="Harbour", position="48.85000, 2.35000")


def test_card_lists_neighbours_of_same_train(harness, box):
    harness.receive(
        harness.create_box("T1", "1").create_shout(severity="notice"),
        harness.create_box("T2", "4").create_shout(severity="notice"),
    )
    harness.receive(box.create_shout(), harness.create_box("T1", "3").create_shout(severity="notice"))
    assert_card(harness, neighbours=["1", "3"])


def test_camera_url_escapes_its_values():
    with create_harness(camera_url="https://video.example/{train}/{carriage}?at={unix_s}") as harness:
        harness.receive(harness.create_box("A&B").create_shout())
        assert_card(harness, camera=f"https://video.example/A%26B/2?at={harness.clock.get_unix_s() - 1}")


def test_quiet_event_raises_no_alarm(harness, box):
    harness.receive(box.create_shout(quiet=True))
    assert harness.get_cards() == []
    assert len(harness.find_events(kind="quiet")) == 1
    assert harness.find_events(kind="alarm") == []


def test_event_outlasting_quiet_period_raises_alarm(harness, box):
    harness.receive(box.create_shout(quiet=True), box.create_shout(state="update", quiet=False))
    assert_card(harness, stage="new")


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(["update", "end", "neighbour", "wait", "take", "close", "undo", "shelve"]), max_size=25)
)
def test_stored_log_reproduces_incident(steps):
    with create_harness() as harness:
        box, neighbour = harness.create_box(), harness.create_box(carriage="3")
        decisions = {"take": harness.take_incident, "close": harness.close_incident, "undo": harness.undo_decision}
        decisions["shelve"] = lambda: shelve_incident(harness, 30)
        harness.receive(box.create_shout(0))
        for index, step in enumerate(steps):
            if step in ("update", "end"):
                harness.receive(box.create_shout(index // 3, step, duration_s=index))
            elif step == "neighbour":
                harness.receive(neighbour.create_shout(index, severity="notice"))
            elif step == "wait":
                harness.advance_time(20)
            else:
                with suppress(ConflictError):
                    decisions[step]()
        expected = harness.services.incidents.add_note(1, Noted(at_s=harness.clock.get_unix_s(), text="the last entry"))
        assert IncidentRepository(harness.database).load_incident(1) == expected


def test_replayed_older_message_does_not_restore_contact(harness, box):
    start = box.create_shout(confidence=0.99)
    harness.receive(box.create_shout(state="update"))
    harness.advance_time(18)
    harness.receive(start, replayed=True)
    assert_card(harness, shouting="unknown", confidence=0.99, late=False)


def test_escalated_incident_series_keep_latest_within_limit(harness, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_INCIDENT_SERIES", 2)
    for carriage in "1234":
        harness.receive(harness.create_box("T1", carriage).create_shout(state="end"))
        harness.advance_time(61)
    harness.take_incident(4)
    (metric,) = (item for item in harness.services.metrics.collect() if item.name.endswith("escalated_incident"))
    assert {sample.labels["incident"] for sample in metric.samples} == {"2", "3"}
    assert harness.get_metric("escalated_alarms") == 3
