"""The daemon on real PortAudio, with faults injected into its sound server."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from detector.audio.capture.ipc import MAX_BACKLOG_S
from detector.bench.resource_usage import list_process_tree
from tests.support import audio
from tests.support.daemon import Daemon
from tests.support.machine import CLI_PATH, wait_until
from tests.support.microphone import VirtualMicrophone


@pytest.fixture
def microphone(enter_context):
    return enter_context(VirtualMicrophone())


@pytest.fixture
def start_daemon(enter_context, tmp_path, broker, subscriber, microphone):
    def start_with_input(device="pulse"):
        return enter_context(
            Daemon(tmp_path, "--input", device, "--broker", broker.url, environment=microphone.environment)
        )

    return start_with_input


def test_devices_command_lists_the_microphone(microphone):
    listing = subprocess.check_output([CLI_PATH, "devices"], env=os.environ | microphone.environment, text=True)
    assert any(line.split()[0] == "pulse" for line in listing.splitlines())


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_capture_recovers_from_sound_server_failure(start_daemon, microphone, subscriber, write_wav, one_scream, fault):
    microphone.play(write_wav(audio.make_ride(60), "ride.wav"))
    daemon = start_daemon()
    subscriber.wait_for_message("status", state="online")
    microphone.server.send_signal(fault)
    wait_until(lambda: subscriber.get_status_summary() == ["degraded", "microphone_stalled"])
    assert daemon.get("/health")[0] == 503
    microphone.kill()
    microphone.start()
    microphone.play(write_wav(audio.make_ride(60), "ride.wav"))
    wait_until(lambda: subscriber.get_status_summary() == ["online"])
    microphone.play(write_wav(np.tile(one_scream, 10)))
    subscriber.wait_for_message("shout", state="start")
    microphone.server.send_signal(fault)
    subscriber.wait_for_message("shout", state="end")
    assert daemon.stop() == 0


def test_late_device_goes_online_only_with_a_signal(start_daemon, microphone, subscriber, write_wav):
    microphone.kill()
    start_daemon()
    assert "no device 'pulse'" in subscriber.wait_for_message("status")["problems"][0]["detail"]
    microphone.start()
    wait_until(lambda: subscriber.get_status_summary() == ["degraded", "microphone_silent"])
    (state,) = subscriber.get_payloads("status")[-1]["microphones"]
    assert state["name"] == "main"
    assert state["level_dbfs"] is None
    assert state["problem"] == "microphone_silent"
    assert not subscriber.get_payloads("status", state="online")
    microphone.play(write_wav(audio.make_ride(30)))
    wait_until(lambda: subscriber.get_status_summary() == ["online"])


def test_overloaded_daemon_catches_up_by_dropping_audio(start_daemon, microphone, subscriber, write_wav):
    microphone.play(write_wav(audio.make_ride(60)))
    daemon = start_daemon()
    subscriber.wait_for_message("status", state="online")
    daemon.process.send_signal(signal.SIGSTOP)
    microphone.wait_until_recorded(MAX_BACKLOG_S + 3)
    daemon.process.send_signal(signal.SIGCONT)
    wait_until(lambda: "overloaded" in subscriber.get_status_summary())
    assert daemon.read_metric("audio_dropped_seconds_total") > 0
    wait_until(lambda: daemon.read_metric("lag_seconds") < 1)


def test_capture_process_exits_with_a_killed_daemon(start_daemon, subscriber):
    daemon = start_daemon()
    subscriber.wait_for_message("status")
    pid = daemon.process.pid
    _, child = list_process_tree(pid)
    daemon.process.kill()
    wait_until(lambda: not os.path.exists(f"/proc/{child}/exe"))


def test_device_capture_process_does_not_load_numpy(start_daemon, subscriber):
    daemon = start_daemon()
    subscriber.wait_for_problem("microphone_silent")
    _, child = list_process_tree(daemon.process.pid)
    memory_map = Path(f"/proc/{child}/maps").read_text()
    assert "libportaudio" in memory_map
    assert "numpy" not in memory_map
