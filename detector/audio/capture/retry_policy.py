"""Decides how long to wait before an input is opened again."""

from collections import Counter
from typing import Literal, NamedTuple

from detector.errors import InputError

type FailureType = Literal["outage", "rejection", "login"]


class Backoff(NamedTuple):
    initial_s: float
    factor: float
    max_s: float


BACKOFFS: dict[FailureType, Backoff] = {
    "outage": Backoff(1, 1, 1),  # nothing answers, so an attempt does no harm
    "rejection": Backoff(2, 2, 30),
    "login": Backoff(30, 4, 900),  # cameras lock an account after a few failed logins
}
MAX_EXPONENT = 32


class CaptureError(InputError):
    """An input cannot be opened. `failure_type` selects the backoff."""

    def __init__(self, message: str, failure_type: FailureType) -> None:
        super().__init__(message)
        self.failure_type = failure_type


class RetryPolicy:
    """Counts each type of failure until the input opens, so that an outage does not restart a longer backoff."""

    def __init__(self) -> None:
        self._failure_counts: Counter[FailureType] = Counter()

    def record_failure(self, failure_type: FailureType) -> float:
        """Return the delay before the next attempt, in seconds."""
        backoff = BACKOFFS[failure_type]
        exponent = min(self._failure_counts[failure_type], MAX_EXPONENT)
        self._failure_counts[failure_type] += 1
        return min(backoff.initial_s * backoff.factor**exponent, backoff.max_s)

    def record_success(self) -> None:
        self._failure_counts.clear()
