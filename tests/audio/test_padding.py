import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.audio.padding import PaddingDecoder


def decode_in_blocks(samples, block_samples):
    decoder = PaddingDecoder()
    blocks = np.split(samples.astype(np.float32)[:, None], range(block_samples, len(samples), block_samples))
    return np.concatenate([decoder.push(block) for block in blocks])[:, 0]


def pad_with_zeros(samples, sample_bits, word_bits):
    """Return `samples` quantised to `sample_bits`, and as a decoder of `word_bits` reads them."""
    integers = np.round(samples * 2 ** (sample_bits - 1)).astype(np.int64)
    return integers / 2 ** (sample_bits - 1), integers % 2**sample_bits / 2 ** (word_bits - 1)


@pytest.mark.parametrize("block_samples", [7, 640, 64_000])
@pytest.mark.parametrize(("sample_bits", "word_bits"), [(24, 32), (20, 32), (16, 32), (20, 24), (18, 24), (12, 16)])
def test_zero_padded_samples_are_restored(one_scream, sample_bits, word_bits, block_samples):
    expected, padded = pad_with_zeros(one_scream[:8000], sample_bits, word_bits)
    np.testing.assert_array_equal(decode_in_blocks(padded, block_samples)[640:], expected[640:])


def test_padding_is_detected_at_a_late_zero_crossing(one_scream):
    expected, padded = pad_with_zeros(one_scream - 1.1 * np.abs(one_scream[:24_000]).max(), 24, 32)
    np.testing.assert_array_equal(decode_in_blocks(padded, 640)[32_000:], expected[32_000:])


@settings(max_examples=30)
@given(st.floats(0, 0.5), st.sampled_from([1e-3, 0.1, 1]), st.sampled_from([33, 640, 64_000]))
def test_audio_with_dc_offset_is_unchanged(one_scream, offset, gain, block_samples):
    samples = ((one_scream[16_000:32_000] + offset) * gain).astype(np.float32)
    np.testing.assert_array_equal(decode_in_blocks(samples, block_samples), samples)


@pytest.mark.parametrize("amplitude", [3 / 2**15, 0.2, 0.45])
def test_positive_pulses_in_silence_are_unchanged(amplitude):
    samples = (amplitude * (np.arange(6400) % 100 < 10)).astype(np.float32)
    np.testing.assert_array_equal(decode_in_blocks(samples, 640), samples)


@pytest.mark.parametrize("gain", [1e-3, 1])
def test_signed_audio_after_padded_audio_is_unchanged(one_scream, gain):
    _, padded = pad_with_zeros(one_scream, 24, 32)
    signed = (one_scream * gain).astype(np.float32)
    np.testing.assert_array_equal(decode_in_blocks(np.concatenate([padded, signed]), 640)[len(padded) :], signed)
