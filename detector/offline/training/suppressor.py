"""Lowers the shout score of sounds that match a template. Fine-tuning adds templates of a line's false alerts."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.offline.training.layers import StatefulNetwork, TensorDict

WINDOW_STEPS = 5
AXIS_COUNT = 96
VARIANCE_FLOOR = 0.3  # times the mean variance; it is added to that of each axis
# The suppression rises linearly between these cosine similarities.
MIN_SIMILARITY, FULL_SIMILARITY = 0.35, 0.45
MAX_SUPPRESSION = 10.0  # in log odds


class MovingAverage(nn.Module):
    """Averages the last WINDOW_STEPS of its inputs, which are its state."""

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.state_shape = (input_size, WINDOW_STEPS - 1)

    def forward(self, inputs: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        """Map time-major `inputs` to (batch, steps, inputs)."""
        steps = torch.cat([history, inputs.permute(1, 2, 0)], dim=2)
        return functional.avg_pool1d(steps, WINDOW_STEPS, 1).transpose(1, 2), steps[:, :, 1 - WINDOW_STEPS :]


class Suppressor(StatefulNetwork):
    """Compares the voice network's recent activations with `templates`, which are unit vectors.

    The axes along which shouts vary most are scaled down first, so two different shouts are nearly orthogonal.
    """

    mean: Tensor
    axes: Tensor
    axis_gains: Tensor
    templates: Tensor

    def __init__(self, template_count: int, input_size: int) -> None:
        super().__init__()
        self.window, axis_count = MovingAverage(input_size), min(AXIS_COUNT, input_size)
        self.register_buffer("mean", torch.zeros(input_size))
        self.register_buffer("axes", torch.zeros(axis_count, input_size))
        self.register_buffer("axis_gains", torch.ones(axis_count))
        self.register_buffer("templates", torch.zeros(template_count, input_size))

    def fit_whitening(self, shout_windows: Tensor) -> None:
        """Set the mean and the axes from `shout_windows` (count, inputs), which `MovingAverage` returned."""
        variances, axes = torch.linalg.eigh(torch.cov(shout_windows.T))
        floor, count = VARIANCE_FLOOR * variances.mean(), len(self.axes)
        self.mean, self.axes = shout_windows.mean(0), axes.T[-count:].contiguous()
        self.axis_gains = ((variances[-count] + floor) / (variances[-count:] + floor)).sqrt()

    def whiten_windows(self, windows: Tensor) -> Tensor:
        """Return `windows` (..., inputs) as unit vectors that can be compared with `templates`."""
        centred = windows - self.mean
        return functional.normalize(centred + (centred @ self.axes.T * (self.axis_gains - 1)) @ self.axes, dim=-1)

    def forward(self, activations: Tensor, state: TensorDict) -> tuple[Tensor, TensorDict]:
        """Map time-major `activations` to the suppression (batch, steps), in log odds."""
        state = dict(state)
        windows = self.apply_layer("window", activations, state)
        return compute_suppression((self.whiten_windows(windows) @ self.templates.T).amax(2)), state


def compute_suppression(similarity: Tensor) -> Tensor:
    return MAX_SUPPRESSION * ((similarity - MIN_SIMILARITY) / (FULL_SIMILARITY - MIN_SIMILARITY)).clamp(0, 1)
