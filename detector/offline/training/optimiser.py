"""Muon for weight matrices and AdamW for the rest.

torch.optim.Muon does not support convolutions, and computes in bfloat16, which most CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class Muon(torch.optim.Optimizer):
    """Momentum, with each update replaced by the nearest orthogonal matrix."""

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 0.07)
                update = _orthogonalise_matrix(weight.grad.lerp(momentum, 0.93).flatten(1))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * 0.2 * max(update.shape) ** 0.5)


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):  # a quintic Newton-Schulz iteration
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix


def create_optimisers(
    network: nn.Module, learning_rate: float, weight_decay: float, *, use_muon: bool
) -> list[torch.optim.Optimizer]:
    """Return one optimiser for the hidden weight matrices of `network`, and one for its other parameters."""
    parameters = dict(network.named_parameters())
    matrices = [parameters.pop(name) for name in list(parameters) if parameters[name].ndim > 1 and "logits" not in name]
    return [
        (Muon if use_muon else torch.optim.AdamW)(matrices, learning_rate, weight_decay=weight_decay),
        torch.optim.AdamW(parameters.values(), learning_rate, weight_decay=0.01),
    ]
