"""A source-filter vocoder: analyses an utterance into frames that can be transformed and rendered."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

from detector.core.types import FloatArray
from detector.offline.simulation import dsp, granular_synthesis
from detector.offline.simulation.dsp import BINS_HZ, HOP, RATE_HZ

MIN_PITCH_HZ = 65
MAX_PITCH_HZ = 1600
GRANULAR_PROBABILITY = 0.65
GRANULAR_SPEED_RANGE = (0.55, 3.0)  # granular synthesis sounds unnatural outside it


@dataclass(frozen=True)
class Excitation:
    """A recording with its spectral envelope removed."""

    audio: FloatArray
    pitch_hz: FloatArray


@dataclass(frozen=True)
class Utterance:
    """Vocoder parameters, with one row for each 10 ms frame."""

    pitch_hz: FloatArray  # interpolated across unvoiced frames
    voicing: FloatArray  # 0 is noise, 1 is periodic
    envelope_db: FloatArray  # (frames, BINS_HZ)
    origin_frame: FloatArray  # the corresponding frame of `excitation`
    excitation: Excitation | None = None

    def __len__(self) -> int:
        return len(self.pitch_hz)

    @property
    def level_db(self) -> FloatArray:
        return 10 * np.log10(dsp.db_to_gains(2 * self.envelope_db).sum(axis=1) + 1e-20)

    @property
    def vowel_weight(self) -> FloatArray:
        """Near 1 for loud voiced frames, and near 0 for consonants and pauses."""
        level_db = self.level_db
        return self.voicing * np.clip((level_db - level_db.max() + 22) / 12, 0, 1) + 1e-6

    @property
    def mean_pitch_hz(self) -> float:
        return float(np.exp(np.average(np.log(self.pitch_hz), weights=self.vowel_weight)))

    def stretch_time(self, frame_lengths: FloatArray) -> Utterance:
        """Stretch each frame to its entry in `frame_lengths`, in frames."""
        starts = np.cumsum(frame_lengths) - frame_lengths
        position = np.interp(np.arange(max(int(starts[-1]), 2)), starts, np.arange(len(self)))
        return self._map_rows(lambda rows: _interpolate_rows(rows, position))

    def crop_frames(self, start: int, stop: int) -> Utterance:
        return self._map_rows(lambda rows: rows[start:stop])

    def _map_rows(self, transform: Callable[[FloatArray], FloatArray]) -> Utterance:
        pitch_hz, voicing, envelope_db = map(transform, (self.pitch_hz, self.voicing, self.envelope_db))
        return Utterance(pitch_hz, voicing, envelope_db, transform(self.origin_frame), self.excitation)

    def shift_formants(self, scale: float, f1_shift_hz: float = 0.0) -> Utterance:
        """Multiply every formant frequency by `scale`, and add `f1_shift_hz` to the first."""
        moved_hz = BINS_HZ * scale + f1_shift_hz * np.interp(BINS_HZ, [0, 300, 700, 2200], [0, 1, 0.9, 0])
        position = np.interp(BINS_HZ, moved_hz, np.arange(len(BINS_HZ)))
        return replace(self, envelope_db=_interpolate_rows(self.envelope_db.T, position).T)


def create_utterance(pitch_hz: FloatArray, voicing: FloatArray, envelope_db: FloatArray) -> Utterance:
    """Return an utterance without a recorded excitation."""
    return Utterance(pitch_hz, voicing, envelope_db, np.zeros(len(pitch_hz)))


def _interpolate_rows(rows: FloatArray, position: FloatArray) -> FloatArray:
    lower = position.astype(int).clip(max=len(rows) - 2)
    fraction = (position - lower).astype(np.float32).reshape(-1, *[1] * (rows.ndim - 1))
    return rows[lower] * (1 - fraction) + rows[lower + 1] * fraction


def analyse_utterance(audio: FloatArray) -> Utterance:
    pitch_hz, voicing = _track_pitch(audio)
    power = np.abs(dsp.compute_stft(audio, 3 * HOP)).astype(np.float64) ** 2
    # Two moving averages, over one harmonic spacing and half of it, remove the harmonics.
    half_width = (np.maximum(pitch_hz * (voicing > 0.3), 140) / BINS_HZ[1] / 2).round().astype(int)[:, None]
    bins = np.arange(len(BINS_HZ))
    for half in (half_width, half_width // 2):
        total = np.cumsum(np.pad(power, ((0, 0), (1, 0))), axis=1)
        low, high = (bins - half).clip(min=0), (bins + half).clip(max=len(bins))
        power = (np.take_along_axis(total, high, 1) - np.take_along_axis(total, low, 1)) / (high - low)
    envelope_db = 10 * np.log10(power.clip(min=1e-12)).astype(np.float32)
    excitation = Excitation(dsp.compute_istft(dsp.compute_stft(audio) * dsp.db_to_gains(-envelope_db)), pitch_hz)
    return Utterance(pitch_hz, voicing, envelope_db, np.arange(len(pitch_hz), dtype=np.float32), excitation)


def _track_pitch(audio: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return pitch and voicing by YIN: the first deep minimum of the cumulative mean normalised difference."""
    width, max_lag = 2 * HOP, RATE_HZ // MIN_PITCH_HZ
    filtered_audio = dsp.apply_filter(audio, dsp.make_bandpass_db(70, 1800))
    frames = sliding_window_view(np.pad(filtered_audio, (width * 2 // 3, 4 * HOP)), 4 * HOP)[::HOP][: len(audio) // HOP]
    correlation = np.fft.irfft(np.fft.rfft(frames) * np.fft.rfft(frames[:, :width], 4 * HOP).conj())[:, :max_lag]
    energy = np.cumsum(np.pad(frames**2, ((0, 0), (1, 0))), axis=1)
    energy = energy[:, width : width + max_lag] - energy[:, :max_lag]
    difference = (energy[:, :1] + energy - 2 * correlation)[:, 1:].clip(min=1e-12)
    cmnd = difference * np.arange(1, max_lag) / np.cumsum(difference, axis=1)
    cmnd[:, : RATE_HZ // MAX_PITCH_HZ - 2] = 2
    previous, current, following = cmnd[:, :-2], cmnd[:, 1:-1], cmnd[:, 2:]
    max_cmnd = current.min(axis=1, keepdims=True) + 0.08
    is_candidate = (current <= previous) & (current <= following) & (current <= max_cmnd)
    rows, best = np.arange(len(cmnd)), is_candidate.argmax(axis=1)
    previous, current, following = previous[rows, best], current[rows, best], following[rows, best]
    lag = best + 2 + np.clip((previous - following) / (2 * (previous - 2 * current + following) + 1e-9), -0.5, 0.5)
    octaves = np.log2(RATE_HZ / lag)
    voicing = _apply_median_filter(np.clip((0.6 - current) / 0.3, 0, 1), 3)

    is_reliable = (current < 0.3) & (energy[:, 0] > energy[:, 0].max() / 1000)
    if is_reliable.sum() < 3:
        return np.full(len(rows), 200, np.float32), np.zeros(len(rows), np.float32)
    reliable_octaves = octaves[is_reliable]
    reliable_octaves -= np.round((reliable_octaves - _apply_median_filter(reliable_octaves, 31)) * 0.8)  # fix octaves
    pitch_hz = 2 ** np.interp(rows, rows[is_reliable], _apply_median_filter(reliable_octaves, 3))
    return pitch_hz.astype(np.float32), voicing.astype(np.float32)


def _apply_median_filter(values: FloatArray, width: int) -> FloatArray:
    return np.median(sliding_window_view(np.pad(values, width // 2, "reflect"), width), axis=1)


def _resynthesise_excitation(rng: Generator, utterance: Utterance) -> FloatArray | None:
    """Return the recorded excitation at the pitch and tempo of `utterance`, or None to use synthetic pulses."""
    excitation = utterance.excitation
    if excitation is None or rng.random() > GRANULAR_PROBABILITY:
        return None
    recorded_hz = np.interp(utterance.origin_frame, np.arange(len(excitation.pitch_hz)), excitation.pitch_hz)
    speeds = utterance.pitch_hz / recorded_hz
    min_speed, max_speed = GRANULAR_SPEED_RANGE
    if not min_speed < np.average(speeds, weights=utterance.vowel_weight) < max_speed:
        return None
    speeds = np.clip(speeds, min_speed / 2, max_speed * 1.5)
    audio = granular_synthesis.resynthesise_grains(rng, excitation.audio, utterance.origin_frame, speeds)
    return dsp.normalise_rms(audio)


def render_utterance(rng: Generator, utterance: Utterance, roughness: float = 0.0) -> FloatArray:
    """Synthesise `utterance`. `roughness`, 1 for a hoarse scream, adds jitter, subharmonics, shimmer and noise."""
    frame_count, length = len(utterance), len(utterance) * HOP
    # Roughness varies within one vocalisation.
    frame_strain = roughness * np.clip(0.8 + 0.5 * dsp.smooth_noise(rng, frame_count, rng.uniform(8, 40)), 0, 1.4)
    strain = dsp.resample_curve(frame_strain, length)
    jitter = dsp.smooth_noise(rng, length, RATE_HZ / rng.uniform(100, 500))
    jitter *= rng.uniform(0.002, 0.01) + 0.07 * strain**2
    pitch_hz = dsp.resample_curve(utterance.pitch_hz, length) * np.exp(jitter)
    flutter = dsp.smooth_noise(rng, length, RATE_HZ / rng.uniform(80, 400)) * (0.04 + rng.uniform(0.2, 0.7) * strain)
    if rng.random() < 0.5:
        divisor = dsp.choose_random(rng, (2, 2, 3, rng.uniform(3, 9)))
        gate = np.clip(2 * dsp.smooth_noise(rng, length, dsp.seconds_to_samples(0.25)) + 0.5, 0, 1)
        flutter += gate * np.minimum(1.5 * strain, 0.9) * np.cos(dsp.integrate_phase(pitch_hz / divisor))
    excitation = _resynthesise_excitation(rng, utterance)
    tone = dsp.generate_pulses(pitch_hz) * (1 + flutter) if excitation is None else excitation * (1 + flutter / 2)
    voicing = utterance.voicing if excitation is None else np.maximum(utterance.voicing, 0.8)  # it includes noise

    breath_db = rng.uniform(-30, -17) + 14 * frame_strain[:, None] + dsp.make_slope_db(rng.uniform(3, 8), 500)
    voiced_fraction = voicing[:, None] / (1 + dsp.db_to_gains(2 * breath_db))
    voiced_fraction = np.clip(voiced_fraction, 0, 1).astype(np.float32)
    harmonic_number = BINS_HZ / utterance.pitch_hz[:, None]
    below_pitch = np.minimum(harmonic_number, 1).astype(np.float32) ** 2
    noise = dsp.compute_stft(dsp.generate_noise(rng, length)) * np.sqrt(1 - voiced_fraction) * below_pitch
    source = dsp.compute_stft(tone) * np.sqrt(voiced_fraction) + noise
    return dsp.apply_fade(dsp.compute_istft(source * dsp.db_to_gains(utterance.envelope_db)), 0.01, 0.02)
