"""Signal processing functions that the synthesisers and the training scenes share."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

from detector.core.level import compute_band_power
from detector.core.types import FloatArray
from detector.offline import corpus

RATE_HZ = corpus.SAMPLE_RATE_HZ  # synthetic audio is mixed with clips
HOP = 160
FRAMES_PER_S = RATE_HZ // HOP
BINS_HZ = np.fft.rfftfreq(4 * HOP, 1 / RATE_HZ)  # the frequency grid of every `response_db`


def seconds_to_samples(seconds: float) -> int:
    return round(seconds * RATE_HZ)


def db_to_gain(decibels: float) -> float:
    return float(10 ** (decibels / 20))


def db_to_gains(decibels: FloatArray) -> FloatArray:
    return np.exp(decibels.astype(np.float32) * np.float32(np.log(10) / 20))


def compute_rms(audio: FloatArray) -> float:
    return float(np.sqrt(audio @ audio / max(len(audio), 1))) + 1e-12


def normalise_rms(audio: FloatArray) -> FloatArray:
    return audio / compute_rms(audio)


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def choose_random[T](rng: Generator, options: Sequence[T]) -> T:
    return options[int(rng.integers(len(options)))]


def generate_noise(rng: Generator, length: int) -> FloatArray:
    return rng.standard_normal(length, dtype=np.float32)


def resample_curve(curve: FloatArray, length: int) -> FloatArray:
    """Interpolate `curve` linearly to `length` points."""
    return np.interp(np.linspace(0, len(curve) - 1, length), np.arange(len(curve)), curve).astype(np.float32)


def smooth_noise(rng: Generator, length: int, period: float) -> FloatArray:
    """Return `length` points of low-pass noise with about unit variance and a knot every `period` points."""
    knots = rng.standard_normal(int(length / period) + 4)
    if period > 8:  # smooth the knots, which would be audible as clicks in a pitch contour
        knots = np.convolve(np.repeat(knots, 4), np.hanning(7) / 2.7, "valid")
    return resample_curve(knots, length)


def apply_fade(audio: FloatArray, attack_s: float, release_s: float) -> FloatArray:
    index = np.arange(len(audio), dtype=np.float32)
    attack = index / max(seconds_to_samples(attack_s), 1)
    release = index[::-1] / max(seconds_to_samples(release_s), 1)
    return audio * np.minimum(attack, release).clip(max=1)


def change_speed(audio: FloatArray, speed: float) -> FloatArray:
    """Resample `audio` so that its pitch and tempo are multiplied by `speed`."""
    return soxr.resample(audio.astype(np.float32), RATE_HZ * speed, RATE_HZ, "MQ")


def crop_or_loop(rng: Generator, audio: FloatArray, length: int) -> FloatArray:
    """Return a random segment of `length` samples. Shorter `audio` is first looped with a cross-fade."""
    if len(audio) < length:
        fade = np.linspace(0, 1, min(RATE_HZ // 2, len(audio) // 3), dtype=np.float32)
        loop = audio[: -len(fade)].copy()
        fade_in, fade_out = np.sqrt(fade), np.sqrt(1 - fade)
        loop[: len(fade)] = audio[: len(fade)] * fade_in + audio[-len(fade) :] * fade_out
        audio = np.tile(loop, length // len(loop) + 2)
    start_sample = rng.integers(len(audio) - length + 1)
    return audio[start_sample : start_sample + length].astype(np.float32)


def add_at(target: FloatArray, sound: FloatArray, start_sample: int) -> None:
    """Add `sound` to `target` in place at `start_sample`, dropping the samples that fall outside `target`."""
    start, stop = max(start_sample, 0), min(start_sample + len(sound), len(target))
    if stop > start:
        target[start:stop] += sound[start - start_sample : stop - start_sample]


def make_bandpass_db(low_hz: float, high_hz: float, order: int = 2) -> FloatArray:
    """Return the response of a Butterworth high-pass at `low_hz` in series with a low-pass at `high_hz`."""
    hz = np.maximum(BINS_HZ, 1)
    return -10 * np.log10((1 + (low_hz / hz) ** (2 * order)) * (1 + (hz / high_hz) ** (2 * order)))


def make_peak_db(centre_hz: float, width_octaves: float, height_db: float) -> FloatArray:
    return height_db * np.exp(-0.5 * (np.log2(np.maximum(BINS_HZ, 1) / centre_hz) / width_octaves) ** 2)


def make_slope_db(db_per_octave: float, from_hz: float = 100.0) -> FloatArray:
    return db_per_octave * np.log2(np.maximum(BINS_HZ, from_hz) / 1000)


def sample_eq_db(rng: Generator, std_db: float, knot_count: int = 7) -> FloatArray:
    """Return a random frequency response, interpolated between `knot_count` gains with deviation `std_db`."""
    octaves = np.log2(BINS_HZ + 150)
    return np.interp(octaves, np.linspace(octaves[0], octaves[-1], knot_count), rng.normal(0, std_db, knot_count))


def apply_filter(audio: FloatArray, response_db: FloatArray, impulse_response: FloatArray | None = None) -> FloatArray:
    """Apply `response_db` with zero phase. Convolve with `impulse_response`, if set, and keep the tail."""
    length = len(audio) + (0 if impulse_response is None else len(impulse_response))
    size = _get_fast_fft_size(length + HOP)
    spectrum = np.fft.rfft(audio.astype(np.float32), size, norm="ortho")
    spectrum *= db_to_gains(response_db)[_get_nearest_bins(size)]
    if impulse_response is not None:
        spectrum *= np.fft.rfft(impulse_response.astype(np.float32), size, norm="ortho") * size**0.5
    return np.fft.irfft(spectrum, size, norm="ortho")[:length]


def _get_fast_fft_size(length: int) -> int:
    unit = 1 << max(length.bit_length() - 3, 0)
    return min(size for size in (4 * unit, 5 * unit, 6 * unit, 8 * unit) if size >= length)


@cache
def _get_nearest_bins(fft_size: int) -> np.ndarray:
    return np.linspace(0, len(BINS_HZ) - 1, fft_size // 2 + 1).round().astype(np.intp)


def compute_stft(audio: FloatArray, window_samples: int = 2 * HOP) -> np.ndarray:
    """Return short-time spectra on BINS_HZ, one centred on the start of each complete hop."""
    frames = sliding_window_view(np.pad(audio.astype(np.float32), 2 * HOP), 4 * HOP)[::HOP]
    window = np.pad(np.hanning(window_samples + 1)[:-1], 2 * HOP - window_samples // 2).astype(np.float32)
    return np.fft.rfft(frames[: len(audio) // HOP] * window, norm="ortho")


def compute_istft(frame_spectra: np.ndarray) -> FloatArray:
    """Invert `compute_stft`, with its default window, by overlap-add."""
    quarters = np.fft.irfft(frame_spectra, norm="ortho").reshape(-1, 4, HOP)
    hops = np.zeros((len(quarters) + 3, HOP), np.float32)
    for index in range(4):
        hops[index : index + len(quarters)] += quarters[:, index]
    return hops[2:-1].ravel()


def measure_band_power(audio: FloatArray) -> FloatArray:
    """Return the mean power in the voice band for each complete hop of `audio`."""
    return compute_band_power(audio[: len(audio) // HOP * HOP].reshape(-1, HOP), RATE_HZ)


def measure_active_power(frame_powers: FloatArray) -> float:
    """Return the mean of the `frame_powers` that are within 20 dB of their maximum."""
    return float(frame_powers[frame_powers >= frame_powers.max() / 100].mean())


def compute_snr_gain(frame_powers: FloatArray, noise_power: float | np.floating, snr_db: float) -> float:
    """Return the amplitude gain that puts the active power of `frame_powers` at `snr_db` above `noise_power`."""
    return float(np.sqrt(noise_power / measure_active_power(frame_powers) * 10 ** (snr_db / 10)))


def integrate_phase(pitch_hz: FloatArray) -> FloatArray:
    """Integrate `pitch_hz` to radians, wrapped at 4 pi for float32 precision and a continuous half phase."""
    double_cycles = np.cumsum(pitch_hz, dtype=np.float64) / (2 * RATE_HZ)
    return ((double_cycles - np.floor(double_cycles)) * 4 * np.pi).astype(np.float32)


def generate_pulses(pitch_hz: FloatArray) -> FloatArray:
    """Return a band-limited pulse train at `pitch_hz`, with equal harmonics and unit power."""
    half_phase = integrate_phase(pitch_hz) / 2
    half_phase -= np.float32(np.pi) * np.round(half_phase / np.float32(np.pi))
    half_phase[np.abs(half_phase) < 1e-6] = 1e-6
    harmonic_count = np.maximum(RATE_HZ / 2 / pitch_hz.astype(np.float32) - 1, 1)
    whole_count = np.floor(harmonic_count)
    total = np.sin((2 * whole_count + 1) * half_phase) / (2 * np.sin(half_phase)) - 0.5
    total += (harmonic_count - whole_count) * np.cos(2 * (whole_count + 1) * half_phase)  # fade the top harmonic
    return total / np.sqrt(harmonic_count / 2)


def generate_partials(pitch_hz: FloatArray, ratios: Sequence[float], levels_db: Sequence[float]) -> FloatArray:
    """Sum sines at `ratios` times `pitch_hz`, muting each above the Nyquist frequency."""
    total = np.zeros(len(pitch_hz), np.float32)
    for ratio, level_db in zip(ratios, levels_db, strict=True):
        hz = pitch_hz * ratio
        total += db_to_gain(level_db) * np.sin(integrate_phase(hz)) * (hz < RATE_HZ / 2)
    return total


def normalise_band_power(audio: FloatArray) -> FloatArray:
    return audio / float(np.sqrt(measure_band_power(audio).mean()))


def crop_random(rng: Generator, audio: FloatArray, max_duration_s: float) -> FloatArray:
    """Crop `audio` to at most `max_duration_s`, from its start or from a random offset."""
    excess = len(audio) - seconds_to_samples(max_duration_s)
    if excess <= 0:
        return audio.astype(np.float32)
    start_sample = 0 if rng.random() < RATE_HZ / (RATE_HZ + excess) else rng.integers(excess)
    segment = audio[start_sample : start_sample + seconds_to_samples(max_duration_s)]
    return apply_fade(segment.astype(np.float32), 0.02 * bool(start_sample), 0.05)


def normalise_peak(audio: FloatArray) -> FloatArray:
    return audio / (float(np.abs(audio).max()) + 1e-12)
