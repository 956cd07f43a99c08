"""The objective of the thesis's systems: classify every frame of labelled recordings."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from detector.audio.files import read_mono_chunks
from detector.core.features import FeatureSettings, MfccFramer
from detector.core.types import FloatArray
from detector.errors import InputError
from detector.offline.labels import Recording, get_step_targets
from detector.offline.tasks import IGNORE_INDEX, TASKS, find_segments
from detector.offline.thesis.networks import SystemNetwork
from detector.offline.thesis.recipe import SystemRecipe
from detector.offline.training.layers import TensorDict
from detector.offline.training.trainer import Objective

BATCH_SHAPES = {"nn": (512, 1), "dbn": (256, 1), "cnn": (32, 8), "lstm": (24, 200)}  # rows, labelled frames


class FrameObjective(Objective[SystemNetwork]):
    """Samples each row from one labelled segment or, for streaming training, from anywhere in a recording."""

    def __init__(self, network: SystemNetwork, recipe: SystemRecipe, recordings: Sequence[Recording]) -> None:
        self._recipe, self._history_frames = recipe, recipe.window_frames - 1
        self._is_streaming = recipe.training == "streaming"
        features, task = recipe.features.settings, TASKS[recipe.task]
        step_s = features.hop_samples / features.sample_rate_hz
        mfccs, targets, spans, offset = [], [], [], 0
        for recording in tqdm(recordings, "reading", disable=None, leave=False):
            mfccs.append(_compute_mfcc(recording, features))
            frame_count = len(mfccs[-1])
            targets.append(get_step_targets(recording.labels, task, frame_count, step_s))
            spans.append(offset + (np.array([[0, frame_count]]) if self._is_streaming else find_segments(targets[-1])))
            offset += frame_count
        self._targets, all_spans = np.concatenate(targets), np.concatenate(spans)
        self._spans = all_spans[all_spans[:, 1] - all_spans[:, 0] > self._history_frames]
        if not len(self._spans) or any(len(set(column) - {IGNORE_INDEX}) < 2 for column in self._targets.T.tolist()):
            names = ", ".join(member.name for member in task.classes)
            raise InputError(f"the label tracks have too few classes to train on; label long segments of {names}")
        mfcc = torch.from_numpy(np.concatenate(mfccs))
        network.front.fit_normalisation(mfcc)
        self.features = network.front(mfcc)  # a tensor, so worker processes share it

    def sample_batch(self, rng: Generator) -> TensorDict:
        batch_size, frame_count = BATCH_SHAPES[self._recipe.network]
        available = self._spans[:, 1] - self._spans[:, 0] - self._history_frames
        weights = np.maximum(available, frame_count)  # a shorter segment fills one row
        span_indices = rng.choice(len(available), batch_size, p=weights / weights.sum())
        start = self._spans[span_indices, 0] + rng.integers(np.maximum(available[span_indices] - frame_count, 0) + 1)
        indices, stop = start[:, None] + np.arange(self._history_frames + frame_count), self._spans[span_indices, 1:]
        clamped = np.minimum(indices, stop - 1)
        target = np.where((indices < stop)[..., None], self._targets[clamped], IGNORE_INDEX)
        return {"features": self.features[clamped], "target": torch.from_numpy(target[:, self._history_frames :])}

    def compute_loss(self, network: SystemNetwork, batch: TensorDict, carry: TensorDict) -> tuple[Tensor, TensorDict]:
        history, features = batch["features"][:, : self._history_frames], batch["features"][:, self._history_frames :]
        state = {"trunk": history}
        if self._recipe.network == "lstm":
            state = network.create_state(len(features))
            if self._is_streaming and carry:  # train it to continue from any state
                state["trunk"] = carry["trunk"] * (torch.rand(len(features), 1, 1) < 0.9)
        loss, group_logits = torch.zeros(()), network.compute_group_logits(features, state)
        for logits, target in zip(group_logits, batch["target"].unbind(2), strict=True):
            logits, target = logits[target != IGNORE_INDEX], target[target != IGNORE_INDEX]
            if network.task.has_sigmoids:
                one_hot = functional.one_hot(target, logits.shape[1]).float()
                loss = loss + functional.binary_cross_entropy_with_logits(logits, one_hot, reduction="sum")
            else:
                loss = loss + functional.cross_entropy(logits, target, reduction="sum")
        return loss / features.shape[:2].numel(), {"trunk": state["trunk"].detach()}


def _compute_mfcc(recording: Recording, features: FeatureSettings) -> FloatArray:
    framer = MfccFramer(features)
    framer.push(np.zeros(features.left_context_samples, np.float32))
    chunks = read_mono_chunks(recording.path, features.sample_rate_hz, 60)
    return np.concatenate([framer.push(chunk) for chunk in chunks])
