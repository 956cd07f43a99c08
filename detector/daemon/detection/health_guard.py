"""Isolates an input's health check from detection, and reports a check that keeps failing."""

import math
from collections import deque

from detector.audio.source import Block
from detector.daemon.detection.audio_input import AudioInput
from detector.error_boundary import ErrorBoundary
from detector.protocol.problems import MicrophoneProblem as Problem
from detector.protocol.reports import MicrophoneState

MIN_FAILURE_COUNT = 3
FAILURE_WINDOW_S = 10.0


class HealthGuard:
    def __init__(self, audio_input: AudioInput, errors: ErrorBoundary) -> None:
        self._input = audio_input
        self._errors = errors
        self._failure_times = deque([-math.inf] * MIN_FAILURE_COUNT, maxlen=MIN_FAILURE_COUNT)

    def update_health(self, block: Block, now: float) -> None:
        with self._errors.guard("microphone_health") as result:
            self._input.update_health(block, now)
        if result.has_failed:
            self._failure_times.append(now)

    def get_microphone_states(self, now: float) -> dict[int, MicrophoneState]:
        """Return the states by microphone index. While the check fails, they omit the stale level."""
        states = {index: MicrophoneState(config.name, None, {}) for index, config in self._input.microphones.items()}
        with self._errors.guard("microphone_health") as result:
            states = self._input.get_microphone_states(now)
        if result.has_failed:
            self._failure_times.append(now)
        if now - self._failure_times[0] > FAILURE_WINDOW_S:
            return states
        problem: dict[str, str] = {Problem.UNMONITORED: Problem.UNMONITORED.format_detail()}
        return {
            index: MicrophoneState(state.name, None, {**state.problems, **problem}) for index, state in states.items()
        }
