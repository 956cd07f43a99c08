import json
import logging
import os
import sys
import threading
from collections import Counter
from contextlib import ExitStack
from functools import lru_cache
from types import SimpleNamespace
from unittest.mock import patch

os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import soundfile
from hypothesis import settings

from detector import model
from detector.cli import main
from detector.throttled_log import ThrottledLogger
from tests.support import audio, machine
from tests.support.broker import Mosquitto, Subscriber

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# What --quick leaves out, besides the tests marked `slow` and those that need a system program or the corpus.
SLOW_PATHS = (
    "tests/bench/test_bench.py",
    "tests/test_endless_stream.py",
    "tests/test_installed.py",
    "tests/offline/simulation/",
    "tests/offline/training/",
)
# Slow files start first, so that the workers finish together. CPU-bound ones alternate with those that mostly wait.
FIRST_SCHEDULED_FILES = (
    "test_installed.py",
    "test_bench.py",
    "test_default_flags.py",
    "test_streams.py",
    "test_walk_through.py",
    "test_live_page.py",
    "test_thesis.py",
    "test_process_source.py",
    "test_endless_stream.py",
    "test_run.py",
    "test_accuracy.py",
    "test_commands.py",
    "test_train.py",
    "test_end_to_end.py",
    "test_through_a_tunnel.py",
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="for everyday work: leave out the slow tests")


def pytest_configure(config):
    # Container images often disable the bytecode cache, and each subprocess would then compile all of its imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    os.environ["PYTHONPATH"] = str(machine.PROJECT_ROOT / "tests/support/site")
    if config.getoption("quick"):
        os.environ[machine.QUICK_VARIABLE] = "1"
        config.option.reportchars = "fE"  # omit the long list of skipped tests


def pytest_ignore_collect(collection_path, config):
    """Skip the import of SLOW_PATHS under --quick, which avoids loading PyTorch."""
    path = os.path.relpath(collection_path, machine.PROJECT_ROOT)
    return (config.getoption("quick") and path.startswith(SLOW_PATHS)) or None


def pytest_collection_modifyitems(config, items):
    ranks = {name: rank for rank, name in enumerate(FIRST_SCHEDULED_FILES)}
    test_counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (ranks.get(item.path.name, len(ranks)), -test_counts[item.path], item.path))
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Turn a skip into a failure in CI on a machine that has the corpus."""
    report = yield
    must_run = os.environ.get("CI") and machine.CORPUS_DIRECTORY.is_dir() and not item.config.getoption("quick")
    if must_run and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"No test may skip here. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def cached_onnx_sessions():
    """A cache by graph contents. A session has no state, and hundreds of tests would open the same one in 0.1 s."""
    with patch.object(model, "_open_session", lru_cache(maxsize=8)(model._open_session)):
        yield


@pytest.fixture(autouse=True)
def cancel_deferred_log_summaries():
    """Cancel the ThrottledLogger timers of earlier tests, which would otherwise write to this test's captured log."""
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer) and ThrottledLogger.__name__ in repr(thread.function):
            thread.cancel()


@pytest.fixture(autouse=True)
def reset_command_state(monkeypatch):
    """Undo what a command sets for its whole process, so that no test depends on those that its worker ran before."""
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)  # restored on teardown
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("detector") and (logger := logging.getLogger(name)).level:
            logger.setLevel(logging.NOTSET)


@pytest.fixture
def enter_context():
    """A function that enters a context manager for the duration of the test."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def broker(enter_context, tmp_path):
    return enter_context(Mosquitto(tmp_path))


@pytest.fixture
def subscriber(enter_context, broker):
    return enter_context(Subscriber(broker.port))


@pytest.fixture
def write_wav(tmp_path):
    def write(samples, name="audio.wav", rate_hz=16_000, **options):
        soundfile.write(tmp_path / name, samples, rate_hz, **options)
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def one_scream():
    """Four simulated seconds with a scream from 1.5 s."""
    return audio.mix_at_times(audio.make_ride(4), audio.make_scream(), 1.5)


@pytest.fixture
def run_cli(capsys, caplog):
    """A function that runs a command in this process, and returns its exit status and parsed output."""

    def run(*arguments):
        caplog.clear()
        status = main([str(argument) for argument in arguments])
        stdout = capsys.readouterr().out
        errors = [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]
        lines = [json.loads(line) for line in stdout.splitlines() if line.startswith("{")]
        shouts = [line for line in lines if line.get("type") == "shout"]
        return SimpleNamespace(status=status, out=stdout, errors=errors, log=caplog.text, lines=lines, shouts=shouts)

    return run
