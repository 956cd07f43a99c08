"""Plots one recording's spectrogram, scores, phases and events on a shared time axis."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from detector.api.events import ScanResult
from detector.audio.files import AudioFile
from detector.core.features import FeatureSettings, build_dct_matrix, build_mel_filters
from detector.core.pipeline import ScoredSteps
from detector.core.shout_tracker import ShoutRule
from detector.core.types import DETAIL_NAMES, PHASES, UNKNOWN_PHASE, VOICE_CLASSES, FloatArray
from detector.errors import InputError
from detector.model import Model
from detector.offline.evaluation.score_traces import ScoreTrace, trace_recording

MAX_COLUMN_COUNT = 3000
PHASE_COLOURS = dict(
    zip((*PHASES, UNKNOWN_PHASE), ("#56b4e9", "#cc79a7", "#009e73", "#0072b2", "#e69f00", "#cccccc"), strict=True)
)
ALARM_COLOUR = "#800020"
VOICE_COLOURS = dict(zip(VOICE_CLASSES, ("#d55e00", "#0072b2", "#cccccc"), strict=True))


def scan_and_plot(path: Path, model: Model, rule: ShoutRule, image_path: Path) -> Iterator[ScanResult]:
    """Yield the results of `scan_recording`, and plot them to `image_path`, up to any decoding error."""
    if image_path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"{image_path}: not a format for pictures; end the name with .png, .svg or .pdf")
    features = model.description.features
    with AudioFile(path) as file:
        if math.isinf(file.duration_s):
            raise InputError(f"{path}: a pipe cannot be plotted; give the file itself")
        frame_count = math.ceil(file.duration_s * features.sample_rate_hz / features.hop_samples)
    frames_per_column = max(math.ceil(frame_count / MAX_COLUMN_COUNT), 1)
    sums = np.zeros((MAX_COLUMN_COUNT + 1, features.coefficients))
    counts = np.zeros(MAX_COLUMN_COUNT + 1)

    def accumulate_mfcc(steps: ScoredSteps) -> None:
        frame_indices = steps.start_sample // features.hop_samples + np.arange(len(steps.mfcc))
        columns = np.minimum(frame_indices // frames_per_column, MAX_COLUMN_COUNT)
        np.add.at(sums, columns, steps.mfcc)
        np.add.at(counts, columns, 1)

    errors: list[InputError] = []
    trace = trace_recording(path, model, rule, accumulate_mfcc, on_error=errors.append)
    _plot_trace(trace, sums[counts > 0] / counts[counts > 0, None], features, rule).savefig(image_path, dpi=110)
    yield from trace.shouts
    yield from trace.phases
    if errors:
        raise errors[0]


def _plot_trace(trace: ScoreTrace, mfcc: FloatArray, features: FeatureSettings, rule: ShoutRule) -> Figure:
    figure = Figure((15, 8), layout="constrained")
    spectrum, voice, environment, events = figure.subplots(4, sharex=True, height_ratios=(4, 2, 2, 1.2))
    spectrum.set_title(trace.path.name, parse_math=False)
    _draw_spectrogram(spectrum, mfcc, features, trace.duration_s)
    _draw_scores(voice, trace.step_s, trace.voice, VOICE_COLOURS, "voice")
    voice.axhline(rule.threshold, color="black", linestyle=":", linewidth=1, label="threshold")
    if rule.alarm_threshold is not None:
        danger = trace.details[:, [DETAIL_NAMES.index("danger")]]
        _draw_scores(voice, trace.step_s, danger, {"danger": ALARM_COLOUR}, "voice")
        voice.axhline(rule.alarm_threshold, color=ALARM_COLOUR, linestyle=":", linewidth=1, label="alarm threshold")
    phase_colours = {phase: PHASE_COLOURS[phase] for phase in PHASES}
    _draw_scores(environment, trace.step_s, trace.environment, phase_colours, "environment")
    _draw_events(events, trace)
    for axes in (voice, environment, events):
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return figure


def _draw_spectrogram(axes: Axes, mfcc: FloatArray, features: FeatureSettings, duration_s: float) -> None:
    level_db = (mfcc @ build_dct_matrix(features).T).T * 10 / np.log(10)
    low_db, high_db = np.percentile(level_db, [2, 99.9])
    extent = (0, duration_s, -0.5, features.mel_bands - 0.5)
    low_db = max(low_db, high_db - 80)
    axes.imshow(level_db, "magma", origin="lower", aspect="auto", extent=extent, vmin=low_db, vmax=high_db)
    centres_hz = build_mel_filters(features).argmax(axis=0) * features.sample_rate_hz / features.fft_samples
    ticks_hz = [250, 500, 1000, 2000, 4000]
    axes.set_yticks(np.interp(ticks_hz, centres_hz, np.arange(features.mel_bands)), list(map(str, ticks_hz)))
    axes.set_ylabel("Hz, pre-emphasised")


def _draw_scores(axes: Axes, step_s: float, scores: FloatArray, colours: dict[str, str], label: str) -> None:
    starts = np.arange(0, len(scores), math.ceil(len(scores) / MAX_COLUMN_COUNT))
    peaks = np.maximum.reduceat(scores, starts)  # max pooling keeps a short shout visible in a long recording
    for index, (name, colour) in enumerate(colours.items()):
        axes.plot((starts + 1) * step_s, peaks[:, index], color=colour, label=name, linewidth=1.1, zorder=10 - index)
    axes.set(ylabel=label, ylim=(-0.03, 1.03))


def _draw_events(axes: Axes, trace: ScoreTrace) -> None:
    for state, colour in PHASE_COLOURS.items():
        spans = [(phase.start_s, phase.end_s - phase.start_s) for phase in trace.phases if phase.state == state]
        axes.broken_barh(spans, (0, 0.9), color=colour)
    for phase in trace.phases:
        if phase.end_s - phase.start_s > trace.duration_s / 18:
            colour = "white" if phase.state == "cruise" else "black"
            axes.text((phase.start_s + phase.end_s) / 2, 0.42, phase.state, ha="center", va="center", color=colour)
    for severity, colour in (("notice", "#f0b070"), ("alarm", ALARM_COLOUR)):
        spans = [(shout.start_s, shout.end_s - shout.start_s) for shout in trace.shouts if shout.severity == severity]
        axes.broken_barh(spans, (1.1, 0.9), color=colour, label=severity)
    alert_times_s = [shout.alert_s for shout in trace.shouts]
    axes.plot(alert_times_s, [1.55] * len(alert_times_s), "k|", markersize=18, label="alert sent")
    axes.set_yticks((0.45, 1.55), ("phase", "shouts"))
    axes.set(xlabel="seconds", xlim=(0, trace.duration_s), ylim=(-0.1, 2.1))
