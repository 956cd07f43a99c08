"""A device id that persists across restarts, upgrades and a move to another carriage."""

import contextlib
import hashlib
import uuid
from pathlib import Path

from detector.atomic_file import create_private_directory, write_atomically

FILE_NAME = "box-id"
BOARD_SERIAL_PATH = Path("/proc/device-tree/serial-number")  # distinguishes Arm boxes cloned from a used disk image
MACHINE_ID_PATH = Path("/etc/machine-id")
ID_LENGTH = 16


def get_box_id(state_directory: Path) -> str:
    path = state_directory / FILE_NAME
    if not _read_or_empty(path):
        with contextlib.suppress(OSError):
            create_private_directory(state_directory)
            write_atomically(path, f"{uuid.uuid4()}\n".encode())
    seed = _read_or_empty(path) or _read_or_empty(MACHINE_ID_PATH) + bytes(state_directory.absolute())
    return hashlib.sha256(seed + _read_or_empty(BOARD_SERIAL_PATH)).hexdigest()[:ID_LENGTH]


def _read_or_empty(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
