"""Simulates a labelled recording: a ride, passengers' speech, and occasional screams and quarrels."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from detector.core.types import PHASES, FloatArray
from detector.offline.corpus import Corpus
from detector.offline.labels import Label
from detector.offline.simulation import continuous_sources, dsp, noise_events, voice_styles
from detector.offline.simulation.dsp import FRAMES_PER_S, RATE_HZ
from detector.offline.simulation.formant_synthesis import synthesise_syllables
from detector.offline.simulation.ride import RECORDING_LABELS, simulate_ride

CRUISE_DBFS = -40.0
# Relative to the noise at cruising speed.
LEVELS_DB = {"speech": (-10.0, 5.0), "shout": (8.0, 20.0), "scream": (8.0, 20.0)}
CLASS_BY_LABEL = {"scream": "scream", "shout": "shout", "speech": "speech", "announcement": "speech"}
MAX_VOICE_DURATION_S = 4
CONTINUOUS_LEVEL_DB = (2.0, 10.0)
CONTINUOUS_START_S = 3.0
MAX_CONTINUOUS_PAUSE_S = 0.8
SHOUT_INTERVALS_S = ((30, 40), (70, 110))  # after a single scream, and after a quarrel


@dataclass(frozen=True)
class Scenario:
    audio: FloatArray
    labels: list[Label]


def simulate_scenario(
    seed: int,
    duration_s: float,
    corpus: Corpus | None = None,
    *,
    first_shout_s: float | None = 20.0,
    starts_with_quarrel: bool = False,
    max_pause_s: float = 5.0,
    time_compression: float = 1.0,
    levels_db: Mapping[str, tuple[float, float]] = LEVELS_DB,
    amid: str | None = None,
) -> Scenario:
    """Simulate `duration_s` of audio, without shouts if `first_shout_s` is None. `amid` names a continuous source.

    The clips of `corpus` replace synthetic voices and train sounds. Clips of any other label in `levels_db` are
    interleaved with the speech.
    """
    # Separate generators, so that a seed gives the same ride with and without shouts.
    ride_rng, voice_rng, source_rng = np.random.default_rng(seed).spawn(3)
    recordings = {}
    if corpus is not None:
        used_labels = (*RECORDING_LABELS, *levels_db, *continuous_sources.CORPUS_LABELS)
        recordings = {label: corpus.get_recordings(label) for label in used_labels if corpus.select_clips([label])}
    ride = simulate_ride(ride_rng, duration_s, recordings, time_compression=time_compression, starts_at_rest=True)
    audio = ride.audio
    labels = _build_phase_labels(ride.phases, duration_s)
    impulse_response = noise_events.synthesise_impulse_response(ride_rng)
    if amid:
        _add_continuous_source(audio, amid, continuous_sources.VoiceSource(source_rng, recordings), impulse_response)

    other_labels = [label for label in levels_db if label in recordings and label not in LEVELS_DB]
    negative_labels = ["speech"] * max(len(other_labels), 1) + other_labels
    start_s = 0.0
    next_shout_s, is_quarrel = np.inf if first_shout_s is None else first_shout_s, starts_with_quarrel
    queue: list[tuple[str, float]] = []  # (label, preceding pause)
    while True:
        if not queue and start_s + max_pause_s + MAX_VOICE_DURATION_S < next_shout_s:
            queue = [(dsp.choose_random(voice_rng, negative_labels), voice_rng.uniform(0.3, max_pause_s))]
        elif not queue:  # single screams alternate with quarrels
            queue = [("scream", max(next_shout_s - start_s, 0.0)), *(_sample_quarrel(voice_rng) if is_quarrel else [])]
            next_shout_s += voice_rng.uniform(*SHOUT_INTERVALS_S[is_quarrel]) / time_compression
            is_quarrel = not is_quarrel
        label, pause_s = queue.pop(0)
        start_s += pause_s
        if label in recordings:
            dry = dsp.crop_random(voice_rng, dsp.choose_random(voice_rng, recordings[label]), MAX_VOICE_DURATION_S)
        else:
            voice = synthesise_syllables(voice_rng, voice_rng.uniform(1.5, 3), open_vowels=label != "speech")
            dry = voice_styles.STYLES["talk" if label == "speech" else label](voice_rng, voice)
        end_s = start_s + len(dry) / RATE_HZ
        if end_s > duration_s:
            break
        wet = _reverberate_at_level(voice_rng, dry, impulse_response, levels_db[label])
        dsp.add_at(audio, wet, dsp.seconds_to_samples(start_s))
        labels.append(Label(start_s, end_s, CLASS_BY_LABEL.get(label, "background")))
        start_s = end_s
    return Scenario(np.clip(audio * dsp.db_to_gain(CRUISE_DBFS), -1, 1), sorted(labels))


def _reverberate_at_level(
    rng: Generator, dry: FloatArray, impulse_response: FloatArray, level_db: tuple[float, float]
) -> FloatArray:
    wet = dsp.apply_filter(dry, dsp.sample_eq_db(rng, 1), impulse_response)
    return wet * dsp.compute_snr_gain(dsp.measure_band_power(wet), 1.0, rng.uniform(*level_db))  # a ride has unit power


def _add_continuous_source(
    audio: FloatArray, source: str, voices: continuous_sources.VoiceSource, impulse_response: FloatArray
) -> None:
    start = dsp.seconds_to_samples(CONTINUOUS_START_S)
    while start < len(audio):
        dry = continuous_sources.SOURCES[source](voices)
        dsp.add_at(audio, _reverberate_at_level(voices.rng, dry, impulse_response, CONTINUOUS_LEVEL_DB), start)
        start += len(dry) + dsp.seconds_to_samples(voices.rng.uniform(0, MAX_CONTINUOUS_PAUSE_S))


def _sample_quarrel(rng: Generator) -> list[tuple[str, float]]:
    return [("shout", rng.uniform(0.2, 0.9)) for _ in range(rng.integers(3, 7))]


def _build_phase_labels(phases: np.ndarray, duration_s: float) -> list[Label]:
    starts = np.flatnonzero(np.diff(phases, prepend=-1))
    ends_s = [*(starts[1:] / FRAMES_PER_S), duration_s]
    return [Label(start / FRAMES_PER_S, end, PHASES[phases[start]]) for start, end in zip(starts, ends_s, strict=True)]
