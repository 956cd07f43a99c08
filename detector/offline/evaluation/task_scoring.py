"""Frame-level scores under the thesis's protocols: streaming or pre-segmented, with or without smoothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from detector.api.process_pool import map_in_processes
from detector.core.model_protocol import Scores
from detector.core.shout_tracker import ShoutRule
from detector.core.types import PHASES, VOICE_CLASSES, FloatArray
from detector.model import Model, ModelStream
from detector.offline.evaluation.frame_metrics import FrameMetrics, compute_confusion_matrix, compute_frame_metrics
from detector.offline.evaluation.score_traces import LabelledTrace, ScoreTrace, trace_recording
from detector.offline.evaluation.smoothing import compute_decisions
from detector.offline.labels import Recording, get_step_targets
from detector.offline.tasks import IGNORE_INDEX, TASKS, Task, TaskClass, find_segments

SIGMOID_THRESHOLD = 0.5


@dataclass(frozen=True)
class ScoringProtocol:
    is_pre_segmented: bool = False
    smoothing: str = "none"


STREAMING = ScoringProtocol()


def compute_task_scores(
    recordings: Sequence[LabelledTrace], model: Model, rule: ShoutRule, protocol: ScoringProtocol
) -> dict[str, FrameMetrics]:
    """Score `voice head`, which is the input of the daemon's vote, and each group of the model's task, if any."""
    description = model.description
    task, voice = _ConfusionAccumulator(_get_task(model)), _ConfusionAccumulator(TASKS["voice"])
    # Exclude steps whose window starts before the segment.
    warm_up_steps = description.context_frames - 1 if protocol.is_pre_segmented else 0
    for trace, labels in recordings:
        step_count = len(trace.voice)
        task_targets = get_step_targets(labels, task.task, step_count, trace.step_s)
        voice_targets = get_step_targets(labels, voice.task, step_count, trace.step_s)
        for start, stop in find_segments(task_targets) if protocol.is_pre_segmented else [(0, step_count)]:
            part = slice(start + warm_up_steps, stop)
            voice.add_steps(trace.voice[part], voice_targets[part], trace, rule, protocol)
            if description.task:
                task.add_steps(trace.task[part], task_targets[part], trace, rule, protocol)
    task_metrics = dict(task.compute_metrics()) if description.task else {}
    return {"voice head": dict(voice.compute_metrics())["voice"], **task_metrics}


def trace_both_protocols(
    recordings: Sequence[Recording], model: Model, rule: ShoutRule
) -> tuple[list[LabelledTrace], list[LabelledTrace]]:
    """Return streaming and pre-segmented traces of `recordings`, from one pass over the audio."""
    streaming, pre_segmented = [], []
    results = map_in_processes(_trace_both_protocols, recordings, model, rule)
    for get_result, recording in zip(results, recordings, strict=True):
        continuous, segmented = get_result()
        streaming.append((continuous, recording.labels))
        pre_segmented.append((segmented, recording.labels))
    return streaming, pre_segmented


def _trace_both_protocols(recording: Recording, model: Model, rule: ShoutRule) -> tuple[ScoreTrace, ScoreTrace]:
    step_s = model.description.step_samples / model.description.features.sample_rate_hz
    labelled_steps = max((label.get_step_slice(step_s).stop for label in recording.labels), default=0)
    targets = get_step_targets(recording.labels, _get_task(model), labelled_steps + 1, step_s)
    stream = _ResettingStream(model, find_segments(targets)[:, 0].tolist())
    scores: list[Scores] = []
    continuous = trace_recording(
        recording.path, model, rule, lambda steps: scores.append(stream.compute_scores(steps.mfcc[None]))
    )
    voice = np.concatenate([step_scores.voice[0] for step_scores in scores])
    task = np.concatenate([step_scores.task[0] for step_scores in scores])
    return continuous, replace(continuous, voice=voice, task=task)


def _get_task(model: Model) -> Task:
    return TASKS[model.description.task or "voice"]


class _ResettingStream(ModelStream):
    """Resets the model's state before each of `reset_steps`."""

    def __init__(self, model: Model, reset_steps: Sequence[int]) -> None:
        super().__init__(model, 1)
        self._frames_per_step = model.description.frames_per_step
        self._reset_steps = set(reset_steps)
        self._step_count = 0

    def compute_scores(self, mfcc: FloatArray, microphones: Sequence[int] = (0,)) -> Scores:
        offset, step_count = self._step_count, mfcc.shape[1] // self._frames_per_step
        self._step_count += step_count
        cuts = [step for step in range(1, step_count) if offset + step in self._reset_steps]
        parts = []
        for start, stop in pairwise([0, *cuts, step_count]):
            if offset + start in self._reset_steps:
                self.reset(0)
            parts.append(super().compute_scores(mfcc[:, start * self._frames_per_step : stop * self._frames_per_step]))
        return Scores(*map(np.hstack, zip(*parts, strict=True)))


class _ConfusionAccumulator:
    def __init__(self, task: Task) -> None:
        self.task = task
        self._confusion_s = [np.zeros((len(group),) * 2) for group in task.groups]
        self._above_threshold_s = [matrix.copy() for matrix in self._confusion_s]

    def add_steps(
        self, scores: FloatArray, targets: np.ndarray, trace: ScoreTrace, rule: ShoutRule, protocol: ScoringProtocol
    ) -> None:
        edges = np.cumsum([len(group) for group in self.task.groups[:-1]], dtype=int)
        for index, (group, target) in enumerate(zip(np.split(scores, edges, axis=1), targets.T, strict=True)):
            decisions = compute_decisions(group, protocol.smoothing, trace.step_s, rule.vote_s)
            self._confusion_s[index] += (
                compute_confusion_matrix(target, decisions, (group.shape[1],) * 2) * trace.step_s
            )
            is_above = group[target != IGNORE_INDEX] > SIGMOID_THRESHOLD
            np.add.at(self._above_threshold_s[index], target[target != IGNORE_INDEX], is_above * trace.step_s)

    def compute_metrics(self) -> Iterator[tuple[str, FrameMetrics]]:
        for group, confusion_s, above_s in zip(
            self.task.groups, self._confusion_s, self._above_threshold_s, strict=True
        ):
            names = [member.name for member in group]
            title = _get_group_title(group[0])
            yield title, compute_frame_metrics(confusion_s, names)
            if self.task.has_sigmoids:  # equations 7.6 and 7.7; the argmax scores above are 7.8 and 7.9
                yield f"{title}, thresholded", compute_frame_metrics(above_s, names, confusion_s.sum(axis=1))
            if title == "compound":
                to_voice, to_phases = self.task.get_head_matrices()
                yield "voice", compute_frame_metrics(marginalise_confusion(confusion_s, to_voice), VOICE_CLASSES)
                yield "environment", compute_frame_metrics(marginalise_confusion(confusion_s, to_phases), PHASES)


def _get_group_title(member: TaskClass) -> str:
    if not member.sounds:
        return "environment"
    return "compound" if member.phase else "voice"


def marginalise_confusion(confusion_s: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """Sum `confusion_s` by `membership` (equations 6.2 and 6.3). Seconds already weight each compound class."""
    return membership.T @ confusion_s @ membership
