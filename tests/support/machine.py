"""Paths, system programs, ports and polling for tests."""

import itertools
import os
import random
import shutil
import socket
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).parents[2]
CLI_PATH = str(Path(sys.executable).with_name("shout-detector"))
CORPUS_DIRECTORY = PROJECT_ROOT.parent / "shared" / "corpus"
QUICK_VARIABLE = "TESTS_ARE_QUICK"


def skip_test(reason):
    """Skip the current test. In CI, conftest.py turns the skip into a failure."""
    pytest.skip(reason)


def require_program(name):
    _skip_if_quick()
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or skip_test(f"{name} is not installed")


def require_corpus(relative_path):
    _skip_if_quick()
    if not CORPUS_DIRECTORY.is_dir():
        skip_test("this needs the corpus of real audio in ../shared/corpus, whose licences forbid passing it on")
    return CORPUS_DIRECTORY / relative_path


def _skip_if_quick():
    if os.environ.get(QUICK_VARIABLE):
        pytest.skip("--quick leaves out system programs and real audio")


def _cycle_worker_ports():
    """Cycle through ports that no other xdist worker uses, because an allocated port may not be bound yet."""
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    min_port, max_port = map(int, os.environ.get("TEST_PORT_RANGE", "15000-30000").split("-"))
    ports = list(range(min_port + worker_index, max_port, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))
    random.SystemRandom().shuffle(ports)
    return itertools.cycle(ports)


_PORTS = _cycle_worker_ports()


def allocate_port():
    """Return a free port below the ephemeral range, so that it is still free after a server restarts."""
    while True:
        port = next(_PORTS)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, timeout_s=30):
    """Poll `condition` until it returns a true value, and return that. `timeout_s` only guards against a hang."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout_s} s"
        time.sleep(0.02)
    return result


def http_get(port, path, headers=None):
    """Return the status code and body, or (None, "") if the connection fails."""
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=headers or {})
    try:
        with urllib.request.urlopen(request, timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""
