"""The shipped model's scores for real screams are stable across gain, bandwidth and position in a stream."""

import numpy as np
import pytest
import soxr

from detector.core.features import MfccFramer
from detector.core.pipeline import Pipeline
from detector.offline.simulation import dsp
from tests.support import audio

SCENE_DURATION_S = 12
SCREAM_START_S = 10


@pytest.fixture(scope="module")
def scenes():
    """Twenty copies of one real ride, each with another real scream from SCREAM_START_S."""
    ride = audio.load_real_clips("ride", "webrides")[0][: SCENE_DURATION_S * 16_000] * 0.03
    screams = audio.load_real_clips("scream", "webscreams")[:20]
    return [audio.mix_at_times(ride, scream[:32_000], SCREAM_START_S) for scream in screams]


def compute_peak_score(scene):
    """Return the highest score in the last two seconds of `scene`."""
    return audio.compute_shout_scores(scene)[-50:].max()


@pytest.fixture(scope="module")
def baseline_peaks(scenes):
    peaks = np.array([compute_peak_score(scene) for scene in scenes])
    assert np.median(peaks) > audio.load_shipped_model().description.rule.threshold
    return peaks


def apply_telephone_band(scene):
    narrowband = soxr.resample(dsp.apply_filter(scene, dsp.make_bandpass_db(300, 3400, 6)), 16_000, 8000)
    return soxr.resample(narrowband, 8000, 16_000)


# By name: a function that transforms a scene, and the tolerance for the mean change of the peak score.
TRANSFORMS = {
    "20 dB louder": (lambda scene: scene * 10, 0.001),
    "20 dB quieter, in 16 bits": (lambda scene: np.round(scene / 10 * 2**15) / 2**15, 0.05),
    "clipped by 12 dB": (lambda scene: np.clip(dsp.normalise_peak(scene) * 4, -1, 1), 0.1),
    "telephone band": (apply_telephone_band, 0.1),
    "half a second after start-up": (lambda scene: scene[-40_000:], 0.1),
    "after digital silence": (lambda scene: np.pad(scene[-48_000:], (160_000, 0)), 0.1),
}


@pytest.mark.parametrize("transform_name", TRANSFORMS)
def test_peak_scores_are_stable_under_transform(scenes, baseline_peaks, transform_name):
    transform_scene, tolerance = TRANSFORMS[transform_name]
    peaks = [compute_peak_score(transform_scene(scene)) for scene in scenes]
    assert np.abs(peaks - baseline_peaks).mean() < tolerance


def test_peak_scores_are_stable_after_minute_of_shouting(scenes, baseline_peaks):
    screams = [scene[-32_000:] for scene in scenes]
    scores = audio.compute_shout_scores(np.concatenate([scenes[0][:160_000], *screams[-10:], *screams, *screams]))
    assert (baseline_peaks - scores[-20 * 50 :].reshape(20, 50)[:, 5:].max(axis=1)).mean() < 0.15


def test_scores_are_stable_after_eight_hours(scenes):
    rides = np.concatenate([dsp.normalise_band_power(ride) / 300 for ride in audio.load_real_clips("ride", "webrides")])
    model = audio.load_shipped_model()
    stream, scores = model.create_stream(), []
    mfcc = MfccFramer(stream.features).push(rides)
    blocks = np.split(mfcc[: len(mfcc) // 2000 * 2000], len(mfcc) // 2000)  # of 20 s
    for index in range(8 * 3600 // 20):
        stream.compute_scores(blocks[index % len(blocks)][None])
    pipeline = Pipeline(stream, model.description.rule, on_scores=lambda steps: scores.append(steps.voice[:, 0]))
    pipeline.push(np.concatenate(scenes)[:, None])
    expected_scores = audio.compute_shout_scores(np.concatenate(scenes))
    assert np.abs(np.concatenate(scores) - expected_scores)[SCREAM_START_S * 25 :].max() < 0.05
