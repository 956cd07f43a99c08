"""Detects another box that publishes under this box's train and carriage. Each would mask the other's failure."""

import math
import time
from collections.abc import Callable, Mapping

from detector.protocol import codec
from detector.protocol.message_factory import MessageFactory
from detector.protocol.messages import HEARTBEAT_INTERVAL_S, StatusMessage
from detector.protocol.mqtt.connection import ReceivedMessage
from detector.protocol.problems import BoxProblem
from detector.protocol.reports import StatusFields

REPORT_DURATION_S = 2.5 * HEARTBEAT_INTERVAL_S


class DuplicateBoxDetector:
    """Subscribes to the box's own status topic."""

    def __init__(self, message_factory: MessageFactory) -> None:
        self._boot_id = message_factory.boot
        self._last_seen_at = -math.inf
        self._duplicate_id = ""
        self._last_retained: StatusMessage | None = None  # of another boot
        self.topic = codec.get_topic(message_factory.prefix, StatusMessage)

    @property
    def problems(self) -> Mapping[str, str]:
        if time.monotonic() - self._last_seen_at > REPORT_DURATION_S:
            return {}
        cause = f"another box ({self._duplicate_id}) uses the same train and carriage"
        return {BoxProblem.DUPLICATE_BOX: BoxProblem.DUPLICATE_BOX.format_detail(cause)}

    def add_status_fields(self, fields: StatusFields) -> StatusFields:
        return fields

    def handle_status(self, republish_status: Callable[[], None], message: ReceivedMessage) -> None:
        """Record a foreign status. Call `republish_status` if a final status or a will has overwritten this box's."""
        try:
            status = codec.decode_payload(bytes(message.payload), StatusMessage)
        except codec.InvalidMessageError:
            return
        if message.retain:
            self._handle_retained(status)
        elif status.state in ("stopped", "lost"):
            republish_status()
        elif status.boot != self._boot_id:
            self._record_duplicate(status)

    def _handle_retained(self, status: StatusMessage) -> None:
        """Detect a box that evicts this one from the broker. Unlike an earlier run, its retained status advances."""
        if status.boot != self._boot_id:
            previous, self._last_retained = self._last_retained, status
            if previous and previous.boot == status.boot and previous.seq < status.seq:
                self._record_duplicate(status)

    def _record_duplicate(self, status: StatusMessage) -> None:
        self._duplicate_id = ascii(status.box or status.boot)
        self._last_seen_at = time.monotonic()
