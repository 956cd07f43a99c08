"""Measures the CPU time of the Python API, of each file format, of `evaluate` and of `calibrate`, on simulated audio.

Each is timed on a typical input and on one ten times as long, excluding interpreter start-up. Requires ffmpeg.
"""

import argparse
import contextlib
import io
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import soundfile
import soxr

from detector import Detector, scan
from detector.cli import main as run_cli
from detector.offline.labels import Label, format_audacity_labels
from detector.offline.simulation.scenario import simulate_scenario
from detector.table_formatter import format_table

RIDE_DURATION_S = 180
ENCODINGS = {
    "wav": "",
    "flac": "",
    "m4a": "-aac_coder fast",
    "mp3": "-q:a 4 -compression_level 9 -write_xing 0",
    "mp4": "-f lavfi -i color=s=64x48:r=25 -shortest -c:v mpeg4 -aac_coder fast",
}


def measure_cpu_s(function):
    started_s = time.process_time()
    function()
    return time.process_time() - started_s


def push_blocks(samples, rate_hz, block_duration_s):
    detector = Detector(rate_hz)
    block_samples = round(block_duration_s * rate_hz)
    for start_sample in range(0, len(samples), block_samples):
        detector.push(samples[start_sample : start_sample + block_samples])
    detector.flush()


def run_command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        if run_cli([str(argument) for argument in arguments]):
            raise SystemExit(f"{arguments} failed")


def repeat_recording(directory, name, repeat_count):
    """Concatenate `repeat_count` copies of the encoded recording `name`, and return the new path."""
    path = directory / f"long-{name}"
    ffmpeg = ["ffmpeg", "-v", "error", "-y", "-stream_loop", str(repeat_count - 1), "-i", directory / name]
    subprocess.run([*ffmpeg, *([] if name.endswith("flac") else ["-c", "copy"]), path], check=True)
    return path


def iter_cases(directory, scenario, repeat_count):
    mono = np.tile((scenario.audio * 32_767).astype(np.int16), repeat_count)
    mono_48khz = np.tile(soxr.resample(mono[: len(scenario.audio)], 16_000, 48_000), repeat_count)
    yield "API, 10 ms blocks, 16 kHz", partial(push_blocks, mono, 16_000, 0.01)
    yield "API, 10 ms blocks, 48 kHz", partial(push_blocks, mono_48khz, 48_000, 0.01)
    yield "API, all at once, 16 kHz", partial(push_blocks, mono, 16_000, RIDE_DURATION_S * repeat_count)
    yield "API, all at once, 48 kHz", partial(push_blocks, mono_48khz, 48_000, RIDE_DURATION_S * repeat_count)
    for suffix in ENCODINGS:
        path = repeat_recording(directory, f"ride.{suffix}", repeat_count)
        yield f"scan, {suffix}, 48 kHz stereo", lambda path=path: list(scan(path))
        path.unlink()

    path = directory / "line.wav"
    soundfile.write(path, mono, 16_000)
    labels = [
        Label(label.start_s + index * RIDE_DURATION_S, label.end_s + index * RIDE_DURATION_S, label.name)
        for index in range(repeat_count)
        for label in scenario.labels
    ]
    path.with_suffix(".txt").write_text(format_audacity_labels(labels))
    yield "scan, wav, 16 kHz mono", lambda: list(scan(path))
    yield "evaluate", partial(run_command, "evaluate", path)
    yield "evaluate --pre-segmented", partial(run_command, "evaluate", path, "--pre-segmented")
    yield "calibrate", partial(run_command, "calibrate", path, "--budget", 60)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="time only the interfaces whose name contains this text")
    options = parser.parse_args()
    scenario = simulate_scenario(1, RIDE_DURATION_S)
    times_s = {}
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        soundfile.write(directory / "source.wav", scenario.audio, 16_000)
        for suffix, encoding in ENCODINGS.items():
            ffmpeg = ["ffmpeg", "-v", "error", "-i", directory / "source.wav", *encoding.split()]
            subprocess.run([*ffmpeg, "-ar", "48000", "-ac", "2", directory / f"ride.{suffix}"], check=True)
        list(scan(directory / "ride.m4a"))  # loads the model and the libraries
        for repeat_count in (2, 20):
            for name, function in iter_cases(directory, scenario, repeat_count):
                if options.only in name:
                    times_s.setdefault(name, []).append(f"{measure_cpu_s(function):.2f}")
    print(format_table(("CPU seconds", "6 minutes", "1 hour"), [(name, *row) for name, row in times_s.items()]))


if __name__ == "__main__":
    main()
