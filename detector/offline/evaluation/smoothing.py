"""The thesis's smoothing methods for frame-level decisions, and the daemon's sliding vote."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from detector.core.types import FloatArray


def compute_decisions(scores: FloatArray, method: str, step_s: float, vote_s: float) -> np.ndarray:
    """Map `scores` (steps, classes) to a class for each step. `method` is none, three, sliding or block-MS."""
    if method == "sliding" and len(scores):
        scores = apply_sliding_vote(scores, max(round(vote_s / step_s), 1))
    decisions: np.ndarray = scores.argmax(axis=1)
    if method == "three":
        return smooth_decisions(decisions)
    if method.startswith("block-"):
        return apply_block_vote(decisions, max(round(int(method.removeprefix("block-")) / 1000 / step_s), 1))
    return decisions


def smooth_decisions(decisions: np.ndarray) -> np.ndarray:
    """Replace each decision whose two neighbours agree with their value."""
    result = decisions.copy()
    neighbours_agree = decisions[:-2] == decisions[2:]
    result[1:-1][neighbours_agree] = decisions[2:][neighbours_agree]
    return result


def apply_block_vote(decisions: np.ndarray, block_size: int) -> np.ndarray:
    """Assign each block of `block_size` decisions its mode. A tie goes to the lowest class index."""
    block = np.arange(len(decisions)) // block_size
    votes = np.zeros((len(decisions) // block_size + 1, decisions.max(initial=0) + 1), int)
    np.add.at(votes, (block, decisions), 1)
    return votes.argmax(axis=1)[block]


def apply_sliding_vote(scores: FloatArray, window_size: int) -> FloatArray:
    """Compute the daemon's majority vote over `window_size` steps, for all classes and steps at once."""
    windows = sliding_window_view(np.pad(scores, ((window_size - 1, 0), (0, 0))), window_size, axis=0)
    return np.sort(windows, axis=2)[..., (window_size - 1) // 2]
