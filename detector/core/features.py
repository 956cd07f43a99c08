"""Streaming MFCCs, equal to python_speech_features' with a Hann window and no lifter."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from detector.core.level import VOICE_BAND_HZ
from detector.core.types import FloatArray

SILENT_BAND_POWER = np.float32(np.finfo(np.float64).eps)
MAX_BATCH_FRAMES = 128  # over all channels, so that their spectra stay in the CPU cache
BANDS_PER_BLOCK = 16


@dataclass(frozen=True)
class FeatureSettings:
    """The field names are keys in model files and recipes."""

    sample_rate_hz: int = 16_000
    window_samples: int = 400
    hop_samples: int = 160
    fft_samples: int = 512
    mel_bands: int = 64
    coefficients: int = 64
    low_hz: float = 60.0
    high_hz: float = 7200.0
    preemphasis: float = 1.0  # a first difference removes a DC offset exactly

    def __post_init__(self) -> None:
        if not 0 < self.hop_samples <= self.window_samples <= self.fft_samples <= 16_384:
            raise ValueError("keep 0 < hop_samples <= window_samples <= fft_samples <= 16384")
        if not 0 <= self.low_hz < self.high_hz <= self.sample_rate_hz / 2 <= 48_000:
            raise ValueError("keep 0 <= low_hz < high_hz <= half of sample_rate_hz, which is at most 96000")
        if not 0 < self.coefficients <= self.mel_bands <= 256:
            raise ValueError("keep 0 < coefficients <= mel_bands <= 256")

    @property
    def left_context_samples(self) -> int:
        """The zero padding before a stream that makes each frame end where its hop ends."""
        return self.window_samples - self.hop_samples


@cache
def build_mel_filters(settings: FeatureSettings) -> FloatArray:
    """Return triangular filters with their corners on FFT bins, as (bins, bands)."""
    low_mel, high_mel = np.log1p(np.array([settings.low_hz, settings.high_hz]) / 700)
    corners_hz = 700 * np.expm1(np.linspace(low_mel, high_mel, settings.mel_bands + 2))
    corners = np.floor((settings.fft_samples + 1) * corners_hz / settings.sample_rate_hz)
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(settings.fft_samples // 2 + 1)[:, None]
    rising = (bins - left) / (centre - left).clip(min=1)
    falling = (right - bins) / (right - centre).clip(min=1)
    return np.where(bins < centre, rising, falling).clip(min=0)


@cache
def build_dct_matrix(settings: FeatureSettings) -> FloatArray:
    """Return the orthonormal DCT-II as (bands, coefficients). Its transpose is the inverse."""
    band_count = settings.mel_bands
    angles = np.pi / band_count * np.outer(np.arange(band_count) + 0.5, np.arange(settings.coefficients))
    basis: FloatArray = np.cos(angles) * np.sqrt(2 / band_count)
    basis[:, 0] /= np.sqrt(2)
    return basis


@cache
def _build_level_weights(settings: FeatureSettings) -> FloatArray:
    """Return the weights that sum a power spectrum to the mean power in the voice band, without pre-emphasis."""
    bins_hz = np.fft.rfftfreq(settings.fft_samples, 1 / settings.sample_rate_hz)
    emphasis = np.abs(1 - settings.preemphasis * np.exp(-2j * np.pi * bins_hz / settings.sample_rate_hz)) ** 2
    window_energy = np.sum(np.hanning(settings.window_samples) ** 2)
    is_in_band = (VOICE_BAND_HZ[0] < bins_hz) & (bins_hz < VOICE_BAND_HZ[1])
    weights: FloatArray = np.divide(2, emphasis * window_energy, out=np.zeros_like(bins_hz), where=is_in_band)
    return weights


def _build_filter_blocks(settings: FeatureSettings) -> list[tuple[slice, slice, FloatArray]]:
    """Split the sparse mel filter matrix into dense blocks, and return (bins, bands, weights) for each."""
    blocks: list[tuple[slice, slice, FloatArray]] = []
    for start_band in range(0, settings.mel_bands, BANDS_PER_BLOCK):
        bands = slice(start_band, start_band + BANDS_PER_BLOCK)
        filters = build_mel_filters(settings)[:, bands]
        nonzero_bins = np.flatnonzero(filters.any(axis=1)).tolist() or [0]
        bins = slice(nonzero_bins[0], nonzero_bins[-1] + 1)
        blocks.append((bins, bands, filters[bins].astype(np.float32)))
    return blocks


class FramePowers(NamedTuple):
    mel: FloatArray  # (channels, frames, bands)
    voice: FloatArray  # (channels, frames), in VOICE_BAND_HZ


def average_channels(mel: FloatArray) -> FloatArray:
    """Average `mel`, (channels, frames, bands), over its channels.

    In the power domain, a dead channel, opposite polarity or a delay between channels cannot cancel the sound.
    """
    return mel[0] if len(mel) == 1 else mel.mean(axis=0)


class FeatureExtractor:
    """Computes mel powers and MFCCs. It is stateless, so microphones can share one instance."""

    def __init__(self, settings: FeatureSettings) -> None:
        self.settings = settings
        self._window = np.hanning(settings.window_samples).astype(np.float32)
        self._filter_blocks = _build_filter_blocks(settings)
        self._level_weights = _build_level_weights(settings).astype(np.float32)
        self._dct = build_dct_matrix(settings).astype(np.float32)
        self._preemphasis = np.float32(settings.preemphasis)

    def compute_powers(self, audio: FloatArray) -> FramePowers:
        """Frame `audio`, (channels, samples), which starts one sample before the first frame for the pre-emphasis."""
        settings = self.settings
        channel_count = len(audio)
        frame_count = self.count_frames(audio)
        delayed = audio[:, :-1] if self._preemphasis == 1 else self._preemphasis * audio[:, :-1]
        emphasised = np.subtract(audio[:, 1:], delayed, order="C")
        row_bytes, sample_bytes = emphasised.strides
        strides = (row_bytes, settings.hop_samples * sample_bytes, sample_bytes)
        shape = (channel_count, frame_count)
        # Equivalent to sliding_window_view, whose checks take longer than a live block's FFTs.
        frames = np.ndarray((*shape, settings.window_samples), np.float32, emphasised.data, 0, strides)
        mel = np.empty((*shape, settings.mel_bands), np.float32)
        voice = np.empty(shape, np.float32)
        batch_size = min(max(MAX_BATCH_FRAMES // channel_count, 1), frame_count)
        padded = np.zeros((channel_count, batch_size, settings.fft_samples), np.float32)
        for start_frame in range(0, frame_count, batch_size):
            batch = slice(start_frame, start_frame + batch_size)
            windowed = padded[:, : frame_count - start_frame]
            batch_frames, unpadded = frames[:, batch], windowed[..., : settings.window_samples]
            np.multiply(batch_frames, self._window, out=unpadded)
            # norm="ortho" is numpy's fastest float32 path, and gives the reference's 1/N in power.
            power = np.abs(np.fft.rfft(windowed, norm="ortho"))
            np.square(power, out=power)
            for bins, bands, filters in self._filter_blocks:
                block_power, block_mel = power[..., bins], mel[:, batch, bands]
                np.matmul(block_power, filters, out=block_mel)
            np.matmul(power, self._level_weights, out=voice[:, batch])
        return FramePowers(mel, voice)

    def compute_mfcc(self, mel: FloatArray) -> FloatArray:
        """Convert `mel` from (..., bands) to (..., coefficients)."""
        floored = np.maximum(mel, SILENT_BAND_POWER)
        return np.log(floored, out=floored) @ self._dct

    def count_frames(self, audio: FloatArray) -> int:
        return max(0, (audio.shape[1] - 1 - self.settings.window_samples) // self.settings.hop_samples + 1)


class MfccFramer:
    """Converts blocks of any length to complete MFCC frames."""

    def __init__(self, settings: FeatureSettings) -> None:
        self.settings = settings
        self._extractor = FeatureExtractor(settings)
        self._buffer: FloatArray | None = None  # starts one sample early, for the pre-emphasis

    def push(self, samples: FloatArray) -> FloatArray:
        """Append `samples`, (samples,) or (samples, channels), and return the new (frames, coefficients)."""
        block = np.atleast_2d(samples.T)
        buffered = np.zeros((len(block), 1), np.float32) if self._buffer is None else self._buffer
        audio = np.concatenate([buffered, block], axis=1, dtype=np.float32)
        frame_count = self._extractor.count_frames(audio)
        self._buffer = audio[:, frame_count * self.settings.hop_samples :]
        if frame_count == 0:
            return np.empty((0, self.settings.coefficients), np.float32)
        return self._extractor.compute_mfcc(average_channels(self._extractor.compute_powers(audio).mel))
