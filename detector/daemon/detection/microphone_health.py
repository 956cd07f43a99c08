"""Detects microphone faults in the audio, and distinguishes them from a quiet carriage."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from detector.audio.preprocessor import MAX_SAMPLE_VALUE
from detector.core.level import SILENCE_POWER, VOICE_BAND_HZ, power_to_db
from detector.core.types import FloatArray
from detector.daemon.detection import stationarity
from detector.protocol.problems import MicrophoneProblem as Problem
from detector.settings.microphones import MicrophoneSettings

WINDOW_S = 0.25
MIN_FRAME_DURATION_S = 0.02
MIN_FAULT_DURATION_S = 2.0
MAX_RECOVERY_TIME_S = 20.0  # from a quiet or muffled signal; a single transient does not clear the problem
HYSTERESIS_FACTOR = 1.1  # times `fault_delay_s`, so that the problem does not flap

MAX_CONSTANT_FRACTION = 0.9
FULL_SCALE = 0.97
MAX_CLIPPED_FRACTION = 0.2
GARBLED_RMS = 0.1
GARBLED_CORRELATION = 0.1  # between neighbouring samples; real audio is more correlated
SWAPPED_ROUGHNESS_RATIO = 0.1  # swapped over original roughness; swapping makes real audio rougher
REPEATED_SAMPLES = 256
MIN_DISTINCT_VALUES = 9

LOW_BAND_HZ = (100, 800)
HIGH_BAND_HZ = (1500, 3400)  # within a telephone's band
BANDS_HZ = (VOICE_BAND_HZ, LOW_BAND_HZ, HIGH_BAND_HZ, *stationarity.BANDS_HZ)

LOUD_FAULTS = (Problem.CLIPPING, Problem.WRONG_FORMAT)
FAULT_CAUSES = {Problem.WRONG_FORMAT: "the samples look like random numbers, or their bytes are swapped"}


class MicrophoneHealth:
    """Analyses the audio in windows of WINDOW_S. One working channel suffices for detection."""

    def __init__(self, settings: MicrophoneSettings) -> None:
        self._settings = settings
        self._format = (0, 0)  # rate and channels
        self._pending_blocks: list[FloatArray] = []
        self._pending_sample_count = 0
        self._fault: Problem | None = None
        self._latest_fault: Problem | None = None
        self._fault_duration_s = 0.0
        self._weak_signal_problem = Problem.QUIET
        self._weak_signal_duration_s = 0.0
        self._loud_channels: list[int] = []  # faulty channels, while another channel works
        self._loud_duration_s = 0.0
        self._stationarity = stationarity.StationarityDetector(settings.fault_delay_s, settings.quiet_dbfs)
        self.level_dbfs: float | None = None

    def get_problems(self) -> dict[str, str]:
        if self._fault and self._fault_duration_s >= MIN_FAULT_DURATION_S:
            return {self._fault: self._fault.format_detail(FAULT_CAUSES.get(self._fault))}
        if self._weak_signal_duration_s >= self._settings.fault_delay_s:
            return {self._weak_signal_problem: self._weak_signal_problem.format_detail()}
        if self._stationarity.is_stationary:
            return {Problem.UNVARYING: Problem.UNVARYING.format_detail()}
        noisy = (
            self._loud_channels if self._loud_duration_s >= MIN_FAULT_DURATION_S else self._stationarity.noisy_channels
        )
        if noisy:
            cause = f"channel {noisy[0] + 1} gives loud noise or buzz in place of the carriage's sound"
            return {Problem.NOISY: Problem.NOISY.format_detail(cause)}
        return {}

    def record_stall(self) -> None:
        """Report a stall until valid audio has been analysed, since a reopened device may deliver only zeros."""
        self._fault = Problem.STALLED
        self._fault_duration_s = MIN_FAULT_DURATION_S
        self.level_dbfs = None

    def push(self, samples: FloatArray, rate_hz: int) -> None:
        """Analyse `samples` of shape (samples, channels)."""
        if self._format != (rate_hz, samples.shape[1]):
            self._format = (rate_hz, samples.shape[1])
            self._pending_blocks = []
            self._pending_sample_count = 0
            settings = self._settings
            self._stationarity = stationarity.StationarityDetector(settings.fault_delay_s, settings.quiet_dbfs)
        self._pending_blocks.append(samples)
        self._pending_sample_count += len(samples)
        window_samples = round(WINDOW_S * rate_hz)
        if self._pending_sample_count < window_samples:
            return
        audio = np.concatenate(self._pending_blocks)
        self._pending_sample_count %= window_samples  # first, so that an exception leaves no growing buffer
        end = len(audio) - self._pending_sample_count
        self._pending_blocks = [audio[end:]]
        for start in range(0, end, window_samples):
            self._analyse_window(np.ascontiguousarray(audio[start : start + window_samples].T), rate_hz)

    def _analyse_window(self, channels: FloatArray, rate_hz: int) -> None:
        faults = [_detect_fault(channel) for channel in channels]
        # Prefer a working channel, and then any fault that is more specific than silence.
        mildest_fault = min(faults, key=lambda fault: (fault is not None, fault == Problem.SILENT))
        self._record_fault(mildest_fault)
        self._loud_channels = [
            index for index, fault in enumerate(faults) if fault in LOUD_FAULTS and not mildest_fault
        ]
        self._loud_duration_s = self._loud_duration_s + WINDOW_S if self._loud_channels else 0.0
        if Problem.INVALID in faults:
            channels = np.where(np.abs(channels) <= MAX_SAMPLE_VALUE, channels, np.float32(0))
        powers = _compute_band_powers(channels, rate_hz)
        self._stationarity.push(powers[..., -len(stationarity.BANDS_HZ) :], WINDOW_S)
        if mildest_fault and mildest_fault not in LOUD_FAULTS:
            self.level_dbfs = None
            return
        means_db = power_to_db(powers.sum(axis=1) / powers.shape[1]).tolist()
        best_db = [bands for bands, fault in zip(means_db, faults, strict=True) if fault == mildest_fault]
        self.level_dbfs = max(voice for voice, *_ in best_db)
        self._update_weak_signal(self.level_dbfs, max(high - low for _, low, high, *_ in best_db))

    def _record_fault(self, fault: Problem | None) -> None:
        """Replace the current fault only when `fault` occurs twice in a row, so that the status does not flap."""
        if fault in (None, self._latest_fault) or self._fault in (None, Problem.STALLED):
            self._fault = fault
        self._latest_fault = fault
        self._fault_duration_s = self._fault_duration_s + WINDOW_S if fault else 0.0

    def _update_weak_signal(self, level_dbfs: float, spectral_tilt_db: float) -> None:
        settings = self._settings
        is_quiet = level_dbfs < settings.quiet_dbfs
        if is_quiet or spectral_tilt_db < settings.muffled_db:
            self._weak_signal_problem = Problem.QUIET if is_quiet else Problem.MUFFLED
            self._weak_signal_duration_s = min(
                self._weak_signal_duration_s + WINDOW_S, settings.fault_delay_s * HYSTERESIS_FACTOR
            )
        else:
            recovery_rate = max(settings.fault_delay_s / MAX_RECOVERY_TIME_S, 1)
            self._weak_signal_duration_s = max(self._weak_signal_duration_s - WINDOW_S * recovery_rate, 0)


def _detect_fault(samples: FloatArray) -> Problem | None:
    magnitudes = np.abs(samples)
    peak = float(magnitudes.max())
    if not peak <= MAX_SAMPLE_VALUE:
        return Problem.INVALID
    median = sorted(samples[:: len(samples) // 7].tolist())[3]  # a subsampled median, robust to clicks
    if np.count_nonzero(samples == median) > MAX_CONSTANT_FRACTION * len(samples):
        return Problem.STUCK if median else Problem.SILENT
    if peak > FULL_SCALE and np.count_nonzero(magnitudes > FULL_SCALE) > MAX_CLIPPED_FRACTION * len(samples):
        return Problem.CLIPPING
    if peak > GARBLED_RMS and (_is_garbled(samples) or _is_swapped(samples)):
        return Problem.WRONG_FORMAT
    return Problem.STUCK if _has_repeated_buffer(samples) else None


def _is_garbled(samples: FloatArray) -> bool:
    """Detect loud, uncorrelated samples, as from the wrong byte order or sample width."""
    energy = float(samples @ samples)
    is_loud = energy > GARBLED_RMS**2 * len(samples)
    return is_loud and abs(float(samples[1:] @ samples[:-1])) < GARBLED_CORRELATION * energy


def _is_swapped(samples: FloatArray) -> bool:
    """Detect quiet 16-bit audio in the wrong byte order, which is loud but still too correlated to look random."""
    words = (samples * 2**15).astype(np.int32).astype(np.int16)
    is_8_bit = np.ptp(words.astype(np.uint8)) == 0
    return not is_8_bit and _compute_roughness(words.byteswap()) < SWAPPED_ROUGHNESS_RATIO * _compute_roughness(words)


def _compute_roughness(words: NDArray[np.int16]) -> float:
    differences = np.diff(words.astype(np.float32))
    return float(differences @ differences)


def _has_repeated_buffer(samples: FloatArray) -> bool:
    """Detect a driver that repeats one buffer. Real noise never repeats bit for bit."""
    data = samples.tobytes()
    tail = samples[-REPEATED_SAMPLES:]
    return data.count(tail.tobytes()) > 1 and len(set(tail.tolist())) >= MIN_DISTINCT_VALUES


def _compute_band_powers(channels: FloatArray, rate_hz: int) -> FloatArray:
    """Map `channels` of shape (channels, samples) to powers of shape (channels, frames, BANDS_HZ)."""
    window, weights = _create_filter_bank(rate_hz)
    usable_samples = channels.shape[1] // len(window) * len(window)
    frames = channels[:, :usable_samples].reshape(len(channels), -1, len(window)) * window
    power = np.abs(np.fft.rfft(frames, norm="ortho"))
    return np.square(power, out=power) @ weights + np.float32(SILENCE_POWER)


@cache
def _create_filter_bank(rate_hz: int) -> tuple[FloatArray, FloatArray]:
    length = 1 << round(MIN_FRAME_DURATION_S * rate_hz).bit_length()
    window = np.hanning(length + 1)[:-1]
    frequencies_hz = np.fft.rfftfreq(length, 1 / rate_hz)
    is_in_band = np.column_stack([(low < frequencies_hz) & (frequencies_hz <= high) for low, high in BANDS_HZ])
    return window.astype(np.float32), (is_in_band * 2 / np.sum(window**2)).astype(np.float32)
