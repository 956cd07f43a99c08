"""Fine-tunes the model on a simulated line whose jingle contains a shouted slogan.

Prints the line's metrics before and after. Evaluate OUTPUT_DIRECTORY/line.onnx on other audio to measure forgetting.
"""

import argparse
from pathlib import Path

import numpy as np
import soundfile

from detector.cli import main as shout_detector
from detector.model import Model
from detector.offline.corpus import Corpus
from detector.offline.evaluation.evaluator import evaluate_model
from detector.offline.labels import Label, format_audacity_labels, load_labelled_recordings
from detector.offline.simulation import dsp, voice_styles
from detector.offline.simulation.formant_synthesis import synthesise_syllables
from detector.offline.simulation.scenario import simulate_scenario
from detector.table_formatter import format_table
from tests.support import audio

RIDE_DURATION_S = 120


def find_hardest_jingle():
    rng, ride = np.random.default_rng(0), audio.make_ride(4)
    jingles = [voice_styles.render_shout(rng, synthesise_syllables(rng, 1))[: 2 * dsp.RATE_HZ] for _ in range(20)]
    return max(
        jingles, key=lambda jingle: np.sort(audio.compute_shout_scores(audio.mix_at_times(ride, jingle, 1.5)))[-5]
    )


def write_rides(directory, corpus, jingle, seeds):
    directory.mkdir(parents=True)
    for seed in seeds:
        scenario = simulate_scenario(seed, RIDE_DURATION_S, corpus)
        shouts = [label for label in scenario.labels if label.is_shouting]
        candidates_s = range(5, RIDE_DURATION_S - 5, 9)
        starts_s = [
            start_s for start_s in candidates_s if all(not -6 < start_s - shout.start_s < 9 for shout in shouts)
        ]
        soundfile.write(directory / f"{seed}.wav", audio.mix_at_times(scenario.audio, jingle, *starts_s), dsp.RATE_HZ)
        jingle_labels = [Label(start_s, start_s + len(jingle) / dsp.RATE_HZ, "background") for start_s in starts_s]
        voice_labels = [label for label in scenario.labels if label.is_shouting or label.name == "speech"]
        (directory / f"{seed}.txt").write_text(format_audacity_labels(voice_labels + jingle_labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a training corpus, for the line's voices")
    parser.add_argument("output_directory", type=Path)
    options = parser.parse_args()
    directory, corpus, jingle = options.output_directory, Corpus.open(options.corpus), find_hardest_jingle()
    write_rides(directory / "train", corpus, jingle, range(5))
    write_rides(directory / "test", corpus, jingle, range(5, 15))
    shout_detector(["train", "--from", "shipped", str(directory / "train"), "--output", str(directory / "line.onnx")])
    recordings = load_labelled_recordings([directory / "test"])
    rows = []
    for name, model in (("shipped", Model()), ("fine-tuned", Model(directory / "line.onnx"))):
        events = evaluate_model(recordings, model, model.description.rule).events
        rows.append((name, f"{events.found} of {events.shouts}", events.false_alarms))
    print(format_table(("model", "shouts detected", "false alerts"), rows))


if __name__ == "__main__":
    main()
