from dataclasses import fields, replace
from types import SimpleNamespace

import pytest

from detector.bench.acceptance import Limits, evaluate_limits
from detector.bench.findings import Part
from detector.bench.result import BenchResult

LATENCY_MS = {"total": {"p95": 500}, "first_cry_to_alarm": {"p95": 3000}}
ZERO_RESULT = BenchResult(**{field.name: 0 for field in fields(BenchResult)})
SUBJECT = SimpleNamespace(box="0123abcd", train="T1", carriage="2")
PASSING_RESULT = replace(
    ZERO_RESULT, subject=SUBJECT, faults=[], parts=[], sounds=10, misses=2, quarrels=5, latency_ms=LATENCY_MS
)
LIMITS = Limits(max_p95_ms=500, max_alarm_ms=3000, max_false_alerts=1, max_false_alarms=0)
VIOLATIONS = [
    ({"misses": 3}, "3 of 10 sounds were missed"),
    ({"undelivered": 1}, "not delivered"),
    ({"not_on_dashboard": 1}, "did not reach the dashboard"),
    ({"quarrels_without_alarm": 2}, "2 of 5 quarrels"),
    ({"false_alerts": 2}, "2 false alerts"),
    ({"latency_ms": {"total": {"p95": 500}}}, "nothing was timed from first cry"),
    ({"latency_ms": LATENCY_MS | {"first_cry_to_alarm": {"p95": 3001}}}, "3001 ms, over 3000"),
]


def test_result_at_limits_passes():
    assert evaluate_limits(PASSING_RESULT, LIMITS).has_passed is True


@pytest.mark.parametrize(("changes", "expected_text"), VIOLATIONS)
def test_each_violation_fails_run(changes, expected_text):
    verdict = evaluate_limits(replace(PASSING_RESULT, **changes), LIMITS)
    assert verdict.has_passed is False
    assert expected_text in verdict.text


@pytest.mark.parametrize("changes", [changes for changes, _ in VIOLATIONS])
def test_no_limits_give_no_verdict(changes):
    assert evaluate_limits(replace(PASSING_RESULT, **changes), Limits()).has_passed is None


@pytest.mark.parametrize("limits", [LIMITS, Limits()])
def test_fault_fails_run_under_any_limits(limits):
    verdict = evaluate_limits(replace(PASSING_RESULT, faults=["the box is quiet"]), limits)
    assert verdict.has_passed is False
    assert verdict.text.startswith("FAILED: the box is quiet.")


@pytest.mark.parametrize(
    ("changes", "limits", "expected_text"),
    [
        ({"sounds": 0, "misses": 0}, Limits(max_false_alarms=0), "no shout was played"),
        ({"misses": 10}, Limits(max_missed=100), "10 of 10 sounds were missed"),
        ({"quarrels_without_alarm": 2}, Limits(max_p95_ms=500), "2 of 5 quarrels raised no alarm"),
        ({"by_microphones": {"a": PASSING_RESULT, "b": replace(PASSING_RESULT, misses=3)}}, LIMITS, "b: 3 of 10"),
    ],
)
def test_lenient_limits_do_not_hide_misses(changes, limits, expected_text):
    assert evaluate_limits(replace(PASSING_RESULT, **changes), limits).text.startswith(f"FAILED: {expected_text}")


def test_limitations_qualify_first_line_of_pass():
    verdict = evaluate_limits(replace(PASSING_RESULT, limitations=["no broker is configured"]), LIMITS)
    assert verdict.text.splitlines()[0].endswith("NOT an acceptance of an installed box: no broker is configured.")


def test_passing_verdict_states_its_scope():
    parts = [Part("the dashboard", True, "it received them"), Part("real audio", False, "it was synthetic")]
    assert evaluate_limits(replace(PASSING_RESULT, parts=parts), LIMITS).text.splitlines() == [
        "Passed: all 9 checks are within their limits. That proves nothing about the parts that took no part.",
        "Box 0123abcd: train T1, carriage 2.",
        "No limit was set on the time to the dashboard.",
        "Took no part:",
        "- real audio: it was synthetic",
        "Took part:",
        "- the dashboard: it received them",
    ]
