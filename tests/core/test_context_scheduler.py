import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from detector.core.context_scheduler import ContextScheduler

STEPS_PER_TICK = 3


def sum_each_tick(steps, _microphones):
    return steps.reshape(len(steps), -1, STEPS_PER_TICK, 1).sum(axis=2)


def compute_expected_outputs(inputs):
    tick_sums = [sum(inputs[start : start + STEPS_PER_TICK]) for start in range(0, len(inputs), STEPS_PER_TICK)]
    return [[-1, *tick_sums][step // STEPS_PER_TICK] for step in range(1, len(inputs) + 1)]


@given(st.lists(st.tuples(st.sets(st.integers(0, 2), min_size=1), st.integers(1, 8), st.booleans()), max_size=20))
def test_each_microphone_gets_output_of_its_latest_tick(calls):
    scheduler = ContextScheduler(sum_each_tick, STEPS_PER_TICK, 3, np.array([-1], np.float32))
    inputs_by_microphone = [[], [], []]
    rng = np.random.default_rng(0)
    for microphone_set, step_count, should_reset in calls:
        microphones = sorted(microphone_set)
        if should_reset:
            scheduler.reset(microphones[0])
            inputs_by_microphone[microphones[0]] = []
        steps = rng.integers(100, size=(len(microphones), step_count, 1)).astype(np.float32)
        for microphone, inputs, outputs in zip(microphones, steps, scheduler.push(steps, microphones), strict=True):
            inputs_by_microphone[microphone] += inputs[:, 0].tolist()
            assert outputs[:, 0].tolist() == compute_expected_outputs(inputs_by_microphone[microphone])[-step_count:]
