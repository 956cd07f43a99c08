"""A process that loads Apprise once, and forks a child for each request.

Apprise cannot interrupt a plugin, and its plugins read responses without a limit. A child has a deadline and a memory
limit instead. Standard input is a socket on which each request's own socket arrives. The process exits at its end.
"""

import json
import os
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import apprise
import requests

from detector.dashboard.loopback import is_loopback
from detector.dashboard.notifications.apprise_markup import notify_service

MAX_RESPONSE_BYTES = 1024 * 1024
MAX_MEMORY_BYTES = 256 * 1024 * 1024


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the children
    apprise.Apprise.instantiate("json://localhost")  # loads every plugin, and connects to nothing
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _serve_request(connection)
                finally:
                    os._exit(0)


def _serve_request(connection: socket.socket) -> None:
    """Respond with a JSON line for each recipient that accepts the page, and one for the result."""
    request = json.loads(connection.makefile("rb").readline())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, request["timeout_s"])  # the signal ends the process
    with suppress(OSError, ValueError):  # a sandbox may forbid the call, or have set a lower limit
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))

    def send_line(**fields: str | None) -> None:
        connection.sendall(json.dumps(fields).encode() + b"\n")

    try:
        error_message = _send_page(request, lambda recipient: send_line(recipient=recipient))
    except Exception as error:
        error_message = f"Apprise raised {type(error).__name__}"
    send_line(error=error_message)


def _send_page(request: dict[str, Any], on_accepted: Callable[[str], None]) -> str | None:
    """Return the cause of the failure, or None."""
    statuses = _patch_http_adapter()
    asset = apprise.AppriseAsset(http_redirects=False, reject_url="*")  # it downloads no template or attachment
    service = apprise.Apprise.instantiate(request["url"], asset)
    if service is None:
        return "Apprise does not accept this URL"
    # Apprise's default of 4 s would fail a slow gateway that has sent the page, and each retry would send it again.
    service.socket_read_timeout = request["timeout_s"]
    _track_recipients(service, request["skipped_recipients"], on_accepted)
    if "body" not in request or notify_service(service, request["title"], request["body"], request["notify_type"]):
        return None
    return f"HTTP {statuses[-1]}" if statuses else "the service is unreachable, or has rejected the page"


def _track_recipients(service: Any, skipped: list[str], on_accepted: Callable[[str], None]) -> None:
    """Replace Apprise's record of who has accepted a page, which does not outlast this process."""

    def mark_delivered(key: object, per_message: bool = False) -> None:
        if not per_message and isinstance(key, str | int | tuple):  # other keys do not name a recipient
            on_accepted(repr(key))

    service.mark_delivered = mark_delivered
    service.is_delivered = lambda key, per_message=False: not per_message and repr(key) in skipped


def _patch_http_adapter() -> list[int]:
    """Make every plugin ignore redirects, truncate responses, and use no proxy for loopback.

    Return a list that gets the status of each response.
    """
    statuses: list[int] = []
    send_request = requests.adapters.HTTPAdapter.send

    def send_bounded_request(adapter: Any, request: Any, **options: Any) -> requests.Response:
        if is_loopback(urlsplit(request.url).hostname or ""):
            options["proxies"] = {}
        response = send_request(adapter, request, **options)
        statuses.append(response.status_code)
        if response.is_redirect:
            del response.headers["location"]
        with response:
            response._content = response.raw.read(MAX_RESPONSE_BYTES, decode_content=True) or b""
        response._content_consumed = True
        return response

    requests.adapters.HTTPAdapter.send = send_bounded_request  # type: ignore[assignment, method-assign]
    return statuses


if __name__ == "__main__":
    main()
