"""Estimates the delay from playback to capture by cross-correlating amplitude envelopes."""

import numpy as np

from detector.core.types import FloatArray

ENVELOPE_STEP_S = 0.002
MAX_PATH_DELAY_S = 1.0
ONSET_WINDOW_S = (-0.6, 0.6)
MIN_CORRELATION = 0.5


def compute_envelope(samples: FloatArray, rate_hz: int, ended_at: float) -> FloatArray:
    """Return (timestamp, level) rows for `samples` of shape (samples, channels), which end at `ended_at`."""
    step_samples = round(ENVELOPE_STEP_S * rate_hz)
    step_count = len(samples) // step_samples
    steps = samples[len(samples) - step_count * step_samples :].reshape(step_count, step_samples, samples.shape[1])
    timestamps = ended_at - (np.arange(step_count, 0, -1) - 0.5) * step_samples / rate_hz
    return np.column_stack([timestamps, steps.std(axis=1).sum(axis=1)])


def estimate_path_delay_s(played: FloatArray, captured: FloatArray, onset_at: float) -> float | None:
    """Return the lag of the envelope `captured` behind `played` around `onset_at`, or None if they do not match."""
    timestamps = onset_at + np.arange(*ONSET_WINDOW_S, ENVELOPE_STEP_S)
    template = np.interp(timestamps, *played.T)
    search_at = timestamps[0] + ENVELOPE_STEP_S * np.arange(len(template) + round(MAX_PATH_DELAY_S / ENVELOPE_STEP_S))
    windows = np.lib.stride_tricks.sliding_window_view(np.interp(search_at, *captured.T), len(template))
    norms = windows.std(axis=1) * template.std() * len(template) + 1e-30
    correlation = windows @ (template - template.mean()) / norms
    return float(correlation.argmax() * ENVELOPE_STEP_S) if correlation.max() > MIN_CORRELATION else None
