"""The evidence rule, which decides the severity for models without a danger score."""

import math

DECAY_TIME_S = 15.0
MIN_PAUSE_S = 0.4
REPETITION_BONUS_S = 1.0


class EvidenceAccumulator:
    """A leaky sum of the seconds of recent shouting."""

    def __init__(self, step_duration_s: float) -> None:
        self._step_duration_s = step_duration_s
        self._decay_per_step = math.exp(-step_duration_s / DECAY_TIME_S)
        self._last_passed_vote_s = -math.inf
        self.total_s = 0.0

    def apply_decay(self, step_count: int) -> None:
        self.total_s *= self._decay_per_step**step_count

    def add_step(self, score: float) -> None:
        """Add one step weighted by `score`, so that low-confidence shouting counts for less."""
        self.total_s += score * self._step_duration_s

    def add_passed_vote(self, now_s: float) -> None:
        """Add a bonus if the vote passes again after a pause: false positives are mostly one long squeal."""
        pause_s = round(now_s - self._last_passed_vote_s, 6)
        self._last_passed_vote_s = now_s
        if MIN_PAUSE_S < pause_s < DECAY_TIME_S:
            self.total_s += REPETITION_BONUS_S
