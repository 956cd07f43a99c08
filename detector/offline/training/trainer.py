"""The seeded, resumable training loop that every network uses."""

import io
import logging
import multiprocessing
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from detector.atomic_file import write_atomically
from detector.offline.training.layers import StatefulNetwork, TensorDict
from detector.offline.training.optimiser import create_optimisers

log = logging.getLogger(__name__)

STEPS_PER_ROUND = 250  # each round ends with a checkpoint
WARM_UP_FRACTION = 0.02


class Objective[Network: StatefulNetwork](ABC):
    """The batches and the loss of one network.

    It is pickled for each worker process in each round. It must therefore hold no closure, and keep bulk data in a
    RaggedArrayFile or a tensor, which workers share.
    """

    @abstractmethod
    def sample_batch(self, rng: Generator) -> TensorDict: ...

    @abstractmethod
    def compute_loss(self, network: Network, batch: TensorDict, carry: TensorDict) -> tuple[Tensor, TensorDict]:
        """Return the loss on `batch`, and the `carry` for the next batch. The first `carry` is empty."""


def create_carried_state(network: StatefulNetwork, batch_size: int, carry: TensorDict, keep_rate: float) -> TensorDict:
    """Return an initial state in which each row keeps the LSTM state in `carry` with probability `keep_rate`."""
    state = network.create_state(batch_size)
    state["memory"] = carry.get("memory", state["memory"]) * (torch.rand(batch_size, 1, 1) < keep_rate)
    return state


@dataclass(frozen=True)
class Schedule:
    step_count: int
    learning_rate: float
    weight_decay: float
    seed: int
    uses_muon: bool = True

    def get_learning_rate(self, step: int) -> float:
        """Return the rate at `step`: linear warm-up, a plateau, and linear decay over the last 70 %."""
        progress = (step + 0.5) / self.step_count
        return self.learning_rate * min(progress / WARM_UP_FRACTION, 1, (1 - progress) / 0.7 + 0.02)


class _BatchDataset(Dataset[TensorDict]):
    """A batch depends only on the seed and the step, and not on the process that samples it."""

    def __init__(self, objective: Objective[Any], seed: int) -> None:
        self.objective, self.seed = objective, seed

    def __getitem__(self, step: int) -> TensorDict:
        return self.objective.sample_batch(np.random.default_rng([self.seed, step]))


def _initialise_worker(worker_id: int) -> None:
    torch.set_flush_denormal(True)  # as in `train_network`, so that the arithmetic is identical


def _create_loader(objective: Objective[Any], seed: int, steps: range, worker_count: int) -> DataLoader[TensorDict]:
    multiprocessing.set_forkserver_preload([__name__])  # or every round's workers import torch again
    dataset = _BatchDataset(objective, seed)
    return DataLoader(dataset, None, sampler=steps, num_workers=worker_count, worker_init_fn=_initialise_worker)


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def train_network(
    network: StatefulNetwork, objective: Objective[Any], schedule: Schedule, checkpoint_path: Path, worker_count: int
) -> None:
    """Train `network` in place, resuming from `checkpoint_path` if it exists. It ends with the EMA of its weights."""
    device, name, step_count = select_device(), type(network).__name__, schedule.step_count
    network.to(device)
    optimisers = create_optimisers(network, schedule.learning_rate, schedule.weight_decay, use_muon=schedule.uses_muon)
    ema = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(1 - min(20 / step_count, 1)), use_buffers=True)
    components: list[torch.nn.Module | torch.optim.Optimizer] = [network, ema, *optimisers]
    start_step, carry = 0, TensorDict()
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path, map_location=device)
        start_step, carry = checkpoint["step"], checkpoint["carry"]
        for component, state in zip(components, checkpoint["states"], strict=True):
            component.load_state_dict(state)
        log.info("%s: resuming from step %d of %d", checkpoint_path, start_step, step_count)

    network.train()
    torch.set_flush_denormal(True)  # gradients vanish along a long sequence, and denormals are slow
    torch.backends.cudnn.benchmark = True  # every batch has the same shape
    with tqdm(desc=name, total=step_count, initial=start_step, disable=None) as progress:
        for round_start in range(start_step, step_count, STEPS_PER_ROUND):
            steps, losses = range(round_start, min(round_start + STEPS_PER_ROUND, step_count)), []
            for step, batch in zip(steps, _create_loader(objective, schedule.seed, steps, worker_count), strict=True):
                torch.manual_seed(schedule.seed + step)
                with device:  # the default device for tensors that the objective creates
                    device_batch = {key: tensor.to(device) for key, tensor in batch.items()}
                    loss, carry = objective.compute_loss(network, device_batch, carry)
                _update_weights(network, optimisers, loss, schedule.get_learning_rate(step))
                ema.update_parameters(network)
                losses.append(loss.item())
                progress.update()
            buffer, states = io.BytesIO(), [component.state_dict() for component in components]
            torch.save({"step": steps.stop, "carry": carry, "states": states}, buffer)
            write_atomically(checkpoint_path, buffer.getvalue())
            progress.set_postfix(loss=np.mean(losses))
            if progress.disable:
                log.info("%s: step %d of %d: loss %.4f", name, steps.stop, step_count, np.mean(losses))
    network.load_state_dict(ema.module.state_dict())
    network.cpu().eval()
    torch.set_flush_denormal(False)


def _update_weights(
    network: StatefulNetwork, optimisers: list[torch.optim.Optimizer], loss: Tensor, learning_rate: float
) -> None:
    network.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(network.parameters(), 2.0, error_if_nonfinite=True)
    for optimiser in optimisers:
        optimiser.param_groups[0]["lr"] = learning_rate
        optimiser.step()
