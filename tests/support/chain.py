"""An alarm's complete path: box, train's broker, bridge, radio link, shore's broker and dashboard."""

import csv
import json
import re

from tests.support.broker import TcpProxy
from tests.support.browser import DashboardProcess
from tests.support.daemon import Daemon
from tests.support.network import BrokerNetwork

ALARM_PER_SCREAM = {"SHOUT_DETECTOR_DETECTION_ALARM_EVIDENCE_S": "0.05", "SHOUT_DETECTOR_DETECTION_HOLD_S": "0.5"}


class DeliveryChain:
    def __init__(self, enter_context, directory):
        self._enter_context = enter_context
        self.directory = directory
        self.network = BrokerNetwork(directory)
        self.shore_broker = enter_context(self.network.create_shore_broker())
        self.radio_link = enter_context(TcpProxy(self.shore_broker.port))
        self.train_broker = enter_context(self.network.create_train_broker(shore_port=self.radio_link.port))
        config_path = directory / "dashboard.yaml"
        config_path.write_text(json.dumps({"mqtt": self.network.get_tls_files("control-room")}, default=str))
        self.dashboard = enter_context(DashboardProcess(directory, self.shore_broker.url, "--config", config_path))
        self.boxes = []  # one for each boot

    def start_box(self, *arguments, **options):
        environment = self.network.get_tls_environment("T1/2") | ALARM_PER_SCREAM
        box = Daemon(self.directory, "--broker", self.train_broker.url, *arguments, environment=environment, **options)
        self.boxes.append(self._enter_context(box))
        return box

    def kill_box(self):
        self.boxes[-1].process.kill()
        self.boxes[-1].process.wait()

    def get_raised_alarm_ids(self):
        """Return the event ids that the boxes logged as alarms."""
        return {event_id for box in self.boxes for event_id in re.findall(r"shout (\S+): alarm", box.log)}

    def get_displayed_alarm_ids(self):
        rows = csv.DictReader(self.dashboard.get_text("/api/events.csv").splitlines())
        return [row["id"] for row in rows if row["severity"] == "alarm"]
