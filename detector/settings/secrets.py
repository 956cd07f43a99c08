"""Reads passwords from files without exposing them in logs or messages."""

from pathlib import Path

from detector.errors import InputError

MAX_PASSWORD_LENGTH = 4096


def read_password(path: Path | None, key: str) -> str | None:
    """Return the first line of `path`. Errors name the setting `key`."""
    if path is None:
        return None
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.readline(MAX_PASSWORD_LENGTH).rstrip("\n")
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "not text in UTF-8")
        raise InputError(f"{key}: {path}: {cause}; give a readable file that contains the password") from None
