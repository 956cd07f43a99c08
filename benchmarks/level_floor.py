"""Measures what `calibrate` gains from a level floor, when sounds have the levels of a fixed microphone.

Real voices and noises from a corpus are mixed into simulated rides. The settings are calibrated on one set of rides
and evaluated on another, with different clips.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import soundfile

from detector.model import Model
from detector.offline.corpus import Corpus
from detector.offline.evaluation.calibration import calibrate_rule
from detector.offline.evaluation.event_metrics import compute_event_metrics
from detector.offline.evaluation.score_traces import trace_recording
from detector.offline.evaluation.summary import format_false_alert_rate, format_optional
from detector.offline.evaluation.threshold_sweep import HourlyBudget
from detector.offline.simulation.scenario import simulate_scenario
from detector.table_formatter import format_table

RIDE_DURATION_S = 300
# dB relative to the noise at cruising speed, assumed to be 75 dB SPL. These are assumptions, and not measurements:
# talk of 55-75 dB at the microphone, announcements and train noises of 65-82 dB, shouts of 73-95 dB.
LEVELS_DB = {"speech": (-20, 0), "shout": (-2, 18), "scream": (0, 20)}
LEVELS_DB |= dict.fromkeys(("announcement", "chime", "squeal"), (-10, 7))
LEVELS_DB |= dict.fromkeys(("excited", "laugh", "baby", "sing"), (-15, 3))


def trace_rides(corpus, seeds, model, first_shout_s):
    with tempfile.TemporaryDirectory() as directory:
        for seed in seeds:
            scenario = simulate_scenario(
                seed, RIDE_DURATION_S, corpus, first_shout_s=first_shout_s, time_compression=1.5, levels_db=LEVELS_DB
            )
            soundfile.write(Path(directory, "ride.wav"), scenario.audio, 16_000)
            yield trace_recording(Path(directory, "ride.wav"), model, model.description.rule), scenario.labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--rides", type=int, default=12, help="five-minute calibration rides; twice as many test")
    parser.add_argument("--budget", type=float, default=5)
    options, model = parser.parse_args(), Model()
    corpus, rule = Corpus.open(options.corpus), model.description.rule
    calibration_set = list(trace_rides(replace(corpus, clips=corpus.clips[::2]), range(options.rides), model, None))
    test_set = list(
        trace_rides(replace(corpus, clips=corpus.clips[1::2]), range(1000, 1000 + 2 * options.rides), model, 15)
    )
    rules = {"defaults": rule}
    for name, with_floor in (("threshold alone", False), ("threshold and floor", True)):
        rules[name] = calibrate_rule(
            calibration_set, rule, HourlyBudget(options.budget, rule.threshold), with_floor=with_floor
        ).rule
    rows = []
    for name, candidate in rules.items():
        metrics = compute_event_metrics(test_set, candidate)
        recall = f"{format_optional(metrics.recall)} of {metrics.shouts}"
        rows.append((name, candidate.threshold, candidate.level_floor_dbfs, recall, format_false_alert_rate(metrics)))
    print(format_table(("settings", "threshold", "floor_dbfs", "recall", "false alerts an hour"), rows))


if __name__ == "__main__":
    main()
