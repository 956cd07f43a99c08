"""Detects channels whose background spectrum is stationary, like the hum and hiss of a broken capsule."""

import math
from collections import deque

import numpy as np

from detector.core.level import power_to_db
from detector.core.types import FloatArray

BANDS_HZ = ((100, 400), (400, 1000), (1000, 2000), (2000, 3400))
WINDOW_S = 5.0
BACKGROUND_QUANTILE = 0.3  # of a window's frame powers, so that transients are ignored
COMPARISON_LAG_WINDOWS = 2
MIN_CHANGE_DB = 0.8  # stationary noise varies by about 0.2 dB
MIN_CHANGED_BANDS = 2  # mains hum may fluctuate in one band
MIN_STATIONARY_DURATION_S = 120.0  # a train can cruise steadily for a minute
MAX_CHANGED_FRACTION = 0.04
MASKING_WINDOWS = 4
MASKING_MARGIN_DB = 6.0


class StationarityDetector:
    def __init__(self, min_duration_s: float, quiet_dbfs: float) -> None:
        self._quiet_dbfs = quiet_dbfs
        self._powers: list[FloatArray] = []
        self._buffered_s = 0.0
        self._levels_db: deque[FloatArray] = deque(maxlen=COMPARISON_LAG_WINDOWS + 1)
        self._required_windows = math.ceil(max(min_duration_s, MIN_STATIONARY_DURATION_S) / WINDOW_S)
        self._changes: deque[list[bool]] = deque(maxlen=self._required_windows)
        self.is_stationary = False
        self.noisy_channels: list[int] = []  # stationary and loud while another channel varies

    def push(self, powers: FloatArray, duration_s: float) -> None:
        """Add `powers` of shape (channels, frames, BANDS_HZ), which cover `duration_s`."""
        self._powers.append(powers)
        self._buffered_s += duration_s
        if self._buffered_s < WINDOW_S:
            return
        sorted_powers = np.sort(np.concatenate(self._powers, axis=1), axis=1)
        self._levels_db.append(power_to_db(sorted_powers[:, round(BACKGROUND_QUANTILE * sorted_powers.shape[1])]))
        self._powers = []
        self._buffered_s = 0.0
        if len(self._levels_db) > COMPARISON_LAG_WINDOWS:
            self._compare_levels(self._levels_db[-1], self._levels_db[0])

    def _compare_levels(self, levels_db: FloatArray, earlier_db: FloatArray) -> None:
        changed_bands = np.sum(np.abs(levels_db - earlier_db) > MIN_CHANGE_DB, axis=1)
        self._changes.append((changed_bands >= MIN_CHANGED_BANDS).tolist())
        changes = np.array(self._changes)
        is_unchanged = changes.sum(axis=0) <= MAX_CHANGED_FRACTION * self._required_windows
        self.is_stationary = len(changes) == self._required_windows and bool(is_unchanged.all())
        if len(changes) < MASKING_WINDOWS:
            return
        recent_change_counts = changes[-MASKING_WINDOWS:].sum(axis=0)
        is_audible = levels_db.max(axis=1) > self._quiet_dbfs
        noisy = []
        for channel in np.flatnonzero(recent_change_counts == 0).tolist():
            is_masked = is_audible & ((levels_db[channel] - levels_db).max(axis=1) > MASKING_MARGIN_DB)
            # A noisy channel stays flagged while the other channels are stationary too.
            if np.any(is_masked & ((recent_change_counts >= MASKING_WINDOWS - 1) | (channel in self.noisy_channels))):
                noisy.append(channel)
        self.noisy_channels = noisy
