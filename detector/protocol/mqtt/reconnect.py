"""Maintains a connection to the broker, for a box and for the dashboard."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable

from detector.error_boundary import ErrorBoundary
from detector.protocol.mqtt.connection import MAX_CONNECT_TIMEOUT_S, BrokerError, BrokerTimeoutError, Connection
from detector.settings.broker import BrokerAddress
from detector.throttled_log import ThrottledLogger

log = logging.getLogger(__name__)

RECONNECT_DELAY_RANGE_S = (0.5, 1.5)  # jitter, so that a train's boxes do not all reconnect at once
# A short timeout notices the end of an outage soon, and a long one suits a slow link. So the attempts alternate.
CONNECT_TIMEOUTS_S = (2.5, 5.0, 2.5, MAX_CONNECT_TIMEOUT_S)
STABLE_DURATION_S = 10.0
MIN_UNSTABLE_CONNECTIONS = 4


class Reconnector:
    def __init__(self, broker: BrokerAddress, errors: ErrorBoundary) -> None:
        self._broker = broker
        self._errors = errors
        self._log = ThrottledLogger(log)
        self._timeout_count = 0  # since the last connection
        self._connected_at = -math.inf
        self.short_connection_count = 0  # consecutive connections that were lost within STABLE_DURATION_S
        self.problem: str | None = f"not connected to {broker} yet"

    @property
    def instability(self) -> str | None:
        """The cause to report while each connection is lost soon after it is made. Thread-safe."""
        is_recent = time.monotonic() - self._connected_at < STABLE_DURATION_S
        is_unstable = is_recent and self.short_connection_count >= MIN_UNSTABLE_CONNECTIONS
        return f"each connection to {self._broker} is lost within seconds" if is_unstable else None

    def run(
        self, connect: Callable[[float], Connection], serve: Callable[[Connection], None], stop_event: threading.Event
    ) -> None:
        """Call `serve(connect(timeout_s))` until `stop_event` is set. Any exception leads to a reconnect."""
        while True:
            try:
                self._run_session(connect(CONNECT_TIMEOUTS_S[self._timeout_count % len(CONNECT_TIMEOUTS_S)]), serve)
            except BrokerError as error:
                self._timeout_count += isinstance(error, BrokerTimeoutError)
                if str(error) != self.problem:
                    self._log.log_line(logging.WARNING, str(error))
                self.problem = str(error)
            except Exception as error:
                self._errors.record_error("mqtt_session", error)
                self.problem = f"the MQTT session ended with an unexpected {type(error).__name__}; read the log"
            if stop_event.wait(random.uniform(*RECONNECT_DELAY_RANGE_S)):
                return

    def _run_session(self, connection: Connection, serve: Callable[[Connection], None]) -> None:
        if time.monotonic() - self._connected_at > STABLE_DURATION_S:
            self.short_connection_count = 0
        self._connected_at = time.monotonic()
        self._timeout_count = 0
        try:
            self._log.log_line(logging.INFO, f"connected to {connection.broker} with MQTT {connection.version}")
            self.problem = None
            serve(connection)
            connection.close()
        except BrokerError:
            is_short = time.monotonic() - self._connected_at < STABLE_DURATION_S
            self.short_connection_count = self.short_connection_count + 1 if is_short else 0
            raise
        finally:
            connection.abort()  # after an error, this makes the broker publish the will
