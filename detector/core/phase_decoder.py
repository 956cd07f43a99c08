"""A causal decoder of the train's phase. It uses the order of the phases, and reports `unknown` on low confidence."""

from dataclasses import dataclass

import numpy as np

from detector.core.types import PHASES, UNKNOWN_PHASE, FloatArray

TICK_S = 0.2
OBSERVATIONS_PER_S = 4.0  # the effective rate, because neighbouring scores are correlated
MIN_POSTERIOR = 0.8  # to enter a phase
MIN_MEAN_SCORE = 0.3  # below it, the phase is `unknown`
MIN_CONFIDENT_MEAN_SCORE = 0.6  # to leave `unknown`, or to enter a phase out of order
MEAN_SCORE_WINDOW_S = 3.0
WARM_UP_S = 3.0  # the first scores of a recording reflect its fade-in

# Transitions per second from the row's phase to the column's. None is impossible, so a wrong phase is corrected.
OUT_OF_ORDER_RATE = 1e-4
TRANSITION_RATES = OUT_OF_ORDER_RATE + np.array(
    [
        # standby, compressor, departure, cruise, arrival
        [0.0, 0.4, 0.04, 0.0, 0.0],
        [0.8, 0.0, 0.04, 0.0, 0.0],
        [0.002, 0.0, 0.0, 0.06, 0.005],
        [0.0, 0.0, 0.0, 0.0, 0.03],
        [0.06, 0.02, 0.002, 0.003, 0.0],
    ]
)


@dataclass(frozen=True)
class PhaseChange:
    at_sample: int
    state: str
    confidence: float


class PhaseDecoder:
    """The forward pass of a hidden Markov model, followed by hysteresis."""

    def __init__(self, rate_hz: int, step_samples: int) -> None:
        self._step_samples = step_samples
        self._steps_per_tick = max(round(TICK_S * rate_hz / step_samples), 1)
        off_diagonal = TRANSITION_RATES * TICK_S * (1 - np.eye(len(PHASES)))
        self._transitions = off_diagonal + np.diag(1 - off_diagonal.sum(axis=1))
        self._state = UNKNOWN_PHASE
        self.interrupt(0)

    def interrupt(self, at_sample: int) -> list[PhaseChange]:
        """Reset the decoder, and return the change to `unknown` if the phase was known."""
        self._posterior = np.full(len(PHASES), 1 / len(PHASES))
        self._pending_scores: FloatArray = np.empty((0, len(PHASES)), np.float32)
        self._elapsed_s = 0.0
        self._mean_score = 0.0  # the network's moving average for the most probable phase
        return self._set_state(at_sample, UNKNOWN_PHASE, 0.0)

    def push(self, start_sample: int, scores: FloatArray) -> list[PhaseChange]:
        """Decode `scores`, (steps, phases), whose first step begins at `start_sample`."""
        at_sample = start_sample - len(self._pending_scores) * self._step_samples
        scores = np.concatenate([self._pending_scores, scores])
        step_count = len(scores) // self._steps_per_tick * self._steps_per_tick
        self._pending_scores = scores[step_count:]
        if not step_count:
            return []
        ticks = scores[:step_count].reshape(-1, self._steps_per_tick, len(PHASES)).mean(axis=1)
        likelihoods = (ticks + 1e-3) ** (OBSERVATIONS_PER_S * TICK_S)
        changes = []
        for tick_scores, likelihood in zip(ticks.tolist(), likelihoods, strict=True):
            at_sample += self._steps_per_tick * self._step_samples
            joint = self._posterior @ self._transitions * likelihood
            self._posterior = joint / joint.sum()
            changes += self._apply_hysteresis(at_sample, tick_scores)
        return changes

    def _apply_hysteresis(self, at_sample: int, scores: list[float]) -> list[PhaseChange]:
        best_index = int(self._posterior.argmax())
        self._elapsed_s += TICK_S
        window_s = min(self._elapsed_s, MEAN_SCORE_WINDOW_S)
        self._mean_score += (scores[best_index] - self._mean_score) * TICK_S / window_s
        if self._mean_score < MIN_MEAN_SCORE:
            return self._set_state(at_sample, UNKNOWN_PHASE, 0.0)
        is_confident = self._mean_score > MIN_CONFIDENT_MEAN_SCORE and self._elapsed_s >= WARM_UP_S
        if self._posterior[best_index] >= MIN_POSTERIOR and (is_confident or self._is_in_order(best_index)):
            return self._set_state(at_sample, PHASES[best_index], scores[best_index])
        return []

    def _is_in_order(self, next_index: int) -> bool:
        """Return whether the phase at `next_index` can directly follow the current one."""
        if self._state == UNKNOWN_PHASE:
            return False
        return bool(TRANSITION_RATES[PHASES.index(self._state), next_index] > OUT_OF_ORDER_RATE)

    def _set_state(self, at_sample: int, state: str, confidence: float) -> list[PhaseChange]:
        previous_state, self._state = self._state, state
        return [PhaseChange(at_sample, state, confidence)] if state != previous_state else []
