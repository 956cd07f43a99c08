"""Measures speed and resource usage, and compares them with baselines and another version. Use an idle machine."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr

from benchmarks import comparison, live
from detector.model import get_shipped_path
from detector.offline.corpus import Corpus
from detector.offline.training.audio_cache import AudioCache
from detector.offline.training.recipe import Recipe
from detector.offline.training.scene_sampler import SCENE_DURATION_S, SceneSampler
from detector.offline.training.voice_objective import load_scenes
from detector.settings.parser import parse_document, read_yaml
from tests.support.machine import CLI_PATH

PARTS = ("commands", "sampler", "live", "baselines", "latency", "comparison")


def measure_command(audio_s, *arguments):
    started_at = time.monotonic()
    command = ["/usr/bin/time", "--format", "%M", CLI_PATH, *map(str, arguments)]
    stderr = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True).stderr
    duration_s = time.monotonic() - started_at
    return f"{duration_s:.2f} s, {audio_s / duration_s:.0f} x real time, {int(stderr.split()[-1]) / 1024:.0f} MB"


def measure_commands(directory, hours):
    yield "--help", measure_command(0, "--help").partition(",")[0]
    for minutes in (6, 60):
        arguments = {"simulate": ("--duration", minutes * 60), "calibrate": ("--budget", 100)}
        for name in ("simulate", "scan", "evaluate", "calibrate"):
            result = measure_command(minutes * 60, name, directory / f"{minutes}.wav", *arguments.get(name, ()))
            yield f"{name}, {minutes} min", result
    result = measure_command(8 * 3600, "scan", *[directory / "60.wav"] * 8)
    yield f"scan, 8 files of 60 min, {os.cpu_count()} cores", result
    loop = soundfile.read(directory / "6.wav", dtype="float32")[0]
    for length_h, rate_hz, channels in ((hours, 16_000, 1), (0.5, 48_000, 2)):
        with soundfile.SoundFile(directory / "long.wav", "w", rate_hz, channels) as file:
            chunk = np.tile(soxr.resample(loop, 16_000, rate_hz)[:, None], channels)
            for _ in range(round(length_h * 10)):
                file.write(chunk)
        result = measure_command(length_h * 3600, "scan", "--json", directory / "long.wav")
        yield f"scan, {length_h:g} h, {channels} x {rate_hz} Hz", result


def measure_scene_sampler(directory):
    """Time the training sampler on the recipe's synthetic sounds, without a corpus."""
    recipe = parse_document(Recipe, read_yaml(get_shipped_path("recipe.yaml")))
    for scale in (0.01, 0.1):
        cache = AudioCache(Corpus(directory, []), directory / f"cache-{scale}", 0, scale)
        sampler = SceneSampler(recipe, cache)
        started_at = time.monotonic()
        scene_count = len(load_scenes(sampler, cache, recipe.features, 300))
        yield (
            f"scene sampler, {scale:.0%} of the recipe's sounds",
            f"{scene_count * SCENE_DURATION_S / (time.monotonic() - started_at):.0f} x real time",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--hours", type=float, default=10, help="duration of the longest recording")
    parser.add_argument("--seconds", type=float, default=30, help="duration of each live measurement")
    parser.add_argument("--sounds", type=int, default=50, help="sounds per latency measurement")
    parser.add_argument("--against", type=Path, help="the shout-detector command of another installed version")
    parser.add_argument("--screams", type=Path, help="directory of clips for the comparison (default: synthetic)")
    options = parser.parse_args()
    if options.only == ["comparison"] and not options.against:
        parser.error("the comparison needs --against")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        parts = {
            "commands": [measure_commands(directory, options.hours)],
            "sampler": [measure_scene_sampler(directory)],
            "live": [
                live.measure_reaction_times(directory),
                live.measure_daemon_configurations(directory, options.seconds),
            ],
            "baselines": [live.measure_baselines(directory, options.seconds)],
            "latency": [live.measure_latency(directory, options.sounds)],
            "comparison": [comparison.compare_versions(directory, options)] if options.against else [],
        }
        for description, result in (row for part in options.only for rows in parts[part] for row in rows):
            print(f"{description:<48} {result}", flush=True)


if __name__ == "__main__":
    main()
