"""Synthetic and real test audio, and helpers that run it through the pipeline."""

from functools import cache

import numpy as np

from detector.core.pipeline import Pipeline
from detector.core.shout_tracker import Shout
from detector.model import Model
from detector.offline.corpus import Corpus
from detector.offline.simulation import dsp, voice_styles
from detector.offline.simulation.dsp import RATE_HZ
from detector.offline.simulation.formant_synthesis import synthesise_syllables
from detector.offline.simulation.mixing import mix_at_snr
from detector.offline.simulation.ride import simulate_ride
from tests.support.machine import require_corpus

load_shipped_model = cache(Model)


@cache
def _simulate_normalised_ride(duration_s, seed):
    return dsp.normalise_band_power(simulate_ride(np.random.default_rng(seed), duration_s).audio)


def make_ride(duration_s, seed=1):
    """Return a new array, which the caller may modify."""
    return _simulate_normalised_ride(duration_s, seed) * dsp.db_to_gain(-40)


def make_scream(seed=4):
    rng = np.random.default_rng(seed)
    scream = voice_styles.render_scream(rng, synthesise_syllables(rng, 1, open_vowels=True))
    return dsp.apply_fade(scream[:RATE_HZ], 0.01, 0.1)


def mix_at_times(background, sound, *start_times_s, snr_db=15):
    """Return a copy of `background` with `sound` added at each of `start_times_s`."""
    mixture = background.copy()
    for start_s in start_times_s:
        mix_at_snr(mixture, sound, start_s, snr_db)
    return mixture


def load_real_clips(label, source):
    """Load the development corpus's clips with `label` from `source`. The model was not trained on them."""
    corpus = Corpus.open(require_corpus("dev"))
    return [corpus.load_audio(clip) for clip in corpus.select_clips([label], [source])]


def create_pipeline(on_scores=lambda _: None):
    model = load_shipped_model()
    return Pipeline(model.create_stream(), model.description.rule, on_scores=on_scores)


def detect_events(*blocks, on_scores=lambda _: None):
    pipeline = create_pipeline(on_scores)
    return [event for block in blocks for event in pipeline.push(block[:, None])] + pipeline.interrupt()


def detect_alert_times_s(samples):
    shouts = [event for event in detect_events(samples) if isinstance(event, Shout)]
    return [shout.at_sample / RATE_HZ for shout in shouts if shout.state == "start"]


def compute_shout_scores(samples):
    scores = []
    detect_events(samples, on_scores=lambda steps: scores.append(steps.voice[:, 0]))
    return np.concatenate(scores)
