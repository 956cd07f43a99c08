"""Causal layers. Each takes its state and returns the next, so the output is independent of the block size.

The attribute names of child modules are part of the model format: they name its weights and state inputs.
"""

import math

import torch
from torch import Tensor, nn

TensorDict = dict[str, Tensor]


class RunningSums(nn.Module):
    """Exponentially decaying sums, one for each of `time_constants_s`."""

    rates: Tensor
    state_dtype = torch.float64  # float32 rounding would make the scores depend on the block size

    def __init__(self, time_constants_s: tuple[float, ...], band_count: int, step_s: float) -> None:
        super().__init__()
        self.state_shape = (len(time_constants_s), 1, band_count)
        rates = step_s / torch.tensor(time_constants_s).double().reshape(-1, 1, 1)
        self.register_buffer("rates", rates, persistent=False)

    def forward(self, steps: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, steps, bands) to (batch, sums, steps, bands). Overflows beyond 700 time constants in one call."""
        steps = steps.double()[:, None]
        growth = torch.exp(torch.arange(1, steps.shape[2] + 1, dtype=torch.float64)[:, None] * self.rates)
        sums = (torch.cumsum(steps * growth, dim=2) + sums) / growth
        return sums, sums[:, :, -1:]


class RunningMeans(RunningSums):
    """Exponential moving averages. An extra band of ones gives the divisor, so they are unbiased from the start."""

    def __init__(self, time_constants_s: tuple[float, ...], band_count: int, step_s: float) -> None:
        super().__init__(time_constants_s, band_count + 1, step_s)

    def forward(self, steps: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        sums, next_state = super().forward(nn.functional.pad(steps, (0, 1), value=1.0), sums)
        return (sums[..., :-1] / sums[..., -1:]).float(), next_state


class CausalConvolution(nn.Module):
    """Convolution, batch normalisation and ReLU over (time, band). Its state is the last input frames."""

    def __init__(
        self, in_channels: int, out_channels: int, band_count: int, kernel: tuple[int, int], stride: tuple[int, int]
    ) -> None:
        super().__init__()
        self.state_shape = (in_channels, kernel[0] - stride[0], band_count)
        self.convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, (0, (kernel[1] - 1) // 2), bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, maps: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        if self.training:  # 1.5 times as fast on a CPU
            maps, history = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (maps, history))
        maps = torch.cat([history.to(maps.dtype), maps], dim=2)
        return torch.relu_(self.norm(self.convolution(maps))), maps[:, :, -self.state_shape[1] :]


def run_lstm(lstm: nn.LSTM, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Run `lstm` on time-major `inputs`. `state` is (batch, 2, units): the hidden state and the cell state."""
    outputs, next_state = lstm(inputs, state.transpose(0, 1).contiguous().split(1))
    return outputs, torch.cat(next_state).transpose(0, 1)


class RecurrentClassifier(nn.Module):
    """A dense layer, an LSTM with a skip connection, and an output layer."""

    def __init__(
        self, input_size: int, dense_units: int, lstm_units: int, class_count: int, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.input_size, self.state_shape = input_size, (2, lstm_units)
        self.dense = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(input_size, dense_units), nn.LayerNorm(dense_units), nn.ReLU()
        )
        self.lstm = nn.LSTM(dense_units, lstm_units)
        self.logits = nn.Linear(dense_units + lstm_units, class_count)

    @torch.no_grad()
    def initialise_gates(self, max_steps: int) -> None:
        """Bias the gates to time constants from 1 to `max_steps`, which gradient descent is slow to reach."""
        input_bias, forget_bias, _, _ = self.lstm.get_parameter("bias_ih_l0").chunk(4)
        forget_bias.copy_(torch.linspace(0, math.log(max_steps), len(forget_bias)))
        input_bias.copy_(-forget_bias)

    def forward(self, maps: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        (_, embedding), state = self.compute_activations(maps, state)
        return self.logits(embedding).transpose(0, 1), state

    def compute_activations(self, maps: Tensor, state: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """Return the time-major inputs of the dense layer and of the output layer, and the next state."""
        maps = maps.permute(0, 2, 3, 1)  # onnxruntime fuses this order into the convolution
        features = maps.reshape(maps.shape[0], -1, self.input_size).transpose(0, 1)
        projected = self.dense(features)
        hidden, state = run_lstm(self.lstm, projected, state)
        return (features, torch.cat([projected, hidden], dim=2)), state


class PooledClassifier(nn.Module):
    """Classifies the mean of its inputs over the last `window_steps`. Its state is the projected past inputs."""

    DROPOUT = 0.3  # of whole channels, because pooling would average independent dropout away

    def __init__(self, input_size: int, hidden_units: int, class_count: int, window_steps: int) -> None:
        super().__init__()
        self.state_shape = (hidden_units, window_steps - 1)
        self.projection = nn.Linear(input_size, hidden_units, bias=False)  # linear, so it commutes with the mean
        self.norm = nn.BatchNorm1d(hidden_units)
        self.logits = nn.Linear(hidden_units, class_count)

    def forward(self, inputs: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        """Map time-major `inputs` to logits (batch, steps, classes)."""
        projected = torch.cat([history, self.projection(self._drop_channels(inputs)).permute(1, 2, 0)], dim=2)
        history_steps = self.state_shape[1]
        hidden = self.norm(nn.functional.avg_pool1d(projected, history_steps + 1, 1)).relu().permute(2, 0, 1)
        return self.logits(self._drop_channels(hidden)).transpose(0, 1), projected[:, :, -history_steps:]

    def _drop_channels(self, inputs: Tensor) -> Tensor:
        return inputs * nn.functional.dropout(torch.ones_like(inputs[:1]), self.DROPOUT) if self.training else inputs


class StatefulNetwork(nn.Module):
    """A network in which each child with a `state_shape` has one state tensor, under the child's attribute name."""

    def create_state(self, batch_size: int) -> TensorDict:
        return {
            name: torch.zeros(batch_size, *shape, dtype=getattr(layer, "state_dtype", torch.float32))
            for name, layer in self.named_children()
            if (shape := getattr(layer, "state_shape", None))
        }

    def apply_layer(self, name: str, inputs: Tensor, state: TensorDict) -> Tensor:
        """Run the child `name` on `inputs`, and update `state[name]` in place."""
        outputs, state[name] = self.get_submodule(name)(inputs, state[name])
        return outputs
