"""Runs every command as a process with its default flags.

A run sets only required arguments, addresses that must be the test's own, and a limit where the default takes minutes.
"""

import contextlib
import os
import subprocess

import numpy as np
import pytest
import soundfile

from detector.cli import COMMANDS
from tests.support import audio
from tests.support.broker import Mosquitto
from tests.support.machine import CLI_PATH, allocate_port, http_get, is_listening, wait_until
from tests.support.microphone import VirtualMicrophone

TIMEOUT_S = 600


class CommandRunner:
    """Runs commands with `directory` as their working and home directory, and with servers in `exit_stack`."""

    def __init__(self, directory, exit_stack):
        self.directory = directory
        self._exit_stack = exit_stack
        self._environment = {"PATH": os.environ["PATH"], "HOME": str(directory)}

    def start(self, *arguments):
        command = [CLI_PATH, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, cwd=self.directory, env=self._environment, **pipes)
        self._exit_stack.enter_context(process)
        self._exit_stack.callback(process.kill)
        return process

    def run(self, *arguments):
        return read_output(self.start(*arguments))

    def write_recording(self, duration_s=12):
        samples = audio.mix_at_times(audio.make_ride(duration_s), audio.make_scream(), 2)
        soundfile.write(self.directory / "line.wav", samples, 16_000)
        (self.directory / "line.txt").write_text(f"0\t{duration_s}\tcruise\n2\t3\tscream\n")
        return self.directory / "line.wav"

    def start_microphone(self):
        microphone = self._exit_stack.enter_context(VirtualMicrophone())
        microphone.play(self.write_recording(duration_s=60))
        self._environment |= microphone.environment

    def start_broker(self):
        return self._exit_stack.enter_context(Mosquitto(self.directory)).url

    def start_dashboard(self):
        port = allocate_port()
        process = self.start("dashboard", "--broker", self.start_broker(), "--listen", port)
        wait_until(lambda: is_listening(port) or process.poll() is not None)
        return process, port


def read_output(process):
    """Wait until `process` exits, assert that it succeeded, and return its standard output."""
    output, log = process.communicate(timeout=TIMEOUT_S)
    assert process.returncode == 0, output + log
    assert "Traceback" not in log
    return output


def run_daemon(runner):
    runner.start_microphone()
    port = allocate_port()
    process = runner.start("run", "--metrics", port)
    wait_until(lambda: http_get(port, "/health")[0] == 200 or process.poll() is not None)
    process.terminate()
    return read_output(process)


def run_devices(runner):
    runner.start_microphone()
    return runner.run("devices")


def run_doctor(runner):
    runner.start_microphone()
    return runner.run("doctor", "--broker", runner.start_broker(), "--metrics", allocate_port())


def run_dashboard(runner):
    process, port = runner.start_dashboard()
    assert http_get(port, "/")[0] == 200
    process.terminate()
    return read_output(process)


def run_fleet(runner):
    _, port = runner.start_dashboard()
    return runner.run("fleet", "list", "--url", f"http://127.0.0.1:{port}/")


def run_provision(runner):
    fleet = "shore: {host: shore.example.org}\ntrains: [{name: T01, broker_host: 10.0.0.1, carriages: [1]}]\n"
    (runner.directory / "fleet.yaml").write_text(fleet)
    return runner.run("provision", "fleet.yaml", "--output", "site")


def run_train(runner):
    return runner.run("train", "--from", "shipped", runner.write_recording(), "--output", "line.onnx", "--steps", 2)


def run_calibrate(runner):
    """The default budget needs at least an hour of audio."""
    soundfile.write(runner.directory / "hour.wav", np.tile(audio.make_ride(61), 60), 16_000)
    return runner.run("calibrate", "hour.wav")


# By command: a function that runs it, and text that its standard output must contain.
DEFAULT_RUNS = {
    "demo": (lambda runner: runner.run("demo", "--duration", 2), "simulated"),
    "run": (run_daemon, '"stopped"'),
    "scan": (lambda runner: runner.run("scan", runner.write_recording()), "1 shout event"),
    "devices": (run_devices, "pulse"),
    "doctor": (run_doctor, "microphone"),
    "dashboard": (run_dashboard, "http://127.0.0.1:"),
    "accounts": (lambda runner: runner.run("accounts", "list"), "no accounts"),
    "fleet": (run_fleet, ""),
    "provision": (run_provision, "site"),
    "bench": (lambda runner: runner.run("bench", "--count", 1), "p95"),
    "simulate": (lambda runner: runner.run("simulate", "ride.wav"), "ride.txt"),
    "train": (run_train, "line.onnx"),
    "evaluate": (lambda runner: runner.run("evaluate", runner.write_recording()), "cruise"),
    "calibrate": (run_calibrate, "threshold:"),
}


def test_every_command_has_default_run():
    assert DEFAULT_RUNS.keys() == COMMANDS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("command", DEFAULT_RUNS)
def test_command_succeeds_with_default_flags(command, tmp_path):
    run_command, expected_text = DEFAULT_RUNS[command]
    with contextlib.ExitStack() as exit_stack:
        assert expected_text in run_command(CommandRunner(tmp_path, exit_stack))
