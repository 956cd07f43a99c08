"""Collects the problems of all components, and publishes the box's status on each change and as a heartbeat."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from detector.daemon.delivery.sink import Sink
from detector.daemon.monitoring import linux
from detector.daemon.monitoring.metrics import Metrics
from detector.error_boundary import ErrorBoundary
from detector.protocol.codec import Message
from detector.protocol.message_factory import MessageFactory
from detector.protocol.messages import HEARTBEAT_INTERVAL_S, OutboxCounts, StatusState
from detector.protocol.problems import BoxProblem
from detector.protocol.reports import MicrophoneState, StatusFields
from detector.throttled_log import ThrottledLogger

log = logging.getLogger(__name__)


class StatusProvider(Protocol):
    """A component that contributes to the status. The detection loop's thread polls it, so it must not block."""

    @property
    def problems(self) -> Mapping[str, str]: ...

    def add_status_fields(self, fields: StatusFields) -> StatusFields:
        """Return `fields` with this component's values. A change is published at once."""


class StatusReporter:
    def __init__(
        self,
        message_factory: MessageFactory,
        sink: Sink,
        publish_retained: Callable[[Message], None],
        metrics: Metrics,
        errors: ErrorBoundary,
    ) -> None:
        self._message_factory = message_factory
        self._sink = sink
        self._publish_retained = publish_retained
        self._metrics = metrics
        self._errors = errors
        self._published_at = -math.inf
        self._last_snapshot: object = None
        self._loggers: defaultdict[str, ThrottledLogger] = defaultdict(lambda: ThrottledLogger(log))  # by problem code
        self.providers: list[StatusProvider] = []
        self.problems: dict[str, str] = {}

    def update(self, now: float, microphones: Sequence[MicrophoneState], loop_problems: dict[str, str]) -> None:
        """Publish the status if it has changed, or if a heartbeat is due at the monotonic time `now`."""
        fields = self._collect_fields()
        self._set_problems(_merge_microphone_problems(microphones) | loop_problems | self._collect_problems())
        self._metrics.microphones = microphones

        snapshot = set(self.problems), [set(state.problems) for state in microphones], fields
        if snapshot != self._last_snapshot or now - self._published_at >= HEARTBEAT_INTERVAL_S:
            self._last_snapshot = None  # so that the next call retries after an exception
            self._published_at = now
            self._publish_status("degraded" if self.problems else "online", microphones, fields)
            self._last_snapshot = snapshot

    def request_heartbeat(self) -> None:
        """Make the next `update` publish the status. Thread-safe."""
        self._published_at = -math.inf

    def publish_final_status(self, *, has_crashed: bool) -> None:
        if has_crashed:
            self._set_problems(self.problems | {BoxProblem.CRASHED: BoxProblem.CRASHED.format_detail()})
        self._publish_status("lost" if has_crashed else "stopped", (), self._collect_fields())

    def _collect_problems(self) -> dict[str, str]:
        problems: dict[str, str] = {}
        with self._errors.guard("status"):
            problems.update(self._sink.problems)
        for provider in self.providers:
            with self._errors.guard("status"):
                problems.update(provider.problems)
        return problems | get_internal_error_problems(self._errors)

    def _collect_fields(self) -> StatusFields:
        fields = StatusFields()
        for provider in self.providers:
            with self._errors.guard("status"):
                fields = provider.add_status_fields(fields)
        return fields

    def _set_problems(self, problems: dict[str, str]) -> None:
        previous = self.problems
        self.problems = problems
        for code, detail in problems.items():
            # Ignore digits, or a rising counter in the detail would flood the log.
            if code not in previous or _strip_digits(detail) != _strip_digits(previous[code]):
                self._loggers[code].log_line(logging.WARNING, f"{code}: {detail}")
                self._metrics.problems.labels(code).set(1)
        for code in previous.keys() - problems.keys():
            self._loggers[code].log_line(logging.INFO, f"{code}: resolved")
            self._metrics.problems.labels(code).set(0)

    def _publish_status(self, state: StatusState, microphones: Sequence[MicrophoneState], fields: StatusFields) -> None:
        with self._errors.guard("status") as result:
            outbox = OutboxCounts(waiting=self._sink.pending_count, lost=self._sink.lost_count)
            fields = replace(
                fields,
                outbox=outbox,
                journal=self._sink.journal_spans,
                earlier_boots=self._sink.unlisted_boot_count,
                clock_synced=linux.is_clock_synced(),
            )
            message = self._message_factory.create_status(time.time(), state, self.problems, microphones, fields)
        if result.has_failed:  # omit `microphones` and `fields`, so that the problems are still reported
            state = "degraded" if state == "online" else state
            problems = self.problems | get_internal_error_problems(self._errors)
            message = self._message_factory.create_status(time.time(), state, problems)
        self._publish_retained(message)
        linux.notify_systemd(f"STATUS={' '.join([state, *self.problems])}")


def get_internal_error_problems(errors: ErrorBoundary) -> dict[str, str]:
    summary = errors.problem
    return {BoxProblem.INTERNAL_ERROR: BoxProblem.INTERNAL_ERROR.format_detail(summary)} if summary else {}


def _strip_digits(text: str) -> str:
    return text.translate(dict.fromkeys(b"0123456789"))


def _merge_microphone_problems(microphones: Sequence[MicrophoneState]) -> dict[str, str]:
    """With several microphones, prefix each detail with the names of those affected."""
    problems = {code: detail for state in microphones for code, detail in state.problems.items()}
    if len(microphones) == 1:
        return problems
    return {
        code: f"{', '.join(state.name for state in microphones if code in state.problems)}: {detail}"
        for code, detail in problems.items()
    }
