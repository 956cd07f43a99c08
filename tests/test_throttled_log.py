import logging
from unittest.mock import Mock

import pytest

from detector import throttled_log
from detector.throttled_log import BURST_LINE_COUNT, ThrottledLogger


@pytest.fixture
def flapping_logger(monkeypatch, caplog):
    """A logger that has received 100 changes at once, and whose timer has fired."""
    create_timer = Mock()
    monkeypatch.setattr(throttled_log.threading, "Timer", create_timer)
    logger = ThrottledLogger(logging.getLogger("detector.test"))
    for index in range(100):
        logger.log_line(logging.WARNING, f"state {index}")
    ((_, on_timeout),) = (call.args for call in create_timer.call_args_list)
    on_timeout()
    return logger


def test_flapping_state_logs_burst_then_latest_state(flapping_logger, caplog):
    *burst, summary = (record.message for record in caplog.get_records("setup"))
    assert burst == [f"state {index}" for index in range(BURST_LINE_COUNT)]
    assert summary.startswith(f"state 99 (the latest of {100 - BURST_LINE_COUNT} changes")


def test_change_after_stable_interval_is_logged_at_once(flapping_logger, caplog, monkeypatch):
    monkeypatch.setattr(throttled_log, "SUMMARY_INTERVAL_S", 0)
    flapping_logger.log_line(logging.WARNING, "recovered")
    assert caplog.messages[-1] == "recovered"
