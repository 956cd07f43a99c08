"""Limits the rate of remote requests."""

import time
from collections.abc import Callable


class RateLimiter:
    """A token bucket that allows `burst` requests at once, and then one per `interval_s`."""

    def __init__(self, interval_s: float, burst: int = 1, clock: Callable[[], float] = time.monotonic) -> None:
        self._interval_s = interval_s
        self._burst = burst
        self._clock = clock
        self._tokens = float(burst)
        self._updated_at = clock()

    def try_acquire(self) -> bool:
        now = self._clock()
        self._tokens = min(self._tokens + (now - self._updated_at) / self._interval_s, self._burst)
        self._updated_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True
