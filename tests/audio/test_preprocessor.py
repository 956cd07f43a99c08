import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.audio.preprocessor import Preprocessor

RATES_HZ = [8000, 11_025, 22_050, 32_000, 44_056, 44_100, 48_000, 96_000, 384_000]
POLYPHASE_RATES_HZ = [8000, 44_100, 48_000, 96_000]
NOISE = np.random.default_rng(0).normal(0, 0.01, (12_000, 2)).astype(np.float32)


def preprocess_blocks(rate_hz, *blocks):
    preprocessor = Preprocessor(rate_hz, blocks[0].shape[1], 16_000)
    return np.concatenate([*map(preprocessor.push, blocks), preprocessor.flush()])


def make_tone(frequency_hz, rate_hz):
    return np.sin(2 * np.pi * frequency_hz * np.arange(rate_hz) / rate_hz)[:, None].astype(np.float32)


@pytest.mark.parametrize("rate_hz", RATES_HZ)
def test_resampling_preserves_spectrum_of_tone(rate_hz):
    frequency_hz = round(0.44 * min(rate_hz, 16_000) / 2) * 2
    output = preprocess_blocks(rate_hz, make_tone(frequency_hz, rate_hz))[:, 0]
    assert len(output) == 16_000
    spectrum = np.abs(np.fft.rfft(output[4000:12_000])) / 4000
    assert spectrum[frequency_hz // 2] == pytest.approx(1, abs=0.01)
    assert np.delete(spectrum, frequency_hz // 2).max() < 2e-4


@pytest.mark.parametrize("frequency_hz", [8900, 15_000, 20_000])
def test_downsampling_does_not_alias(frequency_hz):
    assert np.abs(preprocess_blocks(48_000, make_tone(frequency_hz, 48_000))[1000:-1000]).max() < 2e-4


@pytest.mark.parametrize("rate_hz", POLYPHASE_RATES_HZ)
def test_one_input_step_gives_one_output_step(rate_hz):
    assert len(Preprocessor(rate_hz, 1, 16_000).push(np.zeros((rate_hz // 25, 1), np.float32))) == 640


@pytest.mark.parametrize("rate_hz", POLYPHASE_RATES_HZ)
def test_reported_delay_matches_impulse_delay(rate_hz):
    preprocessor = Preprocessor(rate_hz, 1, 16_000)
    block = np.zeros((rate_hz // 25, 1), np.float32)
    block[rate_hz // 100] = 1
    impulse_delay_s = preprocessor.push(block).argmax() / 16_000 - 0.01
    assert preprocessor.delay_s == pytest.approx(impulse_delay_s, abs=1e-4)


@settings(max_examples=30)
@given(st.sampled_from([16_000, *RATES_HZ[:7]]), st.lists(st.integers(0, len(NOISE)), max_size=20))
def test_output_is_independent_of_block_boundaries(rate_hz, split_indices):
    samples = NOISE.copy()
    samples[[0, 700, 701]] = 1e7
    samples[5000:] *= 2**15
    output = preprocess_blocks(rate_hz, *np.split(samples, sorted(split_indices)))
    np.testing.assert_allclose(output, preprocess_blocks(rate_hz, samples), atol=1e-3)


@pytest.mark.parametrize("indices", [[0], slice(0, 100), slice(5, None, 1000)])
@pytest.mark.parametrize("outlier", [1e7, -30, 3e38, np.nan, np.inf])
def test_only_outliers_are_replaced_by_zeros(indices, outlier):
    corrupted, zeroed = NOISE.copy(), NOISE.copy()
    corrupted[indices, 0] = outlier
    zeroed[indices, 0] = 0
    np.testing.assert_array_equal(preprocess_blocks(16_000, corrupted), zeroed - zeroed[0])


def test_floats_at_integer_scale_are_preserved():
    np.testing.assert_array_equal(preprocess_blocks(16_000, NOISE * 2**20)[1000:], NOISE[1000:] * 2**20)


def test_outlier_is_removed_after_earlier_outlier_run():
    corrupted = NOISE.copy()
    corrupted[:2000] = 1e7
    corrupted[6000] = 1e7
    assert np.abs(preprocess_blocks(16_000, corrupted)[2000:]).max() < 1
