"""Simulates a guard's phone: an HTTP server on loopback that prints the pages that Apprise posts to it."""

import json
import secrets
import textwrap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from detector.threads import run_in_background

POLL_INTERVAL_S = 0.2
INDENT = " " * 9  # as wide as the time before a message


@contextmanager
def run_pager(directory: Path) -> Iterator[Path]:
    """Yield a file in `directory` that holds the server's Apprise URL."""
    path = f"/{secrets.token_hex()}"  # so that no other program can print to the terminal

    class PageHandler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            if self.path != path:
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            page = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = f"Page to the guards: {page['title']}\n{textwrap.indent(page['message'], '  ')}\n"
            print(textwrap.indent(text, INDENT), end="", flush=True)  # in one write, since other threads print too
            self.send_response(HTTPStatus.OK)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    def serve_pages(stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            server.handle_request()

    with ThreadingHTTPServer(("127.0.0.1", 0), PageHandler) as server:
        server.timeout = POLL_INTERVAL_S
        url_path = directory / "guards.txt"
        url_path.write_text(f"json://127.0.0.1:{server.server_port}{path}\n", encoding="utf-8")
        with run_in_background(serve_pages):
            yield url_path
