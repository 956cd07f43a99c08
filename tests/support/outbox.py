"""Opens, fills and reads outboxes without a broker."""

import json

from detector.daemon.delivery.outbox import Outbox
from detector.error_boundary import ErrorBoundary
from tests.support.alerts import get_event_number, make_alert

LARGE_CAPACITY = 10_000


def open_outbox(directory, capacity=LARGE_CAPACITY, errors=None, **options):
    return Outbox(directory, capacity, errors=errors or ErrorBoundary(), **options)


def reopen_outbox(directory, **options):
    """Return an outbox that has loaded `directory` and released it again."""
    outbox = open_outbox(directory, **options)
    outbox.close(10)
    return outbox


def write_outbox(directory, alert_count):
    """Store `alert_count` pending alerts, and return the file's path."""
    outbox = open_outbox(directory)
    for event_number in range(alert_count):
        outbox.add_alert(make_alert(event_number), 0)
    outbox.close(10)
    return directory / "outbox.log"


def get_queued_messages(outbox, now=0):
    transmissions = outbox.get_transmissions(now, LARGE_CAPACITY)
    return [{"topic": item.topic, "payload": json.loads(item.payload)} for item in transmissions]


def get_queued_events(outbox, now=0):
    """Return the event number and the `late` flag of each queued message."""
    payloads = (message["payload"] for message in get_queued_messages(outbox, now))
    return [(get_event_number(payload["id"]), payload["late"]) for payload in payloads]
