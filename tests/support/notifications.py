"""An HTTP receiver on loopback, and notification channels that record instead of sending."""

import base64
import json
import threading
import time
from contextlib import AbstractContextManager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

from detector.dashboard.notifications.notification import Channel, DeliveryError
from detector.dashboard.notifications.page_text import format_page
from detector.settings.notifications import NotificationTarget
from tests.support.machine import allocate_port

KEY = bytes(range(32))
SECRET = f"whsec_{base64.b64encode(KEY).decode()}"
PAGE_URL = "https://room.example/shout/"


def respond_with(status, *headers):
    """Return a `Receiver.respond` that sends `status` and the lines `headers`."""
    text = "\r\n".join((f"HTTP/1.1 {status} X", "Content-Length: 0", "Connection: close", *headers, "", ""))
    return lambda stream, _: stream.write(text.encode())


def respond_never(_, stop_event):
    stop_event.wait()


def respond_endlessly(prefix, chunk, interval_s=0.02):
    def write_chunks(stream, stop_event):
        stream.write(prefix)
        while not stop_event.wait(interval_s):
            stream.write(chunk)

    return write_chunks


class Receiver(AbstractContextManager):
    """Records each request, and then calls `respond(stream, stop_event)`."""

    def __init__(self, respond=None, tls_context=None):
        self.port = allocate_port()
        self.url = f"http://127.0.0.1:{self.port}/hook"
        self.requests = []
        self.respond = respond or respond_with(200)
        self._stop_event = threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                received_s = time.time()
                body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
                if len(body) < length:  # the sender was killed
                    return
                respond = receiver.respond
                request = SimpleNamespace(path=self.path, headers=dict(self.headers), body=body, received_s=received_s)
                receiver.requests.append(request)
                with suppress(OSError):
                    respond(self.wfile, receiver._stop_event)

            do_CONNECT = do_GET = do_POST  # noqa: N815

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if tls_context:
            self._server.socket = tls_context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def payloads(self):
        return [json.loads(request.body) for request in self.requests]

    def __exit__(self, *_):
        self._stop_event.set()
        self._server.shutdown()
        self._server.server_close()


def write_config(directory, webhooks, **options):
    """Write a dashboard's settings with `webhooks`, which maps names to URLs, and return the file's path."""
    (directory / "hook.secret").write_text(f"{SECRET}\n")
    targets = [{"name": name, "webhook": url, "secret_file": "hook.secret"} for name, url in webhooks.items()]
    path = directory / "dashboard.yaml"
    path.write_text(json.dumps({"dashboard": {"notifications": targets, "public_url": PAGE_URL, **options}}))
    return path


class RecordingSender:
    """An attempt fails if `is_rejected` holds for one of its notifications."""

    def __init__(self):
        self.attempts = []
        self.batches = []
        self.is_rejected = lambda _: False

    def send_notifications(self, notifications):
        self.attempts.append(notifications)
        if any(map(self.is_rejected, notifications)):
            raise DeliveryError("HTTP 503")
        self.batches.append(notifications)

    @property
    def events(self):
        """The event and the subject of each delivered notification."""
        return [(item.event, item.subject) for batch in self.batches for item in batch]

    @property
    def pages(self):
        return [format_page(batch, PAGE_URL) for batch in self.batches]


def create_webhook_channel(name="recorder", fingerprint=None, **options):
    target = NotificationTarget(name, "https://video.example/", Path("hook.secret"), **options)
    return Channel(name, target, fingerprint or name, RecordingSender())


def create_paging_channel(name="guards", **options):
    return Channel(name, NotificationTarget(name, apprise_file=Path("guards.txt"), **options), name, RecordingSender())


def deliver_due(harness, duration_s=0, step_s=1):
    """Make every attempt that is due now, and in each `step_s` of the next `duration_s`."""
    for index in range(round(duration_s / step_s) + 1):
        if index:
            harness.advance_time(step_s)
        harness.database.try_flush()
        for queue in harness.services.notifications.queues:
            while queue.deliver_batch():
                pass


def raise_alarms(harness, count, train_prefix="T", **fields):
    """Raise an alarm that has ended in each of `count` trains."""
    for index in range(count):
        harness.receive(harness.create_box(f"{train_prefix}{index + 1}").create_shout(state="end", **fields))
