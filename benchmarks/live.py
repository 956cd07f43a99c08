"""Measures resource usage and latency in real time, on a virtual 48 kHz microphone."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile

from detector.bench.resource_usage import list_process_tree, read_memory_mb
from detector.model import ModelDescription
from detector.offline.thesis.networks import SystemNetwork
from detector.offline.thesis.recipe import SystemRecipe
from detector.offline.training.export import export_system
from detector.settings import parser
from tests.support import audio
from tests.support.broker import Mosquitto, Subscriber
from tests.support.daemon import Daemon
from tests.support.machine import CLI_PATH, PROJECT_ROOT, wait_until
from tests.support.microphone import VirtualMicrophone

WARM_UP_S = 2
MONO_SETTINGS = {"rate_hz": 48_000, "channels": 1}


@contextmanager
def play_ride(directory, duration_s, channels=1):
    soundfile.write(directory / "ride.wav", np.tile(audio.make_ride(duration_s + 15)[:, None], channels), 16_000)
    with VirtualMicrophone(channels) as microphone:
        microphone.play(directory / "ride.wav")
        yield microphone


@contextmanager
def run_daemon(directory, microphone, command=(CLI_PATH,), /, **settings):
    (directory / "box.yaml").write_text(json.dumps({"input": "pulse"} | settings))
    with Mosquitto(directory) as broker, Subscriber(broker.port) as subscriber:
        started_at = time.monotonic()
        arguments = ["--config", "box.yaml", "--broker", broker.url]
        with Daemon(directory, *arguments, environment=microphone.environment, command=command) as daemon:
            subscriber.wait_for_message("status", state="online")
            yield daemon, broker, subscriber, time.monotonic() - started_at


def read_precise_cpu_time_s(pid):
    """Sum the scheduler's nanosecond counters, because the 10 ms ticks in /proc/PID/stat are too coarse."""
    threads = (thread for member in list_process_tree(pid) for thread in Path(f"/proc/{member}/task").iterdir())
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def measure_cpu_fraction(pid, duration_s):
    time.sleep(WARM_UP_S)
    before_s = read_precise_cpu_time_s(pid)
    time.sleep(duration_s)
    return (read_precise_cpu_time_s(pid) - before_s) / duration_s


def measure_usage(pid, duration_s):
    return f"{measure_cpu_fraction(pid, duration_s):.2%} of a core, {read_memory_mb(pid):.0f} MB"


def measure_daemon_configurations(directory, duration_s):
    eight_microphones = [{"name": number, "channel": number} for number in range(1, 9)]
    for name, settings in {
        "the daemon": {"microphone": MONO_SETTINGS},
        "eight microphones": {"microphone": MONO_SETTINGS | {"channels": 8}, "microphones": eight_microphones},
        **{f"calm_block_ms: {ms}": {"microphone": MONO_SETTINGS | {"calm_block_ms": ms}} for ms in (40, 320)},
    }.items():
        channels = settings["microphone"]["channels"]
        with (
            play_ride(directory, duration_s, channels) as microphone,
            run_daemon(directory, microphone, **settings) as (daemon, *_),
        ):
            yield name, measure_usage(daemon.process.pid, duration_s)


def measure_baselines(directory, duration_s):
    # Untrained weights take as long as trained ones.
    recipe = parser.parse_document(SystemRecipe, parser.read_yaml(PROJECT_ROOT / "models" / "thesis" / "lstm-256.yaml"))
    export_system(
        SystemNetwork(recipe),
        ModelDescription("", recipe.features.settings, 1, recipe.rule, task="voice"),
        directory / "plain.onnx",
    )
    # Extract only the model, because installing the package would pull in torchaudio.
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "silero-vad", "-d", directory], check=True
    )
    with zipfile.ZipFile(next(directory.glob("silero_vad-*.whl"))) as wheel:
        silero = wheel.extract("silero_vad/data/silero_vad.onnx", directory)
    for name, model in {"plain": directory / "plain.onnx", "silero": silero}.items():
        command = [sys.executable, PROJECT_ROOT / "benchmarks" / "baselines.py", name, model]
        with (
            play_ride(directory, duration_s) as microphone,
            subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | microphone.environment) as process,
        ):
            assert process.stdout.readline() == b"listening\n"
            usage = measure_usage(process.pid, duration_s)
            assert process.poll() is None
            process.kill()
        yield name, usage


def measure_latency(directory, count):
    with Mosquitto(directory) as broker, VirtualMicrophone() as microphone:
        mono = {"SHOUT_DETECTOR_MICROPHONE_RATE_HZ": "48000", "SHOUT_DETECTOR_MICROPHONE_CHANNELS": "1"}
        for load in (0, os.cpu_count()):
            command = [CLI_PATH, "bench", "--json", "--broker", broker.url, "--state-dir", directory]
            command += ["--play", "pulse", "--input", "pulse"]
            output = subprocess.check_output(
                [*command, f"--count={count}", "--quarrels=0", "--harmless=0", f"--load={load}"],
                env=os.environ | microphone.environment | mono,
            )
            result = json.loads(output)
            ring_ms = [alert["ring_to_subscriber"] for alert in result["alerts_ms"]]
            yield (
                f"bench, load {load}, {len(ring_ms)} of {count} detected",
                f"ring to subscriber: mean {np.mean(ring_ms):.0f} ms, {result['latency_ms']['ring_to_subscriber']}; "
                f"total: {result['latency_ms']['total']}",
            )


def measure_reaction_times(directory):
    with (
        play_ride(directory, 0) as microphone,
        run_daemon(directory, microphone) as (daemon, broker, subscriber, start_s),
    ):
        yield "start to `online`", f"{start_s:.1f} s"
        microphone.stop_playing()
        yield "silence to `degraded`", measure_wait(lambda: subscriber.get_status_summary()[0] == "degraded")
        microphone.play(directory / "ride.wav")
        wait_until(lambda: subscriber.get_status_summary() == ["online"])
        microphone.server.send_signal(signal.SIGSTOP)
        yield "stall to `degraded`", measure_wait(lambda: subscriber.get_status_summary()[0] == "degraded")
        broker.suspend()
        daemon.process.terminate()
        yield "SIGTERM to exit, microphone and broker frozen", measure_wait(lambda: daemon.process.poll() is not None)
        broker.resume()


def measure_wait(condition):
    started_at = time.monotonic()
    wait_until(condition)
    return f"{time.monotonic() - started_at:.1f} s"
