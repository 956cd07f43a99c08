"""Measures one recording along the path player -> daemon -> broker -> subscriber."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from tqdm import tqdm

from detector.audio.capture.devices import Device
from detector.audio.files import AudioFile
from detector.bench.arrival_times import ArrivalTimes
from detector.bench.broker_probe import check_round_trip
from detector.bench.instrumented_daemon import DaemonTrace, run_instrumented_daemon
from detector.bench.player import Playback, play_recording
from detector.bench.resource_usage import read_cpu_time_s, read_memory_mb
from detector.core.types import FloatArray
from detector.errors import InputError
from detector.offline.labels import Recording
from detector.settings.loader import Settings
from detector.settings.microphones import MicrophonePlacement
from detector.threads import run_in_background

DRAIN_DURATION_S = 1.0
SAMPLING_INTERVAL_S = 0.5
_SPAWN = multiprocessing.get_context("spawn")


class UsageSample(NamedTuple):
    timestamp: float
    cpu_s: float
    memory_mb: float


@dataclass
class Measurement:
    trace: DaemonTrace = field(default_factory=DaemonTrace)
    dashboard: ArrivalTimes = field(default_factory=ArrivalTimes)
    usage: list[UsageSample] = field(default_factory=list)
    playback: Playback | None = None
    timeline: FloatArray = field(default_factory=lambda: np.empty((0, 2)))  # rows of position_s and timestamp

    @property
    def subscriber(self) -> ArrivalTimes:
        return self.trace.arrivals

    @property
    def delivered_ids(self) -> set[str]:
        return self.trace.alerts.keys() & self.subscriber.alert_at.keys()

    @property
    def alarm_ids(self) -> set[str]:
        return self.trace.alerts.keys() & self.subscriber.alarm_at.keys()


def measure_recording(settings: Settings, recording: Recording, device: Device | None) -> Measurement:
    """Play `recording` on `device`. If `device` is None, the daemon reads the file itself, in real time."""
    result = Measurement()
    if device is None:  # each microphone gets the file as an input of its own
        placements = tuple(MicrophonePlacement(item.name, input=item.name) for item in settings.placements)
        settings = replace(settings, microphones=placements)
    with AudioFile(recording.path) as file:
        duration_s = file.duration_s
    check_round_trip(settings)
    with _spawn_daemon(settings, None if device else recording.path) as (pid, pipe):
        _receive_from_daemon(pipe)
        with _sample_usage(pid, result.usage, recording.path.name, duration_s):
            if device:
                result.playback = play_recording(recording.path, device, pipe.poll)
                time.sleep(DRAIN_DURATION_S)
                os.kill(pid, signal.SIGTERM)
            result.trace = _receive_from_daemon(pipe)
    if result.playback:
        result.timeline = result.playback.timeline
    else:
        started_at = result.trace.started_at or 0
        result.timeline = np.array([[0, started_at], [duration_s, started_at + duration_s]])
    return result


def _receive_from_daemon(pipe: Connection) -> DaemonTrace:
    try:
        message = pipe.recv()
    except EOFError:
        raise SystemExit("shout-detector: the daemon has failed; see its log above") from None
    if isinstance(message, InputError):
        raise message
    return message


@contextmanager
def _spawn_daemon(settings: Settings, recording_path: Path | None) -> Iterator[tuple[int, Connection]]:
    reader, writer = _SPAWN.Pipe(duplex=False)
    process = _SPAWN.Process(target=run_instrumented_daemon, args=(settings, recording_path, writer))
    process.start()
    writer.close()
    try:
        yield cast(int, process.pid), reader
    finally:
        process.terminate()
        process.join(DRAIN_DURATION_S)
        process.kill()
        reader.close()


def _sample_usage(pid: int, samples: list[UsageSample], title: str, duration_s: float) -> AbstractContextManager[None]:
    """Append the resource usage of `pid` to `samples` periodically, and show a progress bar for `duration_s`."""

    def sample_until_stopped(stop_event: threading.Event) -> None:
        bar_format = "{l_bar}{bar}| {remaining}"
        with tqdm(desc=title, total=duration_s, bar_format=bar_format, disable=None, leave=False) as bar:
            while not stop_event.wait(SAMPLING_INTERVAL_S):
                with suppress(OSError):  # the process has just exited
                    if memory_mb := read_memory_mb(pid):
                        samples.append(UsageSample(time.monotonic(), read_cpu_time_s(pid), memory_mb))
                bar.update(min(SAMPLING_INTERVAL_S, duration_s - bar.n))

    return run_in_background(sample_until_stopped)


@contextmanager
def generate_cpu_load(core_count: int) -> Iterator[None]:
    workers = [_SPAWN.Process(target=_run_busy_loop, args=[os.getpid()], daemon=True) for _ in range(core_count)]
    for worker in workers:
        worker.start()
    try:
        yield
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def _run_busy_loop(parent_pid: int) -> None:
    with suppress(KeyboardInterrupt):
        while os.getppid() == parent_pid:
            sum(range(100_000))
