"""Failures of the system, as opposed to bad input, give one line with a cause and a remedy, and exit code 1."""

import errno
import multiprocessing
import threading

import numpy as np
import pytest

from detector.api import process_pool
from detector.cli import scan
from tests.support import audio
from tests.support.machine import wait_until


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (TimeoutError(), "TimeoutError; check the network and the system's load"),
        (ConnectionResetError(), "ConnectionResetError; check the network and the server"),
        (MemoryError(), "MemoryError; free some memory"),
        (EOFError(), "EOFError; check that the input is complete"),
        (OSError(), "OSError; check the disk"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space left on device; check the disk"),
    ],
)
def test_system_error_message_has_cause_with_remedy(run_cli, monkeypatch, error, expected_message):
    def raise_error(_options):
        raise error

    monkeypatch.setattr(scan, "execute", raise_error)
    result = run_cli("scan", "a.wav")
    (message,) = result.errors
    assert result.status == 1
    assert message.startswith(f"shout-detector: {expected_message}")


def test_killed_scan_worker_is_reported_in_one_line(run_cli, write_wav, monkeypatch):
    paths = [write_wav(np.tile(audio.make_ride(20), 4), f"{index}.wav") for index in range(2)]
    monkeypatch.setattr(process_pool, "get_usable_core_count", lambda: 2)
    existing_children = set(multiprocessing.active_children())

    def kill_worker():
        wait_until(lambda: set(multiprocessing.active_children()) - existing_children).pop().kill()

    killer_thread = threading.Thread(target=kill_worker)
    killer_thread.start()
    result = run_cli("scan", *paths)
    killer_thread.join()
    (message,) = result.errors
    assert result.status == 1
    assert "a worker process ended abruptly; check the free memory" in message
