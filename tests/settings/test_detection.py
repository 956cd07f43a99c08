from dataclasses import replace

from detector.core.shout_tracker import ShoutRule
from detector.settings.detection import DetectionSettings

RULE = ShoutRule(threshold=0.9, release=0.2, vote_s=0.1, hold_s=4, alarm_evidence_s=3, alarm_threshold=0.7)


def test_merge_overrides_only_set_fields():
    merged = DetectionSettings(threshold=0.8, hold_s=2).merge(DetectionSettings(hold_s=3))
    assert merged == DetectionSettings(threshold=0.8, hold_s=3)


def test_evidence_override_selects_evidence_rule():
    merged = DetectionSettings(alarm_threshold=0.5).merge(DetectionSettings(alarm_evidence_s=2))
    assert merged.apply_to_rule(RULE) == replace(RULE, alarm_evidence_s=2, alarm_threshold=None)


def test_alarm_threshold_override_selects_danger_rule():
    merged = DetectionSettings(alarm_evidence_s=2).merge(DetectionSettings(alarm_threshold=0.5))
    assert merged.apply_to_rule(RULE).alarm_threshold == 0.5


def test_model_without_danger_score_ignores_alarm_threshold():
    rule = replace(RULE, alarm_threshold=None)
    assert DetectionSettings(alarm_threshold=0.5).apply_to_rule(rule) == rule
