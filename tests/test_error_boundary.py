"""The error boundary catches, logs, counts and reports unexpected exceptions."""

from types import SimpleNamespace

import pytest

from detector.error_boundary import LOG_INTERVAL_S, REPORT_DURATION_S, ErrorBoundary


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def boundary(clock):
    return ErrorBoundary(lambda: clock.now)


def raise_in_guard(boundary, entry_point="mqtt_message"):
    with boundary.guard(entry_point) as result:
        raise KeyError("secret-password")
    return result


def test_successful_block_records_nothing(boundary):
    with boundary.guard("mqtt_message") as result:
        pass
    assert not result.has_failed
    assert boundary.error_counts == {}
    assert boundary.problem is None


def test_failed_block_sets_result_flag(boundary):
    assert raise_in_guard(boundary).has_failed


def test_errors_are_counted_by_entry_point(boundary):
    for entry_point in ("mqtt_message", "stored_record", "mqtt_message"):
        raise_in_guard(boundary, entry_point)
    assert boundary.error_counts == {"mqtt_message": 2, "stored_record": 1}


def test_problem_names_entry_point_with_error_type(boundary):
    raise_in_guard(boundary)
    assert boundary.problem == "unexpected error in mqtt_message (KeyError)"


def test_problem_expires_after_report_duration(boundary, clock):
    raise_in_guard(boundary)
    clock.now = REPORT_DURATION_S - 1
    assert boundary.recent_errors == {"mqtt_message": "KeyError"}
    clock.now = REPORT_DURATION_S + 1
    assert boundary.problem is None
    assert boundary.error_counts == {"mqtt_message": 1}


def test_log_locates_error_without_its_message(boundary, caplog):
    raise_in_guard(boundary)
    assert "mqtt_message: KeyError at test_error_boundary.py:" in caplog.text
    assert "secret-password" not in caplog.text


def test_log_is_rate_limited_per_entry_point(boundary, clock, caplog):
    for entry_point in ("mqtt_message", "mqtt_message", "stored_record"):
        raise_in_guard(boundary, entry_point)
    assert len(caplog.records) == 2
    clock.now = LOG_INTERVAL_S
    raise_in_guard(boundary)
    assert "internal error 3 in mqtt_message" in caplog.messages[-1]


@pytest.mark.parametrize("error_type", [ConnectionError, KeyboardInterrupt])
def test_guard_propagates_listed_or_exit_exceptions(boundary, error_type):
    with pytest.raises(error_type), boundary.guard("mqtt_message", propagate=(OSError,)):
        raise error_type
    assert boundary.error_counts == {}
