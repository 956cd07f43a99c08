from itertools import groupby, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.cli.simulate import CONTINUOUS_SOURCES
from detector.core.types import PHASES
from detector.offline.simulation import (
    channel_effects,
    continuous_sources,
    dsp,
    granular_synthesis,
    noise_events,
    vocoder,
    voice_groups,
    voice_styles,
)
from detector.offline.simulation.formant_synthesis import synthesise_syllables
from detector.offline.simulation.ride import RECORDING_LABELS, simulate_ride
from detector.offline.simulation.scenario import simulate_scenario

SEEDS = st.integers(0, 2**32)

# The (length, RMS) that release 0.2.0 gives for each recipe value, with seed 0.
RELEASED_OUTPUTS = {
    "buzzer": (32898, 5.206), "jingle": (46574, 0.6411), "instrument": (46574, 0.7627), "siren": (52383, 4.031),
    "squeal": (43670, 0.9824), "screech": (43089, 1.851), "whine": (46574, 2.025), "chirps": (35221, 0.2589),
    "bell": (27802, 1.026), "air_release": (27221, 0.236), "knock": (4800, 0.4571), "door": (35125, 1.556),
    "pump": (49478, 1.024), "talk": (13920, 0.08527), "imitation": (15360, 0.08459), "shout": (18080, 0.06443),
    "scream": (12960, 0.06338), "shriek": (34880, 0.1159), "roar": (33280, 0.04675), "song": (23200, 0.05527),
    "child": (16480, 0.09684), "hearty": (15360, 0.09383), "wail": (24640, 0.09389),
    "raised": (7360, 0.02549), "retuned": (13440, 0.08472), "fit": (88574, 0.05284),
    "chatter": (128000, 1.789), "cheer": (97227, 1.337), "chant": (128000, 1.0), "accompanied": (128000, 0.8685),
}  # fmt: skip


def assert_valid_audio(audio):
    assert np.isfinite(audio).all()
    assert audio.any()


def synthesise_speech(rng):
    return voice_styles.render_talk(rng, synthesise_syllables(rng, 1))


def measure_mean_power(audio):
    return dsp.measure_band_power(audio).mean()


@pytest.mark.parametrize("value", RELEASED_OUTPUTS)
def test_recipe_value_selects_same_sound_as_in_release(value):
    voice = synthesise_syllables(np.random.default_rng(0), 1)
    speech = voice_styles.render_talk(np.random.default_rng(0), voice)
    registries = (
        (noise_events.SYNTHESISERS, ()),
        (voice_styles.STYLES, (voice,)),
        (voice_styles.RESAMPLING_STYLES, (speech, 200)),
        (voice_groups.ARRANGEMENTS, (lambda: speech,)),
    )
    (audio,) = (registry[value](np.random.default_rng(0), *args) for registry, args in registries if value in registry)
    expected_length, expected_rms = RELEASED_OUTPUTS[value]
    assert len(audio) == expected_length
    assert dsp.compute_rms(audio) == pytest.approx(expected_rms, rel=0.01)


@settings(max_examples=15)
@given(SEEDS)
def test_synthesisers_return_valid_audio(seed):
    rng = np.random.default_rng(seed)
    for synthesise in noise_events.SYNTHESISERS.values():
        assert_valid_audio(synthesise(rng))


@settings(max_examples=15)
@given(SEEDS)
def test_styles_render_synthetic_syllables(seed):
    rng = np.random.default_rng(seed)
    for render in voice_styles.STYLES.values():
        assert_valid_audio(render(rng, synthesise_syllables(rng, 0.5)))


@settings(max_examples=4)
@given(SEEDS)
def test_styles_render_analysed_recording(seed):
    rng = np.random.default_rng(seed)
    voice = vocoder.analyse_utterance(synthesise_speech(rng))
    for render in voice_styles.STYLES.values():
        assert_valid_audio(render(rng, voice))


@settings(max_examples=4)
@given(SEEDS)
def test_arrangements_return_valid_audio(seed):
    rng = np.random.default_rng(seed)
    speech = synthesise_speech(rng)
    for arrange in voice_groups.ARRANGEMENTS.values():
        assert_valid_audio(arrange(rng, lambda: speech))


@settings(max_examples=4)
@given(SEEDS)
def test_channel_effects_return_valid_audio(seed):
    rng = np.random.default_rng(seed)
    speech = synthesise_speech(rng)
    assert_valid_audio(channel_effects.apply_noise_gate(rng, speech))
    assert_valid_audio(channel_effects.apply_gain_control(rng, speech))
    assert_valid_audio(channel_effects.apply_codec(rng, speech))
    assert_valid_audio(channel_effects.apply_overdrive(rng, speech))


@pytest.mark.parametrize("pitch_hz", [90, 220, 700, 1300])
def test_analysis_recovers_rendered_pitch(pitch_hz):
    voice = vocoder.create_utterance(np.full(60, pitch_hz), np.ones(60), np.tile(dsp.make_slope_db(-6), (60, 1)))
    audio = vocoder.render_utterance(np.random.default_rng(0), voice)
    assert vocoder.analyse_utterance(audio).mean_pitch_hz == pytest.approx(pitch_hz, rel=0.02)


@pytest.mark.parametrize("speed", [0.7, 1.0, 2.2])
def test_granular_synthesis_changes_pitch_independently_of_length(speed):
    tone = dsp.apply_filter(dsp.generate_pulses(np.full(8000, 210.0)), dsp.make_slope_db(-6))
    origin_frames, speeds = np.linspace(10, 40, 150), np.full(150, speed)
    audio = granular_synthesis.resynthesise_grains(np.random.default_rng(0), tone, origin_frames, speeds)
    assert len(audio) == 150 * dsp.HOP
    assert vocoder.analyse_utterance(audio).mean_pitch_hz == pytest.approx(210 * speed, rel=0.02)


@pytest.fixture(scope="module")
def plain_scenario():
    return simulate_scenario(1, 12, first_shout_s=None)


@pytest.fixture(scope="module", params=CONTINUOUS_SOURCES)
def scenario_with_source(request):
    return simulate_scenario(1, 12, first_shout_s=None, amid=request.param)


def test_continuous_source_leaves_labels_unchanged(plain_scenario, scenario_with_source):
    assert scenario_with_source.labels == plain_scenario.labels


def test_continuous_source_raises_band_power(plain_scenario, scenario_with_source):
    assert measure_mean_power(scenario_with_source.audio) > 1.3 * measure_mean_power(plain_scenario.audio)


def test_amid_choices_match_continuous_sources():
    assert tuple(continuous_sources.SOURCES) == CONTINUOUS_SOURCES


def test_istft_inverts_stft():
    noise = dsp.generate_noise(np.random.default_rng(0), 3200)
    np.testing.assert_allclose(dsp.compute_istft(dsp.compute_stft(noise))[:-160], noise[:-160], atol=1e-4)


def test_snr_gain_refers_to_active_frames():
    assert dsp.compute_snr_gain(np.array([4.0, 4.0, 0.001]), noise_power=0.16, snr_db=20) == pytest.approx(2)


@pytest.fixture(scope="module", params=range(4))
def ride(request):
    return simulate_ride(np.random.default_rng(request.param), 80, time_compression=2, starts_at_rest=True)


def test_ride_phases_follow_station_cycle(ride):
    order = [phase for phase, _ in groupby(PHASES[index].replace("compressor", "standby") for index in ride.phases)]
    assert set(pairwise(order)) == set(pairwise(["standby", "departure", "cruise", "arrival", "standby"]))


def test_cruise_is_louder_than_standby(ride):
    power = dsp.measure_band_power(ride.audio)
    cruise, standby = (power[ride.phases == PHASES.index(phase)] for phase in ("cruise", "standby"))
    assert np.percentile(cruise, 50) > np.percentile(standby, 5)


@pytest.fixture(scope="module")
def shout_free_scenario():
    return simulate_scenario(4, 30, first_shout_s=None)


def test_shout_label_marks_added_power(shout_free_scenario):
    scenario = simulate_scenario(4, 30, first_shout_s=10)
    (shout,) = (label for label in scenario.labels if label.is_shouting)
    span = slice(dsp.seconds_to_samples(shout.start_s), dsp.seconds_to_samples(shout.end_s))
    assert measure_mean_power(scenario.audio[span]) > 3 * measure_mean_power(shout_free_scenario.audio[span])


def test_scenario_without_first_shout_has_no_shout_label(shout_free_scenario):
    assert not [label for label in shout_free_scenario.labels if label.is_shouting]


def test_recorded_compressor_is_audible_in_ride():
    tone = np.sin(2 * np.pi * 1000 * np.arange(dsp.RATE_HZ) / dsp.RATE_HZ).astype(np.float32)
    noise = dsp.generate_noise(np.random.default_rng(0), dsp.RATE_HZ)
    differing_phases = set()
    for seed in range(12):
        first, second = (
            simulate_ride(np.random.default_rng(seed), 10, {"compressor": [clip]}, starts_at_rest=True)
            for clip in (tone, noise)
        )
        differing_phases |= set(first.phases[np.flatnonzero(first.audio != second.audio) // dsp.HOP].tolist())
    assert PHASES.index("compressor") in differing_phases


class CountingClips(list):
    """One clip of noise, with a count of its reads."""

    def __init__(self):
        super().__init__([dsp.generate_noise(np.random.default_rng(0), dsp.RATE_HZ)])
        self.read_count = 0

    def __getitem__(self, index):
        self.read_count += 1
        return super().__getitem__(index)


def test_rides_read_clips_of_every_recording_label():
    recordings = {label: CountingClips() for label in RECORDING_LABELS}
    for seed in range(12):
        simulate_ride(np.random.default_rng(seed), 20, recordings, time_compression=3)
    assert [label for label, clips in recordings.items() if not clips.read_count] == []


@pytest.mark.parametrize(
    ("source", "expected_labels"),
    [
        ("busker", {"sing"}),
        ("baby", {"baby"}),
        ("party", {"speech", "excited", "laugh"}),
        ("crowd", {"speech", "excited"}),
        ("announcements", {"announcement"}),
        ("curves", {"squeal"}),
    ],
)
def test_continuous_source_reads_clips_of_its_labels(source, expected_labels):
    recordings = {label: CountingClips() for label in continuous_sources.CORPUS_LABELS}
    continuous_sources.SOURCES[source](continuous_sources.VoiceSource(np.random.default_rng(0), recordings))
    assert {label for label, clips in recordings.items() if clips.read_count} == expected_labels
