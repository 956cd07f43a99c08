"""Writes the labelled rides for benchmarks/thesis.py: real voices, mixed into four simulated trains."""

import soundfile

from detector.offline.corpus import Corpus
from detector.offline.labels import format_audacity_labels
from detector.offline.simulation.dsp import RATE_HZ
from detector.offline.simulation.scenario import LEVELS_DB, simulate_scenario

TRAIN_COUNT = 4
SPLIT_RANGES_S = {"train": (0, 800), "test": (800, 950)}
TIME_COMPRESSION, MAX_PAUSE_S = 1.4, 1.7  # these approximate the thesis's fractions of shouting and speech


def write_rides(directory, corpora):
    """Write both splits. As in the thesis, the test split has the same trains, a later segment and other speakers."""
    for split, (start_s, end_s) in SPLIT_RANGES_S.items():
        voices = Corpus(corpora[split], Corpus.open(corpora[split]).select_clips(LEVELS_DB))
        (directory / split).mkdir(parents=True, exist_ok=True)
        for train in range(TRAIN_COUNT):
            track = directory / split / f"{train}.txt"
            if track.exists():
                continue
            scenario = simulate_scenario(
                7000 + train,
                SPLIT_RANGES_S["test"][1],
                voices,
                max_pause_s=MAX_PAUSE_S,
                time_compression=TIME_COMPRESSION,
            )
            soundfile.write(track.with_suffix(".wav"), scenario.audio[start_s * RATE_HZ : end_s * RATE_HZ], RATE_HZ)
            labels = (label.crop_to_segment(start_s, end_s - start_s) for label in scenario.labels)
            track.write_text(format_audacity_labels(label for label in labels if label.end_s > label.start_s + 0.01))
