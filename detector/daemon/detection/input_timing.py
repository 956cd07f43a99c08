"""Analyses an input's timing: the normal gap between its blocks, and how often it loses audio."""

import math
from collections import deque

MAX_INTERARRIVAL_S = 30.0
DECAY_TIME_S = 60.0
INITIAL_INTERARRIVAL_S = 2.0

LOSS_WINDOW_S = 60.0
MIN_LOSS_COUNT = 3
MIN_LOST_DURATION_S = 1.0
DEFAULT_LOSS_S = 0.1  # assumed for a gap of unknown length
LAG_WINDOW_S = 10.0
MAX_LAG_GROWTH_S = 0.8  # per window; far above any clock drift


class InterarrivalEstimator:
    """Estimates the normal gap between bursts of audio, so that a buffered source is not reported as stalled."""

    def __init__(self, now: float) -> None:
        self._last_block_at = now
        self._burst_started_at = -math.inf
        self._burst_duration_s = 0.0  # of audio that arrived at twice real time or faster
        self._gap_before_burst_s = 0.0
        self._max_gap_s: float | None = None

    def record_block(self, duration_s: float, now: float) -> None:
        if now - self._burst_started_at > self._burst_duration_s / 2:
            self._burst_started_at = now
            self._burst_duration_s = 0.0
            self._gap_before_burst_s = now - self._last_block_at
        self._last_block_at = now
        self._burst_duration_s += duration_s
        decayed_gap_s = (self._max_gap_s or 0.0) * math.exp(-duration_s / DECAY_TIME_S)
        self._max_gap_s = max(decayed_gap_s, min(self._burst_duration_s, self._gap_before_burst_s, MAX_INTERARRIVAL_S))

    def get_overdue_s(self, now: float) -> float:
        """Return the time since the last block, minus the normal gap."""
        return now - self._last_block_at - (INITIAL_INTERARRIVAL_S if self._max_gap_s is None else self._max_gap_s)


class LossTracker:
    """Counts the losses that a source reports, and those that show only as a growing lag behind the clock."""

    def __init__(self) -> None:
        self._lost_s_by_second: deque[tuple[int, float]] = deque()
        self._accounted_s = 0.0
        self._window_end = -math.inf
        self._min_lag_s = math.inf  # the minimum, because one late block is no loss
        self._previous_lag_s = math.inf

    def record_block(self, duration_s: float, lost_s: float, follows_gap: bool, now: float) -> None:
        if lost_s or follows_gap:
            self._record_loss(lost_s or DEFAULT_LOSS_S, now)
        if now >= self._window_end:
            if self._min_lag_s - self._previous_lag_s > MAX_LAG_GROWTH_S:
                self._record_loss(self._min_lag_s - self._previous_lag_s, now)
            self._previous_lag_s = self._min_lag_s
            self._min_lag_s = math.inf
            self._window_end = now + LAG_WINDOW_S
        self._accounted_s += duration_s + lost_s
        self._min_lag_s = min(self._min_lag_s, now - self._accounted_s)

    def has_frequent_losses(self, now: float) -> bool:
        recent_s = [lost_s for second, lost_s in self._lost_s_by_second if now - second < LOSS_WINDOW_S]
        # A single outage is recorded twice: as a gap, and as lag.
        return len(recent_s) >= MIN_LOSS_COUNT and sum(recent_s) - max(recent_s) >= MIN_LOST_DURATION_S

    def _record_loss(self, lost_s: float, now: float) -> None:
        losses = self._lost_s_by_second
        if losses and losses[-1][0] == int(now):
            lost_s += losses.pop()[1]
        losses.append((int(now), lost_s))
        while now - losses[0][0] >= LOSS_WINDOW_S:
            losses.popleft()
