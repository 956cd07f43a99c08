"""Sends signed webhooks, as Standard Webhooks specifies them."""

import base64
import hashlib
import hmac
import http.client
import re
import socket
import ssl
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

import msgspec

from detector.dashboard.loopback import is_loopback
from detector.dashboard.notifications.notification import DeliveryError, Notification
from detector.dashboard.notifications.proxy import find_proxy
from detector.errors import InputError, format_exception_cause
from detector.protocol.field_types import format_timestamp

REQUEST_TIMEOUT_S = 10.0
TYPE_BY_EVENT = {"carriage_fault": "carriage.fault", "test": "test"}  # any other event has the prefix `incident.`
TUNNEL_ERROR_PATTERN = re.compile(r"Tunnel connection failed: (\d+)")  # as raised by http.client
URL_PUNCTUATION = "/%:@!$&'()*+,;=?"


class WebhookSender:
    """Follows no redirect, and does not read the response's body."""

    def __init__(self, url: str, keys: Sequence[bytes], ca_file: Path | None, page_url: str) -> None:
        """Each of `keys` signs every request. Raises InputError, which does not quote `url`."""
        try:
            parts = urlsplit(url.strip())
            self._host = (parts.hostname or "").encode("idna").decode()
            self._port = parts.port or (http.client.HTTPS_PORT if parts.scheme == "https" else http.client.HTTP_PORT)
            if parts.scheme not in ("http", "https") or not self._host or "@" in parts.netloc or parts.port == 0:
                raise ValueError
            self._tls = _create_tls_context(ca_file) if parts.scheme == "https" else None
            http.client.HTTPConnection(self._host, self._port)  # validates the host
        except ValueError, http.client.InvalidURL:
            raise InputError("webhook is not a URL, or has a login; write https://HOST/PATH") from None
        if not self._tls and not is_loopback(self._host):
            raise InputError("webhook uses plain http, which is only for loopback; use https://")
        self._proxy = find_proxy(parts.geturl())
        self._path = quote((parts.path or "/") + (parts.query and f"?{parts.query}"), safe=URL_PUNCTUATION)
        self._keys = keys
        self._page_url = page_url

    def send_notifications(self, notifications: Sequence[Notification]) -> None:
        (notification,) = notifications
        body = self._encode_body(notification)
        try:
            status = self._post_body(body, self._build_headers(notification, body))
        except TimeoutError:
            raise DeliveryError(f"no response within {REQUEST_TIMEOUT_S:g} s") from None
        except ssl.SSLCertVerificationError as error:
            raise DeliveryError(f"its certificate is not trusted: {error.verify_message}") from None
        except OSError as error:
            raise DeliveryError(self._format_connection_error(error)) from None
        except http.client.HTTPException:
            raise DeliveryError("the response is not valid HTTP") from None
        if status // 100 != 2:
            raise DeliveryError(f"HTTP {status}")

    def _format_connection_error(self, error: OSError) -> str:
        cause = format_exception_cause(error)
        if match := TUNNEL_ERROR_PATTERN.match(cause):  # the rest quotes the proxy's response
            return f"HTTP {match[1]} from the proxy"
        return f"{cause} (through the proxy)" if self._proxy else cause

    def _encode_body(self, notification: Notification) -> bytes:
        return msgspec.json.encode(
            {
                "type": TYPE_BY_EVENT.get(notification.event, f"incident.{notification.event}"),
                "timestamp": format_timestamp(notification.at_s),
                "data": notification.incident or notification.fault or {"url": self._page_url},
            }
        )

    def _build_headers(self, notification: Notification, body: bytes) -> dict[str, str]:
        identity = f"{self._host}:{self._port}{self._path} {notification.key}"
        message_id = f"msg_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
        timestamp = str(int(time.time()))
        digests = (hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256") for key in self._keys)
        return {
            "Content-Type": "application/json",
            "User-Agent": "shout-detector",
            "Connection": "close",
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests),
        }

    def _post_body(self, body: bytes, headers: dict[str, str]) -> int:
        """Return the HTTP status. A socket's timeout restarts with each byte, so a timer enforces the deadline."""
        deadline = time.monotonic() + REQUEST_TIMEOUT_S
        with closing(self._create_connection()) as connection:
            timer = threading.Timer(REQUEST_TIMEOUT_S, _abort_connection, [connection])
            timer.daemon = True
            timer.start()
            try:
                connection.connect()
                if time.monotonic() >= deadline:  # the timer cannot abort a TCP or TLS handshake
                    raise TimeoutError
                connection.request("POST", self._path, body, headers)
                with connection.getresponse() as response:
                    return response.status
            finally:
                timer.cancel()
                if time.monotonic() >= deadline:
                    raise TimeoutError

    def _create_connection(self) -> http.client.HTTPConnection:
        if not self._tls:
            return http.client.HTTPConnection(self._host, self._port, timeout=REQUEST_TIMEOUT_S)
        host, port = (self._proxy.host, self._proxy.port) if self._proxy else (self._host, self._port)
        connection = http.client.HTTPSConnection(host, port, timeout=REQUEST_TIMEOUT_S, context=self._tls)
        if self._proxy:
            connection.set_tunnel(self._host, self._port, self._proxy.headers)
        return connection


def _abort_connection(connection: http.client.HTTPConnection) -> None:
    if open_socket := connection.sock:
        with suppress(OSError):
            socket.socket.shutdown(open_socket, socket.SHUT_RDWR)  # SSLSocket's own method is not thread-safe


def _create_tls_context(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"ca_file: {error.strerror}; give a readable PEM file") from None
