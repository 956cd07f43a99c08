"""Linux interfaces: systemd notifications, the clock's synchronisation flag, and heap trimming."""

import contextlib
import ctypes
import os
import socket
import sys
import time

TIME_ERROR = 5
TIMEX_BYTES = 512  # exceeds sizeof(struct timex) on every platform; a zeroed struct only queries


def notify_systemd(state: str) -> None:
    """Send `state` as sd_notify(3) does, without blocking. Outside systemd, do nothing."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
            client.sendto(state.encode(), socket.MSG_DONTWAIT, f"\0{address[1:]}" if address[0] == "@" else address)


def is_clock_synced() -> bool:
    """Read the kernel's synchronisation flag, which chrony, ntpd and systemd-timesyncd all maintain."""
    timex = ctypes.create_string_buffer(TIMEX_BYTES)
    return sys.platform == "linux" and 0 <= ctypes.CDLL(None).adjtimex(timex) < TIME_ERROR


def convert_to_unix_time(monotonic_s: float) -> float:
    return time.time() - (time.monotonic() - monotonic_s)


def release_free_memory() -> None:
    """Make glibc return freed heap pages to the kernel."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
