"""Renders a bench result as a printable HTML acceptance record."""

import numpy as np
from matplotlib.figure import Figure

from detector.bench.acceptance import Verdict
from detector.bench.result import BenchResult
from detector.bench.summary import build_tables
from detector.bench.timings import STAGES
from detector.offline.report import create_figure, render_html_page

STAGE_COLOURS = ("#0072b2", "#009e73", "#d55e00", "#c8cdd2", "#cc79a7", "#e69f00")
SIGNATORIES = ("the integrator", "the customer")


def render_html_report(result: BenchResult, verdict: Verdict) -> str:
    plots = {}
    if result.alerts_ms:
        plots = {
            "Share of all sounds delivered within": _plot_latency_distribution(result),
            "Each alert, by stage": _plot_stages(result, STAGES),
            "The same, without the evidence": _plot_stages(result, tuple(set(STAGES) - {"evidence_and_vote"})),
        }
    subject = result.subject
    title = f"Acceptance record: train {subject.train}, carriage {subject.carriage}"
    title += f", box {subject.box}" if subject.box else ""
    summary = (
        f"Measured by shout-detector bench at {subject.date}. {len(result.alerts_ms)} of {result.sounds} sounds "
        f"reached the subscriber."
    )
    return render_html_page(title, verdict.text, summary, plots, build_tables(result, verdict), SIGNATORIES)


def _plot_latency_distribution(result: BenchResult) -> Figure:
    figure = create_figure()
    totals_ms = sorted(alert["total"] for alert in result.alerts_ms)
    axes = figure.add_subplot()
    axes.step([0, *totals_ms], np.arange(len(totals_ms) + 1) * 100 / result.sounds, where="post")
    axes.set(xlabel="ms from onset", ylabel="%", ylim=(0, 103), xlim=(0, None))
    axes.grid(alpha=0.3)
    return figure


def _plot_stages(result: BenchResult, stages: tuple[str, ...]) -> Figure:
    figure = create_figure()
    alert_numbers = np.arange(len(result.alerts_ms)) + 1
    bottom_ms = np.zeros(len(result.alerts_ms))
    axes = figure.add_subplot()
    for stage, colour in zip(STAGES, STAGE_COLOURS, strict=True):
        if stage in stages:
            stage_ms = np.array([alert[stage] for alert in result.alerts_ms])
            axes.bar(alert_numbers, stage_ms, bottom=bottom_ms, color=colour, label=stage.replace("_", " "))
            bottom_ms += stage_ms
    axes.set(xlabel="alert", ylabel="ms")
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    return figure
