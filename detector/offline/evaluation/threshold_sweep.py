"""Scores a range of thresholds on the same recordings, and selects one for a budget of false alerts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tqdm import tqdm

from detector.core.shout_tracker import ShoutRule
from detector.offline.evaluation.event_metrics import EventMetrics, compute_event_metrics
from detector.offline.evaluation.score_traces import LabelledTrace

THRESHOLDS = (*(step / 20 for step in range(1, 19)), 0.92, 0.94, 0.96, 0.97, 0.98, 0.99, 0.995, 0.999)
MIN_ODDS_RATIO = 1 / 9  # to the odds of the model's default threshold: 0.9 may be lowered to 0.5
MIN_SWEPT_FRACTION = 1 / 3  # of the model's default threshold
CONFIRMATION_EVENT_COUNT = 3  # the rule of three: zero false alerts confirm a rate only if it predicts this many
MIN_RECALL = 0.5


@dataclass(frozen=True)
class HourlyBudget:
    per_hour: float
    default_threshold: float

    @property
    def confirmation_hours(self) -> float:
        return CONFIRMATION_EVENT_COUNT / self.per_hour

    def is_met_by(self, metrics: EventMetrics) -> bool:
        return metrics.false_alarms <= self.per_hour * metrics.ordinary_hours

    def is_confirmable_by(self, metrics: EventMetrics) -> bool:
        return round(metrics.ordinary_hours / self.confirmation_hours, 2) >= 1

    def get_min_threshold(self, metrics: EventMetrics, current_threshold: float) -> float:
        """Return the lowest selectable threshold: `current_threshold`, unless `metrics` cover enough audio."""
        odds = self.default_threshold * MIN_ODDS_RATIO
        lower_bound = round(odds / (odds + 1 - self.default_threshold), 3)
        return min(lower_bound, current_threshold) if self.is_confirmable_by(metrics) else current_threshold

    def select_lowest_threshold(self, sweep: Sequence[EventMetrics], current_threshold: float) -> EventMetrics | None:
        """Return the entry of `sweep` with the lowest threshold within the budget, or None."""
        selected = None
        for metrics in reversed(sweep):  # descending, because false alerts merge at low thresholds and seem fewer
            if metrics.threshold < self.get_min_threshold(metrics, current_threshold) or not self.is_met_by(metrics):
                break
            selected = metrics
        return selected


def select_alarm_threshold(
    traces: Sequence[LabelledTrace], rule: ShoutRule, alarm_budget: HourlyBudget, alert_budget: HourlyBudget
) -> tuple[float, EventMetrics] | None:
    """Return the lowest `alarm_threshold` for `rule` that meets both budgets, with its metrics, or None.

    `alarm_budget` limits the false alarms. `alert_budget` limits the false alerts, and is checked again
    because a high danger score also lowers the detection threshold.
    """
    current_threshold = rule.alarm_threshold or alarm_budget.default_threshold
    selected = None
    thresholds = sorted({current_threshold, *THRESHOLDS}, reverse=True)
    for threshold in tqdm(thresholds, "alarm thresholds", disable=None, leave=False, delay=0.3):
        metrics = compute_event_metrics(traces, replace(rule, alarm_threshold=threshold))
        is_over_budget = metrics.false_alarms_of_alarm_severity > alarm_budget.per_hour * metrics.ordinary_hours
        if is_over_budget or threshold < alarm_budget.get_min_threshold(metrics, current_threshold):
            break
        if alert_budget.is_met_by(metrics):
            selected = threshold, metrics
    return selected


def sweep_thresholds(traces: Sequence[LabelledTrace], rule: ShoutRule, default_threshold: float) -> list[EventMetrics]:
    """Return the metrics of `rule` at ascending thresholds, which include its own."""
    min_threshold = round(default_threshold * MIN_SWEPT_FRACTION, 3)
    thresholds = sorted({rule.threshold, *(threshold for threshold in THRESHOLDS if threshold >= min_threshold)})
    progress = tqdm(thresholds, "thresholds", disable=None, leave=False, delay=0.3)
    return [compute_event_metrics(traces, replace(rule, threshold=threshold)) for threshold in progress]
