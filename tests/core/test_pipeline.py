from dataclasses import astuple, replace

import numpy as np
import pytest
import soxr
from hypothesis import example, given, settings
from hypothesis import strategies as st

from detector import Detector, scan
from detector.audio.preprocessor import Preprocessor
from detector.core.shout_tracker import Shout
from tests.support import audio

RIDE = audio.mix_at_times(audio.make_ride(20), audio.make_scream(), 2, 9, 10.5, 12, 13.5)
RIDE_44K = soxr.resample(RIDE, 16_000, 44_100)[:, None]
MID_SCREAM_SAMPLE = 45_001
TIME_S = np.arange(len(RIDE)) / 16_000
WHITE_NOISE = np.random.default_rng(0).normal(size=len(RIDE))
FAULTY_CHANNELS = {
    "noise": 0.2 * WHITE_NOISE,
    "buzz": 0.5 * np.sign(np.sin(2 * np.pi * 50 * TIME_S)),
    "whistle": 0.5 * np.sin(2 * np.pi * 1000 * TIME_S),
    "crackle": 0.3 * WHITE_NOISE * (TIME_S % 0.5 < 0.1),
    "noise after one second": 0.2 * WHITE_NOISE * (TIME_S > 1),
    "hiss": 1e-4 * WHITE_NOISE,
    "zeros": 0 * WHITE_NOISE,
}


def assert_events_equal(events, expected_events):
    assert {event.state for event in expected_events if isinstance(event, Shout)} == {"start", "update", "end"}
    assert len(events) == len(expected_events)
    for event, expected in zip(events, expected_events, strict=True):
        assert astuple(event) == tuple(pytest.approx(field, abs=1e-3) for field in astuple(expected))


def detect_shouts(*blocks):
    """Return the shout events for `blocks` of (samples, channels)."""
    pipeline = audio.create_pipeline()
    events = [event for block in blocks for event in pipeline.push(block.astype(np.float32))] + pipeline.interrupt()
    return [event for event in events if isinstance(event, Shout)]


def detect_start_times_s(*channels):
    return [shout.at_sample / 16_000 for shout in detect_shouts(np.column_stack(channels)) if shout.state == "start"]


@settings(max_examples=25)
@given(st.lists(st.integers(0, len(RIDE)), max_size=60))
@example(list(range(0, len(RIDE), 97)))
@example(list(range(0, len(RIDE), 640)))
def test_events_are_independent_of_block_boundaries(split_indices):
    assert_events_equal(audio.detect_events(*np.split(RIDE, sorted(split_indices))), audio.detect_events(RIDE))


@settings(max_examples=10)
@given(st.lists(st.integers(0, len(RIDE_44K)), max_size=60))
def test_resampled_events_are_independent_of_block_boundaries(split_indices):
    def detect_resampled_events(blocks):
        preprocessor = Preprocessor(44_100, 1, 16_000)
        return audio.detect_events(*(preprocessor.push(block)[:, 0] for block in blocks), preprocessor.flush()[:, 0])

    blocks = np.split(RIDE_44K, sorted(split_indices))
    assert_events_equal(detect_resampled_events(blocks), detect_resampled_events([RIDE_44K]))


@settings(max_examples=10)
@given(st.lists(st.integers(0, len(RIDE)), max_size=60))
def test_masked_channel_events_are_independent_of_block_boundaries(split_indices):
    stereo = np.column_stack([RIDE, RIDE + 0.2 * WHITE_NOISE * ((TIME_S < 2.5) | (TIME_S > 13))])
    assert_events_equal(detect_shouts(*np.split(stereo, sorted(split_indices))), detect_shouts(stereo))


def test_interrupt_clears_state_of_earlier_audio():
    scores = []
    pipeline = audio.create_pipeline(on_scores=lambda steps: scores.append(steps.voice))
    assert any(isinstance(event, Shout) for event in pipeline.push(RIDE[:MID_SCREAM_SAMPLE, None]))
    assert pipeline.interrupt()[0].state == "end"
    scores.clear()
    pipeline.push(np.column_stack([RIDE, RIDE]))
    np.testing.assert_allclose(np.concatenate(scores)[:, 0], audio.compute_shout_scores(RIDE), atol=1e-4)


def test_digital_silence_gives_no_events():
    assert audio.detect_events(np.zeros(160_000, np.float32)) == []


@pytest.mark.parametrize("fault", FAULTY_CHANNELS)
def test_faulty_channel_does_not_mask_scream(fault):
    faulty_channel, expected_times_s = FAULTY_CHANNELS[fault], detect_start_times_s(RIDE)
    assert expected_times_s
    for channels in ([faulty_channel, RIDE], [RIDE, 0.02 * WHITE_NOISE[::-1], faulty_channel]):
        assert detect_start_times_s(*channels) == pytest.approx(expected_times_s, abs=0.25)


def test_step_level_excludes_rumble():
    tone = 0.1 * np.sqrt(2) * np.sin(2 * np.pi * 1000 * TIME_S)
    batches = []
    audio.detect_events(tone + 0.3 + 0.5 * np.sin(2 * np.pi * 50 * TIME_S), on_scores=batches.append)
    np.testing.assert_allclose(np.concatenate([steps.level_dbfs for steps in batches])[1:], -20, atol=0.1)


def test_network_switch_continues_open_event():
    pipeline = audio.create_pipeline()
    events = pipeline.push(RIDE[:MID_SCREAM_SAMPLE, None])
    assert any(isinstance(event, Shout) for event in events)
    pipeline.set_network(audio.load_shipped_model().create_stream())
    events += pipeline.push(RIDE[MID_SCREAM_SAMPLE:, None]) + pipeline.interrupt()
    assert_events_equal(events, audio.detect_events(RIDE))


@pytest.mark.parametrize("window_samples", [320, 480])
def test_network_switch_accepts_different_features(window_samples):
    batches = []
    pipeline = audio.create_pipeline(on_scores=batches.append)
    pipeline.push(RIDE[:1000, None])
    network = audio.load_shipped_model().create_stream()
    network.features = replace(network.features, window_samples=window_samples)
    pipeline.set_network(network)
    pipeline.push(RIDE[1000:6400, None])
    assert [steps.start_sample for steps in batches] == [0, 640]
    assert [len(steps.voice) for steps in batches] == [1, 9]


def test_network_switch_rejects_different_step():
    network = audio.load_shipped_model().create_stream()
    network.step_samples = 160
    with pytest.raises(ValueError, match="restart"):
        audio.create_pipeline().set_network(network)


@pytest.fixture(scope="module")
def corrupted_stereo():
    """The ride beside a noisy channel, with an out-of-range first sample."""
    stereo = np.column_stack([FAULTY_CHANNELS["noise"], RIDE])
    stereo[0] = 1e7
    return stereo


def test_scan_detects_screams_in_corrupted_stereo(write_wav, corrupted_stereo):
    results = scan(write_wav(np.repeat(corrupted_stereo, 3, axis=0), rate_hz=48_000, subtype="FLOAT"))
    alert_times_s = [result.alert_s for result in results if result.type == "shout"]
    assert alert_times_s == pytest.approx(audio.detect_alert_times_s(RIDE), abs=0.25)


def test_detector_detects_screams_in_corrupted_stereo(corrupted_stereo):
    detector = Detector(rate_hz=16_000)
    events = [event for block in np.split(corrupted_stereo, 200) for event in detector.push(block)]
    alert_times_s = [event.alert_s for event in events if event.type == "shout" and event.state == "start"]
    assert alert_times_s == pytest.approx(audio.detect_alert_times_s(RIDE), abs=0.25)
