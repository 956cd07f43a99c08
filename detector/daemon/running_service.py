"""Detects a box's running service from another process, without disturbing it."""

import os
import re
from contextlib import suppress
from pathlib import Path

from detector.errors import InputError
from detector.settings.loader import Settings

LOCKS_PATH = Path("/proc/locks")
FLOCK_PATTERN = re.compile(r"FLOCK .* (?P<major>[0-9a-f]+):(?P<minor>[0-9a-f]+):(?P<inode>\d+) ")


def is_service_running(state_directory: Path) -> bool:
    """Return whether a daemon has locked `state_directory`. Trying the lock could deny it to the daemon."""
    with suppress(OSError):
        stat = state_directory.stat()
        is_anonymous_device = os.major(stat.st_dev) == 0  # on Btrfs and overlayfs, locks name another device
        return any(
            int(lock["inode"]) == stat.st_ino
            and (is_anonymous_device or os.makedev(int(lock["major"], 16), int(lock["minor"], 16)) == stat.st_dev)
            for lock in FLOCK_PATTERN.finditer(LOCKS_PATH.read_text())
        )
    return False


def validate_certificate_unused(settings: Settings) -> None:
    """Raise InputError if a running service uses the client certificate in `settings`.

    A provisioned broker allows one connection for each certificate, and a client learns that only by evicting another.
    """
    if settings.mqtt.cert_file and is_service_running(settings.state_directory):
        cause = "the service is running, and a second connection with its certificate could disconnect it"
        raise InputError(f"{cause}; stop the service first")
