"""Runs the real daemon on a looped synthetic ride, faster than real time.

Usage: fast_box.py SPEED DURATION_S SCREAM_INTERVAL_S run [the daemon's flags]
If SCREAM_INTERVAL_S is 0, the audio contains no screams.
"""

import itertools
import sys
import time
from unittest.mock import patch

import numpy as np

from detector.audio.source import Block
from detector.cli import main
from tests.support import audio
from tests.support.machine import PROJECT_ROOT

BLOCK_DURATION_S = 0.5
IDLE_LOOP_DURATION_S = 10


class FastSource:
    problem = None

    def __init__(self, speed, duration_s, scream_interval_s):
        ride = audio.make_ride(scream_interval_s or IDLE_LOOP_DURATION_S)
        loop = audio.mix_at_times(ride, audio.make_scream(), 1) if scream_interval_s else ride
        blocks = np.split(loop[:, None], round(len(loop) / 16_000 / BLOCK_DURATION_S))
        self._blocks = itertools.islice(itertools.cycle(blocks), round(duration_s / BLOCK_DURATION_S))
        self._pause_s = BLOCK_DURATION_S / speed

    def read(self, timeout_s):
        time.sleep(self._pause_s)
        if (samples := next(self._blocks, None)) is None:
            raise EOFError
        return Block(samples, 16_000, time.monotonic())

    def close(self):
        pass


def build_command(speed, duration_s, scream_interval_s):
    return (
        "env",
        f"PYTHONPATH={PROJECT_ROOT}",
        "OPENBLAS_NUM_THREADS=1",
        sys.executable,
        __file__,
        *map(str, (speed, duration_s, scream_interval_s)),
    )


if __name__ == "__main__":
    with patch("detector.audio.source_factory.open_source", return_value=FastSource(*map(float, sys.argv[1:4]))):
        sys.exit(main(sys.argv[4:]))
