"""Invalid messages, a failing disk, and the feed of updates."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.dashboard.fleet.inventory import format_inventory_csv
from detector.dashboard.live_updates import MAX_BUFFERED_UPDATES, UpdateFeed
from detector.dashboard.storage import database
from detector.protocol.messages import JournalSpan
from tests.support.dashboard import create_harness

EDGE_VALUES = st.one_of(
    st.sampled_from(
        ["0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00", 2**70, 2**53 - 1, -1, None, [], {}, [{}], "\ud800"]
    ),
    st.floats(),
    st.text(max_size=5),
)


def test_invalid_messages_are_counted_by_reason(harness):
    shout = harness.create_box().create_shout()
    for payload in (b"", b"\xff", b"[]", b"[" * 10_000, shout.encode_payload().replace("0.9", "NaN").encode()):
        harness.receive_raw(shout.topic, payload)
    harness.receive(shout, schema=2)
    harness.receive(shout, id="x" * 40_000)
    harness.receive(shout, carriage="3")
    assert not harness.find_events()
    assert harness.get_metric("messages_total") == 8
    for reason, expected in {"malformed": 6, "oversized": 1, "wrong_topic": 1, "too_many_carriages": 0}.items():
        assert harness.get_metric("messages_skipped_total", reason=reason) == expected


@settings(max_examples=25)
@given(st.data())
def test_edge_values_in_any_field_cause_no_error(data):
    with create_harness(camera_url="https://video.example/{time}") as harness:
        box = harness.create_box()
        for message in (box.create_shout(), box.create_status(), box.create_phase("cruise")):
            for key in message.payload:
                harness.receive(message, retain=data.draw(st.booleans()), **{key: data.draw(EDGE_VALUES)})
        harness.advance_time(6)
        problems = json.loads(msgspec.json.encode(harness.get_snapshot()))["problems"]
        assert problems["storage"] is None
        assert problems["internal"] is None
        assert len(harness.export_events()) == len(harness.find_events())
        assert format_inventory_csv(harness.find_inventory())


@pytest.fixture
def full_disk(harness):
    """A database at its size limit, with 190 notices and one alarm received."""
    box = harness.create_box()
    connection = harness.database.connection
    connection.execute(f"PRAGMA max_page_count = {connection.execute('PRAGMA page_count').fetchone()[0]}")
    harness.receive(*(box.create_shout(event, "end", "notice") for event in range(10, 200)))
    alarm = box.create_shout(state="end")
    harness.receive(box.create_status(), alarm, alarm)


def test_alarm_stays_visible_on_full_disk(harness, full_disk):
    for _ in range(3):
        harness.advance_time(6)
        assert "full" in harness.get_snapshot().problems.storage
        assert harness.get_card().stage == "new"
        assert harness.get_card().outbursts == 1


def test_verdict_is_published_on_full_disk(harness, full_disk):
    harness.close_incident()
    assert harness.pop_published()


def test_buffered_writes_are_stored_once_disk_has_space(harness, full_disk):
    harness.close_incident(note="guard sent")
    harness.advance_time(15)
    harness.database.connection.execute("PRAGMA max_page_count = 1000000")
    harness.advance_time(6)
    assert harness.get_snapshot().problems.storage is None
    assert [row["note"] for row in harness.export_events(kind="alarm")] == ["guard sent"]
    assert len(harness.export_events()) == 191


def test_full_write_buffer_defers_only_notices_to_replay(harness, monkeypatch):
    monkeypatch.setattr(database, "MAX_PENDING_WRITES", 1)
    box = harness.create_box()
    with harness.reject_writes():
        harness.receive(
            box.create_shout(1, number=1),
            box.create_shout(2, severity="notice", number=2),
            harness.create_box("T2").create_shout(),
        )
        harness.receive(box.create_status(journal=(JournalSpan(boot=box.message_factory.boot, first=1, last=2),)))
        harness.advance_time(6)
        assert len(harness.get_cards()) == 2
        assert harness.pop_published() == []
    harness.advance_time(6)
    harness.advance_time(1)
    assert [message.payload["ranges"] for message in harness.pop_published()] == [((2, 2),)]


def test_unstored_alarm_is_requested_again_after_crash(harness):
    box = harness.create_box()
    harness.receive(box.create_shout(1, "end", number=1))
    heartbeat = box.create_status(journal=(JournalSpan(boot=box.message_factory.boot, first=1, last=2),))
    with harness.reject_writes():
        harness.receive(box.create_shout(2, number=2), heartbeat)
    harness.restart(is_crash=True)
    harness.receive(heartbeat)
    harness.advance_time(3)
    assert [message.payload["ranges"] for message in harness.pop_published()] == [((2, 2),)]


def test_feed_returns_updates_after_position():
    feed = UpdateFeed()
    start = feed.position
    assert feed.read_after(start) == (start, [])
    feed.append("a")
    feed.append("b")
    assert list(map(bytes, feed.read_after(start)[1])) == [b'"a"', b'"b"']


def test_feed_notifies_waiting_reader_once():
    feed, calls = UpdateFeed(), []
    feed.read_after(feed.position, lambda: calls.append(1))
    feed.append("a")
    feed.append("b")
    assert calls == [1]


def test_feed_rejects_stale_positions():
    feed = UpdateFeed()
    start = feed.position
    for _ in range(MAX_BUFFERED_UPDATES + 1):
        feed.append("a")
    for position in (start, "", UpdateFeed().position, f"{feed.position}0"):
        assert feed.read_after(position) is None
