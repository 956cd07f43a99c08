"""Process-wide set-up for a service: signal handlers, uncaught thread exceptions, and non-blocking logging."""

import contextlib
import logging
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from logging.handlers import QueueHandler
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detector.settings.loader import Settings

log = logging.getLogger(__name__)

MAX_PENDING_LOG_RECORDS = 1000
LOG_FLUSH_TIMEOUT_S = 0.2

SettingsReader = Callable[[], "Settings"]


class Supervisor:
    def __init__(self, read_settings: SettingsReader | None = None) -> None:
        self._is_stopping = False
        self.has_failed = False
        self._read_settings = read_settings
        self._reload_handler: Callable[[SettingsReader], None] | None = None
        self._is_reload_pending = False

    def should_stop(self) -> bool:
        return self._is_stopping or self.has_failed

    def request_stop(self, *_: object) -> None:
        self._is_stopping = True

    def request_reload(self, *_: object) -> None:
        self._is_reload_pending = True  # deferred during start-up, when the file may already have been read
        if self._reload_handler and self._read_settings:
            self._is_reload_pending = False
            self._reload_handler(self._read_settings)

    def set_reload_handler(self, handler: Callable[[SettingsReader], None]) -> None:
        """Register `handler`, which runs in a signal handler and so must neither block nor acquire a lock."""
        self._reload_handler = handler
        if self._is_reload_pending:
            self.request_reload()

    def handle_thread_exception(self, failure: Any) -> None:
        """Stop the service so that systemd restarts it. Without the thread it would look healthy and not work."""
        self.has_failed = True
        if failure.exc_type is not BrokenPipeError:
            log.error("thread %s died", failure.thread.name, exc_info=failure.exc_value)


class _DroppingHandler(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self.queue.put_nowait(record)


def _write_log_records(records: queue.Queue[logging.LogRecord | None]) -> None:
    while record := records.get():
        with contextlib.suppress(OSError):  # not through sys.stderr, whose lock could block the exit
            os.write(sys.stderr.fileno(), f"{record.getMessage()}\n".encode(errors="replace"))


@contextlib.contextmanager
def supervise_process(read_settings: SettingsReader | None = None) -> Iterator[Supervisor]:
    """Install the handlers. SIGHUP requests a reload if `read_settings` is given, and otherwise a stop."""
    supervisor = Supervisor(read_settings)
    root = logging.getLogger()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, supervisor.request_stop)
    if read_settings:
        signal.signal(signal.SIGHUP, supervisor.request_reload)
    elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # respect nohup
        signal.signal(signal.SIGHUP, supervisor.request_stop)
    threading.excepthook = supervisor.handle_thread_exception
    records: queue.Queue[logging.LogRecord | None] = queue.Queue(MAX_PENDING_LOG_RECORDS)
    writer = threading.Thread(target=_write_log_records, args=(records,), name="log", daemon=True)
    writer.start()
    original_handlers = root.handlers
    root.handlers = [_DroppingHandler(records)]
    try:
        yield supervisor
    finally:
        root.handlers = original_handlers
        with contextlib.suppress(queue.Full):
            records.put_nowait(None)
        writer.join(LOG_FLUSH_TIMEOUT_S)
