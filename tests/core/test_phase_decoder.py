import numpy as np

from detector.core.phase_decoder import PhaseDecoder
from detector.core.types import PHASES

STEPS_PER_S = 25


def decode_phases(*segments):
    """Return the decoded phases for `segments` of (phase, duration_s, score)."""
    scores = [
        np.where(np.array(PHASES) == phase, score, (1 - score) / 4)
        for phase, duration_s, score in segments
        for _ in range(round(duration_s * STEPS_PER_S))
    ]
    return [change.state for change in PhaseDecoder(STEPS_PER_S, 1).push(0, np.array(scores))]


def test_decoder_follows_phases_of_ride():
    phases = ["standby", "compressor", "standby", "departure", "cruise", "arrival", "standby"]
    assert decode_phases(*((phase, 1.5 if phase == "compressor" else 10, 0.9) for phase in phases)) == phases


def test_short_out_of_order_phase_is_ignored():
    assert decode_phases(("cruise", 10, 0.9), ("compressor", 1, 0.8), ("cruise", 5, 0.9)) == ["cruise"]


def test_long_out_of_order_phase_is_accepted():
    assert decode_phases(("cruise", 10, 0.9), ("standby", 10, 0.9))[-1] == "standby"


def test_uncertain_out_of_order_phase_is_ignored():
    assert decode_phases(("cruise", 10, 0.9), ("standby", 20, 0.5)) == ["cruise"]


def test_alternating_scores_do_not_change_phase():
    assert decode_phases(("cruise", 5, 0.9), *[("arrival", 0.2, 0.6), ("cruise", 0.4, 0.6)] * 30) == ["cruise"]


def test_decoder_reports_no_phase_during_warm_up():
    assert decode_phases(("compressor", 1.5, 0.9)) == []
    assert decode_phases(("compressor", 1.5, 0.9), ("cruise", 8, 0.9)) == ["cruise"]


def test_uniform_scores_give_unknown_phase():
    assert decode_phases(("cruise", 20, 0.2)) == []
    assert decode_phases(("cruise", 10, 0.9), ("cruise", 20, 0.2)) == ["cruise", "unknown"]
