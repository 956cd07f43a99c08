"""Worked examples of the frame and event metrics, on synthetic scores."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chi2

from detector.api.events import FoundPhase
from detector.core.types import DETAIL_NAMES
from detector.offline.evaluation.event_metrics import compute_event_metrics, compute_poisson_interval
from detector.offline.evaluation.frame_metrics import compute_frame_metrics, compute_phase_metrics
from detector.offline.evaluation.task_scoring import STREAMING, compute_task_scores
from detector.offline.labels import Label
from tests.support import audio
from tests.support.traces import RULE, make_trace

CONFUSION_S = np.array([[6.0, 2, 2], [1, 9, 0], [0, 0, 0]])


def test_class_metrics_follow_from_the_confusion_matrix():
    metrics = compute_frame_metrics(CONFUSION_S, ("a", "b", "c")).classes["a"]
    assert metrics.precision == pytest.approx(6 / 7)
    assert metrics.recall == pytest.approx(0.6)
    assert metrics.f_score == pytest.approx(12 / 17)
    assert metrics.false_detection_rate == pytest.approx(0.1)


def test_absent_class_has_no_recall():
    metrics = compute_frame_metrics(CONFUSION_S, ("a", "b", "c")).classes["c"]
    assert metrics.recall is None
    assert metrics.precision == 0
    assert metrics.false_detection_rate == 0.1


def test_overall_metrics_ignore_absent_classes():
    metrics = compute_frame_metrics(CONFUSION_S, ("a", "b", "c"))
    assert metrics.accuracy == 0.75
    assert metrics.mean_recall == 0.75


@pytest.fixture
def partly_labelled():
    phases = [FoundPhase(0, 3, "unknown", "a"), FoundPhase(3, 10, "cruise", "a")]
    trace = make_trace(10, shouts=[(1, 0.9, 0)], speech=[(2, 0)], phases=phases)
    return [(trace, [Label(1, 3, "shout"), Label(0, 4, "speech"), Label(1, 6, "cruise")])]


def test_voice_metrics_count_unlabelled_time_as_background(partly_labelled):
    metrics = compute_task_scores(partly_labelled, audio.load_shipped_model(), RULE, STREAMING)["voice head"]
    assert list(metrics.confusion_s.values()) == [[1, 1, 0], [0, 0, 2], [0, 0, 6]]


def test_phase_metrics_exclude_unlabelled_time(partly_labelled):
    confusion_s = compute_phase_metrics(partly_labelled).confusion_s
    assert confusion_s["cruise"] == [0, 0, 0, 3, 0, 2]
    assert sum(map(sum, confusion_s.values())) == 5


@pytest.mark.parametrize(("may_be_compressor", "expected_accuracy"), [(True, 1), (False, 0)])
def test_compressor_matches_standby_only_from_a_speed_log(may_be_compressor, expected_accuracy):
    trace = make_trace(10, phases=[FoundPhase(0, 10, "compressor", "a")])
    assert compute_phase_metrics([(trace, [Label(0, 10, "standby", may_be_compressor)])]).accuracy == expected_accuracy


@pytest.fixture(scope="module")
def notice_metrics():
    trace = make_trace(3609, shouts=[(second, 0.9, 0) for second in (10, 13, 500, 900)])
    labels = [Label(10.5, 12, "shout"), Label(13, 15.5, "shout"), Label(100, 102, "shout"), Label(499, 503, "speech")]
    return compute_event_metrics([(trace, labels)], RULE)


def test_event_metrics_count_merged_episodes(notice_metrics):
    assert notice_metrics.shouts == 2
    assert notice_metrics.recall == 0.5
    assert notice_metrics.delay_median_s == 0.5
    assert notice_metrics.false_alarms_per_hour == 2


def test_event_metrics_list_each_misdetection(notice_metrics):
    misdetections = [(error.kind, error.at_s) for error in notice_metrics.mistakes]
    assert misdetections == [("false alarm", 501), ("false alarm", 901), ("miss", 100)]


@pytest.fixture(scope="module")
def alarm_metrics():
    trace = make_trace(3600, shouts=[(second, 0.9, 0) for second in (10, 11, 12, 100, 200, 300, 400, 402, 404)])
    trace.details[[12, 200, 404], DETAIL_NAMES.index("danger")] = 1
    labels = [Label(10, 13, "shout"), Label(100, 101, "shout"), Label(404, 405, "scream")]
    return compute_event_metrics([(trace, labels)], replace(RULE, alarm_threshold=0.5))


def test_alarms_are_counted_apart_from_notices(alarm_metrics):
    assert alarm_metrics.found == 3
    assert alarm_metrics.alarms == 2
    assert alarm_metrics.alarm_delay_median_s == 2


def test_false_notice_escalated_by_real_scream_stays_a_notice(alarm_metrics):
    false_alerts = [(error.at_s, error.severity) for error in alarm_metrics.mistakes]
    assert false_alerts == [(201, "alarm"), (301, "notice"), (401, "notice")]
    assert alarm_metrics.false_alarms_of_alarm_severity_per_hour == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("count", [0, 1, 10, 3000])
def test_poisson_interval_is_exact(count):
    low = chi2.ppf(0.025, 2 * count) / 2 if count else 0
    assert compute_poisson_interval(count) == pytest.approx((low, chi2.ppf(0.975, 2 * count + 2) / 2))
