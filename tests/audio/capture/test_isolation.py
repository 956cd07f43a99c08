"""The capture process's isolation from the daemon."""

import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest

from detector.audio.source import PacedSource
from detector.audio.source_factory import open_source
from detector.daemon.service import run_service
from detector.settings import parser
from detector.settings.loader import Settings
from tests.support.machine import wait_until


def test_close_during_spawn_opens_no_input(monkeypatch, tmp_path):
    is_spawning, is_closed = threading.Event(), threading.Event()
    request_path = tmp_path / "request"
    request_path.touch()
    popen = subprocess.Popen
    processes = []

    def spawn_after_close(_command, **options):
        is_spawning.set()
        assert is_closed.wait(60)
        processes.append(popen(["tee", request_path], **options))
        return processes[0]

    monkeypatch.setattr(subprocess, "Popen", spawn_after_close)
    with closing(open_source("default", Settings())):
        assert is_spawning.wait(60)
    is_closed.set()
    wait_until(lambda: processes and processes[0].returncode is not None)
    assert request_path.read_text() == ""


@pytest.mark.parametrize("blocked_call", ["__init__", "wait"])
def test_blocked_capture_process_delays_no_other_microphone(
    enter_context, monkeypatch, capfd, one_scream, blocked_call
):
    is_blocked, may_continue = threading.Event(), threading.Event()
    original = getattr(subprocess.Popen, blocked_call)

    def wait_before_call(*arguments, **keywords):
        is_blocked.set()
        assert may_continue.wait(60)
        return original(*arguments, **keywords)

    monkeypatch.setattr("detector.audio.capture.process_source.CAPTURE_COMMAND", [sys.executable, "-c", "input()"])
    monkeypatch.setattr(subprocess.Popen, blocked_call, wait_before_call)
    microphones = [{"name": "broken", "input": "broken"}, {"name": "healthy", "input": "healthy"}]
    settings = parser.parse_document(Settings, {"metrics": "off", "microphones": microphones})
    broken = enter_context(closing(open_source("broken", settings)))
    wait_until(lambda: broken.read(0.01) or is_blocked.is_set())
    sources = {"broken": broken, "healthy": PacedSource(iter(np.split(one_scream[:, None], 100)), 16_000)}
    output = []

    def has_alert():
        output.append(capfd.readouterr().out)
        return '"type": "shout"' in "".join(output)

    try:
        assert run_service(settings, sources, has_alert)
    finally:
        may_continue.set()
    assert '"microphone": "healthy"' in "".join(output)
