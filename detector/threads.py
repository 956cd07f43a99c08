"""Threading utilities."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

JOIN_TIMEOUT_S = 5.0


def get_usable_core_count() -> int:
    return os.process_cpu_count() or 1


@contextmanager
def run_in_background(target: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `target(stop_event)` on a thread during the `with` block. It must return once `stop_event` is set."""
    stop_event = threading.Event()
    thread = threading.Thread(target=target, args=(stop_event,), name=target.__name__, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(JOIN_TIMEOUT_S)
