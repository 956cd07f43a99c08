"""Trains one of the thesis's systems on labelled recordings, and exports a verified ONNX file."""

from copy import replace

import numpy as np
import torch

from detector.model import ModelDescription
from detector.offline.labels import Recording
from detector.offline.thesis.frame_objective import FrameObjective
from detector.offline.thesis.networks import SystemNetwork, WindowedTrunk
from detector.offline.thesis.rbm import pretrain_layers
from detector.offline.thesis.recipe import SystemRecipe
from detector.offline.training.export import export_system
from detector.offline.training.jobs import Job, compute_fingerprint
from detector.offline.training.trainer import Schedule

WEIGHT_DECAY = 0.05


def train_system(job: Job, recipe: SystemRecipe, recordings: list[Recording]) -> None:
    job.prepare_run()
    if job.step_count:
        recipe = replace(recipe, steps=job.step_count, pretraining_steps=job.step_count)
    torch.manual_seed(recipe.seed)
    network = SystemNetwork(recipe)
    objective, trunk = FrameObjective(network, recipe, recordings), network.trunk
    if recipe.network == "dbn" and isinstance(trunk, WindowedTrunk):
        rng = np.random.default_rng(recipe.seed)
        layers = (layer for layer in trunk.layers if isinstance(layer, torch.nn.Linear))
        pretrain_layers(
            layers,
            lambda: trunk.extract_windows(objective.sample_batch(rng)["features"])[:, 0],
            recipe.pretraining_steps,
        )
    # Muon's large updates would erase the pre-training.
    schedule = Schedule(recipe.steps, recipe.learning_rate, WEIGHT_DECAY, recipe.seed, uses_muon=False)
    job.run_stage("system", network, objective, schedule, recipe, compute_fingerprint(recordings))
    parameter_count = sum(weight.numel() for weight in network.parameters())
    description = ModelDescription(
        recipe.version,
        recipe.features.settings,
        frames_per_step=1,
        rule=recipe.rule,
        task=recipe.task,
        context_frames=recipe.window_frames,
        data_to_parameters=round(objective.features.numel() / parameter_count, 1),
    )
    export_system(network, description, job.output_path)
