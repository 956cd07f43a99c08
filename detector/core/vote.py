"""A causal majority vote."""

from collections import deque


class MajorityVote:
    """A running median: the highest threshold that a majority of the last `window_size` scores reach.

    The one value therefore serves both thresholds of the hysteresis.
    """

    def __init__(self, window_size: int) -> None:
        self._scores = deque([0.0] * window_size, maxlen=window_size)

    def push(self, score: float) -> float:
        self._scores.append(score)
        return sorted(self._scores)[(len(self._scores) - 1) // 2]

    def skip_steps(self, step_count: int) -> None:
        """Advance by `step_count` scores that are below both thresholds."""
        self._scores.extend([0.0] * min(step_count, len(self._scores)))

    @property
    def max_score(self) -> float:
        return max(self._scores)
