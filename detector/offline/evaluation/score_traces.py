"""Stores a recording's scores, so that other rules can be applied without running the model again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detector.api.events import FoundPhase, FoundShout, ScanResult, to_found_shout
from detector.api.file_scan import iter_scan_results
from detector.api.process_pool import BufferedIterator, map_in_processes
from detector.api.stream import AudioStream
from detector.core.pipeline import MAX_BATCH_STEPS, Pipeline, ScoredSteps
from detector.core.shout_tracker import Shout, ShoutRule, ShoutTracker
from detector.core.types import FloatArray
from detector.errors import InputError
from detector.model import Model
from detector.offline.labels import Label, Recording


@dataclass(frozen=True)
class ScoreTrace:
    """A recording's scores, with one row for each step, and its events. It takes about 6 MB an hour."""

    path: Path
    rate_hz: int
    step_samples: int
    voice: FloatArray
    environment: FloatArray
    task: FloatArray
    details: FloatArray
    level_dbfs: FloatArray
    shouts: list[FoundShout]
    phases: list[FoundPhase]

    @property
    def step_s(self) -> float:
        return self.step_samples / self.rate_hz

    @property
    def duration_s(self) -> float:
        return len(self.voice) * self.step_s

    def detect_shouts(self, rule: ShoutRule) -> list[FoundShout]:
        """Return the shouts that `rule` detects in these scores."""
        tracker = ShoutTracker(rule, self.rate_hz, self.step_samples)
        events: list[Shout | None] = []
        for start_step in range(0, len(self.voice), MAX_BATCH_STEPS):
            steps = slice(start_step, start_step + MAX_BATCH_STEPS)
            start_sample = start_step * self.step_samples
            events += tracker.push(start_sample, self.voice[steps, 0], self.level_dbfs[steps], self.details[steps])
        events.append(tracker.interrupt(len(self.voice) * self.step_samples))
        path = str(self.path)
        return [to_found_shout(event, self.rate_hz, path) for event in events if event and event.state == "end"]


LabelledTrace = tuple[ScoreTrace, list[Label]]


def trace_recording(
    path: Path,
    model: Model,
    rule: ShoutRule,
    on_scores: Callable[[ScoredSteps], None] = lambda _: None,
    on_error: Callable[[InputError], None] | None = None,
) -> ScoreTrace:
    """Score the recording at `path`. A decoding error partway through goes to `on_error` if given, or is raised."""
    recorder = _ScoreRecorder(model, rule, on_scores)
    results = BufferedIterator(iter_scan_results(path, recorder.pipeline, show_progress=True))
    if results.error:
        if not (recorder.batches and on_error):
            raise results.error
        on_error(results.error)
    if not recorder.batches:
        raise InputError(f"{path}: too short to score; give a longer recording")
    return recorder.build_trace(path, results.items)


def trace_recordings(recordings: Sequence[Recording], model: Model, rule: ShoutRule) -> list[LabelledTrace]:
    getters = map_in_processes(trace_recording, [recording.path for recording in recordings], model, rule)
    return [(get_trace(), recording.labels) for get_trace, recording in zip(getters, recordings, strict=True)]


def trace_samples(samples: FloatArray, rate_hz: int, model: Model) -> ScoreTrace:
    """Score short mono `samples`. The trace lists no events; use `detect_shouts` for those."""
    recorder = _ScoreRecorder(model, model.description.rule, lambda _: None)
    stream = AudioStream(recorder.pipeline, rate_hz, 1)
    stream.push(samples[:, None])
    stream.flush()
    return recorder.build_trace(Path(), [])


class _ScoreRecorder:
    def __init__(self, model: Model, rule: ShoutRule, on_scores: Callable[[ScoredSteps], None]) -> None:
        self._on_scores = on_scores
        self.batches: list[tuple[FloatArray, ...]] = []
        self.pipeline = Pipeline(model.create_stream(), rule, on_scores=self._record_scores)

    def build_trace(self, path: Path, results: list[ScanResult]) -> ScoreTrace:
        voice, environment, task, details, level_dbfs = map(np.concatenate, zip(*self.batches, strict=True))
        timing = self.pipeline.rate_hz, self.pipeline.step_samples
        shouts = [result for result in results if result.type == "shout"]
        phases = [result for result in results if result.type == "environment"]
        return ScoreTrace(path, *timing, voice, environment, task, details, level_dbfs, shouts, phases)

    def _record_scores(self, steps: ScoredSteps) -> None:
        self.batches.append((steps.voice, steps.environment, steps.task, steps.details, steps.level_dbfs))
        self._on_scores(steps)
