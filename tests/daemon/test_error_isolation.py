"""Injects an exception at each entry point of the daemon, which runs in this process against a real Mosquitto."""

import itertools
import json
import time
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest

from detector.audio.source import Block
from detector.core.pipeline import Pipeline
from detector.daemon.delivery.replay import ReplayHandler
from detector.daemon.detection.audio_input import AudioInput
from detector.daemon.monitoring import certificate_expiry, linux
from detector.daemon.monitoring.certificate_expiry import CertificateExpiryMonitor
from detector.daemon.monitoring.duplicate_detection import DuplicateBoxDetector
from detector.daemon.monitoring.metrics import Metrics
from detector.daemon.remote_control import config_manager, config_worker, model_registry
from detector.daemon.remote_control.desired_state_store import DesiredStateStore
from detector.daemon.self_test import runner
from detector.daemon.self_test.runner import SelfTestRunner
from detector.daemon.service import run_service
from detector.daemon.vehicle_telemetry import VehicleTelemetry
from detector.protocol import message_factory
from detector.settings import parser
from detector.settings.loader import Settings
from detector.threads import run_in_background
from tests.support import audio
from tests.support.machine import allocate_port, http_get, wait_until

PREFIX = "metro/T1/2"


class InjectedError(Exception):
    pass


def raise_injected_error(*_, **__):
    raise InjectedError


class ScreamSource:
    """Repeats a ride with a scream, much faster than real time."""

    problem = None

    def __init__(self):
        self._chunks = itertools.cycle(
            np.split(audio.mix_at_times(audio.make_ride(4), audio.make_scream(), 1)[:, None], 8)
        )

    def read(self, timeout_s):
        time.sleep(0.03)
        return Block(next(self._chunks), 16_000, time.monotonic())


@pytest.fixture
def run_box(tmp_path, broker, subscriber):
    @contextmanager
    def run_box(**overrides):
        document = {"train": "T1", "carriage": "2", "broker": broker.url, "metrics": "off", "state_dir": tmp_path}
        document |= {"remote_control": True, "vehicle": {"next_stop_topic": "stop"}}
        document |= {"detection": {"hold_s": 1, "alarm_evidence_s": 0.1}}
        settings = parser.parse_document(Settings, document | overrides)
        metrics = Metrics()

        def run_until_stopped(stop_event):
            run_service(settings, {"default": ScreamSource()}, stop_event.is_set, metrics)

        previous_boots = {status["boot"] for status in subscriber.get_payloads("status")}
        with run_in_background(run_until_stopped):
            (boot,) = wait_until(
                lambda: {status["boot"] for status in subscriber.get_payloads("status")} - previous_boots
            )
            yield boot, metrics
        subscriber.wait_for_message("status", boot=boot, state="stopped")

    return run_box


def wait_for_internal_error(subscriber, boot):
    def find_details():
        problems = (
            problem for status in subscriber.get_payloads("status", boot=boot) for problem in status["problems"]
        )
        return [problem["detail"] for problem in problems if problem["code"] == "internal_error"]

    return wait_until(find_details)[0]


def wait_for_new_alarm(subscriber, boot):
    previous_ids = {shout["id"] for shout in subscriber.get_payloads("shout")}
    wait_until(
        lambda: {shout["id"] for shout in subscriber.get_payloads("shout", boot=boot, severity="alarm")} - previous_ids
    )


def get_error_count(metrics, entry_point):
    return metrics.registry.get_sample_value("shout_detector_internal_errors_total", {"entry_point": entry_point})


class Fault(NamedTuple):
    entry_point: str
    owner: object
    function: object  # the attribute of `owner` to replace
    retained: tuple | None = None  # (topic, document) that triggers it


def get_attribute_name(fault):
    return getattr(fault.function, "fget", fault.function).__name__


DESIRED = (f"{PREFIX}/desired", {"revision": 1})
FAULTS = {
    "parsing a document": Fault("desired_state", config_manager, config_manager.parse_desired_state, DESIRED),
    "storing a document": Fault("desired_state", DesiredStateStore, DesiredStateStore.save, DESIRED),
    "loading the stored document": Fault("stored_desired_state", DesiredStateStore, DesiredStateStore.load),
    "vehicle message": Fault(
        "mqtt_message", VehicleTelemetry, VehicleTelemetry.handle_message, ("stop", {"name": "Harbour"})
    ),
    "status message": Fault("mqtt_message", DuplicateBoxDetector, DuplicateBoxDetector.handle_status),
    "replay request": Fault("mqtt_message", ReplayHandler, ReplayHandler.handle_request, (f"{PREFIX}/replay", {})),
    "self-test request": Fault(
        "mqtt_message", SelfTestRunner, SelfTestRunner.handle_request, (f"{PREFIX}/self_test", {})
    ),
    "model scan": Fault("model_scan", model_registry, model_registry.list_installed_models),
    "quiet period": Fault("quiet_period", DesiredStateStore, DesiredStateStore.checkpoint_quiet_period, DESIRED),
    "reading certificates": Fault("certificates", certificate_expiry, certificate_expiry._read_expiries),
    "status problems": Fault("status", CertificateExpiryMonitor, CertificateExpiryMonitor.problems),
    "status fields": Fault("status", SelfTestRunner, SelfTestRunner.add_status_fields),
    "status message fields": Fault("status", linux, linux.is_clock_synced),
    "status microphones": Fault("status", message_factory, message_factory._create_microphone_status),
    "alert context": Fault("alert_context", VehicleTelemetry, VehicleTelemetry.next_stop),
    "phase": Fault("phase", VehicleTelemetry, VehicleTelemetry.get_phase),
    "health analysis": Fault("microphone_health", AudioInput, AudioInput.update_health),
    "health states": Fault("microphone_health", AudioInput, AudioInput.get_microphone_states),
}


@pytest.mark.parametrize("name", FAULTS)
def test_injected_exception_is_isolated_across_a_restart(run_box, subscriber, monkeypatch, caplog, name):
    fault = FAULTS[name]
    replacement = property(raise_injected_error) if isinstance(fault.function, property) else raise_injected_error
    monkeypatch.setattr(fault.owner, get_attribute_name(fault), replacement)
    if fault.retained:
        subscriber.publish(*fault.retained, retain=True)
    for _ in range(2):
        caplog.clear()
        with run_box() as (boot, metrics):
            assert "InjectedError" in wait_for_internal_error(subscriber, boot)
            wait_for_new_alarm(subscriber, boot)
            assert get_error_count(metrics, fault.entry_point) >= 1
        assert f"in {fault.entry_point}: InjectedError" in caplog.text


@pytest.mark.parametrize("name", ["health analysis", "health states"])
def test_persistent_health_exception_is_a_microphone_problem(run_box, subscriber, monkeypatch, name):
    monkeypatch.setattr(FAULTS[name].owner, get_attribute_name(FAULTS[name]), raise_injected_error)
    with run_box():
        subscriber.wait_for_problem("microphone_unmonitored")
        assert subscriber.get_payloads("status")[-1]["microphones"][0]["problem"] == "microphone_unmonitored"


def test_phase_is_published_after_a_transient_exception(run_box, subscriber, monkeypatch):
    monkeypatch.setattr(VehicleTelemetry, VehicleTelemetry.get_phase.__name__, lambda *_: "cruise")
    factory_class = message_factory.MessageFactory
    with monkeypatch.context() as patch:
        patch.setattr(factory_class, factory_class.create_environment.__name__, raise_injected_error)
        with run_box() as (boot, _):
            assert "phase" in wait_for_internal_error(subscriber, boot)
            patch.undo()
            subscriber.wait_for_message("environment", state="cruise")


def test_retained_minimal_document_applies_at_every_start(run_box, subscriber):
    subscriber.publish(*DESIRED, retain=True)
    for _ in range(2):
        with run_box() as (boot, metrics):
            assert subscriber.wait_for_message("status", boot=boot, revision=1)["refused"] is None
            wait_for_new_alarm(subscriber, boot)
            assert get_error_count(metrics, "desired_state") is None


def test_document_that_fails_to_activate_is_not_stored(run_box, subscriber, monkeypatch, tmp_path):
    set_rule = Pipeline.set_rule

    def reject_new_threshold(pipeline, microphone, rule):
        (raise_injected_error if rule.threshold == 0.77 else set_rule)(pipeline, microphone, rule)

    monkeypatch.setattr(Pipeline, Pipeline.set_rule.__name__, reject_new_threshold)
    subscriber.publish(*DESIRED, retain=True)
    with run_box() as (boot, _):
        subscriber.wait_for_message("status", revision=1)
        subscriber.publish(f"{PREFIX}/desired", {"revision": 2, "detection": {"threshold": 0.77}}, retain=True)
        assert "desired_state" in wait_for_internal_error(subscriber, boot)
        wait_for_new_alarm(subscriber, boot)
    assert subscriber.get_payloads("status")[-1]["refused"]["revision"] == 2
    assert json.loads((tmp_path / "desired.json").read_text())["document"]["revision"] == 1


def test_stored_document_that_raises_falls_back_to_local_settings(run_box, subscriber, monkeypatch):
    with run_box():
        subscriber.publish(f"{PREFIX}/desired", {"revision": 1, "detection": {"threshold": 0.77}})
        subscriber.wait_for_message("status", revision=1)
    resolve_config = config_manager.resolve_config

    def reject_any_document(settings, desired, current):
        return (raise_injected_error if desired else resolve_config)(settings, desired, current)

    monkeypatch.setattr(config_manager, resolve_config.__name__, reject_any_document)
    with run_box() as (boot, _):
        assert "stored_desired_state" in wait_for_internal_error(subscriber, boot)
        wait_for_new_alarm(subscriber, boot)
    assert {status["revision"] for status in subscriber.get_payloads("status", boot=boot)} == {0}


def test_exception_in_self_test_is_a_failed_result(run_box, subscriber, monkeypatch):
    monkeypatch.setattr(runner, runner.run_model_check.__name__, raise_injected_error)
    monkeypatch.setattr(runner, "INITIAL_DELAY_S", 0)
    monkeypatch.setattr(runner, "POLL_INTERVAL_S", 0.01)
    for _ in range(2):
        with run_box(self_test={"every_hours": 24}) as (boot, metrics):
            result = wait_until(lambda boot=boot: subscriber.get_payloads("status", boot=boot)[-1]["self_test"])
            assert result["passed"] is False
            assert "self_test" in wait_for_internal_error(subscriber, boot)
            wait_for_new_alarm(subscriber, boot)
            assert get_error_count(metrics, "self_test") == 1


def test_exception_in_config_job_leaves_the_worker_running(run_box, subscriber, monkeypatch):
    with run_box() as (boot, metrics):
        with monkeypatch.context() as patch:
            patch.setattr(
                config_worker.ConfigManager,
                config_worker.ConfigManager.apply_desired_state.__name__,
                raise_injected_error,
            )
            subscriber.publish(*DESIRED, retain=True)
            assert "config_change" in wait_for_internal_error(subscriber, boot)
        subscriber.publish(f"{PREFIX}/desired", {"revision": 2}, retain=True)
        subscriber.wait_for_message("status", revision=2)
        assert get_error_count(metrics, "config_change") == 1


def test_exception_in_scrape_shows_on_health_endpoint(run_box, subscriber, monkeypatch):
    port = allocate_port()
    with run_box(metrics=str(port)) as (boot, _):
        monkeypatch.setattr(Metrics, "collect", raise_injected_error)
        wait_until(lambda: http_get(port, "/metrics")[0] == 500)
        assert "http_request" in json.loads(http_get(port, "/health")[1])["problems"]["internal_error"]
        wait_for_new_alarm(subscriber, boot)
