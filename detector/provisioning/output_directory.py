"""Compares the output directory with the expected files, and writes only the differences."""

import fcntl
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from detector.atomic_file import create_private_directory, write_atomically
from detector.errors import InputError
from detector.provisioning.ledger import AUTHORITIES_DIRECTORY, PRIVATE_FILE_MODE, SHARED_MODE_BITS

MIN_LINKED_SIZE_BYTES = 64 * 1024  # equal files of this size, such as a model for every box, are hard links
MACHINE_DIRECTORY_DEPTHS = {"trains": 3, "clients": 3}


@dataclass(frozen=True)
class FileChanges:
    written: dict[str, bytes]
    deleted: list[str]

    def describe_directories(self, previous_paths: Iterable[str], paths: Iterable[str]) -> Iterator[str]:
        """Yield a line for each machine's directory that differs between `previous_paths` and `paths`."""
        previous_directories, directories = (
            {_split_path(path)[0] for path in each} for each in (previous_paths, paths)
        )
        names_by_directory = defaultdict(list)
        for directory, name in map(_split_path, (*self.written, *self.deleted)):
            names_by_directory[directory].append(name)
        names_by_directory.pop(AUTHORITIES_DIRECTORY, None)
        for directory, names in sorted(names_by_directory.items()):
            if directory not in directories:
                yield f"removed {directory}"
            elif directory not in previous_directories:
                yield f"created {directory}"
            else:
                yield f"updated {directory}: {', '.join(sorted(names))}".removesuffix(": ")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and exclude other runs, which would overwrite this run's revocations."""
    is_new = not directory.exists()
    create_private_directory(directory)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{directory}: another run is writing it; wait until that has finished") from None
        try:
            yield
        finally:
            if is_new and not any(directory.iterdir()):  # the run was rejected
                directory.rmdir()
    finally:
        os.close(descriptor)


def find_changes(directory: Path, files: Mapping[str, bytes], previous_paths: Iterable[str]) -> FileChanges:
    """Return the `files` that differ from those in `directory`, and the `previous_paths` that are obsolete."""
    matching_inodes: set[tuple[int, bytes]] = set()

    def is_current(path: Path, content: bytes) -> bool:
        try:
            status = path.stat()
        except FileNotFoundError:
            return False
        if status.st_mode & SHARED_MODE_BITS:  # a setting or an attachment may be as secret as a key
            return False
        if (status.st_ino, content) not in matching_inodes and path.read_bytes() != content:
            return False
        matching_inodes.add((status.st_ino, content))
        return True

    written = {path: content for path, content in files.items() if not is_current(directory / path, content)}
    return FileChanges(written, [path for path in previous_paths if path not in files])


def apply_changes(directory: Path, changes: FileChanges) -> None:
    """Apply `changes` below `directory`. Nothing is synced, since the next run restores what a power cut loses."""
    for relative_path in changes.deleted:
        for suffix in ("", ".new"):  # an interrupted run may have left the temporary file
            (directory / f"{relative_path}{suffix}").unlink(missing_ok=True)
        for parent in Path(relative_path).parents[:-1]:
            with suppress(OSError):  # it holds other files
                (directory / parent).rmdir()
    for parent in sorted({parent for path in changes.written for parent in Path(path).parents}):
        create_private_directory(directory / parent)
    link_sources: dict[bytes, Path] = {}
    for relative_path, content in changes.written.items():
        path = directory / relative_path
        if content not in link_sources or not _try_link(link_sources[content], path):
            write_atomically(path, content, mode=PRIVATE_FILE_MODE, sync=False)
        if len(content) >= MIN_LINKED_SIZE_BYTES:
            link_sources[content] = path


def _try_link(source: Path, path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
        path.hardlink_to(source)
    except OSError:  # the file system has no hard links, or `source` has too many
        return False
    return True


def _split_path(path: str) -> tuple[str, str]:
    """Split `path` into a machine's directory, and the path within it."""
    parts = path.split("/")
    depth = MACHINE_DIRECTORY_DEPTHS.get(parts[0], 1)
    return "/".join(parts[:depth]), "/".join(parts[depth:])
