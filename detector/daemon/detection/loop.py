"""The detection loop: inputs -> pipeline -> listener. It waits for no network, disk or child process."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from detector.audio.source import Block
from detector.core.model_protocol import StreamingModel
from detector.core.pipeline import Pipeline, PipelineEvent
from detector.core.shout_tracker import Shout, ShoutRule
from detector.core.types import FloatArray
from detector.daemon.detection.audio_input import AudioInput, read_audio_blocks
from detector.daemon.detection.event_merger import TimedEvent
from detector.daemon.detection.health_guard import HealthGuard
from detector.daemon.detection.score_history import ScoreHistory
from detector.daemon.monitoring import linux
from detector.daemon.monitoring.metrics import Metrics
from detector.error_boundary import ErrorBoundary
from detector.protocol.problems import MicrophoneProblem as Problem
from detector.protocol.reports import MicrophoneState
from detector.settings.microphones import MicrophoneSettings

HEALTH_CHECK_INTERVAL_S = 0.25
READ_TIMEOUT_S = 0.25
BLOCK_JITTER_S = 0.004
STALL_TIMEOUT_S = 5.0
OVERLOAD_REPORT_DURATION_S = 10.0

type AudioTap = Callable[[int, FloatArray], None]


class DetectionListener(Protocol):
    """Receives the loop's output on the loop's thread, so it must not block."""

    @property
    def problems(self) -> dict[str, str]: ...

    def handle_events(self, events: Sequence[TimedEvent[PipelineEvent]]) -> None: ...

    def handle_health(self, now: float, microphones: Sequence[MicrophoneState], problems: dict[str, str]) -> None: ...


class _ConfigChange(NamedTuple):
    rules: Sequence[ShoutRule]
    network: StreamingModel | None
    completion: Future[None]


class DetectionLoop:
    def __init__(
        self,
        inputs: Sequence[AudioInput],
        pipeline: Pipeline,
        listener: DetectionListener,
        metrics: Metrics,
        errors: ErrorBoundary,
    ) -> None:
        self._inputs = inputs
        self._pipeline = pipeline
        self._listener = listener
        self._metrics = metrics
        self._errors = errors
        self._health_guards = {audio_input: HealthGuard(audio_input, errors) for audio_input in inputs}
        self._input_by_microphone = {index: audio_input for audio_input in inputs for index in audio_input.microphones}
        self._score_history = ScoreHistory(pipeline.microphone_count, pipeline.rate_hz, pipeline.step_samples)
        pipeline.on_scores = self._score_history.record_steps
        self._pending_changes: deque[_ConfigChange] = deque()
        self._taps: list[AudioTap] = []
        self._checked_at = time.monotonic()
        self._overloaded_until = 0.0
        self._is_health_known = False

    def run(self, settings: MicrophoneSettings, should_stop: Callable[[], bool]) -> None:
        """Run until `should_stop()` is true or every input has ended. Open events end on any exit."""
        try:
            while not (should_stop() or all(audio_input.has_ended for audio_input in self._inputs)):
                self._apply_changes()
                batch = read_audio_blocks(self._inputs, settings.block_ms / 1000, READ_TIMEOUT_S)
                now = time.monotonic()
                if batch:
                    self._process_batch(batch, now)
                for audio_input in self._inputs:
                    if audio_input.is_interrupted(now):
                        self._end_stream(audio_input)
                if now - self._checked_at >= HEALTH_CHECK_INTERVAL_S:
                    self._check_health(now)
                if batch and settings.idle_block_ms > settings.block_ms:
                    self._sleep_if_idle(batch, settings.idle_block_ms / 1000)
        finally:
            for audio_input in self._inputs:
                self._end_stream(audio_input)

    def reconfigure(self, rules: Sequence[ShoutRule], network: StreamingModel | None = None) -> Future[None]:
        """Schedule one rule per microphone, and optionally a new `network`, to apply between two blocks.

        Thread-safe. Open events continue. Raises ValueError at once if the arguments are incompatible.
        """
        if len(rules) != (microphone_count := self._pipeline.microphone_count):
            raise ValueError(f"got {len(rules)} rules; give one for each of {microphone_count} microphones")
        if network:
            self._pipeline.validate_network(network)
        change = _ConfigChange(tuple(rules), network, Future())
        change.completion.set_running_or_notify_cancel()
        self._pending_changes.append(change)
        return change.completion

    @contextmanager
    def tap_audio(self, tap: AudioTap) -> Iterator[None]:
        """Within the block, call `tap(microphone, samples)` with all audio at the model's rate. Thread-safe."""
        self._taps.append(tap)
        try:
            yield
        finally:
            self._taps.remove(tap)

    def get_problems(self) -> dict[str, str]:
        """Return the current problems by code. Thread-safe."""
        if time.monotonic() - self._checked_at > STALL_TIMEOUT_S:
            return {Problem.DETECTION_STALLED: Problem.DETECTION_STALLED.format_detail()}
        if not self._is_health_known:
            return {Problem.STARTING: Problem.STARTING.format_detail()}
        return self._listener.problems

    def _apply_changes(self) -> None:
        while self._pending_changes:
            change = self._pending_changes.popleft()
            try:
                if change.network:
                    self._pipeline.set_network(change.network)
                for microphone, rule in enumerate(change.rules):
                    self._pipeline.set_rule(microphone, rule)
            except Exception as error:  # the requesting thread reports it, and restores the previous configuration
                change.completion.set_exception(error)
            else:
                change.completion.set_result(None)

    def _sleep_if_idle(self, batch: dict[AudioInput, list[Block]], idle_block_s: float) -> None:
        """Let `idle_block_s` of audio accumulate while scores are low, since a wake-up costs more than inference."""
        if self._score_history.is_idle and not any(audio_input.has_backlog for audio_input in batch):
            age_s = time.monotonic() - max(blocks[-1].captured_at for blocks in batch.values())
            time.sleep(min(max(idle_block_s - age_s, 0), idle_block_s) + BLOCK_JITTER_S)

    def _process_batch(self, batch: dict[AudioInput, list[Block]], now: float) -> None:
        for audio_input, blocks in batch.items():
            for block in blocks:
                self._process_block(audio_input, block, now)
        self._dispatch_events(self._pipeline.process_pending_audio())
        for audio_input, blocks in batch.items():  # after the alerts, so that it does not delay them
            for block in blocks:
                self._metrics.analysed_audio_s.inc(block.duration_s * len(audio_input.microphones))
                self._health_guards[audio_input].update_health(block, now)
        self._metrics.lag_s.set(time.monotonic() - min(blocks[-1].captured_at for blocks in batch.values()))

    def _process_block(self, audio_input: AudioInput, block: Block, now: float) -> None:
        if block.follows_gap and self._pipeline.get_sample_count(min(audio_input.microphones)):
            self._metrics.gaps.inc()
        if block.dropped_s:
            self._metrics.dropped_audio_s.inc(block.dropped_s)
            self._overloaded_until = now + OVERLOAD_REPORT_DURATION_S
        if not audio_input.can_continue_stream(block):
            self._end_stream(audio_input)
        with self._metrics.get_stage_timer("resampling"):
            audio = audio_input.preprocess_block(block, self._pipeline.rate_hz)
        self._push_audio(audio)

    def _push_audio(self, audio: dict[int, FloatArray]) -> None:
        for microphone, samples in audio.items():
            self._pipeline.feed_audio(microphone, samples)
            for tap in self._taps.copy():
                tap(microphone, samples)

    def _end_stream(self, audio_input: AudioInput) -> None:
        audio = audio_input.end_stream()
        self._push_audio(audio)
        self._dispatch_events(self._pipeline.process_pending_audio())
        events = [(microphone, event) for microphone in audio for event in self._pipeline.interrupt(microphone)]
        self._dispatch_events(events, is_interrupted=True)
        for microphone in audio:
            self._score_history.reset(microphone)

    def _dispatch_events(self, events: list[tuple[int, PipelineEvent]], *, is_interrupted: bool = False) -> None:
        if events:
            self._listener.handle_events([self._to_timed_event(*item, is_interrupted) for item in events])

    def _to_timed_event(self, microphone: int, event: PipelineEvent, is_interrupted: bool) -> TimedEvent[PipelineEvent]:
        captured_at = self._get_capture_time(microphone, event.at_sample)
        scores = self._score_history.get_scores(captured_at, self._get_capture_time) if isinstance(event, Shout) else ()
        return TimedEvent(microphone, event, captured_at, scores, is_interrupted)

    def _get_capture_time(self, microphone: int, sample_index: int) -> float:
        """Count back from the newest sample, so that the sound card's clock drift does not accumulate."""
        age_s = (self._pipeline.get_sample_count(microphone) - sample_index) / self._pipeline.rate_hz
        return self._input_by_microphone[microphone].processed_until - age_s

    def _check_health(self, now: float) -> None:
        self._checked_at = now
        linux.notify_systemd("WATCHDOG=1")
        states_by_index: dict[int, MicrophoneState] = {}
        for guard in self._health_guards.values():
            states_by_index |= guard.get_microphone_states(now)
        states = [states_by_index[index] for index in sorted(states_by_index)]
        self._metrics.shout_scores = self._score_history.get_recent_maxima()
        if not self._is_health_known:  # never report `online` before every microphone has delivered audio
            has_problem = bool(self._errors.problem) or any(state.problems for state in states)
            self._is_health_known = has_problem or all(state.has_signal for state in states)
        problems: dict[str, str] = {}
        if now < self._overloaded_until:
            problems[Problem.OVERLOADED] = Problem.OVERLOADED.format_detail()
        if self._is_health_known:
            self._listener.handle_health(now, states, problems)
