"""Runs the context network once per tick of several steps, and repeats its last output in between."""

from collections.abc import Callable, Sequence

import numpy as np

from detector.core.types import FloatArray

type ContextNetwork = Callable[[FloatArray, Sequence[int]], FloatArray]
"""Maps (microphones, steps, inputs) in complete ticks, and the microphone indices, to (microphones, ticks, outputs)."""


class ContextScheduler:
    """Each microphone counts ticks from its own start, so outputs depend on neither the others nor the block size."""

    def __init__(
        self, network: ContextNetwork, steps_per_tick: int, microphone_count: int, initial_output: FloatArray
    ) -> None:
        self._network = network
        self._steps_per_tick = steps_per_tick
        self._initial_output = initial_output
        self._last_outputs = np.tile(initial_output, (microphone_count, 1))
        self._pending_steps: dict[int, FloatArray] = {}  # of each microphone's incomplete tick

    def reset(self, microphone: int) -> None:
        self._last_outputs[microphone] = self._initial_output
        self._pending_steps.pop(microphone, None)

    def count_steps_to_tick(self, microphone: int) -> int:
        return self._steps_per_tick - len(self._pending_steps.get(microphone, ()))

    def push(self, steps: FloatArray, microphones: Sequence[int]) -> FloatArray:
        """Map `steps` from (microphones, steps, inputs) to (microphones, steps, outputs)."""
        rows_by_pending_count: dict[int, list[int]] = {}
        for row, microphone in enumerate(microphones):
            rows_by_pending_count.setdefault(len(self._pending_steps.get(microphone, ())), []).append(row)
        if len(rows_by_pending_count) == 1:  # fast path
            return self._push_aligned(steps, list(microphones))
        outputs = np.empty((*steps.shape[:2], len(self._initial_output)), np.float32)
        for rows in rows_by_pending_count.values():
            outputs[rows] = self._push_aligned(steps[rows], [microphones[row] for row in rows])
        return outputs

    def _push_aligned(self, steps: FloatArray, microphones: list[int]) -> FloatArray:
        """Process `microphones` that have the same number of pending steps."""
        pending_count = len(self._pending_steps.get(microphones[0], ()))
        if pending_count:
            steps = np.concatenate([[self._pending_steps[microphone] for microphone in microphones], steps], axis=1)
        total_count = steps.shape[1]
        complete_count = total_count - total_count % self._steps_per_tick
        self._pending_steps.update(zip(microphones, steps[:, complete_count:], strict=True))
        outputs = self._last_outputs[microphones, None]
        if complete_count:
            outputs = np.concatenate([outputs, self._network(steps[:, :complete_count], microphones)], axis=1)
            self._last_outputs[microphones] = outputs[:, -1]
        return outputs[:, np.arange(pending_count + 1, total_count + 1) // self._steps_per_tick]
