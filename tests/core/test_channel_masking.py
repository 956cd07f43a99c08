"""A microphone whose extra channels carry its own playback, or crosstalk."""

import numpy as np
import pytest

from detector.offline.simulation.formant_synthesis import synthesise_syllables
from detector.offline.simulation.voice_styles import render_talk
from tests.support import audio

SCREAM_STEPS = slice(5 * 25 + 5, 6 * 25)


@pytest.fixture(scope="module")
def capsule():
    return audio.mix_at_times(audio.make_ride(7), audio.make_scream(), 5, snr_db=10)


def score_channels(channels):
    batches = []
    audio.create_pipeline(batches.append).push(np.column_stack(channels).astype(np.float32))
    return batches


def compute_scores(channels):
    return np.concatenate([steps.voice[:, 0] for steps in score_channels(channels)])


def compute_levels_dbfs(channels):
    return np.concatenate([steps.level_dbfs for steps in score_channels(channels)])


@pytest.fixture(scope="module")
def speech(capsule):
    rng = np.random.default_rng(0)
    samples = np.resize(render_talk(rng, synthesise_syllables(rng, 3)), len(capsule))
    return samples / samples.std()


@pytest.mark.parametrize(("playback_start_s", "playback_rms"), [(0, 0.04), (4.9, 0.02), (4.9, 0.2)])
@pytest.mark.parametrize("layout", ["pm", "mmpp", "mmmmmp"])  # microphone and playback channels
def test_playback_channel_does_not_lower_scream_score(capsule, speech, layout, playback_rms, playback_start_s):
    playback = speech * playback_rms * (np.arange(len(speech)) > playback_start_s * 16_000)
    channels = [playback if role == "p" else np.roll(capsule, index) for index, role in enumerate(layout)]
    expected_score = compute_scores([capsule])[SCREAM_STEPS].mean()
    assert compute_scores(channels)[SCREAM_STEPS].mean() > expected_score - 0.05


@pytest.mark.parametrize("layout", ["mc", "cm", "cmp", "mcp"])  # microphone, crosstalk and playback channels
def test_crosstalk_channel_does_not_lower_scream_level(capsule, speech, layout):
    channels_by_role = {"m": capsule, "c": capsule * 0.05, "p": speech * 0.2}
    levels_dbfs = compute_levels_dbfs([channels_by_role[role] for role in layout])
    assert (levels_dbfs - compute_levels_dbfs([capsule]))[SCREAM_STEPS].min() > -1
