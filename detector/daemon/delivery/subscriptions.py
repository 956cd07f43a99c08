"""The topics that a box subscribes to, and whether the broker grants them."""

import math
from collections.abc import Collection

from paho.mqtt.client import topic_matches_sub

from detector.error_boundary import ErrorBoundary
from detector.protocol.mqtt.connection import Connection, MessageHandler, ReceivedMessage
from detector.protocol.problems import DeliveryProblem

RETRY_INTERVAL_S = 60.0
MAX_MISSED_SUBACKS = 3


class SubscriptionManager:
    """Any thread may add a handler. The other methods run on the publisher's thread, and never wait for a SUBACK."""

    def __init__(self, errors: ErrorBoundary) -> None:
        self._errors = errors
        self._handlers: dict[str, MessageHandler] = {}
        self._requested_handlers: dict[str, MessageHandler] | None = None
        self._optional_topics: frozenset[str] = frozenset()
        self._echo_topics: Collection[str] = ()
        self._skips_optional = False
        self.denied_topics: list[str] = []
        self._missed_suback_count = 0  # consecutive connections that ended before their SUBACK
        self._is_suback_pending = False
        self._retry_at = math.inf

    @property
    def problems(self) -> dict[str, str]:
        code, topics = DeliveryProblem.SUBSCRIPTION_DENIED, ", ".join(self.denied_topics)
        return {code: code.format_detail(f"the broker denies a subscription to {topics}")} if topics else {}

    def add_handler(self, topic: str, handler: MessageHandler, *, is_optional: bool = False) -> None:
        """Register a `handler` that does not block. Each call makes the broker resend all retained messages."""
        if is_optional:
            self._optional_topics |= {topic}
        self._handlers = self._handlers | {topic: handler}

    def dispatch_message(self, message: ReceivedMessage) -> None:
        with self._errors.guard("mqtt_message"):
            for topic_filter, handler in self._handlers.items():
                if topic_matches_sub(topic_filter, message.topic):
                    handler(message)

    def reset_session(self, now: float, echo_topics: Collection[str]) -> None:
        """Prepare for a new connection, which also subscribes to `echo_topics`.

        If the broker disconnects on SUBSCRIBE, omit the optional topics, and then back off so that alerts get through.
        """
        self._echo_topics = echo_topics
        self._skips_optional = self._is_suback_pending
        self._missed_suback_count = self._missed_suback_count + 1 if self._is_suback_pending else 0
        self._is_suback_pending = False
        self._requested_handlers = None
        if self._missed_suback_count >= MAX_MISSED_SUBACKS:
            self._requested_handlers = self._handlers
            self.denied_topics = self._list_topics(self._handlers)
            self._retry_at = now + RETRY_INTERVAL_S

    def subscribe_if_due(self, connection: Connection, now: float) -> None:
        if self._is_suback_pending and connection.denied_topics is not None:
            self._is_suback_pending = False
            self.denied_topics = [topic for topic in connection.denied_topics if topic not in self._optional_topics]
            self._retry_at = now + RETRY_INTERVAL_S if self.denied_topics else math.inf
        handlers = self._handlers
        is_due = self._requested_handlers is not handlers or now >= self._retry_at
        if is_due and not self._is_suback_pending and (topics := self._list_topics(handlers)):
            connection.subscribe(dict.fromkeys(topics, 0), wait_for_ack=False)
            self._requested_handlers = handlers
            self._is_suback_pending = True

    def _list_topics(self, handlers: dict[str, MessageHandler]) -> list[str]:
        skipped = self._optional_topics if self._skips_optional else ()
        return [topic for topic in dict.fromkeys([*handlers, *self._echo_topics]) if topic not in skipped]
