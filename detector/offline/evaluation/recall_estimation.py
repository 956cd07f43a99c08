"""Estimates the recall of a rule without labels, by mixing known vocalisations into a line's own audio."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr
from numpy.random import Generator
from tqdm import tqdm

from detector.audio.files import AudioFile, select_loudest_channel
from detector.core.level import DIGITAL_SILENCE_THRESHOLD_DBFS
from detector.core.shout_tracker import ShoutRule
from detector.core.types import FloatArray, Sound
from detector.errors import InputError
from detector.model import Model
from detector.offline.corpus import Corpus
from detector.offline.evaluation.event_metrics import MATCH_TOLERANCE_S
from detector.offline.evaluation.score_traces import LabelledTrace, ScoreTrace, trace_samples
from detector.offline.simulation import dsp, noise_events
from detector.offline.simulation.mixing import apply_reverb, mix_at_snr, synthesise_vocalisation

SINGLE_VOCALISATION_COUNT = 96
QUARREL_COUNT = 16
VOCALISATIONS_PER_QUARREL = 6
VOCALISATION_INTERVAL_S = 2.0
MAX_VOCALISATION_DURATION_S = 1.5
WARM_UP_S = 6.0  # background before the first vocalisation, for the network's state to adapt
EXCERPT_DURATION_S = WARM_UP_S + (VOCALISATIONS_PER_QUARREL + 1) * VOCALISATION_INTERVAL_S
MIN_EXCERPT_DURATION_S = 2.0
MIN_USABLE_FRACTION = 0.98
REAL_SNRS_DB = (5, 10, 15, 20)
SYNTHETIC_SNRS_DB = (0, 5, 10, 15)  # lower, because the model was trained on the same synthesiser
VOCALISATION_CLASSES: tuple[Sound, ...] = ("scream", "shout")

ClipsByClass = dict[Sound, Sequence[FloatArray]]


@dataclass(frozen=True)
class RecallEstimate:
    vocalisation_count: int
    detected_count: int
    delay_median_s: float | None
    quarrel_count: int
    alarm_count: int


class _Excerpt(NamedTuple):
    path: Path
    block_index: int  # in units of EXCERPT_DURATION_S


class _Mixture(NamedTuple):
    trace: ScoreTrace
    end_s: float  # of the last vocalisation; the first starts at WARM_UP_S
    is_quarrel: bool


class RecallEstimator:
    """Scores deterministic mixtures of `traces` with `real_clips`, or with synthetic voices if there are none."""

    def __init__(self, traces: Sequence[LabelledTrace], model: Model, real_clips: ClipsByClass) -> None:
        self._real_clips = real_clips
        self.is_synthetic = not real_clips
        self.snrs_db = SYNTHETIC_SNRS_DB if self.is_synthetic else REAL_SNRS_DB
        excerpts = _find_background_excerpts(traces)
        levels_dbfs = np.concatenate([trace.level_dbfs for trace, _ in traces])
        self._median_power = 10 ** (float(np.median(levels_dbfs[levels_dbfs > DIGITAL_SILENCE_THRESHOLD_DBFS])) / 10)
        count = SINGLE_VOCALISATION_COUNT + QUARREL_COUNT
        backgrounds = _read_excerpts([excerpts[index * len(excerpts) // count] for index in range(count)])
        progress = tqdm(backgrounds, "mixing in shouts", count, leave=False, disable=None, delay=0.3)
        self._mixtures = [self._create_mixture(index, background, model) for index, background in enumerate(progress)]

    def estimate_recall(self, rule: ShoutRule) -> RecallEstimate:
        delays_s = []
        alarm_count = 0
        for trace, end_s, is_quarrel in self._mixtures:
            # An event that the background started counts too, if it is still open at the first vocalisation.
            deadline_s = end_s + MATCH_TOLERANCE_S
            events = [
                event for event in trace.detect_shouts(rule) if event.end_s > WARM_UP_S and event.alert_s <= deadline_s
            ]
            if is_quarrel:
                alarm_count += any(event.severity == "alarm" for event in events)
            elif events:
                delays_s.append(max(events[0].alert_s - WARM_UP_S, 0))
        median_delay_s = float(np.median(delays_s)) if delays_s else None
        return RecallEstimate(SINGLE_VOCALISATION_COUNT, len(delays_s), median_delay_s, QUARREL_COUNT, alarm_count)

    def _create_mixture(self, index: int, background: FloatArray, model: Model) -> _Mixture:
        rng = np.random.default_rng(index)
        is_quarrel = index % ((SINGLE_VOCALISATION_COUNT + QUARREL_COUNT) // QUARREL_COUNT) == 0
        count = VOCALISATIONS_PER_QUARREL if is_quarrel else 1
        snr_db = self.snrs_db[index // len(VOCALISATION_CLASSES) % len(self.snrs_db)]
        sample_count = dsp.seconds_to_samples(WARM_UP_S + (count + 1) * VOCALISATION_INTERVAL_S)
        audio = dsp.crop_or_loop(rng, background, sample_count)
        impulse_response = noise_events.synthesise_impulse_response(rng)
        end_s = WARM_UP_S
        for clip_index, sound_class in enumerate(islice(cycle(VOCALISATION_CLASSES), index, index + count)):
            clip = self._sample_clip(rng, sound_class)
            start_s = WARM_UP_S + clip_index * VOCALISATION_INTERVAL_S
            mix_at_snr(audio, apply_reverb(clip, impulse_response), start_s, snr_db, self._median_power)
            end_s = start_s + len(clip) / dsp.RATE_HZ
        return _Mixture(trace_samples(audio, dsp.RATE_HZ, model), end_s, is_quarrel)

    def _sample_clip(self, rng: Generator, sound_class: Sound) -> FloatArray:
        if self.is_synthetic:
            return synthesise_vocalisation(rng, sound_class)
        clips = self._real_clips.get(sound_class) or next(iter(self._real_clips.values()))
        return dsp.crop_random(rng, dsp.choose_random(rng, clips), MAX_VOCALISATION_DURATION_S)


def load_vocalisations(corpus: Corpus) -> ClipsByClass:
    clips = {name: corpus.get_recordings(name) for name in VOCALISATION_CLASSES if corpus.select_clips([name])}
    if not clips:
        raise InputError(
            f"{corpus.directory}: its clips.csv labels no clip scream or shout; add some, or drop --corpus"
        )
    return clips


def _find_background_excerpts(traces: Sequence[LabelledTrace]) -> list[_Excerpt]:
    """Return the excerpts of `traces` that contain neither a labelled shout nor digital silence."""
    excerpts = []
    for trace, labels in traces:
        is_usable = trace.level_dbfs > DIGITAL_SILENCE_THRESHOLD_DBFS
        for label in labels:
            if label.is_shouting:
                is_usable[label.get_step_slice(trace.step_s)] = False
        step_count = round(EXCERPT_DURATION_S / trace.step_s)
        for index in range(math.ceil((trace.duration_s - MIN_EXCERPT_DURATION_S) / EXCERPT_DURATION_S)):
            if is_usable[index * step_count : (index + 1) * step_count].mean() > MIN_USABLE_FRACTION:
                excerpts.append(_Excerpt(trace.path, index))
    if not excerpts:
        raise InputError(
            f"the recordings hold no {EXCERPT_DURATION_S:g} s without shouts or silence; add ordinary rides"
        )
    return excerpts


def _read_excerpts(excerpts: Sequence[_Excerpt]) -> Iterator[FloatArray]:
    """Yield the audio of `excerpts` without normalisation, since a level floor depends on the recorder's gain."""
    indices_by_path = defaultdict(list)
    for path, index in excerpts:
        indices_by_path[path].append(index)
    for path, indices in indices_by_path.items():
        with AudioFile(path) as file:
            for index, block in enumerate(islice(file.read_blocks(EXCERPT_DURATION_S), max(indices) + 1)):
                if use_count := indices.count(index):
                    yield from [soxr.resample(select_loudest_channel(block), file.rate_hz, dsp.RATE_HZ)] * use_count
