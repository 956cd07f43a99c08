"""Compares models on the same recordings, with 95 % confidence intervals. Field names are JSON keys."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

from detector.offline.evaluation.evaluator import Evaluation
from detector.offline.evaluation.event_metrics import EventMetrics
from detector.offline.evaluation.summary import format_optional
from detector.table_formatter import Table

Z_95 = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    value: float
    low_95: float
    high_95: float


@dataclass(frozen=True)
class MetricComparison:
    """One metric with an entry for each model, which is None if the recordings cannot measure it."""

    estimates: list[Estimate | None]
    differences: list[Estimate | None]
    """From the first model, whose own entry is None."""


@dataclass(frozen=True)
class Comparison:
    models: list[str]
    metrics: dict[str, MetricComparison]
    evaluations: list[Evaluation]


@dataclass(frozen=True)
class _Metric:
    title: str
    format_spec: str
    is_higher_better: bool
    estimate: Callable[[EventMetrics], Estimate | None]


def estimate_proportion(count: int, total: int) -> Estimate | None:
    """Return `count` / `total` with its Wilson score interval."""
    if not total:
        return None
    centre = (count + Z_95**2 / 2) / (total + Z_95**2)
    margin = Z_95 * math.sqrt(count * (total - count) / total + Z_95**2 / 4) / (total + Z_95**2)
    return Estimate(count / total, max(centre - margin, 0), min(centre + margin, 1))


def _estimate_rate(per_hour: float | None, interval: tuple[float, float] | None) -> Estimate | None:
    return None if per_hour is None or interval is None else Estimate(per_hour, *interval)


def estimate_difference(baseline: Estimate | None, other: Estimate | None) -> Estimate | None:
    """Return `other` - `baseline`, with Newcombe's interval for independent estimates.

    Models tend to err on the same sounds, and the interval is then wider than a paired one would be.
    """
    if baseline is None or other is None:
        return None
    difference = other.value - baseline.value
    lower_margin = math.hypot(other.value - other.low_95, baseline.high_95 - baseline.value)
    upper_margin = math.hypot(other.high_95 - other.value, baseline.value - baseline.low_95)
    return Estimate(difference, difference - lower_margin, difference + upper_margin)


METRICS = {
    "recall": _Metric("recall", ".1%", True, lambda events: estimate_proportion(events.found, events.shouts)),
    "alarm_recall": _Metric(
        "shouts that reach alarm", ".1%", True, lambda events: estimate_proportion(events.alarms, events.shouts)
    ),
    "false_alarms_per_hour": _Metric(
        "false alerts an hour",
        ".2f",
        False,
        lambda events: _estimate_rate(events.false_alarms_per_hour, events.false_alarms_per_hour_95),
    ),
    "false_alarms_of_alarm_severity_per_hour": _Metric(
        "false alarms an hour",
        ".2f",
        False,
        lambda events: _estimate_rate(
            events.false_alarms_of_alarm_severity_per_hour, events.false_alarms_of_alarm_severity_per_hour_95
        ),
    ),
}


def compare_evaluations(names: Sequence[str], evaluations: Sequence[Evaluation]) -> Comparison:
    """Compare `evaluations` of the same recordings. `names` are their models, and the first is the baseline."""
    metrics = {}
    for key, metric in METRICS.items():
        baseline, *others = estimates = [metric.estimate(evaluation.events) for evaluation in evaluations]
        metrics[key] = MetricComparison(estimates, [None, *(estimate_difference(baseline, other) for other in others)])
    return Comparison(list(names), metrics, list(evaluations))


def build_comparison_tables(comparison: Comparison) -> list[Table]:
    baseline_name, *other_names = comparison.models
    columns = [_format_details(evaluation) for evaluation in comparison.evaluations]
    model_rows = [(title, *(column[title] for column in columns)) for title in columns[0]]
    difference_rows = []
    for key, metric in METRICS.items():
        result = comparison.metrics[key]
        model_rows.append((metric.title, *(_format_estimate(item, metric.format_spec) for item in result.estimates)))
        differences = (_format_estimate(item, "+" + metric.format_spec) for item in result.differences[1:])
        difference_rows.append((metric.title, *differences))
    return [
        Table("Each model at its own threshold (95 % intervals)", ("measure", *comparison.models), model_rows),
        Table(f"Difference from {baseline_name} (95 % intervals)", ("measure", *other_names), difference_rows),
    ]


def _format_details(evaluation: Evaluation) -> dict[str, str]:
    events = evaluation.events
    return {
        "version": evaluation.model,
        "threshold": f"{events.threshold:g}",
        "shouts found": f"{events.found} of {events.shouts}",
        "false alerts": f"{events.false_alarms} in {events.ordinary_hours:.2f} h",
        "of these, false alarms": str(events.false_alarms_of_alarm_severity),
        "delay, median (s)": format_optional(events.delay_median_s, ".2f"),
        "time to alarm, median (s)": format_optional(events.alarm_delay_median_s, ".2f"),
    }


def _format_estimate(estimate: Estimate | None, spec: str) -> str:
    return f"{estimate.value:{spec}} ({estimate.low_95:{spec}} to {estimate.high_95:{spec}})" if estimate else "-"


def format_conclusion(comparison: Comparison) -> str:
    """State for each model the metrics whose difference from the baseline has an interval that excludes zero."""
    baseline_name = comparison.models[0]
    sentences = []
    for index, name in enumerate(comparison.models[1:], 1):
        findings = [
            f"{'better' if (difference.value > 0) == metric.is_higher_better else 'worse'} in {metric.title}"
            for key, metric in METRICS.items()
            if (difference := comparison.metrics[key].differences[index])
            and not difference.low_95 <= 0 <= difference.high_95
        ]
        if findings:
            sentences.append(f"Compared with {baseline_name}, {name} is {'; '.join(findings)}.")
        else:
            sentences.append(f"These recordings are not enough to tell {name} from {baseline_name}.")
    return " ".join(sentences)
