"""Computes the result of `evaluate`. The field names of the result classes are the keys of its JSON output."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from detector.core.shout_tracker import ShoutRule
from detector.model import Model
from detector.offline.evaluation.event_metrics import EventMetrics
from detector.offline.evaluation.frame_metrics import FrameMetrics, compute_phase_metrics
from detector.offline.evaluation.score_traces import trace_recordings
from detector.offline.evaluation.task_scoring import (
    STREAMING,
    ScoringProtocol,
    compute_task_scores,
    trace_both_protocols,
)
from detector.offline.evaluation.threshold_sweep import MIN_RECALL, HourlyBudget, sweep_thresholds
from detector.offline.labels import Recording


@dataclass(frozen=True)
class CurvePoint:
    """The main fields of EventMetrics at one threshold."""

    threshold: float
    recall: float | None
    false_alarms_per_hour: float | None
    delay_median_s: float | None
    alarms: int
    false_alarms_of_alarm_severity: int
    false_alarms_of_alarm_severity_per_hour: float | None

    @classmethod
    def from_metrics(cls, metrics: EventMetrics) -> CurvePoint:
        return cls(**{field.name: getattr(metrics, field.name) for field in fields(cls)})


@dataclass(frozen=True)
class Recommendation:
    choice: CurvePoint
    budget_per_hour: float
    is_within_budget: bool
    """If false, `choice` is the current threshold."""
    is_confirmed: bool
    """Whether there was enough ordinary audio for `budget_per_hour`."""


@dataclass(frozen=True)
class Evaluation:
    model: str
    rule: ShoutRule
    recordings: int
    hours: float
    events: EventMetrics
    curve: list[CurvePoint]
    advice: Recommendation | None
    """None without labelled shouts, since recall is then unknown."""
    protocol: ScoringProtocol
    voice: FrameMetrics
    environment: FrameMetrics
    task: dict[str, FrameMetrics]
    """For a thesis model: the metrics of its own classes, under each of the thesis's decision rules."""
    data_to_parameters: float | None


def evaluate_model(
    recordings: Sequence[Recording],
    model: Model,
    rule: ShoutRule,
    protocol: ScoringProtocol = STREAMING,
    budget_per_hour: float = 1.0,
) -> Evaluation:
    if protocol.is_pre_segmented:
        traces, frame_traces = trace_both_protocols(recordings, model, rule)
    else:
        traces = frame_traces = trace_recordings(recordings, model, rule)
    budget = HourlyBudget(budget_per_hour, model.description.rule.threshold)
    sweep = sweep_thresholds(traces, rule, budget.default_threshold)
    current = next(metrics for metrics in sweep if metrics.threshold == rule.threshold)
    task_metrics = compute_task_scores(frame_traces, model, rule, protocol)
    return Evaluation(
        model=model.description.version,
        rule=rule,
        recordings=len(traces),
        hours=sum(trace.duration_s for trace, _ in traces) / 3600,
        events=current,
        curve=[CurvePoint.from_metrics(metrics) for metrics in sweep],
        advice=recommend_threshold(sweep, current, budget) if current.shouts else None,
        protocol=protocol,
        voice=task_metrics.pop("voice head"),
        environment=compute_phase_metrics(traces),
        task=task_metrics,
        data_to_parameters=model.description.data_to_parameters,
    )


def recommend_threshold(sweep: Sequence[EventMetrics], current: EventMetrics, budget: HourlyBudget) -> Recommendation:
    """Choose the lowest threshold in `sweep` within `budget`, or `current` if that one drops below MIN_RECALL."""
    chosen = budget.select_lowest_threshold(sweep, current.threshold) or current
    if chosen.found < min(MIN_RECALL * chosen.shouts, current.found):
        chosen = current
    point = CurvePoint.from_metrics(chosen)
    return Recommendation(point, budget.per_hour, budget.is_met_by(chosen), budget.is_confirmable_by(chosen))
