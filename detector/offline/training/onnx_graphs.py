"""The two graphs of a model file. Each maps (input, *state) to (*scores, *next_state)."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from detector.core.features import build_dct_matrix
from detector.core.types import AMID_CLASSES
from detector.offline.training.layers import StatefulNetwork, TensorDict
from detector.offline.training.networks import (
    EnvironmentNetwork,
    SeverityNetwork,
    VoiceNetwork,
    VoiceOutput,
    combine_heads,
    compute_shout_log_odds,
)
from detector.offline.training.recipe import KINDS, NEGATIVE_KINDS, SHOUT_KINDS, SPEECH_KINDS, Recipe
from detector.offline.training.suppressor import Suppressor


class Graph(StatefulNetwork):
    """Its state is the concatenation of its child networks' states, each named NETWORK_LAYER."""

    def create_state(self, batch_size: int) -> TensorDict:
        return {
            f"{name}_{key}": zeros
            for name, network in self.named_children()
            if isinstance(network, StatefulNetwork)
            for key, zeros in network.create_state(batch_size).items()
        }


def _consume_state(network: StatefulNetwork, tensors: Iterator[Tensor]) -> TensorDict:
    return {key: next(tensors) for key in network.create_state(0)}


class StepGraph(Graph):
    """Maps MFCCs to `voice`, `scream`, and a `summary` of each step, which is the context graph's input."""

    inverse_dct: Tensor
    kind_bias: Tensor
    negative_bias: Tensor
    is_shout_kind: Tensor
    negative_to_class: Tensor

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.voice = VoiceNetwork(recipe)
        self.suppressor: Suppressor | None = None
        constants = {
            "inverse_dct": torch.tensor(build_dct_matrix(recipe.features).T).float(),
            "kind_bias": torch.tensor(recipe.get_bias_matrix(KINDS)),
            "negative_bias": torch.tensor(recipe.get_bias_matrix(NEGATIVE_KINDS)),
            "is_shout_kind": torch.tensor([float(kind in SHOUT_KINDS) for kind in KINDS]),
            "negative_to_class": torch.eye(2)[[int(kind not in SPEECH_KINDS) for kind in NEGATIVE_KINDS]],
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def compute_logits(self, log_mel: Tensor, state: Iterator[Tensor]) -> VoiceOutput:
        """Run the voice network on `log_mel`, and lower its logits of SHOUT_KINDS where a template matches."""
        output = self.voice.compute_output(log_mel, _consume_state(self.voice, state))
        if not self.suppressor:
            return output
        suppression, next_state = self.suppressor(output.activations, _consume_state(self.suppressor, state))
        logits = output.logits - suppression[..., None, None] * self.is_shout_kind
        return output._replace(logits=logits, state=output.state | next_state)

    def forward(self, mfcc: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        logits, spectra, _, next_state = self.compute_logits(mfcc @ self.inverse_dct, iter(state))
        biased = logits + self.kind_bias
        shout = combine_heads(compute_shout_log_odds(biased)).sigmoid()[..., None]
        # The bias calibrates only the shout score. Applied to the remainder, it would suppress faint speech.
        negative = logits[:, :, 0, len(SHOUT_KINDS) :].softmax(2) @ self.negative_to_class
        voice = torch.cat([shout, (1 - shout) * negative], dim=2)
        scream = biased[..., : len(SHOUT_KINDS)].mean(2).softmax(2)[..., :1]
        # The bias of SHOUT_KINDS only rescales the shout score, so it is kept out of the danger score.
        summary = torch.cat([(logits + self.negative_bias).flatten(2), spectra], dim=2)
        return voice, scream, summary, *next_state.values()


class ContextGraph(Graph):
    """Maps whole ticks of `summary` to `context`: the probabilities of PHASES, of danger, and of AMID."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.environment = EnvironmentNetwork(recipe.environment, recipe.features.mel_bands, recipe.steps_per_tick)
        self.head_count = recipe.head_count
        self.severity = (
            SeverityNetwork(recipe.severity, recipe.steps_per_tick, self.head_count) if recipe.severity else None
        )

    def forward(self, summary: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        tensors = iter(state)
        logit_count = self.head_count * len(KINDS)
        kind_logits = summary[..., :logit_count].reshape(summary.shape[0], -1, self.head_count, len(KINDS))
        spectra = summary[..., logit_count:]
        phase_logits, environment_state = self.environment(spectra, _consume_state(self.environment, tensors))
        if not self.severity:
            return nn.functional.pad(phase_logits.softmax(2), (0, 1 + len(AMID_CLASSES))), *environment_state.values()
        level = self.severity.compute_level(spectra)
        severity_logits, severity_state = self.severity(kind_logits, level, _consume_state(self.severity, tensors))
        context = torch.cat([phase_logits.softmax(2), severity_logits.sigmoid()], dim=2)
        return context, *environment_state.values(), *severity_state.values()


class DetectorGraphs(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.step = StepGraph(recipe)
        self.context = ContextGraph(recipe)
