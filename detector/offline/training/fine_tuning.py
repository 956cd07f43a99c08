"""The data for fine-tuning: a metro line's recordings, and the sounds that replace a missing corpus."""

from collections.abc import Iterator, Mapping
from copy import replace
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from tqdm import tqdm

from detector.audio.files import read_mono_chunks
from detector.core.types import PHASES, FloatArray
from detector.offline.corpus import Corpus
from detector.offline.labels import Label, Recording, get_step_classes
from detector.offline.simulation import dsp
from detector.offline.simulation.dsp import FRAMES_PER_S, HOP, RATE_HZ
from detector.offline.simulation.voice_styles import STYLES
from detector.offline.tasks import IGNORE_INDEX
from detector.offline.training.audio_cache import AudioCache
from detector.offline.training.environment_objective import (
    AT_REST,
    RIDE_DURATION_S,
    EnvironmentObjective,
    compute_ride_rows,
)
from detector.offline.training.ragged_array import RaggedArrayFile
from detector.offline.training.recipe import Pool, Recipe, Style
from detector.offline.training.scene_sampler import SceneSampler
from detector.offline.training.sound_generators import RECORDING_ONLY_STYLES

LINE_RIDE_PROBABILITY = 0.5
DEFAULT_STYLES: dict[str, Style] = {"scream": "scream", "shout": "shout", "speech": "talk"}


def substitute_missing_voices(sounds: Mapping[str, Pool], corpus: Corpus) -> dict[str, Pool]:
    """Return `sounds` with formant syllables substituted for each pool of voices that `corpus` has no clips for."""

    def substitute_pool(pool: Pool) -> Pool:
        if not pool.labels or corpus.select_clips(pool.labels, pool.sources):
            return pool
        can_keep_style = pool.style in STYLES and pool.style not in RECORDING_ONLY_STYLES
        style = pool.style if can_keep_style else DEFAULT_STYLES.get(pool.kind)
        return replace(pool, labels=(), sources=(), synthesiser="syllables", style=style) if style else pool

    return {name: substitute_pool(pool) for name, pool in sounds.items()}


class LineDataset:
    """A line's recordings as memory-mapped chunks in `directory`. Label times are relative to their chunk."""

    def __init__(self, recordings: list[Recording], directory: Path) -> None:
        self.labels: list[list[Label]] = []
        RaggedArrayFile.write(directory / "line.f16", self._read_chunks(recordings))
        self.chunks = RaggedArrayFile(directory / "line.f16")
        self.has_phases = any(label.name in PHASES for labels in self.labels for label in labels)

    def _read_chunks(self, recordings: list[Recording]) -> Iterator[FloatArray]:
        for recording in tqdm(recordings, "reading", disable=None, leave=False):
            for index, chunk in enumerate(read_mono_chunks(recording.path, RATE_HZ, RIDE_DURATION_S)):
                self.labels.append(_crop_labels(recording.labels, index * RIDE_DURATION_S, len(chunk) / RATE_HZ))
                yield dsp.normalise_peak(chunk - chunk.mean())


def _crop_labels(labels: list[Label], start_s: float, duration_s: float) -> list[Label]:
    return [part for label in labels if (part := label.crop_to_segment(start_s, duration_s)).end_s > part.start_s]


class LineEnvironmentObjective(EnvironmentObjective):
    """Samples rides from `line` as well as simulated ones. `line` must have phase labels."""

    def __init__(self, line: LineDataset, sampler: SceneSampler, cache: AudioCache, recipe: Recipe) -> None:
        super().__init__(sampler, cache, recipe)
        rides, length = [], dsp.seconds_to_samples(RIDE_DURATION_S)
        for chunk, labels in zip(line.chunks, line.labels, strict=True):
            if any(label.name in PHASES for label in labels):
                audio = np.pad(chunk[:length].astype(np.float32), (0, max(length - len(chunk), 0)), "wrap")
                phases = get_step_classes(labels, PHASES, length // HOP, 1 / FRAMES_PER_S, IGNORE_INDEX)
                for label in labels:
                    if label.may_be_compressor:
                        phases[label.get_step_slice(1 / FRAMES_PER_S)] = AT_REST
                rides.append(compute_ride_rows(audio, phases, recipe.features))
        self._line_rides = torch.from_numpy(np.stack(rides))  # workers share a tensor, but would copy an array

    def sample_ride(self, rng: Generator) -> FloatArray:
        if rng.random() < LINE_RIDE_PROBABILITY:
            return self._line_rides[int(rng.integers(len(self._line_rides)))].numpy()
        return super().sample_ride(rng)
