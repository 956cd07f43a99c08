"""Worked examples of choosing settings for a budget, on synthetic scores."""

from dataclasses import replace

import numpy as np
import pytest

from detector.core.types import DETAIL_NAMES
from detector.errors import InputError
from detector.offline.evaluation.calibration import calibrate_alarm_threshold, calibrate_rule, validate_recall
from detector.offline.evaluation.evaluator import recommend_threshold
from detector.offline.evaluation.event_metrics import compute_event_metrics
from detector.offline.evaluation.recall_estimation import RecallEstimate
from detector.offline.evaluation.summary import format_recommendation
from detector.offline.evaluation.threshold_sweep import HourlyBudget, sweep_thresholds
from detector.offline.labels import Label
from tests.support.traces import RULE, make_trace

FALSE_ALERTS = [(100 * index, score, -20) for index, score in enumerate((0.52, 0.62, 0.72, 0.82, 0.87, 0.93), 1)]


def calibrate_trace(trace, per_hour, labels=()):
    return calibrate_rule([(trace, list(labels))], RULE, HourlyBudget(per_hour, 0.9), with_floor=True)


@pytest.mark.parametrize(("per_hour", "expected_threshold"), [(100, 0.5), (4, 0.65), (3, 0.75), (1, 0.9), (2, 0.85)])
def test_calibration_selects_lowest_threshold_within_budget(per_hour, expected_threshold):
    assert calibrate_trace(make_trace(3600, FALSE_ALERTS), per_hour).rule.threshold == expected_threshold


def test_short_audio_never_lowers_the_threshold():
    result = calibrate_trace(make_trace(3590), 1)
    assert result.rule.threshold == 0.8
    assert "3 h of audio" in result.caveats[-1]


@pytest.fixture
def trace_with_speech():
    return make_trace(3600, [(10, 0.9, -40), (50, 0.9, -28)], enumerate(np.linspace(-45, -25, 101), 2000))


def test_level_floor_follows_the_speech_level(trace_with_speech):
    result = calibrate_trace(trace_with_speech, 10)
    assert result.rule.level_floor_dbfs == -30
    assert result.before.false_alarms == 2
    assert result.after.false_alarms == 1


def test_level_floor_stays_below_labelled_shouts(trace_with_speech):
    assert calibrate_trace(trace_with_speech, 10, [Label(50, 51, "shout")]).rule.level_floor_dbfs == -34


def test_unreachable_budget_is_rejected():
    with pytest.raises(InputError, match="no threshold"):
        calibrate_trace(make_trace(3600, [(10, 1.0, 0), (99, 1.0, 0)]), 1)


@pytest.mark.parametrize(("duration_s", "per_hour", "required_minutes"), [(600, 1, 60), (60, 1000, 2)])
def test_short_audio_error_names_the_required_duration(duration_s, per_hour, required_minutes):
    with pytest.raises(InputError, match=f"record at least {required_minutes} minutes"):
        calibrate_trace(make_trace(duration_s), per_hour)


def test_threshold_range_follows_the_model_default():
    trace = make_trace(3600, [(100, 0.22, 0), (200, 0.17, 0), (300, 0.17, 0), (400, 0.17, 0)])
    result = calibrate_rule([(trace, [])], replace(RULE, threshold=0.4), HourlyBudget(3, 0.4), with_floor=False)
    assert result.rule.threshold == 0.2


def make_danger_trace(dangers, score=0.99):
    """Return an hour with a false shout of `score` for each of `dangers`."""
    seconds = [100 * index for index in range(1, len(dangers) + 1)]
    trace = make_trace(3600, [(second, score, -20) for second in seconds])
    trace.details[seconds, DETAIL_NAMES.index("danger")] = dangers
    return trace


def calibrate_alarms(trace, alarms_per_hour, alerts_per_hour=100, alarm_threshold=0.75, labels=()):
    traces, budget = [(trace, list(labels))], HourlyBudget(alerts_per_hour, 0.9)
    result = calibrate_rule(traces, replace(RULE, alarm_threshold=alarm_threshold), budget, with_floor=False)
    return calibrate_alarm_threshold(traces, result, HourlyBudget(alarms_per_hour, 0.75), budget)


DANGERS = (0.42, 0.52, 0.62, 0.82, 0.87, 0.93)


@pytest.mark.parametrize(
    ("per_hour", "expected_threshold", "expected_count"), [(1, 0.9, 1), (2, 0.85, 2), (4, 0.55, 4), (100, 0.25, 6)]
)
def test_calibration_selects_lowest_alarm_threshold_within_budget(per_hour, expected_threshold, expected_count):
    result = calibrate_alarms(make_danger_trace(DANGERS), per_hour)
    assert result.rule.alarm_threshold == expected_threshold
    assert result.before.false_alarms_of_alarm_severity == 3
    assert result.after.false_alarms_of_alarm_severity == expected_count


def test_short_audio_never_lowers_the_alarm_threshold():
    result = calibrate_alarms(make_trace(3600), 1)
    assert result.rule.alarm_threshold == 0.75
    assert "lowered only with 3 h" in result.caveats[-1]


def test_audio_too_short_for_one_alarm_changes_nothing():
    result = calibrate_alarms(make_danger_trace(DANGERS), 0.5)
    assert result.rule.alarm_threshold == 0.75
    assert "needs 2 h of audio" in result.caveats[-1]


def test_lower_alarm_threshold_respects_the_alert_budget():
    """A score of 0.4 starts an event only while the danger score lowers the detection threshold."""
    result = calibrate_alarms(make_danger_trace([0.62] * 5, score=0.4), 100, alerts_per_hour=3)
    assert result.rule.alarm_threshold == 0.65
    assert result.after.false_alarms == 0


def test_unreachable_alarm_budget_is_rejected():
    with pytest.raises(InputError, match="no alarm threshold meets --alarm-budget 1;"):
        calibrate_alarms(make_danger_trace([1.0, 1.0]), 1)


def test_evidence_rule_gets_no_alarm_threshold():
    result = calibrate_alarms(make_danger_trace(DANGERS), 1, alarm_threshold=None)
    assert result.rule.alarm_threshold is None
    assert "alarm_evidence_s" in result.caveats[-1]


@pytest.fixture(scope="module")
def calibration():
    return calibrate_trace(make_trace(3600, FALSE_ALERTS), 1)


def make_estimate(detected_count, alarm_count):
    return RecallEstimate(100, detected_count, 0.4, 16, alarm_count)


def test_small_recall_loss_is_accepted(calibration):
    validate_recall(calibration, make_estimate(80, 14), make_estimate(70, 12))


@pytest.mark.parametrize(
    ("before", "after", "expected_error"),
    [
        ((80, 16), (45, 16), "45 of 100 shouts"),
        ((90, 16), (60, 16), "against 90"),
        ((80, 14), (80, 7), "7 of 16 quarrels"),
        ((40, 9), (40, 9), "only 40 of 100"),
    ],
)
def test_settings_with_low_recall_are_rejected(calibration, before, after, expected_error):
    with pytest.raises(InputError, match=expected_error):
        validate_recall(calibration, make_estimate(*before), make_estimate(*after))


def test_alarm_threshold_that_demotes_labelled_alarms_is_rejected():
    """Two false alarms have a higher danger score than eight labelled shouts. The mixed-in quarrels show no loss."""
    labels = [Label(100 * index, 100 * index + 1, "shout") for index in range(1, 9)]
    result = calibrate_alarms(make_danger_trace([0.8] * 8 + [0.93] * 2), 1, labels=labels)
    with pytest.raises(InputError, match="only 0 of 8 alarms among the labelled shouts"):
        validate_recall(result, make_estimate(80, 16), make_estimate(80, 16))


@pytest.mark.parametrize(
    ("score", "per_hour", "expected_phrases"),
    [
        (0.99, 4, ["Choose threshold 0.65.", "100%", "delay of 1.00 s", "within the budget"]),
        (0.99, 1.5, ["Choose threshold 0.9.", "too little audio without shouts"]),
        (0.81, 1.5, ["Choose threshold 0.8.", "No threshold meets"]),
    ],
)
def test_recommended_threshold_keeps_recall(score, per_hour, expected_phrases):
    traces = [(make_trace(3602, [*FALSE_ALERTS, (10, score, 0)]), [Label(10, 11, "shout")])]
    sweep, current = sweep_thresholds(traces, RULE, 0.9), compute_event_metrics(traces, RULE)
    text = format_recommendation(recommend_threshold(sweep, current, HourlyBudget(per_hour, 0.9)))
    for phrase in expected_phrases:
        assert phrase in text
