"""Configuration changes to a running daemon."""

import json
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest

from detector.protocol.field_types import format_timestamp
from tests.support import audio, models
from tests.support.daemon import Scenario
from tests.support.machine import wait_until

DESIRED_TOPIC = "metro/T1/2/desired"


def start_daemon(scenario, config_text):
    screams = np.tile(audio.mix_at_times(audio.make_ride(3), audio.make_scream(), 1), 30)
    (scenario.directory / "box.yaml").write_text(config_text)
    return scenario.start_daemon("--config", "box.yaml", "--input", scenario.write_wav(screams))


@pytest.fixture(scope="module")
def reconfigured_run(tmp_path_factory):
    """A daemon that starts after revision 1 was retained, and then receives revision 2 with another model."""
    with Scenario(tmp_path_factory.mktemp("reconfigured")) as scenario:
        subscriber = scenario.subscriber
        models.save_model_variant(scenario.directory / "state" / "models" / "line-2.onnx", version="line-2")
        subscriber.publish(
            DESIRED_TOPIC, {"revision": 1, "quiet_until": format_timestamp(time.time() + 600)}, retain=True
        )
        daemon = start_daemon(scenario, "remote_control: true\ndetection: {hold_s: 0.5}")
        subscriber.wait_for_message("status", revision=1)
        subscriber.wait_for_message("shout", quiet=True)
        subscriber.publish(
            DESIRED_TOPIC, {"revision": 2, "model": "line-2.onnx", "detection": {"hold_s": 10}}, retain=True
        )
        subscriber.wait_for_message("status", revision=2)
        wait_until(lambda: any(shout["duration_s"] > 3 for shout in subscriber.get_payloads("shout", quiet=False)))
        statuses = subscriber.get_payloads("status")
        return SimpleNamespace(
            subscriber=subscriber,
            statuses=statuses,
            gap_count=daemon.read_metric("audio_gaps_total"),
            score=daemon.read_metric("shout_score"),
        )


def test_status_lists_installed_models(reconfigured_run):
    assert reconfigured_run.subscriber.get_payloads("status", revision=1)[0]["installed_models"] == ["line-2.onnx"]


def test_status_lists_hash_of_each_selectable_model(reconfigured_run):
    status = reconfigured_run.subscriber.get_payloads("status", revision=2)[0]
    assert status["model_hashes"].keys() == {"shout-detector.onnx", "line-2.onnx"}
    assert status["model_hashes"]["line-2.onnx"] == status["model"]["sha256"]


def test_score_metric_shows_a_recent_scream(reconfigured_run):
    assert 0.5 < reconfigured_run.score <= 1


def test_new_revision_switches_the_model(reconfigured_run):
    assert reconfigured_run.subscriber.get_payloads("status", revision=2)[0]["versions"]["model"] == "line-2"


def test_new_revision_does_not_interrupt_detection(reconfigured_run):
    assert reconfigured_run.gap_count == 0
    assert len({status["boot"] for status in reconfigured_run.statuses}) == 1


def test_flood_of_invalid_requests_leaves_daemon_working(enter_context, tmp_path):
    scenario = enter_context(Scenario(tmp_path))
    subscriber = scenario.subscriber
    daemon = start_daemon(scenario, "remote_control: true")
    subscriber.wait_for_message("status", state="online")
    huge_replay_request = json.dumps({"boot": "b", "ranges": [[1, 2**53 - 1]]})
    payloads = [b"\xff", b"[" * 30_000, b"x" * 2_000_000, b"null", huge_replay_request]
    for payload in payloads[:2] * 100 + payloads:
        for message_type in ("desired", "replay", "self_test"):
            subscriber.client.publish(f"metro/T1/2/{message_type}", payload)
    subscriber.wait_for_problem("desired_refused")
    subscriber.publish(DESIRED_TOPIC, {"revision": 1}, retain=True)
    subscriber.wait_for_message("status", revision=1, refused=None)
    shout_count = len(subscriber.get_payloads("shout", test=False))
    wait_until(lambda: len(subscriber.get_payloads("shout", test=False)) > shout_count)
    assert "Traceback" not in daemon.log
    assert daemon.read_metric("internal_errors_total") == 0


@pytest.fixture(scope="module")
def reloaded_run(tmp_path_factory):
    """A daemon without remote control that reloads an invalid file, and then one that enables remote control."""
    with Scenario(tmp_path_factory.mktemp("reloaded")) as scenario:
        subscriber = scenario.subscriber
        subscriber.publish(DESIRED_TOPIC, {"revision": 5}, retain=True)
        daemon = start_daemon(scenario, "detection: {threshold: 0.7}")
        subscriber.wait_for_message("status", state="online")

        def reload_config(config_text):
            (scenario.directory / "box.yaml").write_text(config_text)
            daemon.process.send_signal(signal.SIGHUP)

        reload_config("detection: {threshold: 70}")
        run = SimpleNamespace(rejection=subscriber.wait_for_problem("reload_refused"))
        run.initial_statuses = subscriber.get_payloads("status")
        reload_config("detection: {threshold: 0.8}\nremote_control: true")
        run.final_status = subscriber.wait_for_message("status", revision=5)
        run.exit_code = daemon.stop()
        return run


def test_sighup_with_invalid_file_keeps_old_settings(reloaded_run):
    assert "detection.threshold: 70" in reloaded_run.rejection
    assert {status["detection"]["threshold"] for status in reloaded_run.initial_statuses} == {0.7}


def test_document_is_ignored_without_remote_control(reloaded_run):
    assert {status["revision"] for status in reloaded_run.initial_statuses} == {0}


def test_sighup_applies_a_valid_file(reloaded_run):
    assert reloaded_run.final_status["state"] == "online"
    assert reloaded_run.final_status["detection"]["threshold"] == 0.8
    assert reloaded_run.exit_code == 0
