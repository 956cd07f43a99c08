"""Reads a box's state directory. Nothing here locks it, creates it, or changes a file in it."""

import os
import tempfile
from pathlib import Path

from detector.daemon import box_id
from detector.daemon.remote_control import desired_state_store
from detector.errors import InputError, format_exception_cause

PERSISTENT_TEMPORARY_DIRECTORY = "/var/tmp"


def has_service_state(directory: Path) -> bool:
    return any(os.path.exists(directory / name) for name in (box_id.FILE_NAME, desired_state_store.FILE_NAME))


def read_box_id(directory: Path) -> str | None:
    """Return None if no service has created an id in `directory`. Raises InputError if that cannot be determined."""
    path = directory / box_id.FILE_NAME
    try:
        return box_id.get_box_id(directory) if path.read_bytes() else None
    except FileNotFoundError:
        return None
    except OSError as error:
        cause = format_exception_cause(error)
        raise InputError(f"{path}: {cause}; check state_dir, and run bench as the service's user") from None


def is_writable(directory: Path) -> bool:
    """Return whether this user can write in `directory`, or create it."""
    existing = _find_existing_path(directory)
    return os.path.isdir(existing) and os.access(existing, os.R_OK | os.W_OK | os.X_OK)


def has_other_owner(directory: Path) -> bool:
    """Return whether `directory`, or its nearest ancestor that exists, has another owner."""
    return _find_existing_path(directory).stat().st_uid != os.geteuid()


def create_outbox_directory(state_directory: Path) -> tempfile.TemporaryDirectory[str]:
    """Create a temporary directory on the disk of `state_directory`, and inside it only if there is no alternative."""
    existing = _find_existing_path(state_directory)
    for parent in (tempfile.gettempdir(), PERSISTENT_TEMPORARY_DIRECTORY, existing):
        if os.path.isdir(parent) and os.access(parent, os.W_OK) and os.stat(parent).st_dev == existing.stat().st_dev:
            return tempfile.TemporaryDirectory(prefix="bench-", dir=parent)
    return tempfile.TemporaryDirectory(prefix="bench-")


def _find_existing_path(path: Path) -> Path:
    """Return `path`, or its nearest ancestor that exists."""
    return next(candidate for candidate in (path, *path.absolute().parents) if os.path.exists(candidate))
