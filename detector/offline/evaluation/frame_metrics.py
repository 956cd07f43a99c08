"""Metrics by step, as the thesis reports them. The field names of the result classes are JSON keys."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detector.core.types import PHASES, UNKNOWN_PHASE
from detector.offline.evaluation.score_traces import LabelledTrace
from detector.offline.labels import Label, get_step_classes

PREDICTED_PHASES = (*PHASES, UNKNOWN_PHASE)
STANDBY = PHASES.index("standby")
COMPRESSOR = PHASES.index("compressor")


def compute_ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


@dataclass(frozen=True)
class ClassMetrics:
    seconds: float
    precision: float | None
    recall: float | None
    f_score: float | None
    false_detection_rate: float | None
    """The fraction of the other classes' time that is predicted as this class."""


@dataclass(frozen=True)
class FrameMetrics:
    decided_as: Sequence[str]
    confusion_s: dict[str, list[float]]
    """For each true class, the seconds predicted as each class of `decided_as`."""
    classes: dict[str, ClassMetrics]
    accuracy: float | None
    mean_recall: float | None


def compute_frame_metrics(
    confusion_s: np.ndarray, names: Sequence[str], true_s: np.ndarray | None = None
) -> FrameMetrics:
    """Summarise `confusion_s`. For multi-label predictions, `true_s` is each class's duration, and accuracy is None."""
    classes = {}
    accuracy = compute_ratio(np.trace(confusion_s), confusion_s.sum()) if true_s is None else None
    true_s = confusion_s.sum(axis=1) if true_s is None else true_s
    for index, name in enumerate(names[: len(confusion_s)]):
        correct_s, actual_s, predicted_s = confusion_s[index, index], true_s[index], confusion_s[:, index].sum()
        classes[name] = ClassMetrics(
            seconds=float(actual_s),
            precision=compute_ratio(correct_s, predicted_s),
            recall=compute_ratio(correct_s, actual_s),
            f_score=compute_ratio(2 * correct_s, actual_s + predicted_s),
            false_detection_rate=compute_ratio(predicted_s - correct_s, true_s.sum() - actual_s),
        )
    recalls = [metrics.recall for metrics in classes.values() if metrics.recall is not None]
    rows = dict(zip(classes, confusion_s.round(2).tolist(), strict=True))
    return FrameMetrics(names, rows, classes, accuracy, compute_ratio(sum(recalls), len(recalls)))


def compute_phase_metrics(traces: Sequence[LabelledTrace]) -> FrameMetrics:
    """Score the decoded phases in `traces`, as the box would publish them. Unlabelled steps are excluded."""
    confusion_s = np.zeros((len(PHASES), len(PREDICTED_PHASES)))
    for trace, labels in traces:
        targets = get_step_classes(labels, PHASES, len(trace.voice), trace.step_s, -1)
        decoded = [Label(phase.start_s, phase.end_s, phase.state) for phase in trace.phases]
        predictions = get_step_classes(decoded, PREDICTED_PHASES, len(targets), trace.step_s, len(PHASES))
        for label in labels:
            if label.may_be_compressor:
                steps = label.get_step_slice(trace.step_s)
                predictions[steps][(predictions[steps] == COMPRESSOR) & (targets[steps] == STANDBY)] = STANDBY
        confusion_s += compute_confusion_matrix(targets, predictions, confusion_s.shape) * trace.step_s
    return compute_frame_metrics(confusion_s, PREDICTED_PHASES)


def compute_confusion_matrix(targets: np.ndarray, predictions: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Count the pairs of `targets` and `predictions`, excluding the steps with a negative target."""
    cells = (targets * shape[1] + predictions)[targets >= 0]
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
