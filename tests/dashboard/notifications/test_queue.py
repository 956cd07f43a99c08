import random
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.dashboard.clock import DAY_S
from detector.dashboard.errors import NotFoundError
from detector.dashboard.notifications import channel_queue
from detector.dashboard.notifications.repository import read_notification_records
from tests.support.dashboard import create_harness
from tests.support.notifications import create_paging_channel, create_webhook_channel, deliver_due, raise_alarms


def read_records(harness, target="recorder", incident_id=1):
    harness.database.flush()
    records = read_notification_records(harness.history.query_rows, incident_id)
    return [(record.event, record.state) for record in records if record.target == target]


def count_rows(harness):
    harness.database.flush()
    return harness.database.query_rows(tuple[int], "SELECT count(*) FROM notifications")[0][0]


def test_retries_back_off_up_to_limit(harness, webhook):
    webhook.is_rejected = lambda _: True
    raise_alarms(harness, 1)
    attempt_times_s = []
    for elapsed_s in range(92):
        deliver_due(harness)
        attempt_times_s += [elapsed_s] * (len(webhook.attempts) - len(attempt_times_s))
        harness.clock.true_time_s += 1
    assert attempt_times_s == [0, 1, 3, 7, 15, 31, 61, 91]


def test_dead_target_gets_limited_retries_for_many_incidents(harness, webhook):
    webhook.is_rejected = lambda _: True
    raise_alarms(harness, 30)
    deliver_due(harness, 2)
    assert len(webhook.attempts) == 30 + 2


def test_rejected_delivery_blocks_only_its_incident(harness, webhook):
    webhook.is_rejected = lambda item: (item.event, item.subject) == ("opened", 1)
    raise_alarms(harness, 2)
    harness.close_incident(1)
    harness.close_incident(2)
    deliver_due(harness)
    assert webhook.events == [("opened", 2), ("closed", 2)]
    assert harness.get_metric("notification_target_up", target="recorder") == 0


def test_fresh_alarm_precedes_late_backlog(harness, webhook):
    raise_alarms(harness, 5, late=True)
    raise_alarms(harness, 1, "fresh")
    deliver_due(harness)
    assert [subject for _, subject in webhook.events] == [6, 1, 2, 3, 4, 5]


@settings(max_examples=5)
@given(st.integers())
def test_failures_with_crashes_keep_each_incident_in_order(seed):
    rng = random.Random(seed)
    channels = [create_webhook_channel(), create_paging_channel()]
    with create_harness(channels=channels, escalate_after_s=3600) as harness:
        for channel in channels:
            channel.sender.is_rejected = lambda _: rng.random() < 0.4
        raise_alarms(harness, 4)
        for decide in (harness.take_incident, harness.close_incident):
            for incident_id in rng.sample(range(1, 5), 4):
                decide(incident_id)
                deliver_due(harness, rng.randrange(2))
                if rng.random() < 0.3:
                    harness.restart(is_crash=True)
        for channel in channels:
            channel.sender.is_rejected = lambda _: False
        deliver_due(harness, 150, 15)
        assert [status.pending for status in harness.services.notifications.list_statuses()] == [0, 0]
    for incident_id in range(1, 5):
        hooks, pages = ([event for event, number in item.sender.events if number == incident_id] for item in channels)
        assert list(dict.fromkeys(hooks)) == ["opened", "taken", "closed"]
        assert pages[-1] == "closed"


def test_delivered_notification_is_not_repeated_after_restart(harness, webhook):
    raise_alarms(harness, 1)
    deliver_due(harness)
    harness.restart()
    deliver_due(harness)
    assert webhook.events == [("opened", 1)]


def test_delivery_waits_for_commit(harness, webhook, monkeypatch):
    monkeypatch.setattr(channel_queue, "COMMIT_TIMEOUT_S", 60)
    with monkeypatch.context() as patch:
        patch.setattr(harness.database, "try_flush", lambda: None)
        raise_alarms(harness, 1)
    stored_counts = []
    webhook.is_rejected = lambda _: stored_counts.append(len(harness.history.read_log(1)))
    threading.Timer(0.05, harness.database.flush).start()
    harness.services.notifications.queues[0].deliver_batch()
    assert stored_counts == [1]


def test_stalled_disk_does_not_stop_delivery(harness, webhook, monkeypatch):
    monkeypatch.setattr(channel_queue, "COMMIT_TIMEOUT_S", 0.01)
    monkeypatch.setattr(harness.database, "try_flush", lambda: None)
    raise_alarms(harness, 1)
    deliver_due(harness)
    assert webhook.events == [("opened", 1)]


def test_deliveries_on_full_disk_are_recorded_later(harness):
    with harness.reject_writes():
        raise_alarms(harness, 1)
        deliver_due(harness)
    assert read_records(harness) == [("opened", "sent")]


def test_key_recurs_after_crash_only_for_same_alarm(harness, webhook):
    alarm, other_alarm = (harness.create_box().create_shout() for _ in range(2))
    for message in (alarm, other_alarm, alarm):
        with harness.reject_writes():
            harness.receive(message)
            deliver_due(harness)
        harness.restart(is_crash=True)
    first, other, repeated = (item.key for (item,) in webhook.batches)
    assert webhook.events == [("opened", 1)] * 3
    assert first == repeated != other


@pytest.mark.parametrize(("name", "fingerprint"), [("renamed", "recorder"), ("recorder", "moved")])
def test_changed_target_keeps_its_queue(harness, name, fingerprint):
    raise_alarms(harness, 1)
    harness.channels = [create_webhook_channel("added"), create_webhook_channel(name, fingerprint)]
    harness.restart(is_crash=True)
    deliver_due(harness)
    assert [channel.sender.events for channel in harness.channels] == [[], [("opened", 1)]]
    assert read_records(harness, name) == [("opened", "sent")]


def test_removed_target_is_recorded_as_dropped(harness, caplog):
    raise_alarms(harness, 1)
    harness.channels = []
    harness.restart()
    assert read_records(harness) == [("opened", "dropped")]
    assert "dropped 1 notifications to recorder" in caplog.text


def test_corrupt_row_is_dropped_alone(harness, webhook):
    raise_alarms(harness, 2)
    harness.database.write("UPDATE notifications SET content = '{' WHERE incident = 1", ())
    harness.restart()
    deliver_due(harness)
    assert webhook.events == [("opened", 2)]
    assert read_records(harness) == [("opened", "dropped")]


def test_full_queue_drops_oldest(harness, webhook, pager, monkeypatch):
    monkeypatch.setattr(channel_queue, "MAX_PENDING_COUNT", 4)
    monkeypatch.setattr(channel_queue, "OVERFLOW_DROP_COUNT", 2)
    raise_alarms(harness, 7)
    deliver_due(harness)
    assert sorted(webhook.events) == sorted(pager.events) == [("opened", 5), ("opened", 6), ("opened", 7)]
    assert harness.get_metric("notifications_total", target="recorder", result="dropped") == 4


def test_undelivered_notification_expires_after_week(harness, webhook):
    webhook.is_rejected = lambda _: True
    raise_alarms(harness, 1)
    harness.close_incident()
    deliver_due(harness, 6 * DAY_S, 6 * DAY_S)
    assert read_records(harness) == [("opened", "pending"), ("closed", "pending")]
    deliver_due(harness, 2 * DAY_S, 2 * DAY_S)
    assert read_records(harness) == [("opened", "dropped"), ("closed", "dropped")]


def test_clock_step_expires_nothing(harness):
    raise_alarms(harness, 1)
    harness.clock.offset_s = 400 * DAY_S
    harness.advance_time(10)
    assert read_records(harness) == [("opened", "pending")]


def test_records_expire_with_incident(harness):
    raise_alarms(harness, 1)
    harness.close_incident()
    deliver_due(harness)
    assert count_rows(harness) == 4
    harness.advance_time(91 * DAY_S)
    assert count_rows(harness) == 0


def test_failing_target_is_reported_until_recovery(harness, webhook):
    webhook.is_rejected = lambda _: True
    raise_alarms(harness, 1)
    deliver_due(harness)
    assert harness.get_snapshot().problems.notifications == "cannot notify recorder (HTTP 503)"
    assert harness.get_metric("notifications_pending", target="recorder") == 1
    webhook.is_rejected = lambda _: False
    deliver_due(harness, 1)
    assert harness.get_snapshot().problems.notifications is None


def test_sender_exception_is_retried_without_its_text(harness, webhook, caplog):
    webhook.is_rejected = lambda _: int("secret")
    raise_alarms(harness, 1)
    deliver_due(harness, 1)
    assert len(webhook.attempts) == 2
    assert "secret" not in caplog.text + harness.get_snapshot().problems.notifications


@pytest.mark.parametrize(("names", "expected"), [([], ["recorder"]), (["guards"], ["guards"])])
def test_test_goes_to_named_or_subscribed_targets(harness, names, expected):
    harness.channels = [create_webhook_channel(), create_paging_channel(events=("escalated",))]
    harness.restart()
    harness.services.notifications.send_test(names, "Ana")
    assert [channel.name for channel in harness.channels if channel.sender.batches] == expected


def test_unknown_test_target_error_lists_names(harness):
    with pytest.raises(NotFoundError, match="there is no target 'gards'; use recorder or guards"):
        harness.services.notifications.send_test(["gards"], "Ana")
