"""Prints messages as JSON lines when no broker is configured."""

import contextlib
import json
import os
import queue
import threading

from detector.protocol.codec import Alert, Message
from detector.protocol.mqtt.connection import MessageHandler
from detector.protocol.problems import DeliveryProblem

MAX_PENDING_MESSAGES = 10_000


class StdoutSink:
    """Writes on its own thread, because a full pipe would otherwise block detection."""

    connection_problem = None
    journal_spans = ()
    unlisted_boot_count = 0

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._queue: queue.Queue[Message | None] = queue.Queue(MAX_PENDING_MESSAGES)
        self._has_overflowed = False  # since the queue was last empty
        self.lost_count = 0
        self._thread = threading.Thread(target=self._write_messages, name="printer", daemon=True)
        self._thread.start()

    @property
    def problems(self) -> dict[str, str]:
        code = DeliveryProblem.OUTPUT_BLOCKED
        return {code: code.format_detail()} if self._has_overflowed else {}

    @property
    def pending_count(self) -> int:
        return self._queue.unfinished_tasks

    def send_alert(self, alert: Alert, captured_at: float) -> None:
        self.publish_retained(alert.message)

    def publish_retained(self, message: Message) -> None:
        try:
            self._queue.put_nowait(message)
        except queue.Full:
            self.lost_count += 1
            self._has_overflowed = True

    def subscribe(self, topic: str, handler: MessageHandler, *, is_optional: bool = False) -> None:
        """Do nothing: without a broker, no message arrives."""

    def close(self, timeout_s: float) -> None:
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait(None)
        self._thread.join(timeout_s)

    def _write_messages(self) -> None:
        while message := self._queue.get():
            # Bypass sys.stdout, whose lock would block the interpreter's exit.
            os.write(self._descriptor, json.dumps({"topic": message.topic, **message.payload}).encode() + b"\n")
            if self._queue.empty():
                self._has_overflowed = False
            self._queue.task_done()
        self._queue.task_done()
