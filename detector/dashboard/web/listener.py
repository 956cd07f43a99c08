"""The listening socket, which bounds the count and the idle time of HTTP connections."""

import logging
import resource
import socket
import time
from collections import OrderedDict
from contextlib import suppress
from typing import Any, NamedTuple

from starlette.types import Scope

log = logging.getLogger(__name__)

MAX_CONNECTION_COUNT = 1000
MAX_CLOSING_FRACTION = 1 / 8  # of the limit, for evicted connections that the event loop has yet to close
ANONYMOUS_IDLE_TIMEOUT_S = 15.0
AUTHENTICATED_IDLE_TIMEOUT_S = 120.0
WARNING_INTERVAL_S = 600.0

type _Endpoints = tuple[object, object]  # the client's host and port, and the server's


class _Connection(NamedTuple):
    socket: socket.socket
    active_at: float


class BoundedListener(socket.socket):
    """At its limit, it makes room for a new connection by evicting the one that has been idle longest.

    Connections that have shown a credential have half of the limit to themselves, so others cannot displace them.
    Counting at `accept` also covers unfinished TLS handshakes. Use it on the event loop's thread only.
    """

    def __init__(self, listener: socket.socket) -> None:
        """Take over the descriptor of `listener`."""
        super().__init__(fileno=listener.detach())
        # The other descriptors are left for the history, the broker and the static files.
        self._max_count = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, MAX_CONNECTION_COUNT)
        self._anonymous: OrderedDict[_Endpoints, _Connection] = OrderedDict()
        self._authenticated: OrderedDict[_Endpoints, _Connection] = OrderedDict()
        self._closing: list[socket.socket] = []
        self._next_warning_at = 0.0

    def accept(self) -> tuple[socket.socket, Any]:
        self._closing = [connection for connection in self._closing if connection.fileno() >= 0]
        if len(self._closing) > MAX_CLOSING_FRACTION * self._max_count:
            raise BlockingIOError  # the event loop closes them, and then calls again
        connection, address = super().accept()
        if self._is_full():
            self._remove_closed()
        if self._is_full():
            self._evict_oldest(max(self._anonymous, self._authenticated, key=len))
            self._warn_of_limit()
        endpoints = address[:2], connection.getsockname()[:2]
        for pool in (self._anonymous, self._authenticated):
            pool.pop(endpoints, None)  # an earlier connection from the same port
        self._anonymous[endpoints] = _Connection(connection, time.monotonic())
        return connection, address

    def record_activity(self, scope: Scope) -> None:
        """Restart the idle time of the connection of `scope`, and classify it by the request's `user`."""
        endpoints = scope["client"], scope["server"]
        if entry := self._anonymous.pop(endpoints, None) or self._authenticated.pop(endpoints, None):
            pool = self._authenticated if scope.get("user") else self._anonymous
            pool[endpoints] = _Connection(entry.socket, time.monotonic())

    async def close_idle(self) -> None:
        """Close the connections on which no request has begun, and no response has advanced, within their timeout."""
        self._remove_closed()
        now = time.monotonic()
        for pool, timeout_s in (
            (self._anonymous, ANONYMOUS_IDLE_TIMEOUT_S),
            (self._authenticated, AUTHENTICATED_IDLE_TIMEOUT_S),
        ):
            while pool and now - next(iter(pool.values())).active_at > timeout_s:
                self._evict_oldest(pool)

    def _is_full(self) -> bool:
        return len(self._anonymous) + len(self._authenticated) >= self._max_count

    def _remove_closed(self) -> None:
        for pool in (self._anonymous, self._authenticated):
            for endpoints in [endpoints for endpoints, entry in pool.items() if entry.socket.fileno() < 0]:
                del pool[endpoints]

    def _evict_oldest(self, pool: OrderedDict[_Endpoints, _Connection]) -> None:
        _, entry = pool.popitem(last=False)
        with suppress(OSError):  # the client has disconnected
            entry.socket.shutdown(socket.SHUT_RDWR)
        self._closing.append(entry.socket)

    def _warn_of_limit(self) -> None:
        if time.monotonic() >= self._next_warning_at:
            self._next_warning_at = time.monotonic() + WARNING_INTERVAL_S
            log.warning("%d HTTP connections are open, which is the limit; closing the idle ones", self._max_count)
