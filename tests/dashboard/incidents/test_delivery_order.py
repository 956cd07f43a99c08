"""Delays, duplicates and the order of delivery do not change an incident's content."""

import random

import msgspec
import pytest

from detector.dashboard.errors import ConflictError
from detector.dashboard.history.search import SearchFilter
from detector.dashboard.incidents.log_entries import Noted
from detector.dashboard.incidents.public_view import build_public_incident
from detector.dashboard.incidents.repository import build_incident_row
from detector.protocol.field_types import format_timestamp
from tests.support.browser import FakeBox
from tests.support.dashboard import FakeClock, create_harness
from tests.support.incidents import assert_card, create_acknowledgement, get_record

DELIVERY_S = 1_800_000_000
BOOKKEEPING_KEYS = ("number", "revision", "decided_revision", "alert_count", "waiting_since_s")


def create_event_messages(rng, box, event_number, onset_s, duration_s, is_synced):
    """Return the messages of one event. It may stay a notice, and its end may never be sent."""
    messages = []
    ages_s = [1, *rng.sample(range(2, duration_s), 2), duration_s]
    ages_s.sort()
    alarm_index = rng.choice([0, 1, 2, 9])
    for index, state in enumerate(["start", "update", "update", "end"][: rng.choice([3, 4, 4])]):
        box.now_s = lambda age_s=ages_s[index]: onset_s + age_s
        fields = {
            "clock_synced": is_synced,
            "confidence": rng.random(),
            "sound": rng.choice(["shout", "scream"]),
            "scores": (rng.random(),),
            "environment": rng.choice(["cruise", "arrival"]),
            "microphone": rng.choice(["front", "rear"]),
            "level_dbfs": -rng.randrange(40),
        }
        severity = "alarm" if index >= alarm_index else "notice"
        messages.append(box.create_shout(event_number, state, severity, ages_s[index], **fields))
    return messages


def create_acknowledgements(rng, shout, sent_s):
    """Return up to two successive verdicts of the train on the event of `shout`."""
    verdicts = rng.sample(["real", "false", "withdrawn"], rng.choice([0, 0, 1, 2]))
    note = rng.choice(["", "a game"])
    return [
        create_acknowledgement(shout, note=note, verdict=verdict, time=format_timestamp(sent_s + index))
        for index, verdict in enumerate(verdicts)
    ]


def create_message_sequence(rng, is_synced):
    """Return the last few minutes of three carriages, with gaps on both sides of the limit for one incident."""
    messages = []
    for carriage in "123":
        box, periods, end_s = FakeBox("T1", carriage), [], DELIVERY_S - rng.randrange(30)
        box.now_s = lambda: DELIVERY_S
        messages.append(box.create_status(clock_synced=is_synced))
        for _ in range(4):
            duration_s = rng.randrange(4, 20)
            periods.insert(0, (end_s - duration_s, duration_s))
            end_s -= duration_s + rng.choice([5, 12, 25, 40])
        for event_number, (onset_s, duration_s) in enumerate(periods):
            shouts = create_event_messages(rng, box, event_number, onset_s, duration_s, is_synced)
            messages += shouts + create_acknowledgements(rng, shouts[0], onset_s + rng.choice([1, duration_s]))
    return messages


def describe_incidents(messages):
    """Deliver `messages`, and return each incident's record, with numbers replaced by the id of the first event."""
    with create_harness(clock=FakeClock(DELIVERY_S)) as harness:
        harness.receive(*messages)
        assert harness.database.errors.error_counts == {}
        rows = harness.history.find_incidents(SearchFilter())
        records = [msgspec.to_builtins(get_record(harness, row.number)) for row in rows]
        names = {event.incident: event.id for event in harness.find_events() if event.incident}
        visible = {names[card.number] for card in harness.get_cards()}
    by_name = {names[record["number"]]: record for record in records}
    for name, record in by_name.items():
        record.update(dict.fromkeys(BOOKKEEPING_KEYS), is_visible=name in visible)
        record["related"] = sorted(map(names.get, record["related"]))
        for event in record["events"]:
            event.update(number=None, incident=names.get(event["incident"]))
    return by_name


@pytest.mark.parametrize("is_synced", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_any_delivery_order_gives_same_records(seed, is_synced):
    rng = random.Random(seed)
    messages = create_message_sequence(rng, is_synced)
    expected = describe_incidents(messages)
    assert expected
    for _ in range(3):
        shuffled = messages + rng.choices(messages, k=15)
        rng.shuffle(shuffled)
        assert describe_incidents(shuffled) == expected


def test_record_lists_neighbour_that_overtook_backlog(harness, box):
    notice, first, second = (
        box.create_shout(index, "end", severity, ago_s=ago_s)
        for index, (severity, ago_s) in enumerate([("notice", 120), ("alarm", 100), ("alarm", 75)])
    )
    harness.receive(harness.create_box(carriage="3").create_shout(state="end", ago_s=55), notice, second, first)
    record = get_record(harness, 2)
    assert record.neighbours == ["3"]
    assert [event.carriage for event in record.events] == ["2", "2", "2", "3"]


def test_only_simultaneous_alarms_are_related(harness, alarm):
    harness.receive(harness.create_box(carriage="3").create_shout(state="end"))
    harness.advance_time(10)
    harness.receive(harness.create_box(carriage="4").create_shout(state="end"))
    assert {card.number: card.related for card in harness.get_cards()} == {1: [2], 2: [1], 3: []}


def test_alarm_in_another_carriage_pause_is_unrelated(harness, box):
    harness.receive(*(box.create_shout(index, "end", ago_s=20 - 20 * index) for index in range(2)))
    harness.receive(harness.create_box(carriage="3").create_shout(state="end", ago_s=10))
    assert [card.related for card in harness.get_cards()] == [[], []]


@pytest.fixture
def bridging_alarm(harness, box):
    """An undelivered alarm between those of incidents 1 and 2."""
    first, second, third = (box.create_shout(index, "end", ago_s=50 - 25 * index) for index in range(3))
    harness.receive(first, third)
    return second


def test_merge_keeps_incident_that_operator_took(harness, bridging_alarm):
    harness.take_incident(2)
    harness.receive(bridging_alarm)
    harness.restart()
    assert_card(harness, number=2, outbursts=3, taken_by="Ana", is_waiting=True)


def test_incidents_with_verdicts_are_not_merged(harness, bridging_alarm):
    harness.close_incident(1)
    harness.close_incident(2, "false")
    harness.receive(bridging_alarm)
    assert [(card.number, card.verdict) for card in harness.get_cards()] == [(2, None), (1, "real")]


def test_decision_on_merged_incident_is_rejected(harness, bridging_alarm):
    harness.receive(bridging_alarm)
    with pytest.raises(ConflictError, match="part of incident 1"):
        harness.close_incident(2, revision=1)


def test_note_on_merged_incident_reaches_its_target(harness, bridging_alarm):
    harness.receive(bridging_alarm)
    incident = harness.services.incidents.add_note(2, Noted(at_s=0, author="Ana", text="guard sent"))
    assert (incident.number, build_incident_row(incident).notes) == (1, "Ana: guard sent")


def test_number_of_merged_incident_is_not_reused(harness, bridging_alarm):
    harness.receive(bridging_alarm)
    harness.restart()
    harness.receive(harness.create_box("T9").create_shout())
    assert sorted(card.number for card in harness.get_cards()) == [1, 3]


@pytest.mark.parametrize("is_synced", [True, False])
def test_alarm_delayed_by_bridge_is_late(harness, box, is_synced):
    harness.receive(box.create_status(), box.create_shout(severity="notice", clock_synced=is_synced))
    update = box.create_shout(state="update", duration_s=3, clock_synced=is_synced)
    heartbeat = box.create_status()  # an older bridge queues heartbeats too
    harness.advance_time(85)
    harness.receive(heartbeat, update)
    assert_card(harness, stage="new", late=True, shouting="unknown")


@pytest.fixture
def unsynced_backlog(harness, box):
    shouts = (
        box.create_shout(index, "end", ago_s=age_s, clock_synced=False)
        for index, age_s in enumerate((9000, 8990, 5000))
    )
    harness.receive(*shouts, late=True)


def test_unsynced_events_use_arrival_time(harness, unsynced_backlog):
    assert [card.at_s for card in harness.get_cards()] == [harness.clock.get_unix_s() - 1] * 2
    for row in harness.export_events():
        assert row["filed_by_arrival"] == "1"
        assert row["box_time"] < row["time"]


def test_unsynced_backlog_is_grouped_by_box_time(harness, unsynced_backlog):
    assert [card.outbursts for card in harness.get_cards()] == [2, 1]


@pytest.fixture
def slow_box(harness, box):
    """A box whose unsynchronised clock is a year behind."""
    box.now_s = lambda: harness.clock.true_time_s - 3e7
    return box


def list_ages(harness):
    return sorted((harness.clock.get_unix_s() - card.at_s, card.late) for card in harness.get_cards())


@pytest.mark.parametrize("heartbeat", ["earlier", "before restart", "queued", "afterwards", "synchronised"])
def test_clock_offset_dates_delayed_alarms(harness, slow_box, heartbeat):
    if heartbeat != "afterwards":
        harness.receive(slow_box.create_status())
    backlog = []
    for event_number, delay_s in enumerate([53, 100]):
        backlog += [slow_box.create_status()] * (heartbeat == "queued")
        backlog.append(slow_box.create_shout(event_number, "end", clock_synced=False))
        harness.advance_time(delay_s)
    if heartbeat == "before restart":
        harness.restart()
    if heartbeat == "synchronised":
        harness.receive(slow_box.create_status(ago_s=-3e7, clock_synced=True))
    harness.receive(*backlog, *[slow_box.create_status()] * (heartbeat == "afterwards"))
    assert list_ages(harness) == [(101, True), (154, True)]


def is_undated(harness):
    return build_public_incident(harness.services.incident_reader.get_incident(1), "").undated


@pytest.mark.parametrize("queued_s", [0, 7200])
def test_alarm_from_unheard_boot_gets_latest_possible_time(harness, slow_box, queued_s):
    status = harness.create_box().create_status()
    harness.receive(status, slow_box.create_shout(1, "end", clock_synced=False, late=True, queued_s=queued_s), status)
    harness.restart()
    assert list_ages(harness) == [(queued_s + 1, True)]
    assert is_undated(harness)
    assert_card(harness, stage="new", is_waiting=True)


def test_extreme_queue_time_hides_no_alarm(harness, slow_box):
    harness.receive(slow_box.create_shout(1, "end", clock_synced=False, late=True, queued_s=1e300))
    harness.advance_time(3600)
    assert_card(harness, stage="new", is_escalated=True)


@pytest.mark.parametrize("delay_s", [0, 100])
def test_heartbeat_dates_undated_alarm(harness, slow_box, delay_s):
    harness.receive(slow_box.create_shout(1, "end", ago_s=delay_s, clock_synced=False))
    assert is_undated(harness)
    harness.receive(slow_box.create_status())
    assert not is_undated(harness)


@pytest.mark.parametrize("is_listed", [True, False])
def test_undated_alarm_is_late_once_its_boot_has_ended(harness, slow_box, is_listed):
    journal = [{"boot": slow_box.message_factory.boot, "first": 1, "last": 0}] * is_listed
    harness.receive(slow_box.create_shout(1, "end", clock_synced=False))
    harness.receive(harness.create_box().create_status(journal=journal, clock_synced=True))
    assert_card(harness, late=is_listed, is_waiting=True)


def test_undated_late_alarm_shares_no_card(harness, slow_box):
    harness.receive(slow_box.create_shout(1, "end", clock_synced=False, late=True))
    harness.receive(harness.create_box(carriage="3").create_shout())
    assert [(card.related, card.neighbours) for card in harness.get_cards()] == [([], [])] * 2


def test_clock_offset_follows_backward_step(harness, slow_box):
    for step_s in (0, 0, 3600, 3600):
        harness.receive(slow_box.create_status(ago_s=step_s))
        harness.advance_time(10)
    harness.receive(slow_box.create_shout(ago_s=3600, clock_synced=False))
    assert list_ages(harness) == [(1, False)]
