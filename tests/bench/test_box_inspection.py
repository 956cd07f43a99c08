"""Checks what `bench` finds out about a box before it plays any sound."""

import os
import socket
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from detector.bench import broker_probe, hearing, state_directory
from detector.bench.box_inspection import check_for_changes, inspect_box
from detector.bench.findings import Findings
from detector.bench.instrumented_daemon import DaemonTrace
from detector.daemon.delivery.outbox_store import lock_directory
from detector.daemon.doctor.broker_checks import check_broker
from detector.daemon.running_service import is_service_running
from detector.errors import InputError
from detector.protocol.field_types import format_timestamp
from detector.protocol.problems import MicrophoneProblem
from detector.protocol.reports import MicrophoneState
from detector.settings.detection import DetectionSettings
from detector.settings.loader import load_settings
from tests.support import audio
from tests.support.broker import Mosquitto
from tests.support.daemon import Scenario
from tests.support.machine import allocate_port, wait_until
from tests.support.models import save_model_variant
from tests.support.network import BrokerNetwork


def inspect_directory(directory, config="", flags=None, environment=None, is_playing=False):
    """Inspect the box T1/2, whose file has `config` and whose state is in `directory / "state"`."""
    path = directory / "box.yaml"
    path.write_text(f"train: T1\ncarriage: 2\nstate_dir: state\nremote_control: true\nmetrics: off\n{config}\n")
    findings = Findings()
    box = inspect_box(load_settings(path, flags or {}, environment or {}), path, findings, is_playing=is_playing)
    return SimpleNamespace(box=box, findings=findings)


def check_hearing(box):
    findings = Findings()
    hearing.check_idle_microphones(box, findings)
    return findings


def read_files(directory):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def quiet_box(tmp_path_factory, store_desired_state):
    directory = tmp_path_factory.mktemp("quiet")
    save_model_variant(directory / "state/models/line.onnx", version="line-7")
    overrides = {"detection": DetectionSettings(hold_s=3), "microphones": {"main": DetectionSettings(hold_s=2)}}
    box_id = store_desired_state(directory / "state", 600, model="line.onnx", **overrides)
    files = read_files(directory / "state")
    inspection = inspect_directory(directory, flags={"state_dir": directory / "other", "input": ["USB"]})
    return SimpleNamespace(**vars(inspection), box_id=box_id, files=files, directory=directory)


def test_stored_settings_are_in_force(quiet_box):
    config = quiet_box.box.config
    assert (config.rule.hold_s, config.rules["main"].hold_s, config.model.description.version) == (3, 2, "line-7")


def test_stored_quiet_period_is_fault(quiet_box):
    (fault,) = quiet_box.findings.faults
    assert "the box is quiet until" in fault


def test_state_dir_flag_does_not_hide_service_state(quiet_box):
    assert quiet_box.box.box_id == quiet_box.box_id


def test_keys_replaced_by_flags_take_no_part(quiet_box):
    assert quiet_box.findings.parts[0].name == "the file's input"


def test_inspection_leaves_state_files_unchanged(quiet_box):
    assert read_files(quiet_box.directory / "state") == quiet_box.files


def test_corrupt_stored_settings_are_fault(tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/desired.json").write_text("{")
    (fault,) = inspect_directory(tmp_path).findings.faults
    assert "cannot tell which settings are in force" in fault


def test_unreadable_state_directory_is_fault(tmp_path):
    (tmp_path / "state").write_text("a file")
    assert "not a readable, writable directory" in inspect_directory(tmp_path).findings.faults[0]


def test_state_directory_of_other_user_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(state_directory, "is_writable", lambda _: False)  # root can write anywhere
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(InputError, match="run bench as the service's user"):
        inspect_directory(tmp_path)


@pytest.mark.parametrize("has_run_before", [False, True])
def test_machine_without_config_needs_no_microphone(tmp_path, monkeypatch, store_desired_state, has_run_before):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    settings = load_settings(None, {}, {})
    if has_run_before:
        store_desired_state(settings.state_directory)
    else:
        (tmp_path / "home").write_text("a file, in which no state directory can be created")
    findings = Findings()
    hearing.check_idle_microphones(inspect_box(settings, None, findings, is_playing=False), findings)
    assert findings.faults == []
    assert findings.limitations == ["no --config was given", "no broker is configured"]


def test_level_floor_that_mutes_all_shouts_is_fault(tmp_path):
    (fault,) = inspect_directory(tmp_path, "detection: {level_floor_dbfs: -3}").findings.faults
    assert "mutes every shout" in fault


@pytest.fixture(scope="module")
def retained_quiet(tmp_path_factory):
    """A stopped box, for which the broker holds a quiet period and a bridge that is down."""
    with Scenario(tmp_path_factory.mktemp("retained")) as scenario:
        desired = {"revision": 7, "quiet_until": format_timestamp(time.time() + 600)}
        scenario.subscriber.client.publish("metro/T1/bridge", "0", qos=1, retain=True)
        scenario.subscriber.publish("metro/T1/2/desired", desired, retain=True)
        inspection = inspect_directory(scenario.directory, f"broker: {scenario.broker.url}")
        scenario.subscriber.publish("metro/T1/2/desired", {"revision": 8}, retain=True)
        check_for_changes(inspection.box, inspection.findings)
    return inspection


@pytest.mark.parametrize("expected", ["is quiet until", "not connected to the shore", "settings during the run"])
def test_retained_state_on_broker_is_fault(retained_quiet, expected):
    assert any(expected in fault for fault in retained_quiet.findings.faults)


def test_inspection_creates_no_state_directory(retained_quiet):
    assert not retained_quiet.box.settings.state_directory.exists()


@pytest.fixture
def check_input(quiet_box, monkeypatch):
    """A function that listens to an input with a level floor, and returns the findings."""
    monkeypatch.setattr(hearing, "LISTEN_DURATION_S", 0.6)

    def listen_to_input(name, level_floor_dbfs=-200):
        box = quiet_box.box
        config = replace(box.config, rules={"main": replace(box.config.rule, level_floor_dbfs=level_floor_dbfs)})
        return check_hearing(replace(box, settings=replace(box.settings, input=str(name)), config=config))

    return listen_to_input


@pytest.mark.parametrize("name", ["no-such-device", "missing.wav", "corrupt.wav", "silence.wav"])
def test_unusable_input_is_fault(check_input, write_wav, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_wav(np.zeros(16_000), "silence.wav")
    (tmp_path / "corrupt.wav").write_text("not audio")
    (fault,) = check_input(name).faults
    assert fault.startswith("the box cannot hear")


def test_level_floor_above_input_is_fault(check_input, write_wav):
    (fault,) = check_input(write_wav(audio.make_ride(1) / 10), level_floor_dbfs=-20).faults
    assert "all of it is muted" in fault


def test_standard_input_is_reported_as_unknown(check_input):
    assert check_input("-").faults[0].startswith("cannot tell whether the box hears")


@pytest.mark.parametrize(("name", "is_device"), [("USB microphone", True), ("missing.wav", False)])
def test_busy_capture_device_is_reported_only_for_devices(check_input, tmp_path, monkeypatch, name, is_device):
    status_path = tmp_path / "card1/pcm0c/sub0/status"
    status_path.parent.mkdir(parents=True)
    status_path.write_text("state: RUNNING\n")
    monkeypatch.setattr(hearing, "ALSA_DIRECTORY", tmp_path)
    faults = check_input(name).faults
    assert ("another program holds a capture device" in faults[0]) is is_device
    assert name in faults[-1]


@pytest.mark.parametrize(
    ("peak_score", "problem", "is_fault"),
    [(0.0, MicrophoneProblem.SILENT, True), (1.0, MicrophoneProblem.SILENT, False), (1.0, "microphone_stalled", True)],
)
def test_playback_distinguishes_deaf_microphone_from_pause(quiet_box, peak_score, problem, is_fault):
    trace = DaemonTrace(peak_scores={"main": peak_score}, microphones=[MicrophoneState("main", None, {problem: "x"})])
    findings = Findings()
    hearing.check_played_microphones(quiet_box.box, [trace], findings)
    assert bool(findings.faults) is is_fault


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """A running service. `inspect` sees it with a file that names a device, which cannot be opened here."""
    with Scenario(tmp_path_factory.mktemp("service")) as scenario:
        scenario.start_daemon("--input", scenario.write_wav(np.tile(audio.make_ride(4), 60)))
        scenario.status = scenario.subscriber.wait_for_message("status", state="online")
        base_config = f"broker: {scenario.broker.url}\ninput: USB\n"
        scenario.inspect = lambda config="", **options: inspect_directory(
            scenario.directory, base_config + config, **options
        )
        scenario.inspection = scenario.inspect()
        yield scenario


def test_running_service_is_identified(service):
    assert service.inspection.box.box_id == service.status["box"]
    assert is_service_running(service.directory / "state")
    assert service.inspection.findings.faults == []


def test_device_of_running_service_is_not_opened(service):
    findings = check_hearing(service.inspection.box)
    assert findings.faults == []
    assert "the service reports" in findings.parts[0].detail


def test_service_with_other_settings_is_fault(service):
    (fault,) = service.inspect("detection: {hold_s: 2.5}").findings.faults
    assert "runs with other settings" in fault


def test_service_without_status_is_reported_as_unknown(service, monkeypatch):
    monkeypatch.setattr(broker_probe, "STATUS_TIMEOUT_S", 0)
    (fault,) = service.inspect("mqtt: {prefix: 'other/{train}/{carriage}'}").findings.faults
    assert fault.startswith("cannot tell whether the box hears")


def test_wrong_state_directory_is_fault(service, tmp_path):
    (fault,) = inspect_directory(tmp_path, f"broker: {service.broker.url}").findings.faults
    assert f"box {service.status['box']} reports as this carriage" in fault


def test_playback_beside_running_service_is_rejected(service):
    with pytest.raises(InputError, match="would raise real alarms"):
        service.inspect(is_playing=True)


@pytest.fixture
def locked_state(tmp_path):
    """The lock that a running service holds."""
    (tmp_path / "state").mkdir()
    descriptor = lock_directory(tmp_path / "state")
    yield
    os.close(descriptor)


@pytest.fixture
def certificate_box(tmp_path, locked_state):
    """A running box with a provisioned certificate. Its broker is a socket that accepts no connection."""
    environment = BrokerNetwork(tmp_path).get_tls_environment("T1/2")
    with socket.create_server(("127.0.0.1", port := allocate_port())) as server:
        server.setblocking(False)
        flags = {"broker": f"mqtts://127.0.0.1:{port}", "state_dir": tmp_path / "state"}
        yield SimpleNamespace(settings=load_settings(None, flags, environment), server=server)


def test_bench_never_connects_with_certificate_in_use(certificate_box):
    with pytest.raises(InputError, match="stop the service"):
        inspect_box(certificate_box.settings, None, Findings(), is_playing=False)
    with pytest.raises(BlockingIOError):
        certificate_box.server.accept()


def test_doctor_never_connects_with_certificate_in_use(certificate_box):
    *_, result = check_broker(certificate_box.settings, send_test_alert=False)
    assert result.status == "FAIL"
    assert "stop the service" in result.detail
    with pytest.raises(BlockingIOError):
        certificate_box.server.accept()


@pytest.mark.usefixtures("locked_state")
def test_takeover_of_service_login_is_rejected(enter_context, tmp_path):
    broker = enter_context(Mosquitto(tmp_path, "allow_anonymous true\nuse_username_as_clientid true"))
    service_client = Client(CallbackAPIVersion.VERSION2)
    service_client.username_pw_set("box")
    service_client.connect("127.0.0.1", broker.port)
    service_client.loop_start()
    try:
        wait_until(service_client.is_connected)
        with pytest.raises(InputError, match="stop the service"):
            inspect_directory(tmp_path, f"broker: {broker.url}\nmqtt: {{username: box}}")
    finally:
        service_client.disconnect()
        service_client.loop_stop()
