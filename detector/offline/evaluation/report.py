"""Renders an evaluation or a comparison as an HTML report."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from detector.offline.evaluation.comparison import Comparison, build_comparison_tables, format_conclusion
from detector.offline.evaluation.evaluator import Evaluation
from detector.offline.evaluation.event_metrics import EventMetrics
from detector.offline.evaluation.frame_metrics import FrameMetrics
from detector.offline.evaluation.summary import TERMS_NOTE, build_tables, format_recommendation
from detector.offline.report import create_figure, render_html_page
from detector.table_formatter import Table

MAX_LISTED_ERROR_COUNT = 200
MISDETECTION_TITLES = {"alarm": "false alarm", "notice": "false alert (notice)", None: "miss"}  # by severity


def render_evaluation_report(evaluation: Evaluation) -> str:
    plots = {"Recall against false alerts": _plot_recall_curve(evaluation)} if evaluation.events.shouts else {}
    for head, metrics in (("Voice", evaluation.voice), ("Environment", evaluation.environment)):
        if metrics.accuracy is not None:
            plots[f"{head}: fraction of each true class"] = _plot_confusion_matrix(metrics)
    summary = (
        f"Model {evaluation.model} on {evaluation.recordings} recordings, {evaluation.hours:.2f} h in all. "
        f"Labelled shouts less than {evaluation.rule.hold_s} s apart count as one. {TERMS_NOTE}"
    )
    tables = build_tables(evaluation)
    if errors := sorted(evaluation.events.mistakes, key=lambda error: error.severity != "alarm"):
        rows: list[tuple[str, ...]] = [
            (error.file, f"{error.at_s:.1f}", MISDETECTION_TITLES[error.severity])
            for error in errors[:MAX_LISTED_ERROR_COUNT]
        ]
        title = f"Misses and false alerts ({len(rows)} of {len(errors)})"
        tables.append(Table(title, ("recording", "at (s)", "kind"), rows))
    conclusion = format_recommendation(evaluation.advice)
    return render_html_page("shout-detector evaluation", conclusion, summary, plots, tables)


def render_comparison_report(comparison: Comparison) -> str:
    baseline = comparison.evaluations[0]
    plots = {"Recall against false alerts": _plot_model_curves(comparison)} if baseline.events.shouts else {}
    summary = f"{len(comparison.models)} models on {baseline.recordings} recordings, {baseline.hours:.2f} h in all."
    tables = build_comparison_tables(comparison)
    conclusion = format_conclusion(comparison)
    return render_html_page("shout-detector comparison", conclusion, f"{summary} {TERMS_NOTE}", plots, tables)


def _plot_recall_curve(evaluation: Evaluation) -> Figure:
    figure = create_figure()
    axes = figure.add_subplot()
    _draw_curve(axes, evaluation, "C0", "thresholds")
    _draw_operating_point(axes, evaluation.events, "C3", f"in use ({evaluation.events.threshold:g}), 95 % interval")
    if evaluation.advice:
        choice = evaluation.advice.choice
        position = choice.false_alarms_per_hour or 0, (choice.recall or 0) * 100
        axes.plot(*position, "*", color="C2", markersize=13, label=f"recommended ({choice.threshold:g})")
    _format_curve_axes(axes)
    return figure


def _plot_model_curves(comparison: Comparison) -> Figure:
    figure = create_figure()
    axes = figure.add_subplot()
    for index, (name, evaluation) in enumerate(zip(comparison.models, comparison.evaluations, strict=True)):
        _draw_curve(axes, evaluation, f"C{index}", "model " + name.replace("$", r"\$"))  # $ would start mathtext
        _draw_operating_point(axes, evaluation.events, f"C{index}")
    _format_curve_axes(axes)
    return figure


def _draw_curve(axes: Axes, evaluation: Evaluation, colour: str, label: str) -> None:
    rates = np.array([point.false_alarms_per_hour for point in evaluation.curve], float)
    recalls = np.array([point.recall for point in evaluation.curve], float)
    axes.plot(rates, recalls * 100, ".-", color=colour, label=label)


def _draw_operating_point(axes: Axes, events: EventMetrics, colour: str, label: str | None = None) -> None:
    recall_percent = (events.recall or 0) * 100
    axes.plot(events.false_alarms_per_hour or 0, recall_percent, "o", color=colour, label=label)
    axes.plot(events.false_alarms_per_hour_95 or (0, 0), [recall_percent] * 2, "|-", color=colour)


def _format_curve_axes(axes: Axes) -> None:
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="false alerts an hour", ylabel="recall (%)", ylim=(0, 103), xlim=(-0.1, None))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")


def _plot_confusion_matrix(metrics: FrameMetrics) -> Figure:
    figure = create_figure()
    axes = figure.add_subplot()
    confusion_s = np.array(list(metrics.confusion_s.values()))
    fractions = confusion_s / confusion_s.sum(axis=1, keepdims=True).clip(min=1e-9)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), fraction in np.ndenumerate(fractions):
        text = f"{fraction:.0%}" if confusion_s[row].any() else "-"
        axes.text(column, row, text, ha="center", va="center", color="white" if fraction > 0.6 else "black")
    axes.set_xticks(range(fractions.shape[1]), metrics.decided_as, rotation=30, ha="right")
    axes.set_yticks(range(len(fractions)), list(metrics.classes))
    axes.set(xlabel="decided", ylabel="true")
    return figure
