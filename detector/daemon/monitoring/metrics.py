"""The daemon's Prometheus metrics."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily

from detector.core.types import PHASES, UNKNOWN_PHASE
from detector.daemon.delivery.outbox import Milestone
from detector.daemon.delivery.sink import Sink
from detector.daemon.vehicle_telemetry import VehicleTelemetry
from detector.error_boundary import ErrorBoundary
from detector.protocol.codec import Alert
from detector.protocol.messages import Problem
from detector.protocol.reports import MicrophoneState

STAGES = ("resampling", "features", "inference", "vote")


class _StageTimer:
    """Replaces prometheus_client's timer, which costs as much as the vote stage at 100 calls a second."""

    count = 0
    total_s = 0.0

    def __enter__(self) -> None:
        self._started_at = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.count += 1
        self.total_s += time.perf_counter() - self._started_at


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.analysed_audio_s = self._add_counter("audio_heard_seconds", "Audio analysed, over all microphones")
        self.dropped_audio_s = self._add_counter("audio_dropped_seconds", "Audio dropped because analysis fell behind")
        self.gaps = self._add_counter("audio_gaps", "Discontinuities in the audio: drops, overflows, reopened devices")
        self.events = self._add_counter("events", "Shout events started, without self-tests")
        self.alarms = self._add_counter("alarms", "Shout events that became alarms")
        self._components: tuple[Sink, VehicleTelemetry, ErrorBoundary] | None = None
        self.microphones: Sequence[MicrophoneState] = ()
        self.shout_scores: Sequence[float] = ()  # in the order of `microphones`
        self.registry.register(self)
        self.lag_s = self._add_gauge("lag_seconds", "From the capture of the last block to the end of its analysis")
        self._connected = self._add_gauge("broker_connected", "1 while connected to the broker")
        self._pending_count = self._add_gauge("outbox_messages", "Messages that the broker has not acknowledged")
        self.problems = self._add_gauge("problem", "1 for each current problem", "code")
        self._phase = self._add_gauge("environment", "1 for the current phase", "state")
        self._milestones = {
            "sent": self._add_histogram("sending_seconds", "From the decision until a live alert is published"),
            "stored": self._add_histogram("storing_seconds", "From the decision until a pending alert is on disk"),
        }
        self._stage_timers = {stage: _StageTimer() for stage in STAGES}

    def _add_counter(self, name: str, description: str) -> Counter:
        return Counter(f"shout_detector_{name}", description, registry=self.registry)

    def _add_gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"shout_detector_{name}", description, labels, registry=self.registry)

    def _add_histogram(self, name: str, description: str) -> Histogram:
        return Histogram(f"shout_detector_{name}", description, registry=self.registry)

    def register_components(
        self, sink: Sink, vehicle: VehicleTelemetry, errors: ErrorBoundary, *, has_broker: bool
    ) -> None:
        """Read the counters of `sink`, `vehicle` and `errors` at each scrape."""
        self._components = sink, vehicle, errors
        self._connected.set_function(lambda: has_broker and sink.connection_problem is None)
        self._pending_count.set_function(lambda: sink.pending_count)

    def collect(self) -> Iterator[Metric]:
        description = "Level in 200-6000 Hz; NaN when the input has no signal"
        levels = GaugeMetricFamily("shout_detector_level_dbfs", description, labels=["microphone"])
        description = "1 while the microphone delivers usable audio"
        up = GaugeMetricFamily("shout_detector_microphone_up", description, labels=["microphone"])
        for state in self.microphones:
            up.add_metric([state.name], not any(Problem(code=code).blocks_detection for code in state.problems))
            levels.add_metric([state.name], math.nan if state.level_dbfs is None else state.level_dbfs)
        description = "The highest shout score of the last 15 s; NaN without audio"
        scores = GaugeMetricFamily("shout_detector_shout_score", description, labels=["microphone"])
        for state, score in zip(self.microphones, self.shout_scores, strict=False):
            scores.add_metric([state.name], score)
        stages = SummaryMetricFamily("shout_detector_stage_seconds", "Time spent in each stage", labels=["stage"])
        for stage, timer in self._stage_timers.items():
            stages.add_metric([stage], timer.count, timer.total_s)
        yield from (levels, up, scores, stages)
        if self._components:
            yield from _collect_failure_counters(*self._components)

    def record_milestone(self, milestone: Milestone, alert: Alert, captured_at: float, added_at: float) -> None:
        self._milestones[milestone].observe(time.monotonic() - added_at)

    def get_stage_timer(self, stage: str) -> AbstractContextManager[object]:
        return self._stage_timers[stage]

    def set_phase(self, current_phase: str) -> None:
        for phase in (*PHASES, UNKNOWN_PHASE):
            self._phase.labels(phase).set(phase == current_phase)


def _collect_failure_counters(sink: Sink, vehicle: VehicleTelemetry, errors: ErrorBoundary) -> Iterator[Metric]:
    description = "Messages dropped from a full outbox, or lost to a corrupt one"
    yield CounterMetricFamily("shout_detector_messages_lost", description, sink.lost_count)
    description = "Invalid messages on the vehicle's topics"
    yield CounterMetricFamily("shout_detector_vehicle_messages_unreadable", description, vehicle.invalid_message_count)
    description = "Unexpected exceptions that were logged and skipped"
    internal_errors = CounterMetricFamily("shout_detector_internal_errors", description, labels=["entry_point"])
    for entry_point, count in errors.error_counts.items():
        internal_errors.add_metric([entry_point], count)
    yield internal_errors
