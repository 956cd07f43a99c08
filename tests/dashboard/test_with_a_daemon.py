"""The dashboard and a real daemon, through Mosquitto."""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from tests.support import audio, models
from tests.support.broker import Mosquitto, Subscriber
from tests.support.browser import DashboardProcess
from tests.support.daemon import Daemon
from tests.support.machine import wait_until


@pytest.fixture(scope="module")
def system(tmp_path_factory, one_scream):
    """A daemon that published a shout before the dashboard had a session at the broker."""
    directory = tmp_path_factory.mktemp("system")
    soundfile.write(directory / "ride.wav", np.concatenate([one_scream, audio.make_ride(240)]), 16_000)
    with ExitStack() as stack:
        broker = stack.enter_context(Mosquitto(directory))
        subscriber = stack.enter_context(Subscriber(broker.port))
        arguments = ("--input", directory / "ride.wav", "--broker", broker.url)
        models.save_model_variant(directory / "state" / "models" / "line-2.onnx", version="line-2")

        def start_daemon(*options):
            environment = {"SHOUT_DETECTOR_REMOTE_CONTROL": "true"}
            return stack.enter_context(Daemon(directory, *arguments, *options, environment=environment))

        daemon = start_daemon()
        event_id = subscriber.wait_for_message("shout", state="start")["id"]
        dashboard = stack.enter_context(DashboardProcess(directory, broker.url))
        wait_until(lambda: dashboard.get("/api/fleet/inventory"))
        yield SimpleNamespace(dashboard=dashboard, event_id=event_id, daemon=daemon, start_daemon=start_daemon)


@pytest.fixture
def run_fleet(run_cli, system):
    return lambda *arguments: run_cli("fleet", *arguments, "--url", system.dashboard.url)


def test_dropped_alerts_are_recovered_once(system):
    dashboard = system.dashboard
    wait_until(lambda: dashboard.get_metric("alerts_recovered") and not dashboard.get_metric("alerts_missing"))
    assert [event["id"] for event in dashboard.get("/api/events")].count(system.event_id) == 1


def test_applied_setting_survives_revert_of_rejected_change(system, run_fleet):
    assert run_fleet("set", "T1", "--detection", "hold_s=3", "--wait", 30).status == 0
    rejected = run_fleet("set", "T1", "--model", "absent.onnx", "--wait", 30)
    assert rejected.status == 1
    assert "absent.onnx" in rejected.out.splitlines()[1]
    change_id = system.dashboard.get("/api/fleet/log")[0]["number"]
    assert run_fleet("go-back", change_id, "--wait", 30).status == 0
    assert "hold_s=3" in run_fleet("list").out


def test_requested_self_test_passes(system, run_fleet):
    assert run_fleet("self-test", "T1").status == 0
    wait_until(lambda: system.dashboard.get("/api/fleet/inventory")[0]["self_test"] == "passed")


def test_replacement_box_gets_settings_without_missing_model(system, run_fleet, tmp_path):
    """This test ends the first daemon, so it comes last."""

    def get_row():
        return system.dashboard.get("/api/fleet/inventory")[0]

    assert run_fleet("set", "T1", "--model", "line-2.onnx", "--detection", "hold_s=5", "--wait", 30).status == 0
    old_box_id = get_row()["box"]
    system.daemon.stop()
    system.start_daemon("--state-dir", tmp_path)
    wait_until(lambda: (row := get_row())["box"] != old_box_id and row["detection"]["hold_s"] == 5)
    assert "line-2.onnx is not installed" in get_row()["change_reason"]

    assert run_fleet("replace", "T1").status == 0
    assert run_fleet("set", "T1", "--model", "shout-detector.onnx", "--wait", 30).status == 0
    assert get_row()["health"] == "online"
