import numpy as np
import pytest
import python_speech_features
from hypothesis import given
from hypothesis import strategies as st

from detector.core.features import FeatureSettings, MfccFramer
from detector.core.level import compute_band_power, power_to_db
from tests.support import audio

NOISE = np.random.default_rng(0).normal(0, 0.1, 20_000).astype(np.float32)
RIDE_WITH_SCREAM = audio.mix_at_times(audio.make_ride(2), audio.make_scream(), 0.5)


@pytest.mark.parametrize(
    "settings",
    [
        audio.load_shipped_model().description.features,
        FeatureSettings(mel_bands=26, coefficients=13, low_hz=0, high_hz=8000, preemphasis=0.97),
        FeatureSettings(44_100, 1103, 441, 2048, 40, 40, 50, 20_000, 0.97),
    ],
)
@pytest.mark.parametrize("signal", [NOISE, RIDE_WITH_SCREAM, np.zeros(3000)])
def test_framer_matches_python_speech_features(settings, signal):
    rate_hz = settings.sample_rate_hz
    reference = python_speech_features.mfcc(
        signal.astype(float),
        rate_hz,
        winlen=settings.window_samples / rate_hz,
        winstep=settings.hop_samples / rate_hz,
        numcep=settings.coefficients,
        nfilt=settings.mel_bands,
        nfft=settings.fft_samples,
        lowfreq=settings.low_hz,
        highfreq=settings.high_hz,
        preemph=settings.preemphasis,
        ceplifter=0,
        appendEnergy=False,
        winfunc=np.hanning,
    )
    frames = MfccFramer(settings).push(signal)
    assert len(reference) - len(frames) in (0, 1)  # the reference pads a last frame
    np.testing.assert_allclose(frames, reference[: len(frames)], atol=5e-3)


@given(st.lists(st.integers(0, len(NOISE)), max_size=30))
def test_frames_are_independent_of_block_boundaries(split_indices):
    framer = MfccFramer(FeatureSettings())
    frames = np.concatenate([framer.push(block) for block in np.split(NOISE, sorted(split_indices))])
    np.testing.assert_allclose(frames, MfccFramer(FeatureSettings()).push(NOISE), atol=1e-4)


def test_channels_in_opposite_polarity_do_not_cancel():
    stereo_frames = MfccFramer(FeatureSettings()).push(np.column_stack([NOISE, -NOISE]))
    np.testing.assert_allclose(stereo_frames, MfccFramer(FeatureSettings()).push(NOISE), atol=1e-4)


def test_band_power_excludes_rumble():
    time_s = np.arange(640) / 16_000
    tone = 0.1 * np.sqrt(2) * np.sin(2 * np.pi * 1000 * time_s)
    rumble = 0.3 + 0.5 * np.sin(2 * np.pi * 50 * time_s)
    assert power_to_db(compute_band_power(tone + rumble, 16_000)) == pytest.approx(-20, abs=0.1)
