"""Compares this version with another installed version, on the same audio and in the same run."""

import json
import resource
import statistics
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import soundfile
import soxr

from benchmarks import live
from detector.bench.resource_usage import read_memory_mb
from tests.support import audio
from tests.support.machine import CLI_PATH
from tests.support.microphone import RATE_HZ, VirtualMicrophone

ROUND_COUNT = 3
LOOP_DURATION_S = 120
SCAN_MINUTES = {(16_000, 1): 60, (48_000, 2): 30}
FIRST_ONSET_S = 5
SOUND_INTERVAL_S = 4.013  # spreads the onsets over the positions within a block
MAX_SOUND_DURATION_S = 1.5
ALERT_TIMEOUT_S = 2.0
# With the evidence rule, earlier sounds do not speed up detection. These values pass the built-in check.
INDEPENDENT_EVENT_SETTINGS = {"hold_s": 0.3, "alarm_evidence_s": 2}


def compare_versions(directory, options):
    commands = {"this": (CLI_PATH,), "other": ("env", "-u", "PYTHONPATH", options.against)}
    yield from compare_scan_cpu(directory, commands)
    yield from compare_live_usage(directory, commands, options.seconds)
    yield from compare_latency(directory, commands, load_sounds(options.screams, options.sounds))


def run_alternately(commands, measure):
    """Return the results of `measure` for both `commands`, alternated so that changes in system load affect both."""
    results = {name: [] for name in commands}
    for _ in range(ROUND_COUNT):
        for name, command in commands.items():
            results[name].append(measure(name, command))
    return results["this"], results["other"]


def make_subdirectory(directory, name):
    (directory / name).mkdir(exist_ok=True)
    return directory / name


def compare_scan_cpu(directory, commands):
    def measure_cpu_s(_, command):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([*command, "scan", "--json", directory / "scan.wav"], capture_output=True, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    ride = audio.mix_at_times(audio.make_ride(LOOP_DURATION_S), audio.make_scream(), LOOP_DURATION_S / 2)
    for (rate_hz, channels), minutes in SCAN_MINUTES.items():
        loop = soxr.resample(ride, 16_000, rate_hz)
        with soundfile.SoundFile(directory / "scan.wav", "w", rate_hz, channels) as file:
            for _ in range(minutes * 60 // LOOP_DURATION_S):
                file.write(np.column_stack([np.roll(loop, channel * rate_hz // 100) for channel in range(channels)]))
        this_s, other_s = map(statistics.median, run_alternately(commands, measure_cpu_s))
        yield (
            f"scan, {minutes} min, {channels} x {rate_hz} Hz, CPU time",
            f"{this_s:.2f} s against {other_s:.2f} s: {other_s / this_s:.2f} times as fast",
        )


def compare_live_usage(directory, commands, duration_s):
    def measure_usage(name, command):
        with (
            live.play_ride(directory, duration_s) as microphone,
            live.run_daemon(make_subdirectory(directory, name), microphone, command, microphone=live.MONO_SETTINGS) as (
                daemon,
                *_,
            ),
        ):
            return live.measure_cpu_fraction(daemon.process.pid, duration_s), read_memory_mb(daemon.process.pid)

    (this_cpu, this_mb), (other_cpu, other_mb) = (
        np.median(usages, axis=0) for usages in run_alternately(commands, measure_usage)
    )
    yield "live CPU, of a core", f"{this_cpu:.2%} against {other_cpu:.2%}: {this_cpu / other_cpu:.0%} of it"
    yield "live memory, both processes", f"{this_mb:.0f} MB against {other_mb:.0f} MB"


def load_sounds(clip_directory, count):
    if clip_directory is None:
        return [audio.make_scream(seed) for seed in range(count)]
    paths = sorted(clip_directory.iterdir())
    clips = (soundfile.read(path, always_2d=True) for path in paths[:: max(len(paths) // count, 1)][:count])
    return [
        soxr.resample(sound[: round(MAX_SOUND_DURATION_S * rate_hz), 0], rate_hz, 16_000) for sound, rate_hz in clips
    ]


def compare_latency(directory, commands, sounds):
    """Run both `commands` on one microphone at once, and compare latency on the `sounds` that both detect."""
    onsets_s = FIRST_ONSET_S + SOUND_INTERVAL_S * np.arange(len(sounds))
    ride = np.resize(audio.make_ride(LOOP_DURATION_S), round((onsets_s[-1] + SOUND_INTERVAL_S) * 16_000))
    for sound, onset_s in zip(sounds, onsets_s, strict=True):
        ride = audio.mix_at_times(ride, sound, onset_s)
    soundfile.write(directory / "sounds.wav", soxr.resample(ride, 16_000, RATE_HZ), RATE_HZ)
    soundfile.write(directory / "ride.wav", audio.make_ride(LOOP_DURATION_S), 16_000)
    with VirtualMicrophone() as microphone, ExitStack() as stack:
        microphone.play(directory / "ride.wav")
        settings = {"microphone": live.MONO_SETTINGS, "detection": INDEPENDENT_EVENT_SETTINGS}
        boxes = [
            live.run_daemon(make_subdirectory(directory, name), microphone, commands[name], **settings)
            for name in commands
        ]
        subscribers = [stack.enter_context(box)[2] for box in boxes]
        microphone.stop_playing()
        started_at = play_timed(microphone, directory / "sounds.wav", len(ride) / 16_000)
        delays_ms = np.array([compute_delays_ms(subscriber, started_at + onsets_s) for subscriber in subscribers])
    this_count, other_count = np.isfinite(delays_ms).sum(axis=1)
    yield f"sounds detected, of {len(sounds)}", f"{this_count} against {other_count}"
    paired_ms = delays_ms[:, np.isfinite(delays_ms).all(axis=0)]
    for name, percent in (("median", 50), ("p95", 95)):
        this_ms, other_ms = np.percentile(paired_ms, percent, axis=1)
        yield f"onset to subscriber, {name} of {paired_ms.shape[1]}", f"{this_ms:.0f} ms against {other_ms:.0f} ms"


def play_timed(microphone, path, duration_s):
    """Play `path`, and return the time at which a separate recorder captured its first sample from `microphone`."""
    block_samples = RATE_HZ // 100
    with microphone.open_recording(latency_ms=10) as pipe:

        def read_block():
            return np.frombuffer(pipe.read(2 * block_samples), "<i2")

        while read_block().any():
            pass
        microphone.play(path)
        while not (block := read_block()).any():
            pass
        captured_s = (block_samples - np.flatnonzero(block)[0]) / RATE_HZ
        started_at = time.monotonic() - captured_s
        while captured_s < duration_s:
            captured_s += len(read_block()) / RATE_HZ
            started_at = min(started_at, time.monotonic() - captured_s)  # the least delayed block is the best estimate
    return started_at


def compute_delays_ms(subscriber, onsets_at):
    """Return the delay from each of `onsets_at` to its alert, or infinity if the sound was missed."""
    shouts = (message for message in subscriber.received if message.topic.endswith("/shout"))
    starts_at = [message.timestamp for message in shouts if json.loads(message.payload)["state"] == "start"]
    return [
        1000 * min((at - onset_at for at in starts_at if 0 < at - onset_at < ALERT_TIMEOUT_S), default=np.inf)
        for onset_at in onsets_at
    ]
