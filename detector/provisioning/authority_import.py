"""Takes over the authorities that certificates.sh of release 0.2.0 made."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm

from detector.errors import InputError
from detector.provisioning import pki
from detector.provisioning.ledger import AUTHORITIES_DIRECTORY, LEDGER_PATH, Authority, Ledger, SignedDocument
from detector.provisioning.machine_settings import TLS_FILE_NAMES
from detector.provisioning.machines import SHORE
from detector.provisioning.mosquitto_config import REVOCATION_LIST_PATH, SHORE_USER_PREFIX
from detector.provisioning.subjects import Subject


def create_first_ledger(output_directory: Path) -> Ledger:
    """Return an empty ledger. Raises InputError if `output_directory` had one, since its revocations would be lost."""
    path = output_directory / AUTHORITIES_DIRECTORY / f"{SHORE}.pem"
    has_broker_files = (output_directory / SHORE / REVOCATION_LIST_PATH).exists()
    if has_broker_files or (path.exists() and not _is_legacy_certificate(path)):
        cause = f"{output_directory / LEDGER_PATH} is missing"
        raise InputError(f"{cause}; restore it from a backup, or give a new directory to replace every certificate")
    return Ledger(format=1)


def find_legacy_authorities(output_directory: Path, ledger: Ledger) -> list[Path]:
    """Return the certificates of the script's authorities in `output_directory` that are new to `ledger`."""
    return [
        path
        for path in sorted((output_directory / AUTHORITIES_DIRECTORY).glob("*.pem"))
        if _is_legacy_certificate(path)
        and pki.read_key_identifier(path.read_bytes()) not in ledger.legacy_key_identifiers
    ]


def list_legacy_targets(output_directory: Path, authority_paths: Sequence[Path]) -> Iterator[str]:
    """Yield each of `authority_paths` as a target, and each client that the script left in `output_directory`."""
    for name in (path.stem for path in authority_paths):
        yield name
        directory, prefix = (
            (output_directory, f"{SHORE_USER_PREFIX}.") if name == SHORE else (output_directory / name, "")
        )
        for path in directory.glob(f"{prefix}*/{TLS_FILE_NAMES['cert_file']}"):
            yield f"{name}/{path.parent.name.removeprefix(prefix)}"


def import_authorities(paths: Sequence[Path], ledger: Ledger, subjects: Sequence[Subject]) -> Iterator[str]:
    """Add the script's authorities at `paths` that `subjects` need to `ledger`. Yield a line for each path.

    The script kept no serial numbers, so its certificates are accepted by name, and only for today's `subjects`.
    """
    client_names: dict[str, list[str]] = {subject.authority: [] for subject in subjects}
    for subject in subjects:
        if not subject.hosts:
            client_names[subject.authority].append(subject.common_name)
    for path in paths:
        name = path.stem
        ledger.legacy_key_identifiers.append(pki.read_key_identifier(path.read_bytes()))
        if name not in client_names:
            yield f"{name}: revoked, so its authority is not taken over"
            continue
        if name in ledger.authorities:
            cause = f"{path}: {name} has another authority already"
            raise InputError(f"{cause}; delete this file, or copy the script's authorities into a new output directory")
        ledger.authorities[name] = _read_authority(path, client_names[name])
        shore = ledger.authorities.get(SHORE)
        if shore and shore.legacy_names is not None and name not in (SHORE, *shore.legacy_names):
            shore.legacy_names.append(name)
            shore.constrained_certificate = None
        yield f"{name}: took over its authority"


def _is_legacy_certificate(path: Path) -> bool:
    try:
        return not pki.is_provisioned(path.read_bytes())
    except ValueError:
        if (path.parent.parent / LEDGER_PATH).exists():  # a power cut truncated it, and the ledger restores it
            return False
        raise InputError(f"{path}: not a certificate in PEM format; copy it again") from None


def _read_authority(path: Path, legacy_names: list[str]) -> Authority:
    key_path = path.with_suffix(".key")
    key, certificate = key_path.read_bytes(), path.read_bytes()
    try:
        is_key_pair = pki.is_key_pair(key, certificate)
    except ValueError, TypeError, UnsupportedAlgorithm:
        is_key_pair = False
    if not is_key_pair:
        raise InputError(f"{key_path}: not the unencrypted EC key of {path.name}; copy the key that the script made")
    return Authority(key, SignedDocument(certificate, 0, pki.read_expiry_s(certificate)), legacy_names=legacy_names)
