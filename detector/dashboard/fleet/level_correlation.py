"""Detects a faulty microphone by its level, which should correlate with the levels in the train's other carriages."""

import itertools
import zlib
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from detector.core.types import FloatArray

STEP_S = 30.0  # heartbeats are not synchronised, so each step averages several
WINDOW_STEPS = 30
MIN_REFERENCE_STD_DB = 2.5  # excludes a parked train
MIN_REFERENCE_CORRELATION = 0.7
ANOMALY_CORRELATION = 0.4
RECOVERY_CORRELATION = 0.6  # higher, for hysteresis
MIN_STD_RATIO = 0.25
MAX_ATTENUATION_DB = 20.0
MAX_MICROPHONES_PER_TRAIN = 128

type MicrophoneKey = tuple[str, str]  # the carriage, and the microphone's name


@dataclass
class _TrainLevels:
    step_index: int = 0
    pending: defaultdict[MicrophoneKey, list[float]] = field(default_factory=lambda: defaultdict(list))
    steps: deque[dict[MicrophoneKey, float]] = field(default_factory=lambda: deque(maxlen=WINDOW_STEPS))
    anomalies: dict[MicrophoneKey, str] = field(default_factory=dict)


class LevelCorrelationMonitor:
    def __init__(self) -> None:
        self._trains: defaultdict[str, _TrainLevels] = defaultdict(_TrainLevels)

    def record_levels(self, train: str, carriage: str, levels_dbfs: Mapping[str, float], monotonic_s: float) -> None:
        state = self._trains[train]
        jitter_s = zlib.crc32(train.encode()) % STEP_S  # spreads the trains' evaluations over the step
        step_index = int((monotonic_s + jitter_s) // STEP_S)
        if step_index != state.step_index and state.pending:
            state.steps.append({key: fmean(levels) for key, levels in state.pending.items()})
            state.pending.clear()
            _update_anomalies(state)
        state.step_index = step_index
        for name, level_dbfs in levels_dbfs.items():
            if len(state.pending) < MAX_MICROPHONES_PER_TRAIN or (carriage, name) in state.pending:
                state.pending[carriage, name].append(level_dbfs)

    def list_anomalies(self, train: str, carriage: str) -> list[str]:
        anomalies = self._trains[train].anomalies.items()
        return [f"microphone {key[1]} {anomaly}" for key, anomaly in anomalies if key[0] == carriage]


def _update_anomalies(train: _TrainLevels) -> None:
    """Evaluate a full window. An anomaly lasts until the microphone correlates again, or leaves the window."""
    if len(train.steps) < WINDOW_STEPS:
        return
    keys = sorted({key for step in train.steps for key in step})[:MAX_MICROPHONES_PER_TRAIN]
    train.anomalies = {key: anomaly for key, anomaly in train.anomalies.items() if key in keys}
    levels = np.array([[step.get(key, np.nan) for step in train.steps] for key in keys])
    is_regular = np.isnan(levels).mean(axis=1) < 1 / 3
    keys = list(itertools.compress(keys, is_regular))
    levels = levels[is_regular]
    levels = levels[:, ~np.isnan(levels).any(axis=0)]
    if not keys or levels.shape[1] < WINDOW_STEPS / 2:
        return

    carriages = np.array([carriage for carriage, _ in keys])
    correlations = _compute_correlations(levels)
    is_varying = levels.std(axis=1) >= MIN_REFERENCE_STD_DB
    is_eligible_pair = np.outer(is_varying, is_varying) & (carriages[:, None] != carriages)
    is_correlated_pair = is_eligible_pair & (correlations >= MIN_REFERENCE_CORRELATION)
    for index, key in enumerate(keys):
        is_other_carriage = carriages != carriages[index]
        is_reference = (is_correlated_pair & is_other_carriage).any(axis=1) & is_other_carriage
        if not is_reference.any():
            continue
        if anomaly := _detect_anomaly(levels[index], levels[is_reference], correlations[index, is_reference]):
            train.anomalies[key] = anomaly
        elif np.median(correlations[index, is_reference]) >= RECOVERY_CORRELATION:
            train.anomalies.pop(key, None)


def _compute_correlations(levels: FloatArray) -> FloatArray:
    """Return the Pearson correlations between the rows of `levels`, with 0 for a constant row."""
    centred = levels - levels.mean(axis=1, keepdims=True)
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-9)
    return unit @ unit.T


def _detect_anomaly(levels: FloatArray, references: FloatArray, correlations: FloatArray) -> str | None:
    is_flat = levels.std() < MIN_STD_RATIO * references.std(axis=1).min()
    if is_flat or np.median(correlations) < ANOMALY_CORRELATION:
        return "no longer follows the level of the other carriages"
    if levels.mean() < references.mean(axis=1).min() - MAX_ATTENUATION_DB:
        return "is far quieter than those of the other carriages"
    return None
