"""Write a simulated ride with talk and shouts, and its exact label track."""

import argparse
import logging
from pathlib import Path

from detector.cli.options import make_range_parser
from detector.errors import InputError

# The keys of the simulation's SOURCES, whose module is too slow to import for `--help`.
CONTINUOUS_SOURCES = ("busker", "baby", "party", "children", "crowd", "chant", "announcements", "curves")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "output", type=Path, metavar="FILE", help="a .wav or .flac file; the labels go beside it as .txt"
    )
    parser.add_argument(
        "--duration", type=make_range_parser(1.0, 21_600.0), default=120.0, metavar="S", help="default: 120"
    )
    parser.add_argument(
        "--seed", type=make_range_parser(0, 2**32), default=0, help="another seed gives another train and other voices"
    )
    parser.add_argument("--no-shouts", action="store_true", help="write a ride without shouts, for `calibrate`")
    parser.add_argument(
        "--amid", type=str.lower, choices=CONTINUOUS_SOURCES, help="a harmless sound that lasts for the whole ride"
    )
    parser.add_argument("--corpus", type=Path, metavar="DIR", help="mix in this corpus's real voices and train sounds")
    parser.add_argument("--force", action="store_true", help="replace files that exist")


def execute(options: argparse.Namespace) -> int:
    from detector.offline.corpus import Corpus
    from detector.offline.labels import format_audacity_labels
    from detector.offline.simulation.recording import write_recording

    audio_path: Path = options.output
    if audio_path.suffix.lower() not in (".wav", ".flac"):
        raise InputError(f"{audio_path}: unsupported output format; end the name with .wav or .flac")
    label_path = audio_path.with_suffix(".txt")
    for path in (audio_path, label_path):
        if path.exists() and not options.force:
            raise InputError(f"{path} exists; choose another name, or add --force")
    corpus = options.corpus and Corpus.open(options.corpus)
    audio_path.parent.mkdir(parents=True, exist_ok=True)
    labels = write_recording(
        audio_path, options.seed, options.duration, corpus, has_shouts=not options.no_shouts, amid=options.amid
    )
    label_path.write_text(format_audacity_labels(labels), encoding="utf-8")
    logging.getLogger(__name__).info("wrote %g s of %s audio", options.duration, "mixed" if corpus else "simulated")
    print(audio_path, label_path, sep="\n")
    return 0
