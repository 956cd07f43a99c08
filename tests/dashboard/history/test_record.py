"""The printable record of an incident."""

import random

import pytest

from detector.dashboard.clock import DAY_S
from detector.dashboard.incidents.serializers import build_details
from tests.support.dashboard import create_harness


def read_record(harness, carriage="2"):
    (incident_id,) = {event.incident for event in harness.find_events(train="T1", carriage=carriage, kind="alarm")}
    return build_details(incident_id, harness.history.read_log(incident_id), None)


def create_backlog(harness):
    """Return the messages of an incident in carriage 2 that lasts from 300 s to 200 s ago, and of its surroundings."""
    box = harness.create_box()
    return [
        box.create_shout(1, "end", "notice", ago_s=400),
        box.create_shout(2, "end", "notice", ago_s=320),
        box.create_shout(3, "start", ago_s=299),
        box.create_shout(3, "end", ago_s=200, duration_s=100),
        harness.create_box(carriage="1").create_shout(1, "end", "notice", ago_s=190),
        harness.create_box(carriage="3").create_shout(1, "end", ago_s=220),
        harness.create_box(carriage="4").create_shout(1, "end", ago_s=100),
        harness.create_box(carriage="5").create_shout(1, "end", ago_s=250, test=True),
        harness.create_box("T2").create_shout(1, "end", ago_s=250),
    ]


@pytest.mark.parametrize("seed", range(8))
def test_recorded_events_are_independent_of_delivery_order(seed):
    generator = random.Random(seed)
    with create_harness() as harness:
        messages = create_backlog(harness)
        messages += generator.choices(messages, k=4)
        generator.shuffle(messages)
        harness.receive(*messages)
        record = read_record(harness)
    assert [(event.carriage, event.severity, event.duration_s) for event in record.events] == [
        ("2", "notice", 1),
        ("2", "alarm", 100),
        ("3", "alarm", 1),
        ("1", "notice", 1),
    ]
    assert record.neighbours == ["1", "3"]


def test_record_retains_expired_notices(harness):
    harness.receive(harness.create_box(carriage="3").create_shout(1, "end", "notice"))
    harness.receive(harness.create_box().create_status(), harness.create_box().create_shout(1, "end"))
    harness.advance_time(91 * DAY_S)
    assert not harness.find_events(kind="notice")
    assert read_record(harness).neighbours == ["3"]
