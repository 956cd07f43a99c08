"""The dashboard's wall clock and monotonic clock, and units of time."""

import time

MINUTE_S = 60
HOUR_S = 3600
DAY_S = 86_400
MAX_STORED_UNIX_S = 2.0**33


class Clock:
    """Stored records use Unix time, which can be stepped. Ages and timeouts use monotonic time."""

    def get_unix_s(self) -> float:
        return time.time()

    def get_monotonic_s(self) -> float:
        return time.monotonic()

    def to_monotonic_s(self, unix_s: float) -> float:
        """Convert `unix_s` to monotonic time, clamped to the present."""
        return self.get_monotonic_s() - max(self.get_unix_s() - unix_s, 0)


def clamp_unix_s(unix_s: float) -> float:
    """Clamp `unix_s`, which may come from a box with an unset clock, to a date that can be formatted."""
    return min(max(float(unix_s), 0.0), MAX_STORED_UNIX_S)
