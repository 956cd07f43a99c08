"""Restricted Boltzmann machines, stacked into a deep belief network by one-step contrastive divergence."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from tqdm import trange

GAUSSIAN_LEARNING_RATE = 0.005  # unbounded visible units diverge at the other rate
BERNOULLI_LEARNING_RATE = 0.08
MOMENTUM = 0.5


class Rbm:
    """Trains a dense layer in place. Gaussian visible units have unit variance; hidden units are Bernoulli."""

    def __init__(self, layer: nn.Linear, *, is_gaussian: bool) -> None:
        self.layer, self.is_gaussian = layer, is_gaussian
        self.visible_bias = torch.zeros(layer.in_features)
        self._velocities = [torch.zeros_like(parameter) for parameter in self.parameters]

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        return self.layer.weight, self.layer.bias, self.visible_bias

    def compute_hidden(self, visible: Tensor) -> Tensor:
        return torch.sigmoid(self.layer(visible))

    def compute_visible(self, hidden: Tensor) -> Tensor:
        mean = hidden @ self.layer.weight + self.visible_bias
        return mean if self.is_gaussian else mean.sigmoid()

    def compute_gradients(
        self, data: Tensor, sample: Callable[[Tensor], Tensor] = torch.bernoulli
    ) -> tuple[Tensor, ...]:
        """Return the CD-1 gradient of each of `parameters`: its statistic in `data` minus that after one Gibbs step."""
        hidden = self.compute_hidden(data)
        reconstruction = self.compute_visible(sample(hidden))
        negative_hidden = self.compute_hidden(reconstruction)
        weight_gradient = (hidden.T @ data - negative_hidden.T @ reconstruction) / len(data)
        return weight_gradient, (hidden - negative_hidden).mean(0), (data - reconstruction).mean(0)

    @torch.no_grad()
    def update_parameters(self, data: Tensor) -> None:
        rate = GAUSSIAN_LEARNING_RATE if self.is_gaussian else BERNOULLI_LEARNING_RATE
        gradients = self.compute_gradients(data)
        for parameter, velocity, gradient in zip(self.parameters, self._velocities, gradients, strict=True):
            parameter += velocity.mul_(MOMENTUM).add_(gradient, alpha=rate)


@torch.no_grad()
def pretrain_layers(layers: Iterable[nn.Linear], sample_batch: Callable[[], Tensor], step_count: int) -> None:
    """Train `layers` greedily, each for `step_count` steps on the hidden probabilities of the previous ones."""
    trained: list[Rbm] = []
    for layer in layers:
        rbm = Rbm(layer, is_gaussian=not trained)
        for _ in trange(step_count, desc=f"RBM {len(trained) + 1}", disable=None, leave=False):
            data = sample_batch()
            for lower in trained:
                data = lower.compute_hidden(data)
            rbm.update_parameters(data)
        trained.append(rbm)
