"""Limits how often a state that flaps is logged."""

import logging
import math
import threading
import time

BURST_LINE_COUNT = 4
SUMMARY_INTERVAL_S = 60.0


class ThrottledLogger:
    """Logs the changes of one state. Thread-safe.

    After BURST_LINE_COUNT lines, it logs only the latest one in each SUMMARY_INTERVAL_S, so the log always ends with
    the current state. An interval without a change permits a new burst.
    """

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._lock = threading.Lock()
        self._line_count = 0
        self._changed_at = -math.inf
        self._deferred_count = 0
        self._latest_line = (logging.INFO, "")

    def log_line(self, level: int, text: str) -> None:
        now = time.monotonic()
        with self._lock:
            if now - self._changed_at > SUMMARY_INTERVAL_S and not self._deferred_count:
                self._line_count = 0
            self._changed_at = now
            self._line_count += 1
            if self._line_count <= BURST_LINE_COUNT:
                self._logger.log(level, "%s", text)
                return
            self._latest_line = level, text
            self._deferred_count += 1
            if self._deferred_count == 1:
                timer = threading.Timer(SUMMARY_INTERVAL_S, self._log_summary)
                timer.daemon = True
                timer.start()

    def _log_summary(self) -> None:
        with self._lock:
            level, text = self._latest_line
            count, self._deferred_count = self._deferred_count, 0
            self._logger.log(level, "%s (the latest of %d changes in %.0f s)", text, count, SUMMARY_INTERVAL_S)
