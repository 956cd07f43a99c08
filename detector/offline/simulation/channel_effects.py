"""Channel effects: the distortions of microphones, recorders and codecs."""

import numpy as np
from numpy.random import Generator

from detector.core.types import FloatArray
from detector.offline.simulation import dsp

NARROW_BAND_PROBABILITY = 0.17
GATE_PROBABILITY = 0.07
GAIN_CONTROL_PROBABILITY = 0.07
CODEC_PROBABILITY = 0.05
CLIPPING_PROBABILITY = 0.1
MU_LAW_PROBABILITY = 0.04
SIXTEEN_BIT_PROBABILITY = 0.7
MU = 255


def simulate_microphone(rng: Generator, audio: FloatArray, *, is_mild: bool = False) -> FloatArray:
    """Apply a random gain and, at random, a band limit, gate, gain control, codec, clipping and quantisation.

    `is_mild` disables the gate and the codec, and limits the clipping.
    """
    for probability, effect in (
        (NARROW_BAND_PROBABILITY, apply_band_limit),
        (0 if is_mild else GATE_PROBABILITY, apply_noise_gate),
        (GAIN_CONTROL_PROBABILITY, apply_gain_control),
        (0 if is_mild else CODEC_PROBABILITY, apply_codec),
    ):
        if rng.random() < probability:
            audio = effect(rng, audio)
    max_overdrive_db = 15 if is_mild else 36
    peak_db = rng.uniform(0, max_overdrive_db) if rng.random() < CLIPPING_PROBABILITY else rng.uniform(-45, 0)
    audio = np.clip(dsp.normalise_peak(audio) * dsp.db_to_gain(peak_db), -1, 1)
    if rng.random() < MU_LAW_PROBABILITY:
        codes = np.round(np.log1p(MU * np.abs(audio)) / np.log1p(np.float32(MU)) * 127)
        return np.sign(audio) * np.expm1(codes / 127 * np.log1p(np.float32(MU))) / MU
    return np.round(audio * 2**15) / 2**15 if rng.random() < SIXTEEN_BIT_PROBABILITY else audio


def apply_band_limit(rng: Generator, audio: FloatArray) -> FloatArray:
    high_hz = dsp.choose_random(rng, (3400, 3800, rng.uniform(4000, 7500)))
    response_db = dsp.make_bandpass_db(dsp.log_uniform(rng, 50, 400), 20_000) + dsp.make_bandpass_db(1, high_hz, 20)
    return dsp.apply_filter(audio, response_db)


def apply_noise_gate(rng: Generator, audio: FloatArray) -> FloatArray:
    """Attenuate or mute all but the loudest frames."""
    power = dsp.measure_band_power(audio)
    is_open = power >= min(np.percentile(power, rng.uniform(25, 75)) * 2, power.max() / 10)
    is_open = np.convolve(is_open, np.ones(rng.integers(2, 30)))[: len(power)] > 0
    closed_gain = dsp.choose_random(rng, (0.0, dsp.db_to_gain(rng.uniform(-60, -15))))
    return audio * dsp.resample_curve(np.where(is_open, 1.0, closed_gain), len(audio))


def apply_gain_control(rng: Generator, audio: FloatArray) -> FloatArray:
    """Compress the dynamic range, as a microphone's automatic gain control does."""
    hop_count = int(dsp.log_uniform(rng, 5, 150))
    power = np.pad(dsp.measure_band_power(audio), (hop_count - 1, 0), "edge")
    power = np.convolve(power, np.ones(hop_count) / hop_count, "valid")
    return audio * dsp.resample_curve((power / power.max() + 1e-5) ** -rng.uniform(0.1, 0.35), len(audio))


def apply_codec(rng: Generator, audio: FloatArray) -> FloatArray:
    """Attenuate weak time-frequency bins, as a low bit rate or a noise suppressor does."""
    spectra = dsp.compute_stft(np.pad(audio, (0, dsp.HOP)))
    magnitude = np.abs(spectra)
    if rng.random() < 0.5:
        floor = magnitude.max(axis=1, keepdims=True) * dsp.db_to_gain(rng.uniform(-50, -28))
    else:
        floor = np.percentile(magnitude[::8], 30, axis=0) * rng.uniform(1, 3)
    mask = np.where(magnitude > floor, np.float32(1), np.float32(dsp.db_to_gain(rng.uniform(-30, -10))))
    return dsp.compute_istft(spectra * mask)[: len(audio)]


def apply_overdrive(rng: Generator, audio: FloatArray) -> FloatArray:
    """Saturate or clip `audio`, driven 2 to 32 dB above full scale."""
    drive_db = rng.uniform(2, 18) if rng.random() < 0.7 else rng.uniform(18, 32)
    driven = dsp.normalise_peak(audio) * dsp.db_to_gain(drive_db)
    return np.tanh(driven) if rng.random() < 0.5 else np.clip(driven, -1, 1)
