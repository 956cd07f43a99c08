"""Two real daemons with synchronised clocks hear one scream, while the link of one of them is cut."""

import itertools
import subprocess
import sys
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests.support import audio
from tests.support.broker import TcpProxy
from tests.support.browser import DashboardProcess
from tests.support.daemon import Daemon, Scenario
from tests.support.machine import wait_until

pytestmark = pytest.mark.slow

BLOCK_DURATION_S = 0.1
BLOCK_SAMPLES = 1600
# The daemons share this machine's clock, whether or not its kernel reports it as synchronised.
SYNCHRONISED_DAEMON = """import sys
from detector.cli import main
from detector.daemon.monitoring import linux
linux.is_clock_synced = lambda: True
sys.exit(main())"""
RULE = {"SHOUT_DETECTOR_DETECTION_ALARM_EVIDENCE_S": "0.1", "SHOUT_DETECTOR_DETECTION_HOLD_S": "0.5"}


def start_daemon(scenario, carriage, broker_url):
    (directory := scenario.directory / carriage).mkdir()
    arguments = ("--input", "-", "--carriage", carriage, "--broker", broker_url)
    command = (sys.executable, "-c", SYNCHRONISED_DAEMON)
    daemon = Daemon(directory, *arguments, environment=RULE, command=command, stdin=subprocess.PIPE)
    scenario.callback(close_input, daemon)
    return scenario.enter_context(daemon)


def close_input(daemon):
    with suppress(BrokenPipeError):
        daemon.process.stdin.close()


def stream_audio(gain_by_daemon, first_blocks):
    """Feed each daemon in real time with `first_blocks` and then with a ride, until one of them exits."""
    with suppress(BrokenPipeError, ValueError):
        for block in itertools.chain(first_blocks, itertools.cycle(audio.make_ride(4).reshape(-1, BLOCK_SAMPLES))):
            for daemon, gain in gain_by_daemon.items():
                daemon.process.stdin.write((block.clip(-1, 1) * gain * 32767).astype("<i2").tobytes())
                daemon.process.stdin.flush()
            time.sleep(BLOCK_DURATION_S)


def wait_for_ended_incident(dashboard, carriage):
    def find_ended_rows():
        return [row for row in dashboard.get(f"/api/incidents?carriage={carriage}") if row["shouting"] == "ended"]

    return wait_until(find_ended_rows, timeout_s=60)[0]["number"]


@pytest.fixture(scope="module")
def records(tmp_path_factory, one_scream):
    """The records of both carriages. The connected one's was closed before the other's link came back."""
    with Scenario(tmp_path_factory.mktemp("link_cut")) as scenario:
        link = scenario.enter_context(TcpProxy(scenario.broker.port))
        gains = {start_daemon(scenario, "2", link.url): 1.0, start_daemon(scenario, "3", scenario.broker.url): 0.5}
        dashboard = scenario.enter_context(DashboardProcess(scenario.directory, scenario.broker.url))
        for carriage in "23":
            scenario.subscriber.wait_for_message("status", carriage=carriage)
        link.rejects_connections = True
        blocks = one_scream.reshape(-1, BLOCK_SAMPLES)
        threading.Thread(target=stream_audio, args=(gains, blocks), daemon=True).start()
        connected_id = wait_for_ended_incident(dashboard, "3")
        dashboard.close_incidents([connected_id], "false")
        link.rejects_connections = False
        delayed_id = wait_for_ended_incident(dashboard, "2")
        delayed, connected = (dashboard.get(f"/api/incidents/{number}") for number in (delayed_id, connected_id))
    return SimpleNamespace(delayed=delayed, connected=connected)


def test_delayed_alarm_waits_despite_verdict_on_neighbour(records):
    assert records.connected["verdict"] == "false"
    assert records.delayed["is_waiting"]


def test_delayed_alarm_is_dated_by_its_box(records):
    assert records.delayed["box_at_s"] is None
    assert records.delayed["at_s"] < records.connected["judged_s"]


def test_both_records_list_both_carriages(records):
    for record in (records.delayed, records.connected):
        assert {event["carriage"] for event in record["events"]} == {"2", "3"}


def test_incidents_of_one_scream_are_related(records):
    assert records.delayed["related"] == [records.connected["number"]]
    assert records.delayed["level_dbfs"] > records.connected["level_dbfs"]
