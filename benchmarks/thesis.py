"""Trains the thesis's systems on one set of rides, and prints their metrics beside the published ones.

Run it again to resume: rides, checkpoints and models are cached in the work directory.
"""

import argparse
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from benchmarks.thesis_rides import write_rides
from tests.support.machine import CLI_PATH, PROJECT_ROOT

SHIPPED = "shipped"
# Recipe, configuration, output name, and the published recalls with their table.
VOICE = (
    ("nn-10", "i", "voice", "66.1 / 75.4 / 67.7 (5.3, to 8 kHz)"),
    ("nn-4khz", "i", "voice", "56.4 / 72.5 / 61.0 (5.3)"),
    ("nn-mfsc", "i", "voice", "66.1 / 65.8 / 83.1 (5.2, to 8 kHz)"),
    ("nn-20", "i", "voice", "74.2 / 78.7 / 73.1 (5.8)"),
    ("nn-50", "i", "voice", "82.6 / 83.6 / 71.4 (5.8)"),
    ("dbn", "i", "voice", "60.7 / 74.0 / 63.6 (5.10)"),
    ("cnn", "i", "voice", "85.7 / 81.6 / 77.7 (5.15)"),
    ("lstm-128", "i", "voice", "73.5 / 86.7 / 82.5 (5.18)"),
    ("lstm-256", "i", "voice", "78.1 / 82.0 / 83.1 (5.18)"),
    ("lstm-512", "i", "voice", "81.1 / 70.2 / 95.4 (5.18)"),
    ("lstm-256", "ii", "voice", "68.6 / 85.7 / 69.5 (5.20)"),
    ("lstm-256-streaming", "iii", "voice", "66.3 / 84.7 / 81.0 (5.20)"),
    ("compound", "i", "voice", "81.0 / 80.5 / 88.5 (6.7)"),
    ("compound", "ii", "voice", "52.4 / 76.5 / 73.7 (6.7)"),
    ("multi-label", "i", "voice, thresholded", "62.2 / 53.2 / 88.8 (7.2)"),
    ("multi-label", "i", "voice", "66.2 / 58.1 / 90.4 (7.3)"),
    ("two-heads", "i", "voice", ""),
    ("two-heads", "ii", "voice", ""),
    (SHIPPED, "iii", "voice", ""),
)
ENVIRONMENT = (
    ("environment", "i", "environment", "89.6 / 93.4 / 78.7 / 96.3 / 84.4 (6.10)"),
    ("environment", "ii", "environment", "85.4 / 35.6 / 73.0 / 95.1 / 63.4 (6.10)"),
    ("compound", "i", "environment", "76.1 / 86.5 / 76.5 / 97.2 / 89.8 (6.11)"),
    ("compound", "ii", "environment", "74.2 / 46.5 / 67.6 / 93.3 / 87.3 (6.11)"),
    ("multi-label", "i", "environment, thresholded", "77.7 / 72.0 / 69.2 / 91.9 / 65.1 (7.2)"),
    ("multi-label", "i", "environment", "81.5 / 72.0 / 75.1 / 95.6 / 70.1 (7.3)"),
    ("two-heads", "i", "environment", ""),
    (SHIPPED, "iii", "environment", ""),
)
PAPER = (
    ("paper-alert", "i", "voice", "82.2 / 97.0 (1)"),
    ("paper-shout-noise", "i", "voice", "79.2 / 96.8 (2)"),
    ("paper-shout-speech-noise", "i", "voice", "58.0 / 66.1 / 77.0 (3)"),
    ("paper-four-labels", "i", "voice", ""),
)
SMOOTHING = {
    "none": "71.1 / 73.1 / 75.3 (5.11)",
    "three": "71.8 / 75.8 / 78.2 (5.11)",
    "block-50": "69.8 / 77.9 / 79.3 (5.12)",
    "block-100": "78.3 / 81.0 / 77.6 (5.12)",
    "block-200": "75.0 / 81.8 / 82.1 (5.12)",
    "sliding": "",
}
COLUMNS = ("Recall", "Published (table)", "Weighted accuracy", "F-score", "False detection", "DPR")


def train_system(work_directory, name):
    if not (work_directory / f"{name}.onnx").exists():
        recipe = PROJECT_ROOT / "models" / "thesis" / f"{name}.yaml"
        arguments = [
            "--recipe",
            recipe,
            work_directory / "train",
            "--output",
            work_directory / f"{name}.onnx",
            "--workers",
            "0",
        ]
        subprocess.run([CLI_PATH, "train", *arguments], check=True, stdout=subprocess.DEVNULL)


@cache
def evaluate_system(work_directory, name, is_pre_segmented, smoothing):
    arguments = ["--smoothing", smoothing, *["--pre-segmented"] * is_pre_segmented]
    arguments += [] if name == SHIPPED else ["--model", work_directory / f"{name}.onnx"]
    return json.loads(subprocess.check_output([CLI_PATH, "evaluate", work_directory / "test", "--json", *arguments]))


def format_metrics(work_directory, name, configuration, output_name, published, smoothing="none"):
    """Return the cells of one table row. The F-score and the false-detection rate refer to the first class."""
    result = evaluate_system(work_directory, name, configuration == "i", smoothing)
    scores = result[output_name] if name == SHIPPED else result["task"][output_name]
    classes = list(scores["classes"].values())
    fractions = (scores["accuracy"], classes[0]["f_score"], classes[0]["false_detection_rate"])
    recalls = " / ".join(format_percent(metrics["recall"]) for metrics in classes)
    return recalls, published, *map(format_percent, fractions), f"{result['data_to_parameters'] or ''}"


def format_percent(fraction):
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(cells), "|")
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="the training corpus")
    parser.add_argument("test", type=Path, help="a corpus of other speakers")
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--jobs", type=int, default=2, help="systems to train at once")
    options = parser.parse_args()
    work_directory = options.work_directory
    write_rides(work_directory, vars(options))
    names = dict.fromkeys(row[0] for row in (*VOICE, *ENVIRONMENT, *PAPER) if row[0] != SHIPPED)
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda name: train_system(work_directory, name), names))

    for split in ("train", "test"):
        result = json.loads(subprocess.check_output([CLI_PATH, "evaluate", work_directory / split, "--json"]))
        classes = result["voice"]["classes"]
        print(
            f"{split}:",
            ", ".join(f"{name} {metrics['seconds']:.0f} s" for name, metrics in classes.items()),
            end="\n\n",
        )
    for rows in (VOICE, ENVIRONMENT, PAPER):
        lines = [
            (row[0] + ", thresholded" * ("," in row[2]), row[1], *format_metrics(work_directory, *row)) for row in rows
        ]
        print_table(("System", "Configuration", *COLUMNS), lines)
    lines = [
        (method, *format_metrics(work_directory, "nn-10", "i", "voice", published, method)[:3])
        for method, published in SMOOTHING.items()
    ]
    print_table(("Post-processing of nn-10", *COLUMNS[:3]), lines)


if __name__ == "__main__":
    main()
