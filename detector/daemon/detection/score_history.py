"""Retains recent shout scores, for the plot in each alert and to decide when the loop may idle."""

import math
from collections import deque
from collections.abc import Callable
from itertools import islice

import numpy as np

from detector.core.pipeline import ScoredSteps
from detector.protocol.reports import MAX_SCORE_COUNT, SCORE_STEP_S

RETENTION_S = 2 * MAX_SCORE_COUNT * SCORE_STEP_S  # twice the plot, because an event may lie early in a long block
MIN_ACTIVE_SCORE = 0.1
IDLE_DELAY_S = 0.2
METRIC_WINDOW_S = 15.0  # a usual scrape interval, so that no shout falls between two scrapes
TIME_TOLERANCE_S = 0.001


class ScoreHistory:
    def __init__(self, microphone_count: int, rate_hz: int, step_samples: int) -> None:
        self._step_samples = step_samples
        self._step_s = step_samples / rate_hz
        self._scores = [deque[float](maxlen=round(RETENTION_S / self._step_s)) for _ in range(microphone_count)]
        self._end_samples = [0] * microphone_count
        self._idle_steps = [math.inf] * microphone_count  # since the score last reached MIN_ACTIVE_SCORE

    def record_steps(self, steps: ScoredSteps) -> None:
        microphone = steps.microphone
        scores = steps.voice[:, 0].tolist()
        self._scores[microphone].extend(scores)
        self._end_samples[microphone] = steps.start_sample + len(scores) * self._step_samples
        for score in scores:
            self._idle_steps[microphone] = 0 if score >= MIN_ACTIVE_SCORE else self._idle_steps[microphone] + 1

    def reset(self, microphone: int) -> None:
        self._scores[microphone].clear()
        self._idle_steps[microphone] = math.inf

    @property
    def is_idle(self) -> bool:
        return min(self._idle_steps) * self._step_s >= IDLE_DELAY_S

    def get_recent_maxima(self) -> list[float]:
        """Return each microphone's highest score within METRIC_WINDOW_S, or NaN if it has no stream."""
        step_count = round(METRIC_WINDOW_S / self._step_s)
        return [max(islice(reversed(scores), step_count), default=math.nan) for scores in self._scores]

    def get_scores(self, end_time: float, get_capture_time: Callable[[int, int], float]) -> tuple[float, ...]:
        """Return the maximum over all microphones in each SCORE_STEP_S up to `end_time`, oldest first.

        `get_capture_time(microphone, sample_index)` returns the monotonic time of a sample.
        """
        maxima = np.zeros(MAX_SCORE_COUNT)  # newest first
        bin_count = 0
        for microphone, scores in enumerate(self._scores):
            if not scores:
                continue
            newest_age_s = end_time - get_capture_time(microphone, self._end_samples[microphone]) + TIME_TOLERANCE_S
            ages_s = newest_age_s + self._step_s * np.arange(len(scores))[::-1]
            bins = np.floor(ages_s / SCORE_STEP_S).astype(int)
            is_in_range = (bins >= 0) & (bins < MAX_SCORE_COUNT)
            np.maximum.at(maxima, bins[is_in_range], np.array(scores)[is_in_range])
            bin_count = max(bin_count, int(bins[is_in_range].max(initial=-1)) + 1)
        return tuple(round(score, 2) for score in maxima[:bin_count][::-1].tolist())
