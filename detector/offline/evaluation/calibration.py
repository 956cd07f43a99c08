"""Finds the most sensitive settings that meet the budgets of false alerts and false alarms on a line's audio."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from detector.core.level import SILENCE_DBFS
from detector.core.shout_tracker import ShoutRule
from detector.core.types import VOICE_CLASSES
from detector.errors import InputError
from detector.offline.evaluation.event_metrics import EventMetrics, compute_event_metrics, merge_episodes
from detector.offline.evaluation.recall_estimation import RecallEstimate
from detector.offline.evaluation.score_traces import LabelledTrace
from detector.offline.evaluation.threshold_sweep import (
    MIN_RECALL,
    HourlyBudget,
    select_alarm_threshold,
    sweep_thresholds,
)

MIN_AUDIO_DURATION_S = 120
DURATION_TOLERANCE = 0.05  # a fraction; a recording of one hour may be a few seconds short
MIN_RETAINED_FRACTION = 0.75  # of what the current settings detect
MIN_SAMPLE_SIZE = 8  # fewer shouts cannot show a loss of recall
MIN_SPEECH_DURATION_S = 30
SPEECH_LEVEL_PERCENTILE = 75
SHOUT_LEVEL_MARGIN_DB = 6


@dataclass(frozen=True)
class Calibration:
    rule: ShoutRule
    before: EventMetrics
    after: EventMetrics
    caveats: list[str]


def calibrate_rule(
    traces: Sequence[LabelledTrace], rule: ShoutRule, budget: HourlyBudget, *, with_floor: bool
) -> Calibration:
    """Fit `rule` to `budget`. This considers only false alerts, so check the result with `validate_recall`."""
    before = compute_event_metrics(traces, rule)
    _validate_duration(before.ordinary_hours, budget)
    caveats = []
    floor_dbfs = estimate_level_floor_dbfs(traces) if with_floor else SILENCE_DBFS
    if floor_dbfs is None:
        floor_dbfs = SILENCE_DBFS
        caveats.append(f"No level floor is set: it needs {MIN_SPEECH_DURATION_S} s of speech in the recordings.")
    rule = replace(rule, level_floor_dbfs=floor_dbfs)
    after = budget.select_lowest_threshold(sweep_thresholds(traces, rule, budget.default_threshold), rule.threshold)
    if after is None:
        raise InputError(
            f"no threshold meets --budget {budget.per_hour:g}; label any real shouts in the recordings, "
            "or fine-tune on them"
        )
    if not budget.is_confirmable_by(before):
        hours = budget.confirmation_hours
        caveats.append(f"Confirming --budget needs {hours:.3g} h of audio. With less, the threshold is never lowered.")
    return Calibration(replace(rule, threshold=after.threshold), before, after, caveats)


def calibrate_alarm_threshold(
    traces: Sequence[LabelledTrace], result: Calibration, alarm_budget: HourlyBudget, alert_budget: HourlyBudget
) -> Calibration:
    """Fit the `alarm_threshold` of `result` to `alarm_budget`, while its alerts stay within `alert_budget`."""

    def add_caveat(calibration: Calibration, caveat: str) -> Calibration:
        return replace(calibration, caveats=[*calibration.caveats, caveat])

    if result.rule.alarm_threshold is None:
        return add_caveat(result, "No alarm threshold is chosen: this model or configuration uses alarm_evidence_s.")
    if not _is_long_enough(result.after.ordinary_hours, alarm_budget):
        hours = 1 / alarm_budget.per_hour
        return add_caveat(result, f"The alarm threshold is unchanged: --alarm-budget needs {hours:.3g} h of audio.")
    selected = select_alarm_threshold(traces, result.rule, alarm_budget, alert_budget)
    if selected is None:
        raise InputError(
            f"no alarm threshold meets --alarm-budget {alarm_budget.per_hour:.3g}; raise it, label any real shouts in "
            "the recordings, or fine-tune on them"
        )
    alarm_threshold, after = selected
    result = replace(result, rule=replace(result.rule, alarm_threshold=alarm_threshold), after=after)
    if alarm_budget.is_confirmable_by(after):
        return result
    hours = alarm_budget.confirmation_hours
    return add_caveat(result, f"The alarm threshold is lowered only with {hours:.3g} h of audio or more.")


def validate_recall(calibration: Calibration, before: RecallEstimate, after: RecallEstimate) -> None:
    """Raise InputError if the calibrated rule loses too much recall `after` compared with `before`."""
    settings = _format_settings(calibration.rule)
    alarm_count = calibration.before.alarms
    counts = [
        ("shouts mixed into your audio", after.vocalisation_count, before.detected_count, after.detected_count),
        ("quarrels mixed into your audio as alarms", after.quarrel_count, before.alarm_count, after.alarm_count),
        ("labelled shouts", calibration.after.shouts, calibration.before.found, calibration.after.found),
        # A single shout is meant to stay a notice, so the total is the number that reaches alarm now.
        ("alarms among the labelled shouts", alarm_count, alarm_count, calibration.after.alarms),
    ]
    for description, total, count_before, count_after in counts:
        has_low_recall = count_after < min(MIN_RECALL * total, count_before)
        if total >= MIN_SAMPLE_SIZE and (has_low_recall or count_after < MIN_RETAINED_FRACTION * count_before):
            raise InputError(
                f"this budget needs {settings}, which would find only {count_after} of {total} {description}, "
                f"against {count_before} now; raise --budget or --alarm-budget, label any real shouts, "
                "or fine-tune on these recordings"
            )
    if after.detected_count < MIN_RECALL * after.vocalisation_count:
        raise InputError(
            f"with {settings}, only {after.detected_count} of {after.vocalisation_count} shouts mixed into your audio "
            "are found; calibrate without your own detection settings, or fine-tune on these recordings"
        )


def _format_settings(rule: ShoutRule) -> str:
    floor = f" and a level floor of {rule.level_floor_dbfs:g} dBFS" if rule.level_floor_dbfs > SILENCE_DBFS else ""
    alarm = "" if rule.alarm_threshold is None else f", alarm threshold {rule.alarm_threshold:g}"
    return f"threshold {rule.threshold:g}{alarm}{floor}"


def _get_required_duration_s(budget: HourlyBudget) -> float:
    """Return the duration in which `budget` allows one event. In less, a single outlier sets the threshold."""
    return max(3600 / budget.per_hour, MIN_AUDIO_DURATION_S)


def _is_long_enough(ordinary_hours: float, budget: HourlyBudget) -> bool:
    return ordinary_hours * 3600 >= _get_required_duration_s(budget) * (1 - DURATION_TOLERANCE)


def _validate_duration(ordinary_hours: float, budget: HourlyBudget) -> None:
    if not _is_long_enough(ordinary_hours, budget):
        required_s = _get_required_duration_s(budget)
        raise InputError(
            f"{ordinary_hours * 60:.1f} minutes without shouts are too little for {budget.per_hour:g} false alerts "
            f"an hour; record at least {required_s / 60:.0f} minutes of rides without shouts, ideally three times that"
        )


def estimate_level_floor_dbfs(traces: Sequence[LabelledTrace]) -> float | None:
    """Return a level above most speech in `traces` and below every labelled shout, or None with too little speech."""
    speech_index = VOICE_CLASSES.index("speech")
    speech_levels = [trace.level_dbfs[trace.voice.argmax(axis=1) == speech_index] for trace, _ in traces]
    speech_dbfs = np.concatenate(speech_levels)
    if len(speech_dbfs) * traces[0][0].step_s < MIN_SPEECH_DURATION_S:
        return None
    limits_dbfs = [float(np.percentile(speech_dbfs, SPEECH_LEVEL_PERCENTILE))]
    for trace, labels in traces:
        for shout in merge_episodes(labels, 0):
            levels_dbfs = trace.level_dbfs[shout.get_step_slice(trace.step_s)]
            if len(levels_dbfs):
                limits_dbfs.append(float(levels_dbfs.max()) - SHOUT_LEVEL_MARGIN_DB)
    return float(np.clip(round(min(limits_dbfs), 1), SILENCE_DBFS, 0))
