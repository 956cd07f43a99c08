"""Converts a scene to the features and per-step labels on which the voice network is trained."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from detector.core.features import FeatureSettings, MfccFramer, build_dct_matrix
from detector.core.types import FloatArray
from detector.offline.training.networks import FRAMES_PER_STEP, POOLED_WINDOW_STEPS, STEP_S
from detector.offline.training.recipe import KINDS, NOISE_KINDS, SHOUT_KINDS
from detector.offline.training.scene import NO_POOL, Scene, SoundEvent

ONSET_STEPS = 10  # the target latency of a detection
REVERB_STEPS = 12  # excluded from the loss after a shout
VOTE_STEPS = 3
MAX_SHOUT_COUNT = 7  # in one scene; later shouts count only in the per-step loss
PAUSE_WEIGHT = 0.5
# The pooled head is trained on the windows that hold this fraction of the energy in a sound's loudest window.
MIN_SHOUT_WINDOW_ENERGY = 0.5
MIN_NEGATIVE_WINDOW_ENERGY = 0.02
BACKGROUND_WINDOW_WEIGHT = 0.003  # the windows of a sound of one second weigh 1 together
BACKGROUND_KIND = KINDS.index("background")


class StepLabels[Array](NamedTuple):
    """Each field has one value for each step."""

    kind: Array  # an index into KINDS
    weight: Array  # of `kind` in the loss
    pool_index: Array
    is_negative: Array  # no shout or its reverberation is present
    shout_number: Array  # from 1 in each scene, and 0 outside shouts
    is_onset: Array
    is_quiet: Array
    window_kind: Array  # of the pooled head's window that ends at this step
    window_weight: Array


LABEL_COUNT = len(StepLabels._fields)


def compute_log_mel(audio: FloatArray, features: FeatureSettings) -> FloatArray:
    """Compute MFCCs as the pipeline does, and invert the DCT as the exported graph does. Drops a partial step."""
    mfcc = MfccFramer(features).push(np.pad(audio, (features.left_context_samples, 0)))
    return mfcc[: len(mfcc) // FRAMES_PER_STEP * FRAMES_PER_STEP] @ build_dct_matrix(features).T.astype(np.float32)


def compute_step_features(audio: FloatArray, features: FeatureSettings) -> FloatArray:
    """Return one row for each step of `audio`: the log-mel spectra of its frames, concatenated."""
    return compute_log_mel(audio, features).reshape(-1, FRAMES_PER_STEP * features.mel_bands)


def unpack_log_mel(step_features: Tensor) -> Tensor:
    """Reshape a batch of `compute_step_features` to (batch, frames, bands)."""
    return step_features.unflatten(2, (FRAMES_PER_STEP, -1)).flatten(1, 2).float()


def encode_scene(scene: Scene, features: FeatureSettings) -> FloatArray:
    """Return one row for each step of `scene`: its features, then the fields of StepLabels."""
    rows = compute_step_features(scene.audio, features)
    defaults = StepLabels(
        BACKGROUND_KIND, 1, NO_POOL, True, 0, False, scene.is_quiet, BACKGROUND_KIND, BACKGROUND_WINDOW_WEIGHT
    )
    columns = np.tile(np.array(defaults, np.float32), (len(rows), 1))
    for event in sorted(scene.events, key=lambda event: event.kind in SHOUT_KINDS):  # shouts overwrite overlaps
        _label_event(StepLabels(*columns.T), event)
        _label_windows(StepLabels(*columns.T), event)
    return np.hstack([rows, columns])


def decode_scenes(rows: Tensor) -> tuple[Tensor, StepLabels[Tensor]]:
    """Split a batch of `encode_scene` into log-mel spectra (batch, frames, bands) and labels (batch, steps)."""
    return unpack_log_mel(rows[..., :-LABEL_COUNT]), StepLabels(*rows[..., -LABEL_COUNT:].float().unbind(2))


def _label_event(labels: StepLabels[FloatArray], event: SoundEvent) -> None:
    step_count = len(labels.kind)
    start, stop = max(event.start_frame // FRAMES_PER_STEP, 0), max(event.stop_frame // FRAMES_PER_STEP + 1, 0)
    is_audible = event.is_audible[: step_count * FRAMES_PER_STEP].reshape(step_count, -1).any(axis=1)
    audible_steps = np.flatnonzero(is_audible)
    labels.weight[start : stop + REVERB_STEPS // 2] = 0
    labels.pool_index[start : stop + REVERB_STEPS // 2] = event.pool_index
    if len(audible_steps) > 2 and event.kind not in NOISE_KINDS:  # a voice's label includes its pauses
        labels.kind[audible_steps[0] : stop] = KINDS.index(event.kind)
        labels.weight[audible_steps[2] : stop] = PAUSE_WEIGHT
    labels.kind[is_audible] = KINDS.index(event.kind)
    labels.weight[audible_steps[2:]] = 1
    if event.kind not in SHOUT_KINDS:
        return
    labels.weight[stop : stop + REVERB_STEPS] = 0
    labels.is_negative[max(start - 1, 0) : stop + REVERB_STEPS] = False
    if len(audible_steps) > VOTE_STEPS and audible_steps[0] + ONSET_STEPS // 2 < step_count:
        steps = np.arange(audible_steps[0], min(stop + VOTE_STEPS, step_count))
        labels.shout_number[steps] = labels.shout_number.max() + 1
        labels.is_onset[steps] = steps < steps[0] + ONSET_STEPS


def _label_windows(labels: StepLabels[FloatArray], event: SoundEvent) -> None:
    """Label the loudest windows of `event`. Together they weigh the square root of its duration in seconds."""
    step_count, is_shout = len(labels.kind), event.kind in SHOUT_KINDS
    power = event.power[: step_count * FRAMES_PER_STEP].reshape(step_count, -1).sum(axis=1)
    energy = np.convolve(power, np.ones(POOLED_WINDOW_STEPS))[:step_count]
    start, stop = event.start_frame // FRAMES_PER_STEP, event.stop_frame // FRAMES_PER_STEP
    if is_shout:
        labels.window_weight[max(start, 0) : max(stop + POOLED_WINDOW_STEPS + REVERB_STEPS, 0)] = 0
    steps = np.flatnonzero(
        energy > energy.max() * (MIN_SHOUT_WINDOW_ENERGY if is_shout else MIN_NEGATIVE_WINDOW_ENERGY)
    )
    if len(steps):
        labels.window_kind[steps] = KINDS.index(event.kind)
        labels.window_weight[steps] = ((min(stop, step_count) - max(start, 0) + 1) * STEP_S) ** 0.5 / len(steps)
