"""Replaces files atomically, so that a crash or a power cut leaves either the old content or the new."""

import os
from pathlib import Path


def create_private_directory(directory: Path) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)


def write_atomically(
    path: Path, content: bytes, *, mode: int = 0o666, inherit_owner: bool = False, sync: bool = True
) -> None:
    """Replace `path` with `content` and sync it to disk. Callers must serialise writes to the same `path`.

    The umask applies to `mode`. With `inherit_owner`, a file written by root gets the owner of its directory.
    Without `sync`, a power cut may leave the file empty.
    """
    temporary_path = path.with_name(f"{path.name}.new")
    temporary_path.unlink(missing_ok=True)  # a leftover could have other permissions, or be a symbolic link
    try:
        with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            if inherit_owner and os.geteuid() == 0:
                directory_stat = path.parent.stat()
                os.fchown(file.fileno(), directory_stat.st_uid, directory_stat.st_gid)
            file.write(content)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    if sync:
        _sync_directory(path.parent)


def _sync_directory(directory: Path) -> None:
    directory_descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)
