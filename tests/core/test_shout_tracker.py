import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.core.shout_tracker import ShoutRule, ShoutTracker
from detector.core.types import DETAIL_NAMES
from detector.core.vote import MajorityVote

EVIDENCE_RULE = ShoutRule(threshold=0.8, release=0.4, vote_s=0.3, hold_s=2.0, alarm_evidence_s=1.5)
DANGER_RULE = replace(EVIDENCE_RULE, alarm_threshold=0.7)
SILENCE = [0.0] * 40
WEAK_BURST = [0] * 10 + [0.5] * 3


def make_details(step_count, **columns):
    return np.column_stack([np.broadcast_to(columns.get(name, 0.0), step_count) for name in DETAIL_NAMES])


def track_scores(scores, rule=EVIDENCE_RULE, level_dbfs=-20.0, split_indices=(), **detail_columns):
    """Return the events for `scores`, at one sample per step and ten steps per second."""
    details = make_details(len(scores), **detail_columns)
    tracker, events, start = ShoutTracker(rule, 10, 1), [], 0
    for block in np.split(np.array(scores), sorted(split_indices)):
        events += tracker.push(start, block, np.full(len(block), level_dbfs), details[start : start + len(block)])
        start += len(block)
    return [*events, *filter(None, [tracker.interrupt(start)])]


def push_scores(tracker, start_sample, scores):
    return tracker.push(start_sample, np.array(scores, float), np.zeros(len(scores)), make_details(len(scores)))


def get_states(events):
    return [event.state for event in events]


@given(st.integers(1, 8), st.lists(st.floats(0, 1), min_size=8, max_size=20), st.floats(0.01, 1))
def test_vote_passes_exactly_when_majority_passes(window_size, scores, threshold):
    vote = MajorityVote(window_size)
    result = [vote.push(score) for score in scores][-1]
    assert (result >= threshold) == (sum(score >= threshold for score in scores[-window_size:]) > window_size / 2)


def test_isolated_high_score_starts_no_event():
    assert track_scores([0, 0, 1, 0, 0, 1, 0, *SILENCE]) == []


def test_single_shout_starts_as_notice_when_vote_passes():
    start, _ = track_scores([0] * 10 + [0.9] * 5 + SILENCE)
    assert start.state == "start"
    assert start.start_sample == 10
    assert start.at_sample == 12
    assert start.severity == "notice"


def test_single_shout_ends_as_notice_after_hold():
    _, end = track_scores([0] * 10 + [0.9] * 5 + SILENCE)
    assert end.state == "end"
    assert end.alert_sample == 12
    assert end.end_sample == 15
    assert end.at_sample == 35
    assert end.severity == "notice"


def test_scores_between_thresholds_start_no_event():
    assert track_scores([0.6] * 30 + SILENCE) == []


def test_scores_between_thresholds_extend_open_event():
    assert track_scores([0.9] * 3 + [0.6] * 30 + SILENCE)[-1].end_sample == 33


@pytest.mark.parametrize("scores", [[0.9] * 30, ([0.9] * 5 + [0] * 15) * 6], ids=["sustained", "repeated"])
def test_prolonged_shouting_escalates_one_event_to_alarm(scores):
    events = track_scores(scores + SILENCE)
    assert {event.alert_sample for event in events} == {2}
    assert events[0].severity == "notice"
    assert events[-1].severity == "alarm"
    assert next(event for event in events if event.severity == "alarm").state == "update"


def test_weak_bursts_keep_event_open():
    assert get_states(track_scores([0.9] * 3 + WEAK_BURST * 3 + [0.9] * 3)).count("start") == 1


def test_weak_bursts_extend_event_by_three_holds_maximum():
    assert track_scores([0.9] * 3 + WEAK_BURST * 20)[-1].at_sample == 3 + 60


def test_shouts_minutes_apart_stay_notices():
    assert {event.severity for event in track_scores(([0.9] * 10 + [0] * 900) * 5)} == {"notice"}


def test_interrupt_ends_open_event():
    tracker = ShoutTracker(EVIDENCE_RULE, 10, 1)
    push_scores(tracker, 0, [1] * 9)
    assert tracker.interrupt(9).state == "end"


def test_interrupt_clears_vote():
    tracker = ShoutTracker(EVIDENCE_RULE, 10, 1)
    push_scores(tracker, 0, [1] * 9)
    tracker.interrupt(9)
    assert push_scores(tracker, 9, [1, 0, 0, 0]) == []


def test_level_floor_rejects_only_quieter_steps():
    rule = replace(EVIDENCE_RULE, level_floor_dbfs=-30)
    assert track_scores([0.9] * 5, rule, level_dbfs=-31) == []
    assert track_scores([0.9] * 5, rule, level_dbfs=-29)


def test_alarm_threshold_disables_evidence_rule():
    assert track_scores([0.9] * 50 + SILENCE, DANGER_RULE, danger=0.6)[-1].severity == "notice"


def test_danger_score_escalates_event_to_alarm():
    events = track_scores([0.9] * 5 + SILENCE, DANGER_RULE, danger=[0] * 7 + [0.8] * 5 + [0] * 33)
    assert get_states(events) == ["start", "update", "end"]
    assert [event.alarm_sample for event in events] == [None, 8, 8]
    assert events[-1].danger == 0.8


def test_evidence_rule_reports_no_danger_score():
    assert track_scores([0.9] * 5, danger=0.8)[-1].danger is None


def test_high_danger_score_lowers_detection_threshold():
    assert track_scores([0.6] * 5, DANGER_RULE, danger=0.9)[0].severity == "alarm"


def test_score_below_lowered_threshold_starts_no_event():
    assert track_scores([0.6] * 5, replace(DANGER_RULE, threshold=0.99), danger=0.9) == []
    assert track_scores(SILENCE, DANGER_RULE, danger=0.9) == []


def test_high_danger_score_extends_hold_threefold():
    events = track_scores(([0.9] * 5 + [0] * 40) * 2 + [0] * 100, DANGER_RULE, danger=0.9)
    assert get_states(events).count("start") == 1
    assert events[-1].at_sample == 50 + 60


def test_one_scream_labels_entire_event():
    events = track_scores(([0.9] * 5 + [0] * 5) * 3, scream=[0.1] * 10 + [0.9] * 10 + [0.1] * 10)
    assert events[0].sound == "shout"
    assert events[-1].sound == "scream"


def test_event_retains_amid_classes_above_threshold():
    events = track_scores(([0.9] * 5 + [0] * 5) * 3, baby=[0.9] * 10 + [0] * 20, music=0.4)
    assert events[-1].amid == ("baby",)


def test_rule_change_applies_to_open_event():
    tracker = ShoutTracker(EVIDENCE_RULE, 10, 1)
    push_scores(tracker, 0, [1] * 5)
    tracker.set_rule(replace(EVIDENCE_RULE, hold_s=0.5))
    assert get_states(push_scores(tracker, 5, [0] * 8)) == ["end"]


SCORE_SEQUENCES = st.lists(
    st.tuples(st.sampled_from([0, 0.1, 0.5, 0.7, 0.85, 1]), st.integers(1, 30)), max_size=20
).map(lambda runs: [float(score) for score, step_count in runs for _ in range(step_count)])


@given(SCORE_SEQUENCES, st.lists(st.integers(0, 300), max_size=40))
def test_events_are_independent_of_block_boundaries(scores, split_indices):
    assert track_scores(scores, split_indices=split_indices) == track_scores(scores)


@given(SCORE_SEQUENCES)
def test_event_states_follow_start_update_end_order(scores):
    assert re.fullmatch("(su*e)*", "".join(event.state[0] for event in track_scores(scores)))


@given(SCORE_SEQUENCES)
def test_event_severity_never_decreases(scores):
    events = track_scores(scores)
    for alert_sample in {event.alert_sample for event in events}:
        assert re.fullmatch(
            "n*a*", "".join(event.severity[0] for event in events if event.alert_sample == alert_sample)
        )


@given(SCORE_SEQUENCES)
def test_event_sample_positions_are_ordered(scores):
    assert all(0 <= event.start_sample <= event.end_sample <= event.at_sample for event in track_scores(scores))
