"""The three networks. The voice network runs at every step, and the others at every tick, which is several steps.

The attribute names of child modules are part of the model format: they name its weights and state inputs.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from detector.core.types import AMID_CLASSES, PHASES
from detector.offline.training.layers import (
    CausalConvolution,
    PooledClassifier,
    RecurrentClassifier,
    RunningMeans,
    RunningSums,
    StatefulNetwork,
    TensorDict,
)
from detector.offline.training.recipe import KINDS, SHOUT_KINDS, EnvironmentRecipe, Recipe, SeverityRecipe

FRAMES_PER_STEP = 4
STEP_S = 0.04
POOLED_WINDOW_STEPS = 10
POOLED_MARGIN = 2.0  # in log odds
DYNAMIC_RANGE = 14.0  # in natural-log power, about 60 dB below each frame's peak

HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))  # other CPUs only emulate it


def limit_dynamic_range(log_mel: Tensor) -> Tensor:
    return torch.maximum(log_mel, log_mel.amax(dim=-1, keepdim=True) - DYNAMIC_RANGE)


def group_rows(rows: Tensor, size: int) -> Tensor:
    """Reshape (batch, rows, columns) to (batch, groups, `size`, columns)."""
    return rows.reshape(rows.shape[0], -1, size, rows.shape[2])


def compute_step_spectra(log_mel: Tensor) -> Tensor:
    """Average the frames of each step of `log_mel`, after limiting their dynamic range."""
    return group_rows(limit_dynamic_range(log_mel), FRAMES_PER_STEP).mean(dim=2)


def compute_shout_log_odds(kind_logits: Tensor) -> Tensor:
    """Reduce logits of KINDS to the log odds of SHOUT_KINDS against the rest."""
    return kind_logits[..., : len(SHOUT_KINDS)].logsumexp(-1) - kind_logits[..., len(SHOUT_KINDS) :].logsumexp(-1)


def combine_heads(log_odds: Tensor) -> Tensor:
    """Reduce `log_odds` (batch, steps, heads) to the highest of three routes to a detection.

    The step head is the earliest, and the mean of the heads is the most accurate. The pooled head alone needs a
    margin; it detects a panic that the step head classifies as a crowd.
    """
    return torch.maximum(torch.maximum(log_odds[:, :, 0], log_odds.mean(2)), log_odds[:, :, -1] - POOLED_MARGIN)


class VoiceOutput(NamedTuple):
    logits: Tensor  # of KINDS: (batch, steps, heads, kinds)
    spectra: Tensor  # as `compute_step_spectra` returns them
    activations: Tensor  # time-major: the outputs of the last convolution, the dense layer and the LSTM
    state: TensorDict


class VoiceNetwork(StatefulNetwork):
    """Classifies each step. Its inputs are relative to the spectrum's running mean and level, so gain cancels.

    The step head responds early. The optional pooled head averages the activations first.
    """

    LAYERS = (((4, 5), (2, 1)), ((4, 4), (2, 2)), ((3, 3), (1, 2)), ((3, 3), (1, 2)))  # kernel, stride

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        voice, band_count = recipe.voice, recipe.features.mel_bands
        self.means = RunningMeans((2.0,), band_count, STEP_S)
        channels = 2
        for index, (out_channels, (kernel, stride)) in enumerate(zip(voice.channels, self.LAYERS, strict=True)):
            layer = CausalConvolution(channels, out_channels, band_count, kernel, stride)
            self.add_module(f"convolution{index}", layer)
            channels, band_count = out_channels, band_count // stride[1]
        sizes = channels * band_count, voice.dense_units, voice.lstm_units
        self.memory = RecurrentClassifier(*sizes, len(KINDS), voice.dropout)
        self.pooled = None
        if recipe.pooled:
            self.pooled = PooledClassifier(sum(sizes), recipe.pooled.units, len(KINDS), POOLED_WINDOW_STEPS)

    def forward(self, log_mel: Tensor, state: TensorDict) -> tuple[Tensor, TensorDict]:
        """Map `log_mel` (batch, frames, bands) to logits of KINDS (batch, steps, heads, kinds)."""
        output = self.compute_output(log_mel, state)
        return output.logits, output.state

    def compute_output(self, log_mel: Tensor, state: TensorDict) -> VoiceOutput:
        state = dict(state)
        log_mel = limit_dynamic_range(log_mel)
        steps = group_rows(log_mel, FRAMES_PER_STEP)
        spectra = steps.mean(dim=2)
        baseline = self.apply_layer("means", spectra, state)[:, 0, :, None]
        deviation = (steps - baseline).reshape(log_mel.shape).clamp(-6, 10)
        spectral_shape = log_mel - log_mel.mean(dim=2, keepdim=True)
        maps = torch.stack([deviation / 2, spectral_shape / 3], dim=1)
        with torch.autocast(maps.device.type, torch.bfloat16, self.training and (maps.is_cuda or HAS_BFLOAT16)):
            for index in range(len(self.LAYERS)):
                maps = self.apply_layer(f"convolution{index}", maps, state)
        (features, embedding), state["memory"] = self.memory.compute_activations(maps.float(), state["memory"])
        logits, activations = [self.memory.logits(embedding).transpose(0, 1)], torch.cat([features, embedding], dim=2)
        if self.pooled:
            logits.append(self.apply_layer("pooled", activations, state))
        return VoiceOutput(torch.stack(logits, dim=2), spectra, activations, state)


class EnvironmentNetwork(StatefulNetwork):
    """Classifies the phase from the differences between running means of the spectrum."""

    TIME_CONSTANTS_S = (0.25, 0.8, 2.5, 8.0, 30.0)
    MAX_GATE_TIME_CONSTANT_S = 20

    def __init__(self, recipe: EnvironmentRecipe, band_count: int, steps_per_tick: int) -> None:
        super().__init__()
        self.steps_per_tick = steps_per_tick
        tick_s = steps_per_tick * STEP_S
        self.means = RunningMeans(self.TIME_CONSTANTS_S, band_count, tick_s)
        self.spectral = nn.Sequential(
            nn.Conv2d(len(self.TIME_CONSTANTS_S) + 1 + (steps_per_tick > 1), 16, (1, 6), (1, 2), (0, 2)),
            nn.ReLU(),
            nn.Conv2d(16, 16, (1, 4), (1, 4)),
            nn.ReLU(),
        )
        self.memory = RecurrentClassifier(16 * band_count // 8, recipe.lstm_units, recipe.lstm_units, len(PHASES))
        self.memory.initialise_gates(round(self.MAX_GATE_TIME_CONSTANT_S / tick_s))

    def forward(self, spectra: Tensor, state: TensorDict) -> tuple[Tensor, TensorDict]:
        """Map `spectra` (batch, steps, bands) to logits of PHASES (batch, ticks, phases)."""
        state = dict(state)
        ticks = group_rows(spectra, self.steps_per_tick)
        current = ticks.mean(dim=2)
        means = torch.cat([current[:, None], self.apply_layer("means", current, state)], dim=1)
        differences = (means[:, :-1] - means[:, 1:]).clamp(-5, 5)
        spectral_shape = means[:, 2:3] - means[:, 2:3].mean(dim=3, keepdim=True)
        maps = [differences, spectral_shape / 4]
        if self.steps_per_tick > 1:  # mean minus minimum within a tick is large for clatter and for voices
            maps.append((current - ticks.amin(dim=2)).clamp(max=4)[:, None])
        return self.apply_layer("memory", self.spectral(torch.cat(maps, dim=1)), state), state


class SeverityNetwork(StatefulNetwork):
    """Scores danger from running means of the voice network's outputs and of the level.

    The spectrum is not an input, so the network cannot memorise the corpus's few speakers.
    """

    TIME_CONSTANTS_S = (1.5, 6.0, 20.0)
    MAX_GATE_TIME_CONSTANT_S = 30
    VOICE_BANDS = slice(8, 56)
    FEATURES_PER_HEAD = len(KINDS) + 3
    CONFIDENT_LOG_ODDS = 2.0
    SHOUTING_TIME_CONSTANT_S = 8.0
    MIN_SHOUTING_S = 0.1
    REFERENCE_SHOUTING_S = 0.5

    def __init__(self, recipe: SeverityRecipe, steps_per_tick: int, head_count: int) -> None:
        super().__init__()
        self.steps_per_tick, self.tick_s = steps_per_tick, steps_per_tick * STEP_S
        self.shouting_weight, self.danger_bias = recipe.shouting_weight, recipe.bias
        self.shouting = RunningSums((self.SHOUTING_TIME_CONSTANT_S,), 1, self.tick_s)
        feature_count = head_count * self.FEATURES_PER_HEAD + 1
        self.means = RunningMeans(self.TIME_CONSTANTS_S, feature_count, self.tick_s)
        input_size = (len(self.TIME_CONSTANTS_S) + 1) * feature_count
        self.memory = RecurrentClassifier(input_size, recipe.lstm_units, recipe.lstm_units, 1 + len(AMID_CLASSES))
        self.memory.initialise_gates(round(self.MAX_GATE_TIME_CONSTANT_S / self.tick_s))

    @classmethod
    def compute_level(cls, spectra: Tensor) -> Tensor:
        """Reduce `spectra` (batch, steps, bands) to the natural-log power in VOICE_BANDS (batch, steps, 1)."""
        return spectra[..., cls.VOICE_BANDS].logsumexp(2, keepdim=True)

    def forward(self, kind_logits: Tensor, level: Tensor, state: TensorDict) -> tuple[Tensor, TensorDict]:
        """Map each step's `kind_logits` and `level` to logits of danger and of AMID (batch, ticks, 1 + amid)."""
        state = dict(state)
        log_odds = compute_shout_log_odds(kind_logits)[..., None]
        scores = [(log_odds + 3).sigmoid(), (log_odds - self.CONFIDENT_LOG_ODDS).sigmoid(), (log_odds / 3).clamp(0, 2)]
        features = torch.cat([torch.cat([kind_logits.softmax(3), *scores], dim=3).flatten(2), level], dim=2)
        current = group_rows(features, self.steps_per_tick).mean(dim=2)
        means = torch.cat([current[:, None], self.apply_layer("means", current, state)], dim=1)
        relative_level = ((means[..., -1:] - means[:, -1:, :, -1:]) / 3).clamp(-1, 1.5)  # so that gain cancels
        logits = self.apply_layer("memory", torch.cat([means[..., :-1], relative_level], dim=3), state)
        if self.training:  # or the network would learn to cancel the offset below
            return logits, state
        # The network underrates shouts among other voices, so add the log duration of recent confident shouting.
        confidence = current[..., len(KINDS) + 1 :: self.FEATURES_PER_HEAD].amax(2, keepdim=True)
        shouting_s = self.apply_layer("shouting", confidence, state)[:, 0].float() * self.tick_s + self.MIN_SHOUTING_S
        offset = self.danger_bias + self.shouting_weight * (shouting_s / self.REFERENCE_SHOUTING_S).log()
        return torch.cat([logits[..., :1] + offset, logits[..., 1:]], dim=2), state
