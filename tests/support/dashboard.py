"""The dashboard's services without a broker, a browser or threads, on a fake clock."""

import csv
import io
import json
import tempfile
import time
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import SimpleNamespace

from detector.dashboard.clock import Clock
from detector.dashboard.history.export import export_events
from detector.dashboard.history.search import SearchFilter
from detector.dashboard.incidents.log_entries import Closed, Taken, Undone
from detector.dashboard.migrations import open_database
from detector.dashboard.service import DashboardServices
from detector.settings.broker import MqttSettings
from detector.settings.dashboard import DashboardSettings
from detector.settings.loader import Settings
from tests.support.browser import FakeBox


class FakeClock(Clock):
    """`offset_s` is the error of the wall clock, and does not affect monotonic time."""

    def __init__(self, start_s=None):
        self.true_time_s = start_s or round(time.time())
        self.offset_s = 0

    def get_unix_s(self):
        return self.true_time_s + self.offset_s

    def get_monotonic_s(self):
        return self.true_time_s - 1e9


class DashboardHarness(AbstractContextManager):
    def __init__(self, state_directory, clock=None, mqtt=None, channels=(), **options):
        self.channels = channels
        self.broker_problem = None
        self.state_directory = state_directory
        self.clock = clock or FakeClock()
        self._settings = Settings(mqtt=mqtt or MqttSettings(), dashboard=DashboardSettings(**options))
        self._start_services()

    def _start_services(self):
        self.database = open_database(self.state_directory)
        self.database.connection.execute("PRAGMA synchronous = OFF")
        self.services = DashboardServices(
            self.database, self._settings, self.clock, lambda: self.broker_problem, self.channels
        )
        self.history = self.services.history
        self.fleet = self.services.fleet
        self.services.tasks.update_state()

    def restart(self, downtime_s=0, *, is_crash=False):
        if not is_crash:
            self.services.tasks.save_history()
        self.database.close()
        self.clock.true_time_s += downtime_s
        self._start_services()

    def __exit__(self, *_):
        self.database.close()

    def create_box(self, train="T1", carriage="2", **options):
        box = FakeBox(train, carriage, **options)
        box.now_s = lambda: self.clock.true_time_s
        return box

    def advance_time(self, duration_s):
        self.clock.true_time_s += duration_s
        self.services.tasks.update_state()
        self.services.tasks.update_history()

    def receive(self, *messages, retain=False, **overrides):
        for message in messages:
            self.receive_raw(message.topic, json.dumps(message.payload | overrides).encode(), retain)

    def receive_raw(self, topic, payload, retain=False):
        if self.services.router.handle_messages([SimpleNamespace(topic=topic, payload=payload, retain=retain)]):
            self.database.try_flush()

    def get_snapshot(self):
        self.services.tasks.update_state()
        return self.services.live.get_snapshot()[1]

    def get_cards(self):
        return self.get_snapshot().incidents

    def get_card(self):
        """Return the only visible incident."""
        (card,) = self.get_cards()
        return card

    def get_health(self):
        return [carriage.health for carriage in self.get_snapshot().carriages]

    def get_metric(self, name, **labels):
        samples = (sample for metric in self.services.metrics.collect() for sample in metric.samples)
        return next(item.value for item in samples if item.name == f"shout_fleet_{name}" and item.labels == labels)

    def find_events(self, **filters):
        return self.history.find_events(SearchFilter(**filters))

    def find_inventory(self, query=""):
        return self.services.inventory.find_rows(query, {})

    def export_events(self, zone=None, **filters):
        text = "".join(export_events(self.history, SearchFilter(**filters), zone))
        return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))

    def apply_decision(self, incident_id, decision_type, author="Ana", revision=None, **fields):
        """`revision` defaults to the incident's current one."""
        if revision is None:
            revision = self.services.incidents._get_incident(incident_id).revision
        decision = decision_type(at_s=self.clock.get_unix_s(), author=author, **fields)
        return self.services.incidents.apply_decision(incident_id, decision, revision)

    def take_incident(self, incident_id=1, **options):
        return self.apply_decision(incident_id, Taken, **options)

    def close_incident(self, incident_id=1, verdict="real", **options):
        return self.apply_decision(incident_id, Closed, verdict=verdict, **options)

    def undo_decision(self, incident_id=1, **options):
        return self.apply_decision(incident_id, Undone, **options)

    def pop_published(self, rejection=None):
        """Return the messages that are due, and acknowledge or reject each as a broker would."""
        publications = self.services.publish_queue.list_due(10_000, ())
        for publication in publications:
            self.services.publish_queue.handle_puback(publication, rejection)
        return [publication.message for publication in publications]

    @contextmanager
    def reject_writes(self):
        self.database.connection.execute("PRAGMA query_only = ON")
        yield
        self.database.connection.execute("PRAGMA query_only = OFF")


@contextmanager
def create_harness(**options):
    with tempfile.TemporaryDirectory() as directory, DashboardHarness(Path(directory), **options) as harness:
        yield harness
