"""Detects denied messages under MQTT 3.1.1, where a broker sends a PUBACK for them too.

The box subscribes to its own topics, and a message that comes back was accepted.
"""

import time
from collections.abc import Container, Hashable, KeysView
from dataclasses import dataclass

from detector.protocol.mqtt.connection import ReceivedMessage

RETRY_DELAY_RANGE_S = (1.0, 60.0)


@dataclass(frozen=True)
class _Expectation:
    topic: str
    payload: bytes
    deadline: float


class EchoTracker[T: Hashable]:
    """The messages of one connection that have not come back yet, each identified by a token."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._expectations: dict[T, _Expectation] = {}
        self._echoed: list[T] = []

    @property
    def pending_tokens(self) -> list[T]:
        return [*self._expectations, *self._echoed]

    def expect_echo(self, token: T, topic: str, payload: bytes) -> None:
        self._expectations[token] = _Expectation(topic, payload, time.monotonic() + self._timeout_s)

    def handle_message(self, message: ReceivedMessage) -> None:
        for token, expectation in list(self._expectations.items()):
            if message.payload == expectation.payload and message.topic == expectation.topic:
                del self._expectations[token]
                self._echoed.append(token)

    def pop_results(self, unacknowledged: Container[T]) -> list[tuple[T, bool]]:
        """Return each finished token, and whether it came back. One that is `unacknowledged` cannot time out."""
        now = time.monotonic()
        expired = (token for token, expectation in self._expectations.items() if now > expectation.deadline)
        overdue = [token for token in expired if token not in unacknowledged]
        for token in overdue:
            del self._expectations[token]
        echoed, self._echoed = self._echoed, []
        return [(token, True) for token in echoed] + [(token, False) for token in overdue]


class UnconfirmedAlerts:
    """The outbox keys of alerts that did not come back.

    They may have been delivered by a broker that only denies reading. So one at a time is retried, with back-off, and
    the others only once an alert has come back.
    """

    def __init__(self) -> None:
        self._keys: dict[str, None] = {}  # oldest first
        self._delay_s = RETRY_DELAY_RANGE_S[0]
        self._retry_at = 0.0

    @property
    def keys(self) -> KeysView[str]:
        return self._keys.keys()

    def add_key(self, key: str, max_count: int) -> None:
        """Withhold `key`. Beyond `max_count`, the outbox has dropped some alerts, so the oldest keys are discarded."""
        self._keys[key] = None
        self._retry_at = time.monotonic() + self._delay_s
        while len(self._keys) > max_count:
            del self._keys[next(iter(self._keys))]

    def release_one_if_due(self) -> None:
        if self._keys and time.monotonic() >= self._retry_at:
            self._keys.popitem()
            self._delay_s = min(2 * self._delay_s, RETRY_DELAY_RANGE_S[1])
            self._retry_at = time.monotonic() + RETRY_DELAY_RANGE_S[1]

    def release_all(self) -> None:
        self._keys.clear()
        self._delay_s = RETRY_DELAY_RANGE_S[0]
