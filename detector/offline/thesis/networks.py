"""A front end, one of four trunks, and a task's output layer. Each is causal and scores every frame.

The attribute names of child modules and buffers are part of the model format: they name its weights and state input.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from detector.core.features import build_dct_matrix
from detector.core.types import PHASES, VOICE_CLASSES
from detector.offline.tasks import TASKS
from detector.offline.thesis.recipe import PAPER_COEFFICIENTS, FrontEndRecipe, SystemRecipe
from detector.offline.training.layers import StatefulNetwork, TensorDict, run_lstm


class FrontEnd(nn.Module):
    """Maps the framer's MFCCs to the system's features, normalised to zero mean and unit variance."""

    inverse_dct: Tensor
    mean: Tensor
    spread: Tensor

    def __init__(self, front: FrontEndRecipe) -> None:
        super().__init__()
        self.kind = front.kind
        self.register_buffer("inverse_dct", torch.tensor(build_dct_matrix(front.settings).T).float(), persistent=False)
        self.register_buffer("mean", torch.zeros(front.width))
        self.register_buffer("spread", torch.ones(front.width))

    def fit_normalisation(self, mfcc: Tensor) -> None:
        features = self(mfcc) * self.spread + self.mean
        self.mean, self.spread = features.mean(dim=0), features.std(dim=0) + 1e-3

    def forward(self, mfcc: Tensor) -> Tensor:
        features = mfcc
        if self.kind != "mfcc":
            log_mel = mfcc @ self.inverse_dct
            energy = log_mel.logsumexp(dim=-1, keepdim=True)
            cepstrum = mfcc[..., 1 : PAPER_COEFFICIENTS + 1]
            features = log_mel - energy if self.kind == "mfsc" else torch.cat([cepstrum, energy], dim=-1)
        return (features - self.mean) / self.spread


class WindowedTrunk(nn.Module):
    """A feed-forward network, with an optional convolution, on a window of frames. Its state is that history."""

    def __init__(self, recipe: SystemRecipe) -> None:
        super().__init__()
        width = recipe.features.width
        self.state_shape = (recipe.context_frames - 1, width)
        self.maps: nn.Module | None = None
        self.span, self.spacing = recipe.context_frames, 1
        if recipe.network == "cnn":
            # Pool with stride 1 in time and subsample afterwards, so that overlapping windows share their maps.
            (self.span, bands), self.spacing = recipe.pooled_shape, recipe.pooling[0]
            pooling = nn.MaxPool2d((1, recipe.pooling[1])), nn.MaxPool2d((self.spacing, 1), 1)
            self.maps = nn.Sequential(nn.Conv2d(1, recipe.maps, recipe.filter), *pooling, nn.ReLU())
            width = recipe.maps * bands
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise((self.span * width, *recipe.units)))

    def extract_windows(self, frames: Tensor) -> Tensor:
        """Return the dense layers' input for each of `frames` that ends a complete window."""
        window_count = frames.shape[1] - self.state_shape[0]
        if self.maps:
            frames = self.maps(frames[:, None]).transpose(1, 2).flatten(2)
        indices = torch.arange(window_count)[:, None] + self.spacing * torch.arange(1 - self.span, 1)
        return frames[:, indices + (frames.shape[1] - window_count)].flatten(2)

    def forward(self, frames: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        joined = torch.cat([history, frames], dim=1)
        hidden = self.extract_windows(joined)
        for layer in self.layers:
            hidden = layer(hidden).sigmoid()
        return hidden, joined[:, frames.shape[1] :]


class RecurrentTrunk(nn.Module):
    def __init__(self, recipe: SystemRecipe) -> None:
        super().__init__()
        self.state_shape = (2, *recipe.units)
        self.lstm = nn.LSTM(recipe.features.width, recipe.units[0])

    def forward(self, frames: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden, state = run_lstm(self.lstm, frames.transpose(0, 1), state)
        return hidden.transpose(0, 1), state


class SystemNetwork(StatefulNetwork):
    to_voice: Tensor
    to_phases: Tensor

    def __init__(self, recipe: SystemRecipe) -> None:
        super().__init__()
        self.task = TASKS[recipe.task]
        self.front = FrontEnd(recipe.features)
        self.trunk = RecurrentTrunk(recipe) if recipe.network == "lstm" else WindowedTrunk(recipe)
        self.logits = nn.Linear(recipe.units[-1], len(self.task.classes))
        for name, matrix in zip(("to_voice", "to_phases"), self.task.get_head_matrices(), strict=True):
            self.register_buffer(name, torch.tensor(matrix), persistent=False)

    def compute_group_logits(self, features: Tensor, state: TensorDict) -> tuple[Tensor, ...]:
        """Return the logits of each group of the task's classes, and update `state` in place."""
        logits = self.logits(self.apply_layer("trunk", features, state))
        return logits.split([len(group) for group in self.task.groups], dim=2)

    def forward(self, mfcc: Tensor, trunk_state: Tensor) -> tuple[Tensor, ...]:
        """Return the exported outputs: voice, environment, the task's scores, and the next state."""
        state = {"trunk": trunk_state}
        groups = self.compute_group_logits(self.front(mfcc), state)
        scores = torch.cat([group.sigmoid() if self.task.has_sigmoids else group.softmax(2) for group in groups], dim=2)
        # A head that the task lacks outputs `background`, or uniform phases, which decode as `unknown`.
        voice = scores @ self.to_voice + 1e-9 * torch.eye(len(VOICE_CLASSES))[-1]
        phases = scores @ self.to_phases + 1e-9 * torch.ones(len(PHASES))
        return voice / voice.sum(2, keepdim=True), phases / phases.sum(2, keepdim=True), scores, state["trunk"]
