"""Synthetic score traces, for worked examples of the evaluation."""

from pathlib import Path

import numpy as np

from detector.core.shout_tracker import ShoutRule
from detector.core.types import DETAIL_NAMES, PHASES
from detector.offline.evaluation.score_traces import ScoreTrace

RULE = ShoutRule(threshold=0.8, release=0.3, vote_s=1, hold_s=3, alarm_evidence_s=5)


def make_trace(duration_s, shouts=(), speech=(), phases=()):
    """Return a trace of one step a second. `shouts` are (second, score, level_dbfs), `speech` (second, level_dbfs)."""
    voice, levels_dbfs = np.tile([0.0, 0, 1], (duration_s, 1)), np.full(duration_s, -50.0)
    for second, score, level_dbfs in shouts:
        voice[second], levels_dbfs[second] = (score, 0, 1 - score), level_dbfs
    for second, level_dbfs in speech:
        voice[second], levels_dbfs[second] = (0, 1, 0), level_dbfs
    environment, details = np.zeros((duration_s, len(PHASES))), np.zeros((duration_s, len(DETAIL_NAMES)))
    return ScoreTrace(Path("a.wav"), 1, 1, voice, environment, voice[:, :0], details, levels_dbfs, [], list(phases))
