import numpy as np
import pytest

from detector.daemon.detection.microphone_health import MicrophoneHealth
from detector.offline.simulation import dsp
from detector.settings.microphones import MicrophoneSettings
from tests.support import audio

RIDE = audio.make_ride(25)


RNG = np.random.default_rng(0)


def analyse_segments(*segments, fault_delay_s=20, block_samples=3000):
    """Return the problem codes after each of `segments`."""
    health, problem_lists = MicrophoneHealth(MicrophoneSettings(fault_delay_s=fault_delay_s)), []
    for segment in segments:
        samples = segment.astype(np.float32).reshape(len(segment), -1)
        for offset in range(0, len(samples), block_samples):
            health.push(samples[offset : offset + block_samples], 16_000)
        problem_lists.append(list(health.get_problems()))
    return problem_lists


def make_times_s(duration_s):
    return np.arange(duration_s * 16_000) / 16_000


def make_hiss(duration_s, amplitude=1e-3):
    return RNG.normal(0, amplitude, duration_s * 16_000)


def make_hum(duration_s, amplitude=0.01):
    return amplitude * np.tanh(3 * np.sin(2 * np.pi * 50.02 * make_times_s(duration_s)))


def make_clicks(duration_s, interval_s, click_duration_s=0.001):
    return make_hiss(duration_s, 0.2) * (make_times_s(duration_s) % interval_s < click_duration_s)


@pytest.mark.parametrize(
    ("code", "faulty"),
    [
        ("microphone_silent", RIDE * 0),
        ("microphone_silent", make_clicks(2, 1.5)),
        ("microphone_silent", make_clicks(2, 0.1)),
        ("microphone_wrong_format", (RIDE * 2**15).astype("<i2").byteswap() / 2**15),
        ("microphone_stuck", make_clicks(2, 1.5) + 0.25),
        ("microphone_stuck", RIDE * 0 + 0.25),
        ("microphone_stuck", np.tile(RIDE[:1024], 50)),
        ("microphone_clipping", np.clip(RIDE * 1000, -1, 1)),
        ("microphone_invalid", RIDE * np.nan),
    ],
)
def test_signal_fault_is_reported_within_three_seconds(code, faulty):
    assert analyse_segments(RIDE[:16_000], faulty[:16_000], faulty[:25_600], RIDE[:16_000]) == [[], [], [code], []]


@pytest.mark.parametrize(
    ("code", "weak_signal"),
    [
        ("microphone_quiet", RIDE * dsp.db_to_gain(-60)),
        ("microphone_muffled", dsp.apply_filter(RIDE, dsp.make_bandpass_db(1, 300, 4))),
    ],
)
def test_weak_signal_is_reported_after_fault_delay(code, weak_signal):
    assert analyse_segments(weak_signal[:160_000], weak_signal[160_000:], RIDE[:48_000]) == [[], [code], []]


@pytest.mark.parametrize("level_dbfs", [-60, -54, -48, -42, -30, -18])
def test_swapped_byte_order_is_reported_at_any_gain(level_dbfs):
    rumble = dsp.normalise_band_power(dsp.apply_filter(make_hiss(3), dsp.make_bandpass_db(20, 200, 2)))
    words = (rumble / rumble.std() * dsp.db_to_gain(level_dbfs) * 2**15).astype(np.int16)
    assert analyse_segments(words.byteswap() / 2**15, words / 2**15) == [["microphone_wrong_format"], []]


def test_loud_8_bit_audio_is_not_wrong_format():
    assert analyse_segments(np.round(RIDE[:48_000] / RIDE.std() * 20) / 128) == [[]]


def test_one_silent_channel_of_two_is_no_fault():
    assert analyse_segments(np.column_stack([RIDE * 0, RIDE])) == [[]]


def test_clipped_scream_is_no_fault():
    clipped = np.clip(audio.mix_at_times(RIDE, audio.make_scream(), 24, snr_db=60), -1, 1)
    assert analyse_segments(clipped) == [[]]


BROKEN_CAPSULES = {
    "hum and hiss": lambda duration_s: make_hum(duration_s) + make_hiss(duration_s),
    "hiss with ticks": lambda duration_s: make_hiss(duration_s) + make_clicks(duration_s, 1.5, 0.02),
    "zeros with long ticks": lambda duration_s: make_clicks(duration_s, 1.5, 0.2) / 4,
    "swelling hum": lambda duration_s: (
        make_hum(duration_s, 0.002) * (1 + np.sin(make_times_s(duration_s) / 3) / 3) + make_hiss(duration_s)
    ),
    "drifting hiss": lambda duration_s: make_hiss(duration_s) * (1 + np.sin(make_times_s(duration_s) / 100) / 3),
}


@pytest.mark.parametrize("signal_name", BROKEN_CAPSULES)
def test_stationary_noise_is_reported_after_fault_delay(signal_name):
    noise = BROKEN_CAPSULES[signal_name](145)
    problem_lists = analyse_segments(
        RIDE, noise[:1_500_000], noise[1_500_000:], RIDE, fault_delay_s=120, block_samples=50_000
    )
    assert problem_lists == [[], [], ["microphone_unvarying"], []]


def test_default_delay_reports_stationary_noise_within_twelve_minutes():
    minute = BROKEN_CAPSULES["hum and hiss"](60)
    problem_lists = analyse_segments(
        RIDE, *[minute] * 12, fault_delay_s=MicrophoneSettings().fault_delay_s, block_samples=50_000
    )
    assert problem_lists[9] == []
    assert problem_lists[-1] == ["microphone_unvarying"]


@pytest.mark.parametrize(
    "noise", [make_hiss(60, 0.3), make_hiss(60, 0.03), make_hum(60, 0.5) + make_hiss(60), np.sign(make_hum(60))]
)
def test_noisy_channel_is_reported(noise):
    ride = audio.make_ride(60)
    assert analyse_segments(np.column_stack([ride, noise])) == [["microphone_noisy"]]


def test_faint_second_channel_is_not_noisy():
    ride = audio.make_ride(60)
    assert analyse_segments(np.column_stack([ride, make_hiss(60, 1e-4)])) == [[]]
    assert analyse_segments(np.column_stack([ride, ride / 10])) == [[]]


def test_real_rides_are_no_fault_with_short_delay():
    for ride in audio.load_real_clips("ride", "webrides") + audio.load_real_clips("ride", "apps"):
        looped = np.resize(ride * 0.2, max(len(ride) // 16_000, 20) * 16_000)
        stereo = np.column_stack([looped, make_hiss(len(looped) // 16_000, 1e-4)])
        assert not any(analyse_segments(*np.split(stereo, len(stereo) // 16_000), block_samples=16_000))


def test_stall_clears_only_after_valid_audio():
    health = MicrophoneHealth(MicrophoneSettings())
    health.record_stall()
    assert list(health.get_problems()) == list(health.get_problems()) == ["microphone_stalled"]
    health.push(np.zeros((8000, 1), np.float32), 16_000)
    assert list(health.get_problems()) == ["microphone_silent"]
    health.push(RIDE[:8000, None], 16_000)
    assert health.get_problems() == {}
