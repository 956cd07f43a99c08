"""Isolates the failure of one message, stored record or periodic task from the service that handles it."""

import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

log = logging.getLogger(__name__)

LOG_INTERVAL_S = 60.0
REPORT_DURATION_S = 600.0
MAX_LOGGED_FRAMES = 8


@dataclass
class GuardResult:
    has_failed: bool = False  # valid after the guarded block has exited


@dataclass
class _FailureHistory:
    count: int = 0
    error_type: str = ""
    failed_at: float = -math.inf
    logged_at: float = -math.inf


class ErrorBoundary:
    """Catches, logs and counts unexpected exceptions by entry point. A service shares one among its threads."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._histories: dict[str, _FailureHistory] = {}

    @contextmanager
    def guard(self, entry_point: str, *, propagate: tuple[type[Exception], ...] = ()) -> Iterator[GuardResult]:
        """Record and suppress any exception from the block, except the types in `propagate`.

        `entry_point` becomes a metric label, so it must be a constant such as "mqtt_message".
        """
        result = GuardResult()
        try:
            yield result
        except propagate:
            raise
        except Exception as error:
            result.has_failed = True
            self.record_error(entry_point, error)

    def record_error(self, entry_point: str, error: Exception) -> None:
        """Count `error`, and log it at most once in LOG_INTERVAL_S for each `entry_point`.

        The log line omits the exception's message, which may quote a payload or a secret.
        """
        now = self._clock()
        with self._lock:
            history = self._histories.setdefault(entry_point, _FailureHistory())
            history.count += 1
            history.error_type = type(error).__name__
            history.failed_at = now
            if now - history.logged_at < LOG_INTERVAL_S:
                return
            history.logged_at = now
            count = history.count
        log.error("internal error %d in %s: %s at %s", count, entry_point, type(error).__name__, _format_stack(error))

    @property
    def error_counts(self) -> dict[str, int]:
        """The number of exceptions at each entry point since start-up."""
        with self._lock:
            return {entry_point: history.count for entry_point, history in self._histories.items()}

    @property
    def recent_errors(self) -> dict[str, str]:
        """The last exception's type name, for each entry point that failed within REPORT_DURATION_S."""
        cutoff = self._clock() - REPORT_DURATION_S
        with self._lock:
            return {name: history.error_type for name, history in self._histories.items() if history.failed_at > cutoff}

    @property
    def problem(self) -> str | None:
        """A one-line summary of `recent_errors`, or None if there are none."""
        failures = [f"{entry_point} ({error_type})" for entry_point, error_type in sorted(self.recent_errors.items())]
        return f"unexpected error in {', '.join(failures)}" if failures else None


def _format_stack(error: Exception) -> str:
    """Format the innermost frames of `error` on one line, innermost first."""
    frames = list(traceback.walk_tb(error.__traceback__))[-MAX_LOGGED_FRAMES:]
    return " < ".join(
        f"{Path(frame.f_code.co_filename).name}:{line_number} {frame.f_code.co_name}"
        for frame, line_number in reversed(frames)
    )
