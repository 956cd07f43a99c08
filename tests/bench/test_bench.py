"""Checks that `bench` measures correctly. The daemon's speed is measured in benchmarks/."""

import html
import json
import os
import subprocess
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import soundfile

from detector.bench.dashboard_poller import DashboardPoller
from detector.bench.findings import Findings
from detector.bench.recorder_links import check_notifications
from detector.bench.timings import STAGES
from detector.protocol.mqtt import connection
from detector.settings.detection import DetectionSettings
from tests.support import audio
from tests.support.broker import Mosquitto
from tests.support.browser import DashboardProcess, add_account
from tests.support.daemon import Scenario
from tests.support.machine import CLI_PATH
from tests.support.microphone import VirtualMicrophone
from tests.support.network import BrokerNetwork
from tests.support.notifications import Receiver, write_config

SCREAM_LABEL = "1.5\t2.5\tscream\n"
EARLY_ALARM_CONFIG = "detection: {alarm_evidence_s: 0.5}\nmqtt: {onvif: true}\ninput: input.wav"
RELEASED_KEYS = """subject audio path output_buffer_ms broker dashboard busy_cores sounds misses undelivered
    other_alerts quarrels quarrels_without_alarm harmless_sounds false_alerts false_alarms not_on_dashboard cpu_percent
    memory_mb latency_ms alerts_ms alarms_ms verdict"""


def run_bench(directory, *arguments, environment=None):
    command = [CLI_PATH, "bench", "--json", "--train", "T1", "--state-dir", directory / "state", *map(str, arguments)]
    environment = os.environ | (environment or {})
    process = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=directory, timeout=120)
    result = json.loads(process.stdout or "{}")
    return SimpleNamespace(exit_code=process.returncode, result=result, log=process.stderr, directory=directory)


def write_recording(path, samples, labels):
    soundfile.write(path, samples, 16_000)
    path.with_suffix(".txt").write_text(labels)
    return path


def write_box_config(directory):
    """Write box.yaml, with an input that has a signal."""
    soundfile.write(directory / "input.wav", audio.make_ride(0.6), 16_000)
    (directory / "box.yaml").write_text(EARLY_ALARM_CONFIG)


@pytest.fixture
def recording(tmp_path, one_scream):
    return write_recording(tmp_path / "scream.wav", one_scream, SCREAM_LABEL)


@pytest.fixture(scope="module")
def passing_run(tmp_path_factory, one_scream):
    directory = tmp_path_factory.mktemp("passing")
    path = write_recording(directory / "scream.wav", one_scream, SCREAM_LABEL)
    network = BrokerNetwork(directory)  # the shipped broker allows one connection for the box's certificate
    with network.create_train_broker() as broker, network.create_subscriber(broker, "T1/security") as subscriber:
        options = ("--broker", broker.url, "--carriage", "2", "--max-p95-ms", 60_000, "--html", directory / "a.html")
        run = run_bench(directory, path, *options, environment=network.get_tls_environment("T1/2"))
    run.subscriber = subscriber
    return run


def test_run_within_limits_passes(passing_run):
    assert passing_run.exit_code == 0, passing_run.log
    assert passing_run.result["misses"] == 0
    assert passing_run.result["memory_mb"] > 30


def test_stage_latencies_sum_to_total(passing_run):
    (alert,) = passing_run.result["alerts_ms"]
    assert min(alert.values()) >= 0
    assert sum(alert[stage] for stage in STAGES) == pytest.approx(alert["total"], abs=0.1)


def test_evidence_latency_agrees_with_offline_detection(passing_run, one_scream):
    (alert,) = passing_run.result["alerts_ms"]
    assert alert["total"] >= alert["evidence_and_vote"] >= 1000 * (audio.detect_alert_times_s(one_scream)[0] - 1.5) - 1


def test_bench_publishes_only_test_traffic(passing_run):
    assert {shout["test"] for shout in passing_run.subscriber.get_payloads("shout")} == {True}
    assert {message.topic.rpartition("/")[2] for message in passing_run.subscriber.received} == {"probe", "shout"}


def test_result_describes_system_under_test(passing_run):
    subject = passing_run.result["subject"]
    assert abs(datetime.fromisoformat(subject["date"]) - datetime.now(UTC)) < timedelta(minutes=5)
    assert subject["settings"]["microphone.calm_block_ms"] == 160
    assert subject["versions"]["model"] == audio.load_shipped_model().description.version


def test_json_output_keeps_released_keys(passing_run):
    result = passing_run.result
    subject_keys = ["date", "train", "carriage", "host", "machine", "versions", "model_sha256", "settings"]
    assert result.keys() == {*RELEASED_KEYS.split(), "by_microphones", "faults", "limitations", "parts"}
    assert list(result["subject"]) == [*subject_keys, "box", "state_directory"]
    assert list(result["verdict"]) == ["has_passed", "text", "checks"]
    assert list(result["verdict"]["checks"][0]) == ["measure", "limit", "measured", "has_passed", "finding"]
    assert list(result["latency_ms"]["total"]) == ["p50", "p95", "p99", "max"]


def test_html_report_contains_acceptance_record(passing_run):
    page = (passing_run.directory / "a.html").read_text()
    subject = passing_run.result["subject"]
    assert page.count("data:image/svg") == 3
    for text in ("train T1, carriage 2", "Passed:", "detection.threshold", "signature"):
        assert text in page
    assert subject["date"] in page
    assert subject["model_sha256"] in page


def test_bench_creates_no_state_directory(passing_run):
    assert not (passing_run.directory / "state").exists()


@pytest.mark.parametrize("name", ["real microphone", "bridge", "dashboard", "ONVIF", "notification targets"])
def test_verdict_names_unused_part(passing_run, name):
    assert name in passing_run.result["verdict"]["text"].partition("Took no part:")[2].partition("Took part:")[0]


@pytest.fixture(scope="module")
def remote_run(tmp_path_factory, one_scream, store_desired_state):
    """A run of a quiet box with two microphones on a missing input. The control room has muted the rear one."""
    directory = tmp_path_factory.mktemp("remote")
    overrides = {"microphones": {"rear": DetectionSettings(level_floor_dbfs=-15)}}
    box_id = store_desired_state(directory / "state", 600, detection=DetectionSettings(hold_s=2), **overrides)
    config = {
        "carriage": 2,
        "input": "missing.wav",
        "microphones": [{"name": "front", "channel": 1}, {"name": "rear", "channel": 2}],
        "remote_control": True,
        "remote_limits": {"level_floor_dbfs": [-200, -15]},
    }
    (directory / "box.yaml").write_text(json.dumps(config))
    path = write_recording(directory / "scream.wav", one_scream[:48_000] / 2, SCREAM_LABEL)
    with Mosquitto(directory) as broker:
        options = ("--config", directory / "box.yaml", "--broker", broker.url, "--html", directory / "a.html")
        run = run_bench(directory, path, *options, "--max-p95-ms", 60_000)
    return SimpleNamespace(**vars(run), box_id=box_id)


@pytest.mark.parametrize("expected", ["the box is quiet", "the box cannot hear", "rear: 1 of 1 sounds were missed"])
def test_settings_in_force_fail_run(remote_run, expected):
    assert remote_run.exit_code == 1, remote_run.log
    assert expected in remote_run.result["verdict"]["text"]


def test_each_microphone_group_is_measured_separately(remote_run):
    misses = {names: group["misses"] for names, group in remote_run.result["by_microphones"].items()}
    assert misses == {"front": 0, "rear": 1}


def test_missed_sound_fails_run_despite_low_latency(remote_run):
    checks = {check["measure"]: check["has_passed"] for check in remote_run.result["verdict"]["checks"]}
    assert (remote_run.result["misses"], remote_run.result["sounds"]) == (1, 2)
    assert checks["front: onset to subscriber, p95 (ms)"]
    assert not checks["rear: sounds missed (%)"]


def test_record_lists_settings_in_force(remote_run):
    expected = {"detection.hold_s": 2, "microphones.rear.level_floor_dbfs": -15, "revision": 5}
    assert expected.items() <= remote_run.result["subject"]["settings"].items()


def test_html_report_repeats_whole_verdict(remote_run):
    text = remote_run.result["verdict"]["text"]
    assert f"Box {remote_run.box_id}" in text
    assert text in html.unescape((remote_run.directory / "a.html").read_text())


@pytest.fixture(scope="module")
def synthetic_run(tmp_path_factory):
    """A run with the embedded broker, under CPU load, against a latency limit that cannot be met."""
    return run_bench(
        tmp_path_factory.mktemp("synthetic"), "--count", 1, "--quarrels", 0, "--load", 1, "--max-p95-ms", 1
    )


def test_exceeded_latency_limit_fails_run(synthetic_run):
    assert synthetic_run.exit_code == 1
    assert "FAILED: p95" in synthetic_run.log


def test_synthetic_sounds_are_classified_correctly_under_load(synthetic_run):
    assert synthetic_run.result["audio"] == "simulated"
    assert synthetic_run.result["misses"] == 0
    assert synthetic_run.result["harmless_sounds"] == 1
    assert synthetic_run.result["false_alerts"] == 0


@pytest.fixture(scope="module")
def quarrel_run(tmp_path_factory, one_scream):
    """A run with a quarrel, and with a scream that is labelled as background."""
    directory = tmp_path_factory.mktemp("quarrel")
    write_box_config(directory)
    samples = audio.mix_at_times(audio.make_ride(6), audio.make_scream(), 1.5, 3, 4.5)
    quarrel = write_recording(directory / "quarrel.wav", samples, SCREAM_LABEL + "3\t4\tscream\n4.5\t5.5\tscream\n")
    song = write_recording(directory / "song.wav", one_scream, "1.5\t2.5\tbackground\n")
    options = ("--config", directory / "box.yaml", "--max-alarm-ms", 60_000, "--max-false-alarms", 0)
    with Scenario(directory) as scenario:
        run = run_bench(directory, quarrel, song, "--broker", scenario.broker.url, *options)
    run.subscriber = scenario.subscriber
    return run


def test_alarms_send_no_onvif_event_without_flag(quarrel_run):
    assert quarrel_run.subscriber.get_payloads("shout", severity="alarm")
    assert not [message for message in quarrel_run.subscriber.received if "onvif" in message.topic]


def test_quarrel_is_timed_to_its_alarm(quarrel_run, run_cli):
    directory = quarrel_run.directory
    (scanned,) = run_cli("scan", "--json", "--config", directory / "box.yaml", directory / "quarrel.wav").shouts
    (alarm,) = quarrel_run.result["alarms_ms"]
    assert alarm["first_cry_to_alarm"] >= 1000 * (scanned["alarm_s"] - 1.5) - 1
    assert quarrel_run.result["quarrels"] == 1
    assert quarrel_run.result["quarrels_without_alarm"] == 0


def test_alarm_outside_labelled_shouts_fails_run(quarrel_run):
    assert quarrel_run.result["harmless_sounds"] == 1
    assert quarrel_run.result["false_alarms"] == 1
    assert quarrel_run.result["verdict"]["text"].splitlines()[0] == "FAILED: there were 1 false alarms, over 0."
    assert quarrel_run.exit_code == 1


@pytest.fixture(scope="module")
def site(tmp_path_factory, one_scream):
    """A broker, and a dashboard with accounts and two webhooks. `arguments` run a box against them."""
    directory = tmp_path_factory.mktemp("site")
    write_box_config(directory)
    path = write_recording(directory / "scream.wav", one_scream, SCREAM_LABEL)
    with Scenario(directory) as site, Receiver() as site.recorder, Receiver() as site.guards:
        config_path = write_config(directory, {"recorder": site.recorder.url, "guards": site.guards.url})
        config = json.loads(config_path.read_text())
        config["dashboard"]["notifications"][0]["events"] = ["opened"]  # --notify must not need the event `test`
        config_path.write_text(json.dumps(config))
        dashboard = site.enter_context(DashboardProcess(directory, site.broker.url, "--config", config_path))
        for role in ("operator", "supervisor"):
            (directory / role).write_text(add_account(directory, role, role))
        site.dashboard_url = dashboard.url
        site.arguments = path, "--config", "box.yaml", "--broker", site.broker.url, "--dashboard", dashboard.url
        yield site


@pytest.fixture(scope="module")
def dashboard_run(site):
    options = ("--token-file", "supervisor", "--max-dashboard-ms", 60_000, "--onvif", "--notify", "recorder")
    return run_bench(site.directory, *site.arguments, *options)


def test_dashboard_with_accounts_requires_token(site):
    run = run_bench(site.directory, *site.arguments)
    assert run.exit_code == 2
    assert "--token-file" in run.log


def test_dashboard_latency_is_measured(dashboard_run):
    assert dashboard_run.exit_code == 0, dashboard_run.log
    assert dashboard_run.result["not_on_dashboard"] == 0
    (alert,) = dashboard_run.result["alerts_ms"]
    (alarm,) = dashboard_run.result["alarms_ms"]
    assert alarm["first_cry_to_alarm_on_dashboard"] >= alert["onset_to_dashboard"] > alert["evidence_and_vote"]


@pytest.mark.usefixtures("dashboard_run")
def test_only_named_target_is_notified(site):
    assert [payload["type"] for payload in site.recorder.payloads] == ["test"]
    assert site.guards.requests == []


@pytest.mark.usefixtures("dashboard_run")
def test_onvif_flag_publishes_one_event(site):
    (event,) = site.subscriber.get_payloads("Class/&main/shout-detector")
    assert event["Data"]["Class"] == "Scream"


def test_recording_as_input_is_limitation(dashboard_run):
    assert dashboard_run.result["limitations"] == ["input input.wav is a recording"]


def test_verdict_states_what_each_target_proved(dashboard_run):
    parts = {part["name"]: part for part in dashboard_run.result["parts"]}
    assert "2xx" in parts["notification target recorder"]["detail"]
    assert not parts["notification target guards"]["took_part"]


def test_operator_token_suffices_without_notify_flag(site):
    findings = Findings()
    check_notifications(DashboardPoller(site.dashboard_url, site.directory / "operator", None), "T1", [], findings)
    assert findings.faults == []
    assert "supervisor" in findings.parts[0].detail


def test_playback_through_virtual_microphone_is_detected(enter_context, broker, recording, tmp_path):
    environment = enter_context(VirtualMicrophone()).environment
    devices = ("--play", "pulse", "--input", "pulse")
    run = run_bench(tmp_path, recording, *devices, "--broker", broker.url, environment=environment)
    assert run.exit_code == 0, run.log
    assert run.result["misses"] == 0
    assert run.result["path"] == "pulse -> pulse"
    assert run.result["output_buffer_ms"] > 0
    assert "the real microphone main" in run.result["verdict"]["text"].partition("Took part:")[2]


def test_broker_without_read_access_is_reported(enter_context, tmp_path, recording, run_cli, monkeypatch):
    monkeypatch.setattr(connection, "MIN_RESPONSE_TIMEOUT_S", 0.3)
    (tmp_path / "acl").write_text("topic write #\n")
    broker = enter_context(Mosquitto(tmp_path, f"allow_anonymous true\nacl_file {tmp_path / 'acl'}"))
    run = run_cli("bench", recording, "--broker", broker.url, "--state-dir", tmp_path / "state")
    assert run.status == 2
    assert "does not come back" in run.log
