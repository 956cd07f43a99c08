"""Steps and assertions for the tests of incidents, on a DashboardHarness."""

from detector.dashboard.incidents.log_entries import Shelved
from detector.dashboard.incidents.serializers import build_details
from detector.protocol.codec import Message


def continue_shout(harness, box, from_s, to_s):
    """Extend event 1 of `box` in real time, with an update every 2 s."""
    for duration_s in range(from_s + 2, to_s + 1, 2):
        harness.advance_time(2)
        harness.receive(box.create_shout(1, "update", duration_s=duration_s))


def create_acknowledgement(shout, **fields):
    payload = {"type": "acknowledgement", "id": shout.payload["id"]} | fields
    return Message(shout.topic.replace("/shout", "/acknowledgement"), payload)


def receive_acknowledgement(harness, shout, **fields):
    harness.receive(create_acknowledgement(shout, **fields))


def shelve_incident(harness, duration_s):
    return harness.apply_decision(1, Shelved, until_s=harness.clock.get_unix_s() + duration_s)


def get_record(harness, incident_id=1):
    harness.database.flush()
    return build_details(incident_id, harness.history.read_log(incident_id), None)


def assert_card(harness, **expected):
    card = harness.get_card()
    assert {name: getattr(card, name) for name in expected} == expected
