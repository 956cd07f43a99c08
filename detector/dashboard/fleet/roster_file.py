"""Loads the roster that `dashboard.roster_file` names."""

import hashlib
import logging
from pathlib import Path

from detector.dashboard.errors import RequestError, StorageError
from detector.dashboard.fleet.operations import FleetOperations
from detector.dashboard.fleet.roster import parse_roster
from detector.dashboard.storage.database import Database, DocumentStore
from detector.errors import InputError
from detector.table_reader import MAX_TABLE_SIZE_MIB, read_lines

log = logging.getLogger(__name__)

DOCUMENT_KIND = "roster_file"
DIGEST_NAME = "sha256"
AUTHOR = "roster_file"


def validate_roster_file(path: Path) -> None:
    """Raise InputError if `path` is unreadable or is not a roster."""
    try:
        parse_roster(_read_content(path))
    except RequestError as error:
        raise InputError(f"{path}: {error}") from None


def apply_roster_file(path: Path, operations: FleetOperations, database: Database) -> None:
    """Set the roster from `path` if it has changed, so that a restart does not undo a roster that someone loaded."""
    content = _read_content(path)
    digest = hashlib.sha256(content).hexdigest()
    documents = DocumentStore(database, DOCUMENT_KIND, str)
    if documents.get(DIGEST_NAME) == digest:
        return
    try:
        operations.set_roster(parse_roster(content), AUTHOR)
    except StorageError as error:  # alarms must still be shown, and the next start tries again
        log.warning("%s is not loaded: %s", path, error)
        return
    except RequestError as error:
        raise InputError(f"{path}: {error}") from None
    with database.lock:
        documents.save(DIGEST_NAME, digest)
    database.flush()


def _read_content(path: Path) -> bytes:
    return "".join(read_lines(path, MAX_TABLE_SIZE_MIB)).encode()
