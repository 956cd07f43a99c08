"""Flow control for publishing, shared by the daemon and the dashboard."""

import math
import socket
import time
from collections.abc import Iterator

from detector.protocol.mqtt.connection import BrokerError, Connection


class InFlightWindow[T]:
    """The unacknowledged messages of one connection, each identified by a token that the caller chooses."""

    def __init__(self, connection: Connection, puback_timeout_s: float = math.inf) -> None:
        self._connection = connection
        self._puback_timeout_s = puback_timeout_s
        self._in_flight: dict[int, tuple[T, float]] = {}  # the token and the PUBACK's deadline, by packet id

    def __iter__(self) -> Iterator[T]:
        return (token for token, _ in self._in_flight.values())

    def __len__(self) -> int:
        return len(self._in_flight)

    def count_free(self, window_size: float = math.inf) -> int:
        """Return how many more messages fit within both `window_size` and the broker's Receive Maximum."""
        return max(int(min(window_size, self._connection.max_in_flight)) - len(self), 0)

    def publish(self, token: T, topic: str, payload: str | bytes, *, retain: bool = False) -> None:
        packet_id = self._connection.publish_payload(topic, payload, retain=retain)
        self._in_flight[packet_id] = token, time.monotonic() + self._puback_timeout_s

    def poll(self, timeout_s: float, wake_socket: socket.socket | None = None) -> list[tuple[T, str | None]]:
        """Poll the connection, and return each acknowledged token with the reason for its denial, or None.

        Raise BrokerError if the connection is lost or a PUBACK is overdue.
        """
        now = time.monotonic()
        if any(now > deadline for _, deadline in self._in_flight.values()):
            raise BrokerError(f"{self._connection.broker} has stopped acknowledging; check the broker and the network")
        return [
            (self._in_flight.pop(packet_id)[0], str(reason) if reason.is_failure else None)
            for packet_id, reason in self._connection.poll(timeout_s, wake_socket)
            if packet_id in self._in_flight
        ]
