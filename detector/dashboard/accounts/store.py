"""The accounts file. The `accounts` command writes it, and a running dashboard reloads it when it changes."""

import fcntl
import hashlib
import logging
import os
import secrets
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec
from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError

from detector.atomic_file import create_private_directory, write_atomically
from detector.dashboard.storage.state_directory import ACCESS_TOKEN_FILE_NAME
from detector.errors import InputError

log = logging.getLogger(__name__)

FILE_NAME = "accounts.json"
MARKER_FILE_NAME = "accounts-required"  # disables the access token, even if FILE_NAME goes missing
MIN_PASSWORD_LENGTH = 12
MAX_PASSWORD_LENGTH = 256
MAX_NAME_LENGTH = 64

Role = Literal["metrics", "reader", "operator", "supervisor"]

_hasher = PasswordHasher()


class Account(msgspec.Struct, omit_defaults=True):
    name: str
    role: Role
    password_hash: str = ""
    token_hash: str = ""

    @property
    def can_log_in(self) -> bool:
        """Whether it has a password, and a role that may use the page."""
        return bool(self.password_hash) and self.role in ("operator", "supervisor")

    def set_password(self, password: str) -> None:
        validate_password(password)
        self.password_hash = _hasher.hash(unicodedata.normalize("NFKC", password))

    def renew_token(self) -> str:
        token = generate_secret()
        self.token_hash = hash_secret(token)
        return token


class _AccountsFile(msgspec.Struct):
    format: Literal[1]
    accounts: list[Account]


def generate_secret() -> str:
    return secrets.token_hex(32)


def hash_secret(secret: str) -> str:
    """Hash a random `secret`. Unlike a password, it has too much entropy to need a slow hash."""
    return hashlib.sha256(secret.encode()).hexdigest()


def validate_password(password: str) -> None:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        remedy = f"use {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters"
        raise InputError(f"the password has the wrong length; {remedy}")


def verify_password(account: Account | None, password: str) -> bool:
    """Check `password`. It is hashed even without an `account`, so that timing does not reveal which names exist."""
    normalized_password = unicodedata.normalize("NFKC", password)
    if account is None or not account.password_hash:
        _hasher.hash(normalized_password)
        return False
    try:
        return _hasher.verify(account.password_hash, normalized_password)
    except VerificationError, InvalidHashError:
        return False


def normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split())


def get_account_key(name: str) -> str:
    """Return the lookup key for `name`, which ignores letter case and spacing."""
    return normalize_name(name).casefold()


def is_valid_name(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()


def read_accounts(state_directory: Path) -> dict[str, Account]:
    """Return the accounts in `state_directory` by account key, or none if the file does not exist."""
    path = state_directory / FILE_NAME
    try:
        document = msgspec.json.decode(path.read_bytes(), type=_AccountsFile)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check its owner and its permissions") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        remedy = "restore it from a backup, or move it away and add the accounts again"
        raise InputError(f"{path}: {error}; {remedy}") from None
    return {get_account_key(account.name): account for account in document.accounts}


@contextmanager
def edit_accounts(state_directory: Path) -> Iterator[dict[str, Account]]:
    """Yield the accounts under an exclusive lock on `state_directory`, and then save them atomically."""
    try:
        create_private_directory(state_directory)
        with _lock_directory(state_directory):
            accounts = read_accounts(state_directory)
            was_login_required = _should_require_login(accounts)  # a file of release 0.2 has no marker yet
            yield accounts
            content = msgspec.json.format(msgspec.json.encode(_AccountsFile(1, list(accounts.values()))))
            # `inherit_owner` keeps the file readable for the service after an edit with sudo.
            write_atomically(state_directory / FILE_NAME, content, mode=0o600, inherit_owner=True)
            if was_login_required or _should_require_login(accounts):
                _disable_access_token(state_directory)
    except OSError as error:
        remedy = "free the disk, or run the command as the directory's owner"
        raise InputError(f"{state_directory}: {error.strerror}; {remedy}") from None


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _should_require_login(accounts: dict[str, Account]) -> bool:
    """Return whether a file with `accounts` requires logins. With tokens alone, that would lock everyone out."""
    return any(account.can_log_in for account in accounts.values())


def _disable_access_token(state_directory: Path) -> None:
    (state_directory / ACCESS_TOKEN_FILE_NAME).unlink(missing_ok=True)
    if not (state_directory / MARKER_FILE_NAME).exists():
        (state_directory / MARKER_FILE_NAME).touch(0o600)


class AccountStore:
    """The current content of the accounts file. Once logins are required, they stay so if the file goes missing."""

    def __init__(self, state_directory: Path) -> None:
        self._directory = state_directory
        self._version = self._get_file_version()
        self._is_login_required = (state_directory / MARKER_FILE_NAME).exists()
        self._load_accounts()

    @property
    def is_login_required(self) -> bool:
        """Whether accounts have replaced the access token."""
        self._reload_if_changed()
        return self._is_login_required

    @property
    def is_configured(self) -> bool:
        """Whether any account, even a program's, exists or has existed."""
        return self.is_login_required or self._version is not None

    def find_by_name(self, name: str) -> Account | None:
        self._reload_if_changed()
        return self._accounts.get(get_account_key(name))

    def find_by_token(self, token: str) -> Account | None:
        self._reload_if_changed()
        token_hash, accounts = hash_secret(token), self._accounts.values()
        return next((account for account in accounts if secrets.compare_digest(account.token_hash, token_hash)), None)

    def replace_password(self, account: Account, password: str) -> str:
        """Store `password` for `account`, and return its hash. Raise InputError if `account` is out of date."""
        with edit_accounts(self._directory) as accounts:
            stored = accounts.get(get_account_key(account.name))
            if stored is None or stored.password_hash != account.password_hash:
                raise InputError("the account has changed meanwhile; log in again")
            stored.set_password(password)
        return stored.password_hash

    def _get_file_version(self) -> tuple[int, int] | None:
        try:
            file_stat = (self._directory / FILE_NAME).stat()
        except FileNotFoundError:
            return None
        return file_stat.st_ino, file_stat.st_ctime_ns

    def _load_accounts(self) -> None:
        self._accounts = read_accounts(self._directory)
        if self._version is not None and _should_require_login(self._accounts):
            self._is_login_required = True
            with suppress(OSError):  # on a full disk, the next start writes the marker
                _disable_access_token(self._directory)
        elif self._version is None and self._is_login_required:
            remedy = f"restore it, add accounts again, or delete {MARKER_FILE_NAME} there and restart"
            log.error("%s is missing, so nobody can log in; %s", self._directory / FILE_NAME, remedy)

    def _reload_if_changed(self) -> None:
        version = self._get_file_version()
        if version == self._version:
            return
        self._version = version
        try:
            self._load_accounts()
        except InputError as error:
            log.error("keeping the previous accounts: %s", error)
