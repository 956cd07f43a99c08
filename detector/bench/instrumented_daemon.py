"""Runs the daemon in a child process, and records `time.monotonic()` timestamps for each alert."""

import json
import logging
import os
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from detector.audio.files import FilePlayer
from detector.audio.source import Block, Source
from detector.audio.source_factory import open_sources
from detector.bench.arrival_times import ArrivalTimes
from detector.bench.envelope import compute_envelope
from detector.core.types import FloatArray
from detector.daemon.delivery.outbox import Milestone
from detector.daemon.delivery.sink import Sink
from detector.daemon.monitoring.metrics import Metrics
from detector.daemon.service import run_service
from detector.daemon.supervisor import supervise_process
from detector.daemon.vehicle_telemetry import VehicleTelemetry
from detector.error_boundary import ErrorBoundary
from detector.errors import InputError
from detector.protocol.codec import Alert, get_topic
from detector.protocol.messages import ShoutMessage
from detector.protocol.mqtt.connection import ReceivedMessage
from detector.protocol.reports import MicrophoneState
from detector.settings.loader import Settings

HISTORY_LENGTH = 500


@dataclass
class AlertTimestamps:
    captured_at: float  # of the sample that triggered the alert
    block_completed_at: float  # of the block that contains that sample
    features_s: float
    inference_s: float
    vote_started_at: float
    enqueued_at: float
    milestones: dict[Milestone, float] = field(default_factory=dict)


@dataclass
class DaemonTrace:
    started_at: float | None = None  # the capture time of the first sample
    alerts: dict[str, AlertTimestamps] = field(default_factory=dict)
    arrivals: ArrivalTimes = field(default_factory=ArrivalTimes)  # back from the broker
    envelopes: list[FloatArray] = field(default_factory=list)
    peak_scores: dict[str, float] = field(default_factory=dict)  # the highest shout score, by microphone name
    microphones: Sequence[MicrophoneState] = ()  # at the end of the run
    delivery_problems: dict[str, str] = field(default_factory=dict)  # at the end of the run


class _TracingMetrics(Metrics):
    def __init__(self, shout_topic: str) -> None:
        super().__init__()
        self._shout_topic = shout_topic
        self._sink: Sink | None = None
        self.trace = DaemonTrace()
        self.block_times: deque[float] = deque(maxlen=HISTORY_LENGTH)
        self._spans: dict[str, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=HISTORY_LENGTH))

    def register_components(
        self, sink: Sink, vehicle: VehicleTelemetry, errors: ErrorBoundary, *, has_broker: bool
    ) -> None:
        """Also subscribe through `sink`, because a broker may allow only one connection for the box's certificate."""
        super().register_components(sink, vehicle, errors, has_broker=has_broker)
        sink.subscribe(self._shout_topic, self._record_arrival)
        self._sink = sink

    def record_peak_scores(self) -> None:
        peaks = self.trace.peak_scores
        for state, score in zip(self.microphones, self.shout_scores, strict=False):
            peaks[state.name] = max(peaks.get(state.name, 0.0), score)  # in this order, max ignores a NaN score

    def finish_trace(self) -> DaemonTrace:
        self.trace.microphones = self.microphones
        self.trace.delivery_problems = dict(self._sink.problems) if self._sink else {}
        return self.trace

    def _record_arrival(self, message: ReceivedMessage) -> None:
        with suppress(ValueError, LookupError, TypeError, RecursionError):  # other clients may publish on the topic
            shout = json.loads(message.payload)
            self.trace.arrivals.record_arrival(shout["id"], shout["severity"])

    @contextmanager
    def get_stage_timer(self, stage: str) -> Iterator[None]:
        started_at = time.monotonic()
        yield
        self._spans[stage].append((started_at, time.monotonic()))

    def record_milestone(self, milestone: Milestone, alert: Alert, captured_at: float, enqueued_at: float) -> None:
        now = time.monotonic()
        if alert.message.payload["state"] != "start":
            return
        if alert.event_id not in self.trace.alerts:
            features, inference, vote = (self._find_span(key, enqueued_at) for key in ("features", "inference", "vote"))
            block_at = next((at for at in self.block_times.copy() if at >= captured_at - 1e-4), captured_at)
            spent_s = features[1] - features[0], inference[1] - inference[0]
            self.trace.alerts[alert.event_id] = AlertTimestamps(captured_at, block_at, *spent_s, vote[0], enqueued_at)
        self.trace.alerts[alert.event_id].milestones.setdefault(milestone, now)

    def _find_span(self, stage: str, ended_by: float) -> tuple[float, float]:
        """Return the start and end times of the last run of `stage` that ended no later than `ended_by`."""
        return next(span for span in reversed(self._spans[stage].copy()) if span[1] <= ended_by)


class _TracingSource:
    """Wraps `source`, records the capture time of each block, and sends None on `ready_pipe` at the first block."""

    def __init__(self, source: Source, metrics: _TracingMetrics, ready_pipe: Connection, record_envelope: bool):
        self._source = source
        self._metrics = metrics
        self._ready_pipe = ready_pipe
        self._record_envelope = record_envelope
        self.close = source.close

    @property
    def problem(self) -> str | None:
        return self._source.problem

    def read(self, timeout_s: float) -> Block | None:
        block = self._source.read(timeout_s)
        trace = self._metrics.trace
        if trace.started_at is None and self.problem:
            raise InputError(self.problem)
        if block:
            self._metrics.block_times.append(block.captured_at)
            if self._record_envelope:
                trace.envelopes.append(compute_envelope(block.samples, block.rate_hz, block.captured_at))
                self._metrics.record_peak_scores()
            if trace.started_at is None:
                trace.started_at = block.captured_at - block.duration_s
                self._ready_pipe.send(None)
        return block


@contextmanager
def _open_inputs(settings: Settings, recording_path: Path | None) -> Iterator[dict[str, Source]]:
    """Yield the sources by input name. With `recording_path`, each one plays that file."""
    with ExitStack() as stack:
        if recording_path is None:
            yield stack.enter_context(open_sources(settings))
        else:
            block_s = settings.microphone.block_ms / 1000
            yield {name: stack.enter_context(closing(FilePlayer(recording_path, block_s))) for name in settings.inputs}


def run_instrumented_daemon(settings: Settings, recording_path: Path | None, pipe: Connection) -> None:
    """Trace the first input. Send on `pipe` None at its first block and the trace on exit, or else an InputError."""
    record_envelope = recording_path is None
    name = settings.inputs[0]
    parent_pid = os.getppid()
    logging.basicConfig(format="%(message)s")
    metrics = _TracingMetrics(get_topic(settings.topic_prefix, ShoutMessage))
    try:
        with supervise_process() as supervisor, _open_inputs(settings, recording_path) as sources:
            traced: dict[str, Source] = {**sources, name: _TracingSource(sources[name], metrics, pipe, record_envelope)}
            run_service(
                settings, traced, lambda: supervisor.should_stop() or os.getppid() != parent_pid, metrics, is_test=True
            )
        pipe.send(metrics.finish_trace())
    except InputError as error:
        pipe.send(error)
