"""Two trains, the shore and the dashboard over TLS, each from a copy of the directory that `provision` wrote."""

import csv
import re
import shutil
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import soundfile

from tests.support import audio
from tests.support.broker import Mosquitto, TcpProxy
from tests.support.browser import DashboardProcess
from tests.support.machine import CLI_PATH, allocate_port, wait_until
from tests.support.network import BRIDGE_FILE_NAMES, create_tls_subscriber, is_client_accepted, list_tls_files

pytestmark = pytest.mark.slow

FLEET_FILE = """
format: 1
shore: {{host: [127.0.0.2, 127.0.0.1], listen: 127.0.0.1, port: {shore}}}  # the first is the radio link
dashboard: {{broker: "mqtts://127.0.0.1:{shore}"}}
mosquitto: {{config_dir: ., data_dir: .}}
defaults: {{state_dir: state, metrics: off, detection: {{alarm_evidence_s: 0.05, hold_s: 0.5}}}}
trains:
  - {{name: T1, broker_host: 127.0.0.1, broker_listen: 127.0.0.1, broker_port: {T1}, carriages: [1, 2]}}
  - {{name: T2, broker_host: [localhost, 127.0.0.1], broker_listen: 127.0.0.1, broker_port: {T2}, carriages: [1]}}
"""


class InstalledFleet(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.output_directory = directory / "output"
        self.ports = {name: allocate_port() for name in ("shore", "T1", "T2")}
        self.brokers = {}
        self.boxes = []
        (directory / "fleet.yaml").write_text(FLEET_FILE.format(**self.ports))

    def run_provision(self, *flags):
        command = [CLI_PATH, "provision", "fleet.yaml", "--output", self.output_directory, *flags]
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True)

    def install_files(self, machine):
        return shutil.copytree(self.output_directory / machine, self.directory / machine, dirs_exist_ok=True)

    def restart_broker(self, name, loses_data=False):
        if name in self.brokers:
            self.brokers[name].kill()
        directory = self.install_files(name if name == "shore" else f"trains/{name}/broker")
        if loses_data:
            (directory / "mosquitto.db").unlink(missing_ok=True)
        config = (directory / "mosquitto.conf").read_text()
        self.brokers[name] = self.enter_context(Mosquitto(directory, config, self.ports[name]))

    def start_dashboard(self):
        directory = self.install_files("dashboard")
        broker_url = f"mqtts://127.0.0.1:{self.ports['shore']}"
        self.dashboard = self.enter_context(
            DashboardProcess(directory, broker_url, "--config", directory / "dashboard.yaml")
        )

    def start_box(self, name, samples):
        directory = self.install_files(f"trains/{name}")
        soundfile.write(directory / "input.wav", samples, 16_000)
        command = [CLI_PATH, "run", "--config", directory / "config.yaml", "--input", directory / "input.wav"]
        with (directory / "box.log").open("a") as log:
            process = self.enter_context(subprocess.Popen(command, stderr=log))
        self.callback(process.kill)
        self.boxes.append(process)
        return process

    def create_subscriber(self, client):
        tls_files = list_tls_files(self.install_files(f"clients/{client}"))
        return create_tls_subscriber(self.ports[client.partition("/")[0]], tls_files)

    def get_raised_alarm_ids(self, box):
        return sorted(set(re.findall(r"shout (\S+): alarm", (self.directory / f"trains/{box}/box.log").read_text())))

    def get_displayed_alarm_ids(self, train):
        rows = csv.DictReader(self.dashboard.get_text("/api/events.csv").splitlines())
        return sorted(row["id"] for row in rows if (row["severity"], row["train"]) == ("alarm", train))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The running fleet. In a tunnel, the broker of T1 lost two alarms, and their box has since restarted."""
    with InstalledFleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.run_provision()
        fleet.radio_link = fleet.enter_context(TcpProxy(fleet.ports["shore"], ("127.0.0.2", fleet.ports["shore"])))
        fleet.radio_link.rejects_connections = True
        for name in fleet.ports:
            fleet.restart_broker(name)
        box = fleet.start_box("T1/1", audio.mix_at_times(audio.make_ride(5), audio.make_scream(), 0.5, 3))
        fleet.start_dashboard()
        assert box.wait(60) == 0  # so the broker has acknowledged everything
        fleet.restart_broker("T1", loses_data=True)
        fleet.radio_link.rejects_connections = False
        assert (len(fleet.get_raised_alarm_ids("T1/1")), fleet.get_displayed_alarm_ids("T1")) == (2, [])
        fleet.start_box("T1/1", audio.make_ride(60))
        yield fleet


def wait_for_replay(fleet):
    wait_until(lambda: fleet.get_displayed_alarm_ids("T1") == fleet.get_raised_alarm_ids("T1/1"))


def test_dashboard_expects_every_carriage(fleet):
    assert fleet.dashboard.get_metric("carriage_health") == 3


def test_restarted_box_replays_alarms_lost_by_train_broker(fleet):
    wait_for_replay(fleet)
    assert fleet.dashboard.get_metric("alerts_lost_total") == 0


@pytest.fixture(scope="module")
def train_messages(fleet):
    """What the train receives about an incident that is taken, and then given two verdicts during a tunnel."""
    wait_for_replay(fleet)
    dashboard = fleet.dashboard
    with fleet.create_subscriber("T1/security") as train, fleet.create_subscriber("shore/standby") as shore:
        wait_until(lambda: {event["state"] for event in dashboard.get("/api/incidents/1")["events"]} == {"end"})
        dashboard.post("api/incidents/1/take", revision=dashboard.get("/api/incidents/1")["revision"])
        taken = train.wait_for_message("incident", stage="taken")
        fleet.radio_link.rejects_connections = True
        wait_until(lambda: shore.get_payloads("T1/bridge")[-1] == 0)
        train.received.clear()
        for verdict in ("false", "real"):
            dashboard.close_incidents([1], verdict)
            shore.wait_for_message("incident", verdict=verdict)
        fleet.radio_link.rejects_connections = False
        train.wait_for_message("incident", verdict="real")
        train.wait_for_message("acknowledgement", verdict="real")
        after_tunnel = [message for message in train.received if message.topic.endswith("/incident")]
        return SimpleNamespace(taken=taken, after_tunnel=after_tunnel)


def test_train_learns_that_alarm_is_taken(fleet, train_messages):
    expected = {"id": 1, "train": "T1", "carriage": "1", "url": f"{fleet.dashboard.url}#incident?number=1"}
    assert expected.items() <= train_messages.taken.items()


def test_train_gets_only_current_state_after_tunnel(train_messages):
    assert [(message.topic, message.retain) for message in train_messages.after_tunnel] == [
        ("metro/T1/1/incident", True)
    ]


def test_dashboard_restores_state_lost_by_shore_broker(fleet, train_messages):
    fleet.restart_broker("shore", loses_data=True)
    with fleet.create_subscriber("shore/standby") as shore:
        assert shore.wait_for_message("T1/1/incident")["verdict"] == "real"
    assert fleet.dashboard.get_metric("messages_skipped_total") == 0


def test_real_scream_opens_incident_on_its_train(fleet):
    ride = audio.load_real_clips("ride", "webrides")[0][: 10 * 16_000] * 0.1
    samples = audio.mix_at_times(ride, audio.load_real_clips("scream", "webscreams")[1], 1, snr_db=10)
    wait_for_replay(fleet)
    with fleet.create_subscriber("T2/security") as train:
        fleet.start_box("T2/1", samples)
        assert train.wait_for_message("metro/T2/1/incident")["stage"] == "new"
    assert wait_until(lambda: fleet.get_displayed_alarm_ids("T2"))


@pytest.fixture(scope="module")
def stolen_directory(fleet):
    """A copy of the trains' files from before T1/2 and T2 were revoked and replaced."""
    for box in fleet.boxes:  # a running box would evict the test's connection
        box.kill()
    directory = shutil.copytree(fleet.output_directory / "trains", fleet.directory / "stolen")
    fleet.run_provision("--revoke", "T1/2", "--revoke", "T2")
    fleet.run_provision("--renew", "T1/2", "--renew", "T2")
    fleet.radio_link.rejects_connections = True  # and so would a bridge
    for name in fleet.brokers:
        fleet.restart_broker(name)
    return directory


@pytest.mark.parametrize(("name", "is_revoked"), [("T1/1", False), ("T1/2", True), ("T2/1", True)])
def test_train_broker_refuses_only_revoked_box(fleet, stolen_directory, name, is_revoked):
    broker, files = fleet.brokers[name[:2]], list_tls_files(fleet.output_directory / "trains" / name)
    stolen_files = list_tls_files(stolen_directory / name) | {"ca_file": files["ca_file"]}
    assert (is_client_accepted(broker, stolen_files), is_client_accepted(broker, files)) == (not is_revoked, True)


@pytest.mark.parametrize(("name", "is_revoked"), [("T1", False), ("T2", True)])
def test_shore_refuses_only_revoked_train(fleet, stolen_directory, name, is_revoked):
    directories = (stolen_directory / name, fleet.output_directory / "trains" / name)
    results = [
        is_client_accepted(fleet.brokers["shore"], list_tls_files(path, BRIDGE_FILE_NAMES)) for path in directories
    ]
    assert results == [not is_revoked, True]
