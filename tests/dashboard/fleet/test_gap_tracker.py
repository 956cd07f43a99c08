"""Gaps in a box's numbered alerts, their replay, and losses."""

import pytest

from detector.dashboard.errors import ConflictError
from detector.dashboard.fleet import gap_tracker
from detector.dashboard.history import fleet_log
from detector.protocol.messages import JournalSpan


def create_heartbeat(box, last, first=1):
    return box.create_status(journal=(JournalSpan(boot=box.message_factory.boot, first=first, last=last),))


def create_loss_report(sender, owner, interval):
    return sender.message_factory.create_replay_result(0, owner.message_factory.boot, 0, (interval,))


def collect_requests(harness, after_s=3):
    harness.advance_time(after_s)
    return [message.payload["ranges"] for message in harness.pop_published()]


@pytest.fixture
def alarms(harness):
    """Five alarms, of which only the first and the third have arrived."""
    box = harness.create_box()
    messages = [box.create_shout(number, "end", ago_s=600 - 100 * number, number=number) for number in range(1, 6)]
    harness.receive(messages[0], messages[2], create_heartbeat(box, 5))
    return messages


def test_gaps_are_requested_after_delay(harness, alarms):
    assert collect_requests(harness, 1) == []
    assert collect_requests(harness) == [((2, 2), (4, 5))]


def test_gaps_are_requested_again_after_restart(harness, alarms):
    assert collect_requests(harness)
    harness.restart()
    assert harness.get_snapshot().alerts_missing == 3
    assert collect_requests(harness) == [((2, 2), (4, 5))]


def test_replayed_alerts_fill_gaps_once(harness, alarms):
    harness.receive(*alarms, *alarms, replayed=True)
    assert collect_requests(harness, 10) == []
    assert harness.get_snapshot().alerts_missing == 0
    assert harness.get_metric("alerts_recovered_total") == 3
    assert [card.outbursts for card in harness.get_cards()] == [1] * 5


def test_unreachable_box_gets_no_requests(harness):
    box = harness.create_box()
    harness.receive(create_heartbeat(box, 2**53 - 1), box.create_status("lost"))
    assert collect_requests(harness) == []


def test_unanswered_requests_back_off(harness):
    box = harness.create_box()
    harness.receive(create_heartbeat(box, 2**53 - 1), box.create_status("lost"))
    request_count = 0
    for _ in range(60):
        harness.receive(box.create_status())
        request_count += len(collect_requests(harness, 5))
    assert 5 <= request_count <= 10


@pytest.fixture
def lossy_box(harness):
    """A box whose alerts 2 to 6 were reported twice as unrecoverable."""
    box, wiped_box = harness.create_box(), harness.create_box()
    harness.receive(create_heartbeat(box, 1), box.create_shout(1, "end", "notice", number=1), create_heartbeat(box, 6))
    harness.receive(wiped_box.create_status(), *(create_loss_report(wiped_box, box, (1, 6)) for _ in range(2)))
    return box


def test_unrecoverable_alerts_count_as_lost(harness, lossy_box):
    assert harness.get_snapshot().alerts_missing == 0
    assert harness.get_snapshot().alerts_lost == 5


def test_late_arrival_reduces_stored_loss(harness, lossy_box):
    harness.receive(lossy_box.create_shout(2, "end", "notice", number=2))
    harness.restart()
    assert harness.get_snapshot().alerts_lost == 4


def test_dismissal_with_stale_count_is_rejected(harness, lossy_box):
    with pytest.raises(ConflictError):
        harness.fleet.dismiss_losses("T1/2", 4, "Ana")


def test_dismissed_loss_remains_only_in_log(harness, lossy_box):
    harness.fleet.dismiss_losses("T1/2", 5, "Ana")
    assert harness.get_snapshot().losses == []
    assert [entry.action for entry in fleet_log.list_entries(harness.history, 99)] == ["seen", "lost"]


def test_new_dashboard_requests_only_retained_alerts(harness):
    harness.receive(create_heartbeat(harness.create_box(), 900, first=500))
    assert collect_requests(harness) == [((500, 900),)]


def test_loss_report_from_duplicate_box_is_ignored(harness):
    first, second = harness.create_box(box="a"), harness.create_box(box="b")
    harness.receive(create_heartbeat(first, 2), second.create_status(), create_heartbeat(first, 2))
    harness.receive(create_loss_report(second, first, (1, 2)))
    assert harness.get_snapshot().alerts_missing == 2
    assert harness.get_snapshot().alerts_lost == 0


def test_known_box_is_requested_from_first_alert(harness):
    box = harness.create_box(box="a")
    for _ in range(3):
        harness.receive(box.create_status())
        harness.advance_time(10)
    harness.receive(create_heartbeat(box, 900, first=500))
    assert collect_requests(harness) == [((1, 900),)]


def count_stored_journals(harness):
    harness.database.flush()
    return harness.database.connection.execute("SELECT count(*) FROM documents WHERE kind = 'journal'").fetchone()[0]


def test_invented_boots_in_statuses_fill_bounded_storage(harness):
    box = harness.create_box()
    for round_index in range(20):
        spans = [{"boot": f"{round_index}-{index}", "first": 1, "last": 1} for index in range(600)]
        harness.receive(box.create_status(journal=spans))
    snapshot = harness.get_snapshot()
    assert count_stored_journals(harness) <= gap_tracker.MAX_JOURNAL_COUNT + 1
    assert snapshot.alerts_missing + snapshot.alerts_lost == 20 * gap_tracker.MAX_SPANS_PER_STATUS


def test_invented_boots_in_shouts_fill_bounded_storage(harness, monkeypatch):
    monkeypatch.setattr(gap_tracker, "MAX_RETAINED_JOURNALS", 1)
    monkeypatch.setattr(gap_tracker, "MAX_JOURNAL_COUNT", 8)
    box = harness.create_box()
    harness.receive(*(box.create_shout(index, "end", "notice", number=2, boot=str(index)) for index in range(30)))
    snapshot = harness.get_snapshot()
    assert count_stored_journals(harness) <= 9
    assert snapshot.alerts_missing + snapshot.alerts_lost == 30


def test_excess_stored_journals_are_evicted_at_start(harness, monkeypatch):
    spans = [{"boot": str(index), "first": 1, "last": 1} for index in range(64)]
    harness.receive(*(harness.create_box().create_status(journal=part) for part in (spans, spans[-2:])))
    monkeypatch.setattr(gap_tracker, "MAX_JOURNAL_COUNT", 8)
    harness.restart()
    assert count_stored_journals(harness) <= 9


def test_fragmenting_loss_reports_stop_at_interval_limit(harness, monkeypatch):
    monkeypatch.setattr(gap_tracker, "MAX_INTERVAL_COUNT", 10)
    box = harness.create_box()
    harness.receive(create_heartbeat(box, 100), *(create_loss_report(box, box, (n, n)) for n in range(2, 100, 2)))
    assert (harness.get_snapshot().alerts_missing, harness.get_snapshot().alerts_lost) == (96, 4)
