"""Formats evaluations and calibrations as text and tables, for the terminal and for the HTML report."""

from detector.core.shout_tracker import ShoutRule
from detector.offline.evaluation.calibration import Calibration
from detector.offline.evaluation.evaluator import Evaluation, Recommendation
from detector.offline.evaluation.event_metrics import EventMetrics
from detector.offline.evaluation.frame_metrics import FrameMetrics
from detector.offline.evaluation.recall_estimation import RecallEstimate, RecallEstimator
from detector.table_formatter import Table, format_table

CURVE_COLUMNS = ("threshold", "recall", "delay (s)", "reach alarm", "false alerts an hour", "false alarms an hour")
TERMS_NOTE = (
    "A false alert is a notice or an alarm without a shout. A false alarm is such an alarm. "
    "The dashboard counts false alarms too, but those of one incident count once."
)


def format_optional(value: float | None, spec: str = ".1%") -> str:
    return "-" if value is None else format(value, spec)


def format_false_alert_rate(metrics: EventMetrics) -> str:
    return _format_rate(metrics.false_alarms_per_hour, metrics.false_alarms_per_hour_95)


def _format_false_alarm_rate(metrics: EventMetrics) -> str:
    per_hour = metrics.false_alarms_of_alarm_severity_per_hour
    return _format_rate(per_hour, metrics.false_alarms_of_alarm_severity_per_hour_95)


def _format_rate(per_hour: float | None, interval: tuple[float, float] | None) -> str:
    return f"{per_hour:.2f} (95 %: {interval[0]:.2f} to {interval[1]:.2f})" if interval else "-"


def format_recommendation(recommendation: Recommendation | None) -> str:
    if recommendation is None:
        return "No shouts are labelled, so no threshold can be recommended. `calibrate` can choose one without labels."
    choice = recommendation.choice
    budget = f"the budget of {recommendation.budget_per_hour:g} false alerts an hour"
    sentences = [
        f"Choose threshold {choice.threshold:g}. It finds {format_optional(choice.recall, '.0%')} of the shouts,",
        f"with a median delay of {format_optional(choice.delay_median_s, '.2f')} s,",
        f"{format_optional(choice.false_alarms_per_hour, '.1f')} false alerts an hour",
        f"and {format_optional(choice.false_alarms_of_alarm_severity_per_hour, '.1f')} false alarms an hour.",
    ]
    if recommendation.is_within_budget:
        sentences.append(f"That is within {budget}.")
    else:
        sentences.append(f"No threshold meets {budget} and still finds most shouts, so consider fine-tuning.")
    if not recommendation.is_confirmed:
        sentences.append("There is too little audio without shouts to confirm these rates or lower the threshold.")
    return " ".join(sentences)


def format_calibration_notes(
    original_rule: ShoutRule,
    result: Calibration,
    estimator: RecallEstimator,
    before: RecallEstimate,
    after: RecallEstimate,
) -> list[str]:
    """Return the lines that compare the old and the calibrated settings."""
    old_cells = _format_column(original_rule, result.before, before)
    new_cells = _format_column(result.rule, result.after, after)
    rows = [(name, old_cells[name], new_cells[name]) for name in old_cells]
    notes = [
        f"Recall was measured with {'synthetic' if estimator.is_synthetic else 'real'} shouts, mixed into your audio "
        f"{min(estimator.snrs_db)} to {max(estimator.snrs_db)} dB above its noise.",
        "",
        *format_table(("", "before", "after"), rows).splitlines(),
        "",
        *result.caveats,
    ]
    if estimator.is_synthetic and after.detected_count < before.detected_count:
        notes.append("Recall may fall further for real shouts. Measure it with --corpus or `evaluate`.")
    return notes


def _format_column(rule: ShoutRule, metrics: EventMetrics, estimate: RecallEstimate) -> dict[str, str]:
    cells = {
        "threshold": f"{rule.threshold:g}",
        "alarm threshold": format_optional(rule.alarm_threshold, "g"),
        "false alerts an hour": format_false_alert_rate(metrics),
        "false alarms an hour": _format_false_alarm_rate(metrics),
        "mixed-in shouts found": f"{estimate.detected_count} of {estimate.vocalisation_count}",
        "their median delay (s)": format_optional(estimate.delay_median_s, ".2f"),
        "mixed-in quarrels that reach alarm": f"{estimate.alarm_count} of {estimate.quarrel_count}",
    }
    if metrics.shouts:
        cells["labelled shouts found"] = f"{metrics.found} of {metrics.shouts}"
        cells["labelled shouts that reach alarm"] = f"{metrics.alarms} of {metrics.shouts}"
    return cells


def build_tables(evaluation: Evaluation) -> list[Table]:
    events = evaluation.events
    event_rows: list[tuple[str, ...]] = [
        ("shouts found", f"{events.found} of {events.shouts}"),
        ("recall", format_optional(events.recall)),
        ("delay, median (s)", format_optional(events.delay_median_s, ".2f")),
        ("delay, 90th percentile (s)", format_optional(events.delay_p90_s, ".2f")),
        ("shouts that reach alarm", f"{events.alarms} of {events.shouts}"),
        ("time to alarm, median (s)", format_optional(events.alarm_delay_median_s, ".2f")),
        ("false alerts", f"{events.false_alarms} in {events.ordinary_hours:.2f} h"),
        ("of these, false alarms", str(events.false_alarms_of_alarm_severity)),
        ("false alerts an hour", format_false_alert_rate(events)),
        ("false alarms an hour", _format_false_alarm_rate(events)),
    ]
    if evaluation.data_to_parameters:
        event_rows.append(("data-to-parameters ratio", f"{evaluation.data_to_parameters:g}"))
    curve_rows: list[tuple[str, ...]] = [
        (
            f"{point.threshold:g}",
            format_optional(point.recall),
            format_optional(point.delay_median_s, ".2f"),
            str(point.alarms),
            format_optional(point.false_alarms_per_hour, ".2f"),
            format_optional(point.false_alarms_of_alarm_severity_per_hour, ".2f"),
        )
        for point in evaluation.curve
    ]
    heads = {"Voice": evaluation.voice, "Environment": evaluation.environment}
    heads |= {f"Task: {name},": metrics for name, metrics in evaluation.task.items()}
    return [
        Table(f"Events at threshold {events.threshold:g}", ("measure", "value"), event_rows),
        *(table for head, metrics in heads.items() for table in _build_frame_tables(head, metrics)),
        Table("Other thresholds", CURVE_COLUMNS, curve_rows),
    ]


def _build_frame_tables(head: str, metrics: FrameMetrics) -> list[Table]:
    if metrics.mean_recall is None:
        return []
    class_rows = [
        (
            name,
            f"{row.seconds:.0f}",
            *map(format_optional, (row.precision, row.recall, row.f_score, row.false_detection_rate)),
        )
        for name, row in metrics.classes.items()
    ]
    confusion_rows = [(name, *(f"{seconds:.1f}" for seconds in row)) for name, row in metrics.confusion_s.items()]
    totals = f"accuracy {format_optional(metrics.accuracy)}, mean recall {format_optional(metrics.mean_recall)}"
    class_header = ("class", "seconds", "precision", "recall", "F-score", "false detection")
    return [
        Table(f"{head} by step: {totals}", class_header, class_rows),
        Table(f"{head} confusion, in seconds", ("true \\ decided", *metrics.decided_as), confusion_rows),
    ]
