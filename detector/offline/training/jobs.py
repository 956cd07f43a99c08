"""Training from scratch and fine-tuning, from a corpus to a verified ONNX file."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import replace
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import torch

from detector.api.process_pool import create_process_pool
from detector.errors import InputError
from detector.offline.corpus import Corpus
from detector.offline.labels import Recording
from detector.offline.simulation.ride import RECORDING_LABELS
from detector.offline.training.audio_cache import BACKGROUND_LABELS, AudioCache
from detector.offline.training.environment_objective import EnvironmentObjective
from detector.offline.training.export import export_detector, restore_detector
from detector.offline.training.fine_tuning import (
    LineDataset,
    LineEnvironmentObjective,
    substitute_missing_voices,
)
from detector.offline.training.layers import StatefulNetwork
from detector.offline.training.networks import VoiceNetwork
from detector.offline.training.onnx_graphs import DetectorGraphs
from detector.offline.training.plain_scenes import PlainSceneSampler
from detector.offline.training.recipe import (
    NEGATIVE_KINDS,
    RETIRED_STYLES,
    EnvironmentRecipe,
    Recipe,
    SeverityRecipe,
    VoiceRecipe,
)
from detector.offline.training.scene_sampler import SceneSampler
from detector.offline.training.severity_objective import SeverityObjective
from detector.offline.training.template_fitting import add_templates
from detector.offline.training.trainer import Objective, Schedule, train_network
from detector.offline.training.validation import validate_voice_network
from detector.offline.training.voice_objective import VoiceObjective, load_scenes

log = logging.getLogger(__name__)

FINE_TUNING_STEP_COUNT = 200
FINE_TUNING_LEARNING_RATE = 0.0005
# The fractions of the recipe's sounds and rides that fine-tuning synthesises.
FINE_TUNING_SOUND_SCALE = 0.015
RIDE_SCALE_PER_STEP = 0.001
VALIDATION_SCALE = 0.05


@dataclass(frozen=True)
class Job:
    corpus: Corpus
    output_path: Path
    work_directory: Path
    step_count: int | None  # overrides the recipe
    worker_count: int
    thread_count: int

    @property
    def cache_directory(self) -> Path:
        """The checkpoints and audio of this release. Their keys omit the code, so no other release may reuse them."""
        return self.work_directory / version("shout-detector")

    def prepare_run(self) -> None:
        for directory in (self.output_path.parent, self.cache_directory):
            directory.mkdir(parents=True, exist_ok=True)
        torch.set_num_threads(self.thread_count)

    @contextmanager
    def open_cache(self, corpus: Corpus, seed: int, scale: float = 1.0) -> Iterator[AudioCache]:
        """Yield a cache that fills in parallel if there are several workers."""
        with create_process_pool(self.worker_count) if self.worker_count > 1 else nullcontext() as executor:
            yield AudioCache(corpus, self.cache_directory / "bank", seed, scale, executor)

    def run_stage(
        self, name: str, network: StatefulNetwork, objective: Objective[Any], schedule: Schedule, *inputs: object
    ) -> None:
        """Train `network`. The checkpoint's name includes a hash of `inputs`, so a stale one is never resumed."""
        key = msgspec.json.encode((self.corpus.fingerprint, schedule, inputs))
        checkpoint_path = self.cache_directory / f"{name}-{hashlib.sha256(key).hexdigest()[:12]}.pt"
        train_network(network, objective, schedule, checkpoint_path, self.worker_count)


def compute_fingerprint(recordings: list[Recording]) -> object:
    """Return a JSON-serialisable value that changes with the path, size or labels of any of `recordings`."""
    return [(str(recording.path), recording.path.stat().st_size, recording.labels) for recording in recordings]


def train_detector(job: Job, recipe: Recipe, initial_model_path: Path | None = None) -> None:
    """Train the networks of `recipe` in turn. The voice network starts from `initial_model_path`, if set."""
    job.prepare_run()
    if job.step_count:
        recipe = _override_step_count(recipe, job.step_count)
    _warn_about_unused_inputs(job.corpus, recipe)
    torch.manual_seed(recipe.seed)
    graphs = DetectorGraphs(recipe)
    if initial_model_path:
        _load_voice_weights(initial_model_path, graphs.step.voice)
    training_corpus, validation_corpus = job.corpus.split_by_group(recipe.validation_fraction)
    with job.open_cache(training_corpus, recipe.seed) as cache:
        _train_networks(job, recipe, graphs, cache, _hash_file(initial_model_path) if initial_model_path else None)
    export_detector(graphs, recipe, job.output_path)
    with job.open_cache(validation_corpus, recipe.seed, VALIDATION_SCALE) as cache:
        log.info("%s", validate_voice_network(graphs.step, recipe, cache))


def _train_networks(
    job: Job, recipe: Recipe, graphs: DetectorGraphs, cache: AudioCache, initial_hash: str | None
) -> None:
    voice, environment, severity = graphs.step.voice, graphs.context.environment, graphs.context.severity
    sampler = SceneSampler(recipe, cache)
    data_inputs = (recipe.validation_fraction, sampler.cache_key)
    voice_inputs = (data_inputs, recipe.sounds, recipe.voice, recipe.pooled, initial_hash)

    def create_schedule(section: VoiceRecipe | EnvironmentRecipe | SeverityRecipe) -> Schedule:
        return Schedule(section.steps, section.learning_rate, section.weight_decay, recipe.seed)

    objective: Objective[Any] = _create_voice_objective(sampler, cache, recipe)
    job.run_stage("voice", voice, objective, create_schedule(recipe.voice), voice_inputs)
    objective = EnvironmentObjective(sampler, cache, recipe)
    environment_inputs = (data_inputs, recipe.environment, recipe.steps_per_tick)
    job.run_stage("environment", environment, objective, create_schedule(recipe.environment), environment_inputs)
    if recipe.severity and severity:
        objective = SeverityObjective(sampler, cache, voice, recipe, recipe.severity)
        trained_settings = replace(recipe.severity, shouting_weight=0.0, bias=0.0)  # these apply only at inference
        severity_inputs = (
            voice_inputs,
            trained_settings,
            recipe.steps_per_tick,
            recipe.get_bias_matrix(NEGATIVE_KINDS),
        )
        job.run_stage("severity", severity, objective, create_schedule(recipe.severity), severity_inputs)


def _create_voice_objective(sampler: SceneSampler, cache: AudioCache, recipe: Recipe) -> VoiceObjective:
    voice, pooled = recipe.voice, recipe.pooled
    scenes = load_scenes(sampler, cache, recipe.features, min(voice.scenes, voice.steps * voice.scenes_per_step))
    if not pooled:
        return VoiceObjective(recipe, scenes, ())
    plain_sampler, count = PlainSceneSampler(sampler, pooled.weights), voice.steps * pooled.scenes_per_step
    return VoiceObjective(recipe, scenes, load_scenes(plain_sampler, cache, recipe.features, min(pooled.scenes, count)))


def fine_tune_detector(job: Job, base_model_path: Path, recordings: list[Recording]) -> None:
    """Suppress the false alerts in `recordings`. If they have phases, train the environment network on those."""
    graphs, recipe = restore_detector(base_model_path)
    job.prepare_run()
    with (
        job.open_cache(job.corpus, recipe.seed, FINE_TUNING_SOUND_SCALE) as cache,
        tempfile.TemporaryDirectory(dir=job.work_directory) as directory,  # leaves no copy of the line's audio
    ):
        sampler = SceneSampler(recipe, cache, substitute_missing_voices(recipe.sounds, job.corpus))
        line = LineDataset(recordings, Path(directory))
        add_templates(graphs.step, recipe, line, sampler)
        if line.has_phases:
            schedule = Schedule(job.step_count or FINE_TUNING_STEP_COUNT, FINE_TUNING_LEARNING_RATE, 0.0, recipe.seed)
            ride_cache = replace(cache, scale=min(schedule.step_count * RIDE_SCALE_PER_STEP, 1))
            objective = LineEnvironmentObjective(line, sampler, ride_cache, recipe)
            inputs = (_hash_file(base_model_path), compute_fingerprint(recordings))
            job.run_stage("environment", graphs.context.environment, objective, schedule, inputs)
    export_detector(graphs, replace(recipe, version=f"{recipe.version}+{job.output_path.stem}"), job.output_path)


def _warn_about_unused_inputs(corpus: Corpus, recipe: Recipe) -> None:
    if retired := [name for name, pool in recipe.sounds.items() if pool.style in RETIRED_STYLES]:
        log.warning("the pools %s are skipped, because their style is retired; remove them from sounds", retired)
    used = {"rir", *BACKGROUND_LABELS, *RECORDING_LABELS}.union(*(pool.labels for pool in recipe.sounds.values()))
    if unused := sorted({clip.label for clip in corpus.clips} - used):
        log.warning("clips labelled %s are not used; correct the label, or add a pool for it to sounds", unused[:20])


def _override_step_count(recipe: Recipe, steps: int) -> Recipe:
    severity = recipe.severity
    return replace(
        recipe,
        voice=replace(recipe.voice, steps=steps),
        environment=replace(recipe.environment, steps=steps),
        severity=severity and replace(severity, steps=steps, episodes=min(severity.episodes, max(2 * steps, 2))),
    )


def _load_voice_weights(path: Path, voice: VoiceNetwork) -> None:
    """Load the weights that the model at `path` has. A pooled head that it lacks keeps its initial weights."""
    try:
        voice.load_state_dict(restore_detector(path)[0].step.voice.state_dict(), strict=False)
    except RuntimeError:
        raise InputError(f"{path}: its voice network's layer sizes differ from the recipe's; use its recipe") from None


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
