"""Converts the box's shout events into alerts with UTC timestamps, and sends them."""

import logging
from collections.abc import Callable

from detector.daemon.delivery.sink import Sink
from detector.daemon.monitoring import linux
from detector.daemon.monitoring.metrics import Metrics
from detector.protocol.message_factory import MessageFactory
from detector.protocol.reports import AlertContext, ShoutReport

log = logging.getLogger(__name__)


class AlertSender:
    """`get_context` returns the fields of a shout message that do not come from the audio."""

    def __init__(
        self,
        message_factory: MessageFactory,
        sink: Sink,
        metrics: Metrics,
        get_context: Callable[[], AlertContext],
        *,
        has_onvif: bool,
    ) -> None:
        self._message_factory = message_factory
        self._sink = sink
        self._metrics = metrics
        self._get_context = get_context
        self._has_onvif = has_onvif
        self._was_alarm = False
        self._is_onvif_pending = False

    def send_alert(self, report: ShoutReport, captured_at: float) -> None:
        """Send `report`, whose deciding sample was captured at the monotonic time `captured_at`."""
        context = self._get_context()
        alert = self._message_factory.create_shout(report, linux.convert_to_unix_time(captured_at), context)
        self._sink.send_alert(alert, captured_at)

        is_new_event = report.state == "start"
        is_new_alarm = alert.is_alarm and (is_new_event or not self._was_alarm)
        self._was_alarm = alert.is_alarm
        self._metrics.events.inc(is_new_event)
        self._metrics.alarms.inc(is_new_alarm)
        if is_new_event or is_new_alarm:
            log.info("shout %s: %s, confidence %.2f", alert.event_id, report.severity, report.confidence)
            self._is_onvif_pending = is_new_alarm and self._has_onvif
        # The ONVIF format cannot flag a notice, a test or a quiet period, so it carries only real alarms.
        if self._is_onvif_pending and not (self._message_factory.is_test or context.quiet):
            self._is_onvif_pending = False
            self._sink.send_alert(self._message_factory.create_onvif_event(alert), captured_at)

    def send_test_alert(self, report: ShoutReport, captured_at: float, event_id: str) -> None:
        """Send `report` flagged as a test, without counting it in the metrics. Thread-safe."""
        unix_s = linux.convert_to_unix_time(captured_at)
        alert = self._message_factory.create_shout(report, unix_s, self._get_context(), test_event_id=event_id)
        self._sink.send_alert(alert, captured_at)
