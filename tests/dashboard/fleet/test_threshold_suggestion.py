"""Thresholds that are suggested from verdicts."""

import pytest

from detector.dashboard.fleet.carriage import Carriage, Report
from detector.dashboard.fleet.threshold_suggestion import JudgedIncident, ThresholdOption, suggest_threshold

CARRIAGE = Carriage("T1", "1", report=Report(detection={"alarm_threshold": 0.5}))


def create_incidents(**scores_by_verdict):
    return [
        JudgedIncident(confidence=0.99, danger=score, number=1, at_s=0, verdict=verdict, note="")
        for verdict, scores in scores_by_verdict.items()
        for score in scores
    ]


@pytest.fixture
def suggestion():
    incidents = create_incidents(false=[0.55, 0.6, 0.7, 0.9], real=[0.85, 0.99])
    return suggest_threshold(CARRIAGE, incidents, create_incidents(real=[0.85, 0.95, 0.99]))


def test_suggestion_drops_only_false_alarms(suggestion):
    assert suggestion.setting == "alarm_threshold"
    assert suggestion.suggested == 0.701


def test_suggestion_starts_from_lowest_microphone_value():
    microphones = {"front": {}, "door": {"alarm_threshold": 0.3}}
    carriage = Carriage("T1", "1", report=Report(detection={"alarm_threshold": 0.8}, microphones=microphones))
    suggestion = suggest_threshold(carriage, create_incidents(false=[0.4, 0.5, 0.6]), create_incidents(real=[0.9]))
    assert (suggestion.current, suggestion.suggested) == (0.3, 0.601)


def test_suggestion_lists_cost_of_higher_threshold(suggestion):
    assert suggestion.options[-2:] == [ThresholdOption(0.701, 3, 0, 0), ThresholdOption(0.901, 4, 1, 1)]


@pytest.mark.parametrize(
    ("false_scores", "fleet_scores", "expected_reason"),
    [
        ([0.6, 0.6], [0.9], "too few"),
        ([0.6, 0.6, 0.6], [], "judged real yet"),
        ([0.9, 0.9, 0.9], [0.7, 0.95], "as high as real"),
        ([0.96, 0.96, 0.96], [1.0], "as high as real"),
    ],
)
def test_insufficient_evidence_gives_no_suggestion(false_scores, fleet_scores, expected_reason):
    suggestion = suggest_threshold(CARRIAGE, create_incidents(false=false_scores), create_incidents(real=fleet_scores))
    assert suggestion.suggested is None
    assert expected_reason in suggestion.reason
