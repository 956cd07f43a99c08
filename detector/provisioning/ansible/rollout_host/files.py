"""Reads and durably writes files, with their owners and modes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class FileState(NamedTuple):
    content: bytes
    mode: int
    user: int
    group: int


def read_file(path: Path) -> FileState | None:
    if not path.exists():
        return None
    status = path.stat()
    return FileState(path.read_bytes(), status.st_mode & 0o777, status.st_uid, status.st_gid)


def write_files(files: Mapping[Path, FileState | None]) -> None:
    """Write or delete `files`. All are on the disk before the first rename, so a full disk cannot mix two versions."""
    temporary_paths = {path: path.with_name(f".{path.name}.new") for path in files}
    for path, state in files.items():
        if state:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_paths[path].unlink(missing_ok=True)
            with open(os.open(temporary_paths[path], os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                os.fchown(file.fileno(), state.user, state.group)
                os.fchmod(file.fileno(), state.mode)
                file.write(state.content)
                file.flush()
                os.fsync(file.fileno())
    for path, state in files.items():
        if state:
            temporary_paths[path].replace(path)
        else:
            path.unlink(missing_ok=True)
    for directory in filter(Path.exists, {path.parent for path in files}):
        descriptor = os.open(directory, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
