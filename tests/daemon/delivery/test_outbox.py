"""The outbox's order, capacity and file, also on a failing disk."""

import resource
import shutil
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.daemon.delivery import outbox_codec, outbox_store
from detector.daemon.delivery.outbox_codec import Delivered, Header, encode_records
from tests.support.alerts import make_alert
from tests.support.machine import wait_until
from tests.support.outbox import get_queued_events, get_queued_messages, open_outbox, reopen_outbox, write_outbox


def open_observed_outbox(directory, **options):
    """Return an outbox, and a list that grows by one for each alert that reaches the disk."""
    stored = []

    def record_milestone(milestone, alert, *_):
        if milestone == "stored":
            stored.append(alert)

    return open_outbox(directory, on_milestone=record_milestone, **options), stored


def deliver_next(outbox):
    (transmission,) = outbox.get_transmissions(0, 1)
    outbox.mark_delivered(transmission.key)


def get_event_numbers(outbox):
    return [event_number for event_number, _ in get_queued_events(outbox)]


def test_live_alerts_precede_late_backlog(tmp_path):
    outbox = open_outbox(tmp_path)
    for event_number, captured_at in enumerate((0, 1, 99, 100)):
        outbox.add_alert(make_alert(event_number), captured_at)
    assert get_queued_events(outbox, now=100) == [(2, False), (3, False), (0, True), (1, True)]


def test_restart_restores_only_unacknowledged_alerts(tmp_path):
    outbox, stored = open_observed_outbox(tmp_path)
    for event_number in range(3):
        outbox.add_alert(make_alert(event_number), 0)
    wait_until(lambda: len(stored) == 3)
    deliver_next(outbox)
    outbox.close(10)
    assert get_queued_events(reopen_outbox(tmp_path)) == [(1, True), (2, True)]


@pytest.mark.parametrize(
    ("stored_boot", "current_boot", "expected_s"), [("a", "a", 7200), ("a", "b", 7700), ("", "a", 0), ("a", "", 0)]
)
def test_unsynced_alert_has_minimum_age_after_restart(tmp_path, monkeypatch, stored_boot, current_boot, expected_s):
    monkeypatch.setattr(outbox_codec, "read_kernel_boot", lambda: stored_boot)
    outbox = open_outbox(tmp_path)
    outbox.add_alert(make_alert(1, clock_synced=False), 500)
    outbox.close(10)
    monkeypatch.setattr(outbox_codec, "read_kernel_boot", lambda: current_boot)
    (message,) = get_queued_messages(reopen_outbox(tmp_path), now=7700)
    assert message["payload"]["queued_s"] == expected_s


def test_only_late_unsynced_alert_has_minimum_age(tmp_path):
    outbox = open_outbox(tmp_path)
    for event_number, (captured_at, is_synced) in enumerate([(99, False), (10, True), (10, False)]):
        outbox.add_alert(make_alert(event_number, clock_synced=is_synced), captured_at)
    assert [message["payload"]["queued_s"] for message in get_queued_messages(outbox, now=100)] == [0, 0, 90]


def test_overflow_drops_notices_before_alarm_events(tmp_path):
    outbox = open_outbox(tmp_path, 4)
    alarm_event = [make_alert(0), make_alert(0, "update", "alarm")]
    for alert in (*alarm_event, make_alert(1), make_alert(2), make_alert(3), make_alert(4, severity="alarm")):
        outbox.add_alert(alert, 0)
    assert get_event_numbers(outbox) == [0, 0, 3, 4]
    assert outbox.lost_count == 2


def test_overflow_drops_oldest_alarms_from_disk(tmp_path):
    outbox = open_outbox(tmp_path, 4)
    for event_number in range(9):
        outbox.add_alert(make_alert(event_number, severity="alarm" if event_number % 4 != 3 else "notice"), 0)
    outbox.close(10)
    assert get_event_numbers(reopen_outbox(tmp_path)) == [4, 5, 6, 8]


def test_store_callback_excludes_concurrent_changes(tmp_path):
    """An alert that is added during the store thread's callback must wait for the outbox's lock."""
    was_blocked = []

    def add_concurrently(*_):
        if not was_blocked:
            thread = threading.Thread(target=outbox.add_alert, args=(make_alert(1), 0))
            thread.start()
            thread.join(0.1)
            was_blocked.append(thread.is_alive())

    outbox = open_outbox(tmp_path, on_milestone=add_concurrently)
    outbox.add_alert(make_alert(0), 0)
    assert wait_until(lambda: was_blocked) == [True]


def test_idle_outbox_writes_nothing(tmp_path):
    path = write_outbox(tmp_path, 1)
    modified_ns = path.stat().st_mtime_ns
    outbox = open_outbox(tmp_path)
    wait_until(lambda: len(outbox))
    time.sleep(0.3)
    assert path.stat().st_mtime_ns == modified_ns


def test_corrupt_file_is_copied_before_replacement(tmp_path):
    corrupt_bytes = b"corrupt" * 1000
    (tmp_path / "outbox.log").write_bytes(corrupt_bytes)
    write_outbox(tmp_path, 2)
    (copy_path,) = tmp_path.glob("outbox.corrupt-*")
    assert copy_path.read_bytes() == corrupt_bytes
    assert get_queued_events(reopen_outbox(tmp_path)) == [(0, True), (1, True)]


@settings(max_examples=30)
@given(st.floats(0, 1), st.sampled_from([bytes(100), b"\xff" * 100, b"\n" * 100, b"x"]))
def test_corruption_loses_only_affected_alerts(tmp_path_factory, offset_fraction, corrupt_bytes):
    directory = tmp_path_factory.mktemp("outbox")
    path = write_outbox(directory, 43)
    data = bytearray(path.read_bytes())
    offset = round(offset_fraction * (len(data) - len(corrupt_bytes)))
    is_unchanged = data[offset : offset + len(corrupt_bytes)] == corrupt_bytes
    data[offset : offset + len(corrupt_bytes)] = b"y" if is_unchanged else corrupt_bytes
    path.write_bytes(data)

    outbox = reopen_outbox(directory)
    missing_count = 43 - len(outbox)
    assert list(outbox.problems) == ["outbox_corrupt"]
    assert missing_count <= 2
    assert missing_count - 1 <= outbox.lost_count <= missing_count
    assert bool(outbox.lost_count) == bool(missing_count)

    repaired = reopen_outbox(directory)
    assert get_queued_events(repaired) == get_queued_events(outbox)
    assert repaired.problems == {}


def test_truncated_delivery_record_is_not_corruption(tmp_path):
    path = write_outbox(tmp_path, 2)
    line, _ = encode_records([Delivered("k" * 32)], 2)
    with path.open("ab") as file:
        file.write(line[:-5])
    assert reopen_outbox(tmp_path).problems == {}
    write_outbox(tmp_path, 1)
    outbox = reopen_outbox(tmp_path)
    assert len(outbox) == 3
    assert outbox.problems == {}


def test_read_only_disk_still_yields_stored_alerts(tmp_path, make_disk_read_only):
    write_outbox(tmp_path, 43)
    make_disk_read_only()
    assert len(get_queued_events(reopen_outbox(tmp_path))) == 43


def test_read_only_disk_is_reported(tmp_path, make_disk_read_only):
    write_outbox(tmp_path, 1)
    make_disk_read_only()
    assert "Read-only" in reopen_outbox(tmp_path).problems["outbox_unwritable"]


def test_compaction_bounds_file_size(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox_store, "COMPACTION_SLACK_LINES", 20)
    outbox, stored = open_observed_outbox(tmp_path, journal_capacity=5)
    for event_number in range(60):
        outbox.add_alert(make_alert(event_number), 0)
        wait_until(lambda: stored).clear()
        deliver_next(outbox)
    outbox.close(10)
    assert len((tmp_path / "outbox.log").read_bytes().splitlines()) < 60
    assert len(reopen_outbox(tmp_path)) == 0


def test_deleted_state_directory_is_recreated(tmp_path):
    outbox, stored = open_observed_outbox(tmp_path)
    outbox.add_alert(make_alert(0), 0)
    wait_until(lambda: stored)
    shutil.rmtree(tmp_path)
    outbox.add_alert(make_alert(1), 0)
    outbox.close(10)
    assert get_queued_events(reopen_outbox(tmp_path)) == [(0, True), (1, True)]


def test_full_disk_is_reported_until_write_succeeds(tmp_path):
    outbox, stored = open_observed_outbox(tmp_path)
    outbox.add_alert(make_alert(0), 0)
    wait_until(lambda: stored)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, hard_limit))
    try:
        outbox.add_alert(make_alert(1), 0)
        assert list(wait_until(lambda: outbox.problems)) == ["outbox_unwritable"]
        assert len(get_queued_events(outbox)) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    wait_until(lambda: not outbox.problems)
    outbox.close(10)
    assert get_queued_events(outbox) == [(0, False), (1, False)]
    assert get_queued_events(reopen_outbox(tmp_path)) == [(0, True), (1, True)]


def test_second_daemon_cannot_load_locked_outbox(tmp_path):
    write_outbox(tmp_path, 1)
    first_outbox = open_outbox(tmp_path)
    wait_until(lambda: len(first_outbox))
    second_outbox = reopen_outbox(tmp_path)
    assert len(second_outbox) == 0
    assert "locked" in second_outbox.problems["outbox_unwritable"]


def test_later_format_is_not_modified(tmp_path):
    header, _ = encode_records([Header(99)], 0)
    path = tmp_path / "outbox.log"
    path.write_bytes(header + b"unknown record\n")
    assert "later release" in reopen_outbox(tmp_path).problems["outbox_unwritable"]
    assert path.read_bytes() == header + b"unknown record\n"
