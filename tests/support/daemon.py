"""Runs the daemon as a subprocess, as its users do."""

import contextlib
import os
import subprocess

import soundfile
from prometheus_client.parser import text_string_to_metric_families

from tests.support.broker import Mosquitto, Subscriber
from tests.support.machine import CLI_PATH, allocate_port, http_get


class Daemon(contextlib.AbstractContextManager):
    def __init__(self, directory, *arguments, environment=None, command=(CLI_PATH,), stdin=None):
        self.port = allocate_port()
        self._log_path, self._output_path = (directory / f"daemon-{self.port}.{suffix}" for suffix in ("log", "out"))
        default_flags = [
            "--train",
            "T1",
            "--carriage",
            "2",
            "--state-dir",
            directory / "state",
            "--metrics",
            str(self.port),
        ]
        with self._log_path.open("w") as log, self._output_path.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "run", *default_flags, *arguments],
                cwd=directory,
                stdin=stdin,
                env=os.environ | (environment or {}),
                stdout=output,
                stderr=log,
            )

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def output(self):
        return self._output_path.read_text()

    def get(self, path):
        return http_get(self.port, path)

    def read_metric(self, name):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return sum(
            sample.value for family in families for sample in family.samples if sample.name == f"shout_detector_{name}"
        )

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        if "PYTEST_CURRENT_TEST" in os.environ:
            print(self.log)


class Scenario(contextlib.ExitStack):
    """A broker, a subscriber and daemons in `directory`, for a module-scoped fixture that several tests share."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory

    def __enter__(self):
        self.broker = self.enter_context(Mosquitto(self.directory))
        self.subscriber = self.enter_context(Subscriber(self.broker.port))
        return self

    def write_wav(self, samples, name="audio.wav", rate_hz=16_000):
        soundfile.write(self.directory / name, samples, rate_hz)
        return self.directory / name

    def start_daemon(self, *arguments, **options):
        return self.enter_context(Daemon(self.directory, "--broker", self.broker.url, *arguments, **options))
