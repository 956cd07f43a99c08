"""The destination of the daemon's messages: a broker, or standard output. Only `close` may block."""

from typing import Protocol

from detector.protocol.codec import Alert, Message
from detector.protocol.messages import JournalSpan
from detector.protocol.mqtt.connection import MessageHandler


class Sink(Protocol):
    @property
    def problems(self) -> dict[str, str]: ...

    @property
    def connection_problem(self) -> str | None:
        """Separate from `problems`, because a status that reported it could not be published."""

    @property
    def pending_count(self) -> int: ...

    @property
    def lost_count(self) -> int: ...

    @property
    def journal_spans(self) -> tuple[JournalSpan, ...]: ...

    @property
    def unlisted_boot_count(self) -> int: ...

    def send_alert(self, alert: Alert, captured_at: float) -> None: ...

    def publish_retained(self, message: Message) -> None: ...

    def subscribe(self, topic: str, handler: MessageHandler, *, is_optional: bool = False) -> None:
        """Subscribe to the filter `topic`. If it `is_optional`, a denial is not reported."""

    def close(self, timeout_s: float) -> None: ...
