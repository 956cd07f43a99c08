"""Routes the detection loop's output to the components that publish alerts, the phase and the status."""

from collections.abc import Sequence
from typing import cast

from detector.core.pipeline import PipelineEvent
from detector.core.shout_tracker import Shout
from detector.daemon.detection.event_merger import EventMerger, TimedEvent
from detector.daemon.reporting.alert_sender import AlertSender
from detector.daemon.reporting.phase_reporter import PhaseReporter
from detector.daemon.reporting.status_reporter import StatusReporter
from detector.error_boundary import ErrorBoundary
from detector.protocol.reports import MicrophoneState


class EventDispatcher:
    """Implements DetectionListener. A failure to report the phase or the status does not reach the loop."""

    def __init__(
        self,
        merger: EventMerger,
        alert_sender: AlertSender,
        phase_reporter: PhaseReporter,
        status_reporter: StatusReporter,
        errors: ErrorBoundary,
    ) -> None:
        self._merger = merger
        self._alert_sender = alert_sender
        self._phase_reporter = phase_reporter
        self._status_reporter = status_reporter
        self._errors = errors

    @property
    def problems(self) -> dict[str, str]:
        return self._status_reporter.problems

    def handle_events(self, events: Sequence[TimedEvent[PipelineEvent]]) -> None:
        shouts = []
        for timed in events:
            if isinstance(timed.event, Shout):
                shouts.append(cast(TimedEvent[Shout], timed))
            else:
                self._phase_reporter.record_phase(timed.microphone, timed.event)
        for report in self._merger.push(shouts):
            self._alert_sender.send_alert(report.event, report.captured_at)
            if report.event.severity == "alarm":  # the journal in the status reveals a missed alert to subscribers
                self._status_reporter.request_heartbeat()
        self._publish_phase(events[-1].captured_at)

    def handle_health(self, now: float, microphones: Sequence[MicrophoneState], problems: dict[str, str]) -> None:
        self._publish_phase(now)
        with self._errors.guard("status"):
            self._status_reporter.update(now, microphones, problems)

    def _publish_phase(self, captured_at: float) -> None:
        with self._errors.guard("phase"):
            self._phase_reporter.publish_if_changed(captured_at)
