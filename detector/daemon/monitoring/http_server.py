"""Serves /metrics and /health over HTTP."""

import json
import logging
import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from detector.error_boundary import ErrorBoundary

log = logging.getLogger(__name__)

RETRY_INTERVAL_S = 5.0


class MonitoringServer:
    """Retries an `address` that is in use or not configured yet, so that a failed bind never stops detection."""

    def __init__(
        self,
        address: tuple[str, int],
        registry: CollectorRegistry,
        get_problems: Callable[[], dict[str, str]],
        errors: ErrorBoundary,
    ) -> None:
        def build_response(path: str) -> tuple[HTTPStatus, str, bytes]:
            if path == "/metrics":
                return HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(registry)
            if path not in ("/health", "/healthz"):
                return HTTPStatus.NOT_FOUND, "text/plain", b"Try /metrics or /health\n"
            problems = get_problems()
            body = json.dumps({"state": "degraded" if problems else "online", "problems": problems}).encode()
            return HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK, "application/json", body

        class Handler(BaseHTTPRequestHandler):
            timeout = 5

            def do_GET(self) -> None:
                status, content_type, body = HTTPStatus.INTERNAL_SERVER_ERROR, "text/plain", b"See the box's log\n"
                with errors.guard("http_request"):
                    status, content_type, body = build_response(self.path.partition("?")[0])
                self.send_response(status)
                self.send_header("Content-Type", content_type)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: object) -> None:
                """Disable the access log."""

        class Server(ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
            timeout = 1.0
            server_bind = TCPServer.server_bind  # HTTPServer.server_bind makes a DNS query

            def handle_error(self, *_: object) -> None:
                """Ignore clients that disconnect early."""

        self._stop_event = threading.Event()
        threading.Thread(
            target=self._serve_requests, args=(lambda: Server(address, Handler), address), name="http", daemon=True
        ).start()

    def _serve_requests(self, create_server: Callable[[], ThreadingHTTPServer], address: tuple[str, int]) -> None:
        has_warned = False
        while not self._stop_event.is_set():
            try:
                with create_server() as server:
                    log.info("metrics and health on http://%s:%d/metrics and /health", *server.server_address[:2])
                    while not self._stop_event.is_set():
                        server.handle_request()
            except OSError as error:
                if not has_warned:
                    message = "cannot serve metrics on %s:%d: %s; choose another address with --metrics"
                    log.warning(message, *address, error.strerror)
                has_warned = True
                self._stop_event.wait(RETRY_INTERVAL_S)

    def close(self) -> None:
        self._stop_event.set()
