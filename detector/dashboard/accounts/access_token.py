"""The access token, which is the credential of a dashboard that has no accounts."""

import stat
from pathlib import Path

from detector.atomic_file import write_atomically
from detector.dashboard.accounts.store import generate_secret
from detector.dashboard.storage.state_directory import ACCESS_TOKEN_FILE_NAME, read_access_token
from detector.errors import InputError

MIN_TOKEN_LENGTH = 32


def ensure_access_token(state_directory: Path) -> str:
    """Return the token in `state_directory`. Replace one that is absent, short, or accessible to other users."""
    path = state_directory / ACCESS_TOKEN_FILE_NAME
    token = read_access_token(state_directory)
    try:
        if len(token) < MIN_TOKEN_LENGTH or path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            token = generate_secret()
            write_atomically(path, f"{token}\n".encode(), mode=0o600, inherit_owner=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; free the disk, or check the directory's owner") from None
    return token


def format_login_link(url: str, state_directory: Path) -> str:
    """Return the page's `url`, with the access token if `state_directory` has one."""
    token = read_access_token(state_directory)
    return f"{url}?token={token}" if token else url
