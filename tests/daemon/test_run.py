"""`shout-detector run` as a process, with audio files and a real Mosquitto."""

import fcntl
import json
import os
import re
import socket
import subprocess
import sys
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest
import soxr

from tests.support import audio
from tests.support.broker import Mosquitto, Subscriber, TcpProxy
from tests.support.daemon import Daemon, Scenario
from tests.support.machine import CLI_PATH, allocate_port, http_get, require_program, wait_until


def make_long_recording():
    return audio.mix_at_times(audio.make_ride(60), audio.make_scream(), 1.5)


def parse_time(message):
    return datetime.fromisoformat(message["time"]).timestamp()


@pytest.fixture
def start_daemon(enter_context, tmp_path):
    return lambda *arguments, **options: enter_context(Daemon(tmp_path, *arguments, **options))


@pytest.fixture
def long_recording(write_wav):
    """A ride of one minute with a scream at 1.5 s."""
    return write_wav(make_long_recording(), "long.wav")


def test_run_on_a_file_matches_scan(start_daemon, broker, subscriber, write_wav, run_cli):
    ride = audio.mix_at_times(audio.make_ride(12), audio.make_scream(), 1, 7, 8.3, 9.6, 10.9)
    ride = soxr.resample(ride, 16_000, 44_100)
    path = write_wav(np.column_stack([ride, -ride]), rate_hz=44_100)
    assert start_daemon("--input", path, "--broker", broker.url).process.wait(60) == 0
    subscriber.wait_for_message("status", state="stopped")
    scan = run_cli("scan", "--json", path)
    starts = subscriber.get_payloads("shout", state="start")
    ends = subscriber.get_payloads("shout", state="end")

    assert [shout["severity"] for shout in scan.shouts] == [end["severity"] for end in ends] == ["notice", "alarm"]
    start_unix_s = parse_time(starts[0]) - scan.shouts[0]["alert_s"]
    for shout, start, end in zip(scan.shouts, starts, ends, strict=True):
        assert parse_time(start) - start_unix_s == pytest.approx(shout["alert_s"], abs=0.02)
        assert end["duration_s"] == pytest.approx(shout["end_s"] - shout["start_s"])
        assert end["confidence"] == pytest.approx(shout["confidence"], abs=0.002)
    scanned_phases = [line["state"] for line in scan.lines if line.get("state", "unknown") != "unknown"]
    published_phases = [message["state"] for message in subscriber.get_payloads("environment")]
    assert [phase for phase in published_phases if phase != "unknown"] == scanned_phases


def test_daemon_without_a_broker_prints_json_lines(start_daemon, write_wav, one_scream):
    daemon = start_daemon("--input", write_wav(one_scream))
    assert daemon.process.wait(60) == 0
    messages = [json.loads(line) for line in daemon.output.splitlines()]
    assert [message["state"] for message in messages if message["topic"] == "metro/T1/2/shout"] == ["start", "end"]
    assert "no broker" in daemon.log


def test_full_output_pipe_does_not_block_the_daemon(long_recording):
    port = allocate_port()
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    command = [CLI_PATH, "run", "--input", long_recording, "--metrics", str(port)]
    with subprocess.Popen(command, stdout=writer, stderr=writer) as daemon:
        try:
            wait_until(lambda: "shout_detector_events_total 1" in http_get(port, "/metrics")[1])
            daemon.terminate()
            assert daemon.wait(30) == 0
        finally:
            daemon.kill()
            os.close(reader)
            os.close(writer)


@pytest.fixture(scope="module")
def terminated_run(tmp_path_factory):
    """A daemon that is scraped and then receives SIGTERM while an event is open."""
    with Scenario(tmp_path_factory.mktemp("terminated")) as scenario:
        subscriber = scenario.subscriber
        environment = {"SHOUT_DETECTOR_DETECTION_HOLD_S": "60"}
        daemon = scenario.start_daemon("--input", scenario.write_wav(make_long_recording()), environment=environment)
        start = subscriber.wait_for_message("shout", state="start")
        subscriber.wait_for_message("status", state="online")
        names = ("events_total", "broker_connected", "microphone_up", "audio_heard_seconds_total")
        run = SimpleNamespace(subscriber=subscriber, start=start, health=daemon.get("/health"))
        run.metrics = {name: daemon.read_metric(name) for name in (*names, "stage_seconds_sum", "level_dbfs")}
        run.metrics_text = daemon.get("/metrics")[1]
        run.exit_code = daemon.stop()
        yield run


def test_sigterm_ends_the_open_event(terminated_run):
    assert terminated_run.subscriber.wait_for_message("shout", state="end")["id"] == terminated_run.start["id"]


def test_sigterm_is_a_clean_shutdown(terminated_run):
    assert terminated_run.exit_code == 0
    wait_until(lambda: terminated_run.subscriber.get_status_summary() == ["stopped"])
    assert not terminated_run.subscriber.get_payloads("status", state="lost")


def test_health_endpoint_reports_online(terminated_run):
    assert terminated_run.health == (200, '{"state": "online", "problems": {}}')


def test_metrics_reflect_the_run(terminated_run):
    metrics = terminated_run.metrics
    assert metrics["events_total"] == 1
    assert metrics["broker_connected"] == 1
    assert metrics["microphone_up"] == 1
    assert metrics["audio_heard_seconds_total"] > 1.5
    assert metrics["stage_seconds_sum"] > 0
    assert -60 < metrics["level_dbfs"] < -10


def test_metrics_pass_promtool(terminated_run):
    command = [require_program("promtool"), "check", "metrics"]
    subprocess.run(command, input=terminated_run.metrics_text, text=True, check=True)


@pytest.fixture(scope="module")
def duplicates(tmp_path_factory):
    """Two daemons with the same train and carriage. The first is killed after both have published an event."""
    with Scenario(tmp_path_factory.mktemp("duplicates")) as scenario:
        subscriber = scenario.subscriber
        path = scenario.write_wav(make_long_recording())
        daemons = [scenario.start_daemon("--input", path, "--state-dir", name) for name in "ab"]
        wait_until(lambda: len(subscriber.get_payloads("shout", state="end")) == 2)
        wait_until(lambda: all("duplicate_box" in daemon.get("/health")[1] for daemon in daemons))
        run = SimpleNamespace(logs=[daemon.log for daemon in daemons], statuses=subscriber.get_payloads("status"))
        daemons[0].process.kill()
        subscriber.wait_for_message("status", state="lost")
        run.final_summary = wait_until(lambda: (summary := subscriber.get_status_summary()) != ["lost"] and summary)
        return run


def test_duplicate_boxes_do_not_evict_each_other(duplicates):
    assert [log.count("connected to") for log in duplicates.logs] == [1, 1]
    assert "lost" not in {status["state"] for status in duplicates.statuses}


def test_duplicate_boxes_have_different_ids(duplicates):
    assert len({status["box"] for status in duplicates.statuses}) == 2


def test_surviving_duplicate_overwrites_the_last_will(duplicates):
    assert duplicates.final_summary == ["degraded", "duplicate_box"]


def test_killed_daemon_is_reported_as_lost(start_daemon, broker, subscriber, long_recording):
    daemon = start_daemon("--input", long_recording, "--broker", broker.url)
    subscriber.wait_for_message("status", state="online")
    daemon.process.kill()
    wait_until(lambda: subscriber.get_status_summary() == ["lost"])


def test_alert_survives_a_kill_during_an_outage(
    start_daemon, enter_context, broker, subscriber, long_recording, write_wav
):
    proxy = enter_context(TcpProxy(broker.port))
    proxy.drops_traffic = True
    daemon = start_daemon("--input", long_recording, "--broker", proxy.url)
    wait_until(lambda: daemon.read_metric("storing_seconds_count"))
    assert "broker_unreachable" in daemon.get("/health")[1]
    daemon.process.kill()
    assert start_daemon("--input", write_wav(audio.make_ride(1)), "--broker", broker.url).process.wait(60) == 0
    assert subscriber.wait_for_message("shout", state="start")["late"]


def test_suspended_broker_does_not_block_the_daemon(start_daemon, broker, long_recording):
    broker.suspend()
    daemon = start_daemon("--input", long_recording, "--broker", broker.url)
    wait_until(lambda: daemon.read_metric("events_total"))
    assert daemon.stop() == 0


def test_unwritable_state_directory_only_degrades_the_status(start_daemon, broker, subscriber, long_recording):
    start_daemon("--input", long_recording, "--broker", broker.url, "--state-dir", long_recording / "state")
    subscriber.wait_for_message("shout")
    wait_until(lambda: subscriber.get_status_summary() == ["degraded", "outbox_unwritable"])


def test_occupied_metrics_port_does_not_stop_detection(start_daemon, broker, subscriber, long_recording):
    daemon = start_daemon("--input", long_recording, "--broker", broker.url, "--metrics", f"127.0.0.1:{broker.port}")
    subscriber.wait_for_message("shout")
    assert "cannot serve metrics" in daemon.log


@pytest.fixture(scope="module")
def telemetry_subscriber(tmp_path_factory):
    """The subscriber of a daemon that reads the vehicle's speed and a retained next stop."""
    with Scenario(tmp_path_factory.mktemp("telemetry")) as scenario:
        config = "vehicle: {speed_topic: vehicle/speed, fresh_s: 1, next_stop_topic: stop}\n"
        (scenario.directory / "box.yaml").write_text(config)
        scenario.subscriber.publish("stop", {"name": "Harbour"}, retain=True)
        scenario.start_daemon("--input", scenario.write_wav(make_long_recording()), "--config", "box.yaml")
        yield scenario.subscriber


def test_alert_includes_the_next_stop(telemetry_subscriber):
    assert telemetry_subscriber.wait_for_message("shout", state="end")["next_stop"] == "Harbour"


def test_vehicle_speed_sets_the_phase_until_it_expires(telemetry_subscriber):
    subscriber = telemetry_subscriber
    phases = wait_until(
        lambda: (
            subscriber.client.publish("vehicle/speed", "15")
            and subscriber.get_payloads("environment", source="vehicle")
        )
    )
    assert phases[0]["state"] == "cruise"
    wait_until(lambda: subscriber.get_payloads("environment")[-1]["source"] == "acoustic")


@pytest.mark.parametrize("password_source", ["file", "credential", "url"])
def test_broker_login_does_not_log_the_password(start_daemon, enter_context, tmp_path, write_wav, password_source):
    password_path = tmp_path / "passwords"
    subprocess.run([require_program("mosquitto_passwd"), "-b", "-c", password_path, "box", "s3cr/t"], check=True)
    broker = enter_context(Mosquitto(tmp_path, f"password_file {password_path}"))
    subscriber = enter_context(Subscriber(broker.port, login=("box", "s3cr/t")))
    (tmp_path / "mqtt-password").write_text("s3cr/t\r\n", encoding="utf-8-sig")
    login, environment = {
        "file": ("box", {"SHOUT_DETECTOR_MQTT_PASSWORD_FILE": "mqtt-password"}),
        "credential": ("box", {"CREDENTIALS_DIRECTORY": str(tmp_path)}),
        "url": ("box:s3cr%2Ft", {}),
    }[password_source]
    url = f"mqtt://{login}@127.0.0.1:{broker.port}"
    daemon = start_daemon("--input", write_wav(audio.make_ride(1)), "--broker", url, environment=environment)
    subscriber.wait_for_message("status", state="stopped")
    assert "s3cr" not in daemon.log


def test_daemon_notifies_systemd(start_daemon, long_recording):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0shout-{os.getpid()}")
        systemd.settimeout(30)
        daemon = start_daemon("--input", long_recording, environment={"NOTIFY_SOCKET": f"@shout-{os.getpid()}"})
        assert systemd.recv(100) == b"READY=1"
        assert {systemd.recv(100) for _ in range(5)} == {b"WATCHDOG=1", b"STATUS=online"}
        daemon.process.terminate()
        wait_until(lambda: systemd.recv(100) == b"STOPPING=1")


@pytest.fixture(scope="module")
def traced_run(tmp_path_factory, one_scream):
    """The network and file system calls of a daemon that delivers one event."""
    calls = "connect,sendto,sendmsg,bind,open,openat,creat,mkdir,mkdirat,rename,renameat,renameat2,unlink,unlinkat"
    strace = (require_program("strace"), "-f", "--seccomp-bpf", "-o", "trace", "-e", f"trace={calls}", CLI_PATH)
    directory = tmp_path_factory.mktemp("traced")
    environment = {"PYTHONDONTWRITEBYTECODE": "1", "ORT_DISABLE_TELEMETRY": "0", "HOME": str(directory / "home")}
    with Scenario(directory) as scenario:
        daemon = scenario.start_daemon(
            "--input", scenario.write_wav(one_scream), command=strace, environment=environment
        )
        assert daemon.process.wait(90) == 0
        assert scenario.subscriber.get_payloads("shout")
    lines = (directory / "trace").read_text().splitlines()
    return SimpleNamespace(lines=lines, broker_port=scenario.broker.port, state_directory=directory / "state")


def test_daemon_connects_only_to_its_broker(traced_run):
    connections = [line for line in traced_run.lines if "sa_family" in line and " bind(" not in line]
    broker_address = f'htons({traced_run.broker_port}), sin_addr=inet_addr("127.0.0.1")'
    assert connections
    assert [line for line in connections if broker_address not in line] == []


def test_daemon_writes_only_to_its_state_directory(traced_run):
    write_pattern = r"O_WRONLY|O_RDWR|O_CREAT|(creat|mkdir|rename|unlink)\w*\("
    writes = [line for line in traced_run.lines if re.search(write_pattern, line)]
    paths = {re.sub(r"/(outbox|box-id).*", "", path) for line in writes for path in re.findall(r'"(.*?)"', line)}
    assert paths == {str(traced_run.state_directory)}


@pytest.mark.parametrize(
    "target", ["core.pipeline.Pipeline.process_pending_audio", "daemon.delivery.outbox_store.OutboxStore._run_writer"]
)
def test_crash_is_not_reported_as_clean_shutdown(start_daemon, broker, subscriber, long_recording, target):
    program = f"""
import sys, time
from unittest.mock import patch
from detector.cli import main
def raise_error(*_):
    time.sleep(1)
    raise RuntimeError("a bug")
with patch("detector.{target}", raise_error):
    sys.exit(main(sys.argv[1:]))
"""
    daemon = start_daemon("--input", long_recording, "--broker", broker.url, command=(sys.executable, "-c", program))
    assert daemon.process.wait(60) == 1
    wait_until(lambda: subscriber.get_status_summary() == ["lost", "crashed"])
    assert not subscriber.get_payloads("status", state="stopped")
    assert "a bug" in daemon.log


@pytest.fixture(scope="module")
def restart_subscriber(tmp_path_factory, one_scream):
    """The subscriber of a box that has run twice, with one event in each run."""
    with Scenario(tmp_path_factory.mktemp("restart")) as scenario:
        for _ in range(2):
            assert scenario.start_daemon("--input", scenario.write_wav(one_scream)).process.wait(60) == 0
        wait_until(lambda: len(scenario.subscriber.get_payloads("status", state="stopped")) == 2)
    return scenario.subscriber


def test_box_id_persists_across_restarts(restart_subscriber):
    first, second = restart_subscriber.get_payloads("status", state="stopped")
    assert first["box"]
    assert first["box"] == second["box"] == restart_subscriber.get_payloads("shout")[0]["box"]


def test_journal_persists_across_restarts(restart_subscriber):
    statuses = restart_subscriber.get_payloads("status", state="stopped")
    counts = {status["boot"]: len(restart_subscriber.get_payloads("shout", boot=status["boot"])) for status in statuses}
    assert statuses[1]["journal"] == [{"boot": boot, "first": 1, "last": count} for boot, count in counts.items()]


def test_restart_is_not_a_duplicate_box(restart_subscriber):
    assert "duplicate_box" not in json.dumps(restart_subscriber.get_payloads("status"))
