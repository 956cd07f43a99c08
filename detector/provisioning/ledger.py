"""The record of every key, certificate and revocation. The output is a function of the fleet file and this ledger.

It is saved before any other file, so the next run completes an interrupted one with the same keys.
"""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from detector.atomic_file import create_private_directory, write_atomically
from detector.errors import InputError

AUTHORITIES_DIRECTORY = "authorities"
LEDGER_PATH = f"{AUTHORITIES_DIRECTORY}/ledger.json"
PRIVATE_FILE_MODE = 0o600
SHARED_MODE_BITS = 0o077


class SignedDocument(Struct, frozen=True):
    """A certificate or a revocation list."""

    pem: bytes
    issued_s: int
    expiry_s: int


class Credential(Struct, frozen=True):
    key: bytes
    certificate: SignedDocument
    hosts: tuple[str, ...]
    serial_numbers: tuple[str, ...]  # of all its certificates that are not revoked, the superseded ones too


class Authority(Struct):
    key: bytes
    certificate: SignedDocument
    credentials: dict[str, Credential] = {}  # by common name
    revocation_times: dict[str, int] = {}  # by serial number; kept after expiry, since a broker's clock may be wrong
    revocation_list: SignedDocument | None = None  # None when it must be signed again
    revocation_list_number: int = 0
    revocation_list_days: int | None = None
    # Only for an imported authority: the common names whose unrecorded certificates are still accepted.
    legacy_names: list[str] | None = None
    constrained_certificate: bytes | None = None  # enforces `legacy_names`; None when it must be signed again


class Ledger(Struct):
    format: Literal[1]
    authorities: dict[str, Authority] = {}  # by train, or "shore"
    targets: list[str] = []  # that have a credential, such as T01/2
    revoked_targets: list[str] = []  # as --revoke named them; each stays until --renew names it
    legacy_key_identifiers: list[str] = []  # of the script's authorities, so that none is imported twice
    paths: list[str] = []  # the files that may exist from earlier runs


def load_ledger(output_directory: Path) -> Ledger | None:
    path = output_directory / LEDGER_PATH
    try:
        return msgspec.json.decode(path.read_bytes(), type=Ledger)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: {error}; restore it from a backup, or use the release that wrote it") from None


def save_ledger(output_directory: Path, ledger: Ledger) -> None:
    """Write `ledger` durably, unless its file is up to date and private."""
    path = output_directory / LEDGER_PATH
    content = msgspec.json.format(msgspec.json.encode(ledger), indent=1)
    if not path.exists() or path.stat().st_mode & SHARED_MODE_BITS or path.read_bytes() != content:
        create_private_directory(path.parent)
        write_atomically(path, content, mode=PRIVATE_FILE_MODE)
