"""The voice network's loss: classify each step, score high in each shout, and score low everywhere else."""

import torch
from torch import Tensor
from torch.nn import functional

from detector.offline.training.networks import compute_shout_log_odds
from detector.offline.training.recipe import KINDS, SHOUT_KINDS
from detector.offline.training.scene_encoding import MAX_SHOUT_COUNT, VOTE_STEPS, StepLabels

FALSE_ALARM_WINDOW_STEPS = 32
MASKED_LOG_ODDS = -30.0
STEP_LOSS_WEIGHT = 1.5
EVENT_LOSS_WEIGHT = 0.5
KIND_LOSS_FRACTION = 0.35  # of the step loss; the rest is the binary loss, shout against negative
POOLED_LOSS_WEIGHT = 3.0
# In log odds. Sounds that are frequent on a moving train must stay further below the threshold.
MARGINS = tuple({"machine": 2.0, "background": 1.5, "speech": 0.4}.get(kind, 0.0) for kind in KINDS)
QUIET_MARGIN = 0.5  # in log odds; without it, harmless sounds give more false alerts in quiet than in noise


def offset_quiet_scenes(logits: Tensor, labels: StepLabels[Tensor]) -> Tensor:
    """Raise the shout `logits` (batch, steps, heads, kinds) of quiet scenes, so that the network learns lower ones."""
    return logits + QUIET_MARGIN * labels.is_quiet[..., None, None] * (torch.arange(len(KINDS)) < len(SHOUT_KINDS))


def _compute_classification_losses(logits: Tensor, kind: Tensor) -> Tensor:
    kind_loss = functional.cross_entropy(logits.transpose(1, 2), kind.long(), reduction="none")
    is_shout = (kind < len(SHOUT_KINDS)).float()
    binary_loss = functional.binary_cross_entropy_with_logits(
        compute_shout_log_odds(logits), is_shout, reduction="none"
    )
    return binary_loss.lerp(kind_loss, KIND_LOSS_FRACTION)


def compute_pooled_loss(logits: Tensor, labels: StepLabels[Tensor]) -> Tensor:
    """Return the loss of the pooled head's `logits` (batch, steps, kinds). Unlike the step head's, it is unbounded."""
    losses = _compute_classification_losses(logits, labels.window_kind) * labels.window_weight
    return POOLED_LOSS_WEIGHT * losses.sum() / labels.window_weight.sum().clamp(min=1)


def compute_step_loss(logits: Tensor, labels: StepLabels[Tensor], trust: Tensor, false_alarm_cost: float) -> Tensor:
    """Return the loss of the step head's `logits` (batch, steps, kinds). `trust` weighs the label of each step."""
    step_loss = (_compute_classification_losses(logits, labels.kind) * labels.weight * trust).mean()
    voted = smooth_log_odds(compute_shout_log_odds(logits))
    masks = get_shout_masks(labels)
    shout_trust = (masks * trust[:, None]).sum(2) / masks.sum(2).clamp(min=1)
    miss_losses = [
        (compute_gce_loss(find_peaks(voted, spans)) * shout_trust * spans.any(2)).sum()
        for spans in (masks, masks & labels.is_onset.bool()[:, None])
    ]
    margin = torch.tensor(MARGINS)[labels.kind.long()] * (1 - labels.is_quiet)
    penalties = functional.softplus(voted + margin) * labels.is_negative * trust
    false_alarm_loss = false_alarm_cost * functional.max_pool1d(penalties, FALSE_ALARM_WINDOW_STEPS).sum()
    event_loss = (torch.stack(miss_losses).mean() + false_alarm_loss) / len(logits)
    return STEP_LOSS_WEIGHT * step_loss + EVENT_LOSS_WEIGHT * event_loss


def smooth_log_odds(log_odds: Tensor) -> Tensor:
    """Average `log_odds` (batch, steps) over VOTE_STEPS, as a differentiable substitute for the majority vote."""
    return functional.avg_pool1d(functional.pad(log_odds, (VOTE_STEPS - 1, 0), value=-4.0), VOTE_STEPS, 1)


def get_shout_masks(labels: StepLabels[Tensor]) -> Tensor:
    """Return the steps of each shout as (batch, MAX_SHOUT_COUNT, steps). Unused rows are all false."""
    return labels.shout_number[:, None] == torch.arange(1, MAX_SHOUT_COUNT + 1)[:, None]


def find_peaks(log_odds: Tensor, masks: Tensor) -> Tensor:
    """Return the maximum of `log_odds` (batch, steps) within each of `masks` (batch, spans, steps)."""
    return log_odds[:, None].expand_as(masks).masked_fill(~masks, MASKED_LOG_ODDS).amax(2)


def compute_gce_loss(log_odds: Tensor) -> Tensor:
    """Return the generalised cross-entropy of positives. It is bounded, because some are unconvincing substitutes."""
    return (1 - torch.exp(0.25 * functional.logsigmoid(log_odds))) / 0.25
