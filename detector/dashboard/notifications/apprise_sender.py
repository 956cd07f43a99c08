"""Sends pages through Apprise, which runs in child processes: see `apprise_server`."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence

from detector.dashboard.notifications.notification import MAX_PENDING_COUNT, DeliveryError, Notification
from detector.dashboard.notifications.page_text import format_page
from detector.errors import format_exception_cause

SERVER_COMMAND = (sys.executable, "-P", "-m", "detector.dashboard.notifications.apprise_server")
PAGE_TIMEOUT_S = 20.0
START_TIMEOUT_S = 60.0
NOTIFY_TYPE_BY_EVENT = {"taken": "info", "closed": "success", "carriage_fault": "warning", "test": "info"}


class AppriseClient:
    """Thread-safe. Starts the server at the first request, and again if it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def close(self) -> None:
        with self._lock:
            self._stop_server()

    def run_request(self, recipients: set[str], **request: str) -> None:
        """Send the page in `request` to its `url`, or without a `body` only validate `url`. Raises DeliveryError.

        The URL's recipients that are in `recipients` are skipped, and those that accept the page are added to it.
        """
        content = json.dumps(request | {"timeout_s": PAGE_TIMEOUT_S, "skipped_recipients": list(recipients)})
        try:
            connection, peer = socket.socketpair()
            with connection, connection.makefile("rb") as lines:
                with peer, self._lock:
                    socket.send_fds(self._ensure_server(), [b"."], [peer.fileno()])
                connection.settimeout(START_TIMEOUT_S + PAGE_TIMEOUT_S)
                connection.sendall(f"{content}\n".encode())
                while "recipient" in (result := json.loads(lines.readline() or "{}")):
                    recipients.add(result["recipient"])
        except OSError as error:
            raise DeliveryError(f"Apprise cannot run: {format_exception_cause(error)}") from None
        if error_message := result.get("error", f"no response within {PAGE_TIMEOUT_S:g} s"):
            raise DeliveryError(error_message)

    def _ensure_server(self) -> socket.socket:
        if self._server and self._server[0].poll() is None:
            return self._server[1]
        if importlib.util.find_spec("apprise") is None:
            raise ModuleNotFoundError(name="apprise")
        self._stop_server()
        control, peer = socket.socketpair()
        with peer:
            process = subprocess.Popen(
                SERVER_COMMAND,
                stdin=peer.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # Apprise's log and tracebacks quote URLs and responses
                env=os.environ | {"NETRC": os.devnull},  # so that a request has only its URL's credentials
                start_new_session=True,
            )
        control.settimeout(PAGE_TIMEOUT_S)
        self._server = process, control
        return control

    def _stop_server(self) -> None:
        if self._server:
            (process, control), self._server = self._server, None
            control.close()
            process.kill()
            process.wait()


class AppriseSender:
    """A URL may name several recipients. A retry for one of them does not page the others again, until a restart."""

    def __init__(self, client: AppriseClient, url: str, page_url: str) -> None:
        self._client = client
        self._url = url
        self._page_url = page_url
        self._lock = threading.Lock()
        self._recipients_by_key: OrderedDict[str, set[str]] = OrderedDict()  # who has accepted a failed notification

    def send_notifications(self, notifications: Sequence[Notification]) -> None:
        page = format_page(notifications, self._page_url)
        notify_type = NOTIFY_TYPE_BY_EVENT.get(notifications[0].event, "failure")
        with self._lock:
            earlier = {item.key: self._recipients_by_key.pop(item.key, set()) for item in notifications}
        recipients = set.intersection(*earlier.values())
        try:
            self._client.run_request(recipients, url=self._url, notify_type=notify_type, **page._asdict())
        except DeliveryError:
            with self._lock:
                self._recipients_by_key |= {key: recipients | accepted for key, accepted in earlier.items()}
                while len(self._recipients_by_key) > MAX_PENDING_COUNT:
                    self._recipients_by_key.popitem(last=False)
            raise
