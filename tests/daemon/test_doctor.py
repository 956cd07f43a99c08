"""The `doctor` command, against real brokers."""

import os
import subprocess
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from detector.daemon.doctor import broker_checks
from tests.support import audio
from tests.support.broker import Mosquitto, TcpProxy, start_strict_mosquitto
from tests.support.machine import require_program, wait_until
from tests.support.network import BrokerNetwork


@pytest.fixture
def run_doctor(run_cli, tmp_path, write_wav, enter_context):
    """A function that returns the exit status, and the output lines of each check status by subject."""
    enter_context(patch.dict(os.environ))

    def run(*arguments):
        input_path = write_wav(audio.make_ride(0.6))
        result = run_cli("doctor", "--input", input_path, "--state-dir", tmp_path / "state", *arguments)
        lines = result.out.splitlines()
        passes, warnings, failures = (
            {line.split()[1]: line for line in lines if line.startswith(status)} for status in ("ok", "warn", "FAIL")
        )
        return SimpleNamespace(status=result.status, lines=lines, passes=passes, warnings=warnings, failures=failures)

    return run


def assert_passed(report):
    assert report.failures == {}
    assert report.status == 0


def test_healthy_box_passes_without_side_effects(run_doctor, broker, subscriber, tmp_path):
    assert_passed(run_doctor("--broker", broker.url))
    subscriber.wait_for_message("probe")
    assert len(subscriber.received) == 1
    assert not list((tmp_path / "state").iterdir())


def test_alert_option_sends_complete_test_event(run_doctor, broker, subscriber):
    assert_passed(run_doctor("--broker", broker.url, "--test-alert"))
    subscriber.wait_for_message("shout", state="end")
    shouts = subscriber.get_payloads("shout")
    assert [shout["state"] for shout in shouts] == ["start", "end"]
    assert [shout["test"] for shout in shouts] == [True, True]


def test_every_failure_is_reported_with_remedy(run_doctor, broker, write_wav):
    broker.kill()
    silence = write_wav(audio.make_ride(2.6) * 0, "silence.wav")
    report = run_doctor("--broker", broker.url, "--input", silence, "--model", silence, "--state-dir", silence / "x")
    assert report.status == 1
    assert report.failures.keys() == {"model", "microphone", "state", "broker"}
    assert "unmute" in report.failures["microphone"]
    assert all("; " in line for line in report.failures.values())


@pytest.mark.parametrize("address", ["rtps://admin:hunter2@127.0.0.1/a", "admin:hunter2@127.0.0.1/a"])
def test_password_in_malformed_address_is_redacted(run_cli, tmp_path, address):
    result = run_cli("doctor", "--input", address, "--state-dir", tmp_path)
    assert "FAIL  microphone" in result.out
    assert "hunter2" not in result.out + result.log


def test_denied_publish_fails_broker_check(run_doctor, enter_context, tmp_path):
    (tmp_path / "acl").write_text("topic read #\n")
    broker = enter_context(Mosquitto(tmp_path, f"allow_anonymous true\nacl_file {tmp_path / 'acl'}"))
    assert "ACL" in run_doctor("--broker", broker.url).failures["broker"]


@pytest.mark.parametrize("limit", ["retain_available false", "max_qos 0"])
def test_limited_broker_fails_broker_check(run_doctor, enter_context, tmp_path, limit):
    broker = enter_context(Mosquitto(tmp_path, f"allow_anonymous true\n{limit}"))
    assert "does not support" in run_doctor("--broker", broker.url).failures["broker"]


def test_denied_vehicle_topic_fails_broker_check(run_doctor, enter_context, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOUT_DETECTOR_VEHICLE_SPEED_TOPIC", "vehicle/speed")
    broker = enter_context(start_strict_mosquitto(tmp_path, "metro/#"))
    assert "subscription to vehicle/speed;" in run_doctor("--broker", broker.url).failures["broker"]


def test_silent_vehicle_topic_causes_warning(run_doctor, broker, monkeypatch):
    monkeypatch.setenv("SHOUT_DETECTOR_VEHICLE_SPEED_TOPIC", "vehicle/speed")
    monkeypatch.setattr(broker_checks, "VEHICLE_TIMEOUT_S", 0.1)
    assert "nothing has come on vehicle/speed" in run_doctor("--broker", broker.url).warnings["vehicle"]


def test_login_uses_systemd_credential_store(run_doctor, enter_context, tmp_path, monkeypatch):
    password_path = tmp_path / "passwords"
    subprocess.run([require_program("mosquitto_passwd"), "-b", "-c", password_path, "box", "secret"], check=True)
    url = enter_context(Mosquitto(tmp_path, f"password_file {password_path}")).url.replace("//", "//box@")
    monkeypatch.setattr(broker_checks, "CREDENTIAL_STORE", str(tmp_path))
    assert "password" in run_doctor("--broker", url).failures["broker"]
    (tmp_path / "mqtt-password").write_text("secret")
    assert_passed(run_doctor("--broker", url))


def test_expiring_certificates_cause_warnings(run_doctor, enter_context, tmp_path):
    network = BrokerNetwork(tmp_path, lifetimes={"certificate_days": 9})
    os.environ.update(network.get_tls_environment("T1/2"))
    report = run_doctor("--carriage", "2", "--broker", enter_context(network.create_train_broker()).url)
    assert report.status == 0
    assert [line.split()[3] for line in report.lines if line.startswith("warn  certificate")] == ["box's", "broker's"]


@pytest.fixture
def bridge(request, run_doctor, enter_context, tmp_path):
    """The broker of train T1, bridged to the shore through a proxy. A parameter is the train's name in bridge.conf."""
    network = BrokerNetwork(tmp_path)
    proxy = enter_context(TcpProxy(enter_context(network.create_shore_broker()).port))
    bridge_name = getattr(request, "param", None)
    train_broker = enter_context(network.create_train_broker(shore_port=proxy.port, bridge_name=bridge_name))
    subscriber = enter_context(network.create_subscriber(train_broker, "T1/security"))
    os.environ.update(network.get_tls_environment("T1/2"))
    wait_until(lambda: subscriber.get_payloads("/bridge")[-1:] == [1])
    return SimpleNamespace(
        proxy=proxy, subscriber=subscriber, options=("--broker", train_broker.url, "--carriage", "2")
    )


def test_connected_bridge_passes(run_doctor, bridge):
    assert "T1 is connected" in run_doctor(*bridge.options, "--train", "T1").passes["bridge"]


def test_bridge_for_other_train_fails(run_doctor, bridge):
    report = run_doctor(*bridge.options, "--train", "t1")
    assert report.status == 1
    assert "it forwards train T1" in report.failures["bridge"]


@pytest.mark.parametrize("bridge", ["t1"], indirect=True)
def test_bridge_with_uncertified_train_name_fails(run_doctor, bridge):
    assert "certificates are for train T1" in run_doctor(*bridge.options, "--train", "t1").failures["bridge"]


def test_disconnected_bridge_causes_warning(run_doctor, bridge):
    bridge.proxy.rejects_connections = True
    wait_until(lambda: bridge.subscriber.get_payloads("/bridge")[-1] == 0)
    report = run_doctor(*bridge.options, "--train", "T1")
    assert report.status == 0
    assert "not connected" in report.warnings["bridge"]
