import json

import pytest

from detector.dashboard.incidents.log_entries import Closed, Shelved
from tests.support.notifications import create_webhook_channel, deliver_due, raise_alarms


@pytest.fixture
def box(harness):
    """The box of incident 1, whose alarm has ended and has been notified."""
    box = harness.create_box()
    harness.receive(box.create_shout(state="end"))
    deliver_due(harness)
    return box


def list_later_events(harness, sender):
    deliver_due(harness)
    assert sender.events[0] == ("opened", 1)
    return [event for event, _ in sender.events[1:]]


def test_lifecycle_reaches_both_kinds_of_target(harness, box, webhook, pager):
    deliver_due(harness, 61, 61)
    harness.take_incident()
    deliver_due(harness)
    harness.close_incident()
    assert list_later_events(harness, webhook) == list_later_events(harness, pager) == ["escalated", "taken", "closed"]


def test_notification_holds_state_at_its_event(harness, box, webhook):
    harness.take_incident()
    harness.close_incident(verdict="false")
    deliver_due(harness)
    states = [(item.incident.stage, item.incident.verdict) for (item,) in webhook.batches]
    assert states == [("new", None), ("taken", None), ("closed", "false")]


def test_updates_of_one_alarm_notify_once(harness, webhook):
    box = harness.create_box()
    start = box.create_shout()
    harness.receive(start, box.create_shout(state="update", duration_s=2), start, box.create_shout(state="end"))
    assert list_later_events(harness, webhook) == []


@pytest.mark.parametrize("fields", [{"test": True}, {"quiet": True}, {"severity": "notice"}])
def test_event_without_alarm_notifies_nobody(harness, webhook, pager, fields):
    raise_alarms(harness, 1, **fields)
    harness.services.incidents.close_event(1, Closed(at_s=harness.clock.get_unix_s(), author="Ana", verdict="real"))
    deliver_due(harness, 70, 35)
    assert webhook.attempts == pager.attempts == []


def test_notice_that_becomes_alarm_is_opened(harness, webhook):
    box = harness.create_box()
    harness.receive(box.create_shout(severity="notice"), box.create_shout(state="update", duration_s=2))
    assert list_later_events(harness, webhook) == []


def test_further_unattended_alarm_is_repeated(harness, box, webhook, pager):
    harness.receive(box.create_shout(2))
    assert list_later_events(harness, webhook) == list_later_events(harness, pager) == ["repeated"]


@pytest.mark.parametrize(("decide", "event"), [("take_incident", "taken"), ("close_incident", "closed")])
def test_alarm_after_decision_pages_again(harness, box, pager, decide, event):
    getattr(harness, decide)()
    deliver_due(harness)
    harness.receive(box.create_shout(2))
    deliver_due(harness)
    getattr(harness, decide)()
    assert list_later_events(harness, pager) == [event, "repeated", event]


def test_undo_notifies_each_restored_stage(harness, box, webhook):
    harness.take_incident()
    harness.close_incident()
    harness.undo_decision()
    harness.undo_decision()
    assert list_later_events(harness, webhook) == ["taken", "closed", "taken", "repeated"]


def test_silenced_incident_pages_only_its_later_escalation(harness, box, pager):
    harness.apply_decision(1, Shelved, until_s=harness.clock.get_unix_s() + 300)
    harness.receive(box.create_shout(2, "end"))
    deliver_due(harness, 300, 100)
    assert list_later_events(harness, pager) == []
    harness.advance_time(61)
    assert list_later_events(harness, pager) == ["escalated"]


def test_verdict_from_train_notifies_closing(harness, webhook):
    alarm = harness.create_box().create_shout(state="end")
    harness.receive(alarm)
    verdict = {"schema": 1, "type": "acknowledgement", "id": alarm.payload["id"], "verdict": "real"}
    harness.receive_raw("metro/T1/2/acknowledgement", json.dumps(verdict).encode())
    assert list_later_events(harness, webhook) == ["closed"]


def test_merged_incident_is_closed_only_for_webhooks(harness, webhook, pager):
    box = harness.create_box()
    first, bridge, last = (box.create_shout(index, "end", ago_s=ago_s) for index, ago_s in enumerate((50, 25, 0), 1))
    harness.receive(first, last, bridge)
    deliver_due(harness, 4)
    closed = [item.incident for (item,) in webhook.batches if item.event == "closed"]
    assert [(data.id, data.stage, data.merged_into) for data in closed] == [(2, "closed", 1)]
    assert "closed" not in dict(pager.events)


def test_target_gets_only_its_events_of_its_trains(harness):
    harness.channels = [channel := create_webhook_channel(events=("escalated",), trains=("t2", "T3"))]
    harness.restart()
    raise_alarms(harness, 4)
    deliver_due(harness, 61, 61)
    assert channel.sender.events == [("escalated", 2), ("escalated", 3)]
