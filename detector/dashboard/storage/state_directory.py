"""Locates the dashboard's state directory, for the commands that run on the dashboard's machine."""

import os
from contextlib import suppress
from pathlib import Path

from detector.errors import InputError
from detector.settings.loader import load_settings

LOCK_FILE_NAME = "dashboard.lock"
ACCESS_TOKEN_FILE_NAME = "access-token"
SERVICE_CONFIG_PATH = Path("/etc/shout-detector/dashboard.yaml")  # as in systemd/shout-dashboard.service
SERVICE_STATE_DIRECTORY = Path("/var/lib/shout-dashboard")
TCP_LISTEN_STATE = "0A"


def resolve_state_directory(config_path: Path | None = None, state_dir: str | None = None) -> Path:
    """Return the state directory that `config_path` and `state_dir` select, by default the installed service's."""
    flags = {"state_dir": state_dir}
    settings = load_settings(config_path, flags)
    is_service = config_path.resolve() == SERVICE_CONFIG_PATH.resolve() if config_path else True
    if settings.state_dir or not is_service or not os.path.exists(SERVICE_CONFIG_PATH):
        return settings.get_state_directory()
    if not os.access(SERVICE_CONFIG_PATH, os.R_OK):
        raise InputError(f"{SERVICE_CONFIG_PATH} is not readable; use sudo, or give --state-dir for another dashboard")
    return load_settings(SERVICE_CONFIG_PATH, flags).state_dir or SERVICE_STATE_DIRECTORY


def find_listener_directory(port: int) -> Path | None:
    """Return the state directory of the dashboard that listens on `port`, if this user may inspect its process."""
    sockets = _list_listening_sockets(port)
    for descriptor_directory in Path("/proc").glob("[0-9]*/fd"):
        targets = _read_links(descriptor_directory)
        if not sockets.isdisjoint(targets):
            return next((Path(target).parent for target in targets if Path(target).name == LOCK_FILE_NAME), None)
    return None


def read_access_token(state_directory: Path) -> str:
    """Return the access token in `state_directory`, or "" if the file is absent, unreadable or not a token."""
    with suppress(OSError, UnicodeDecodeError):
        token = (state_directory / ACCESS_TOKEN_FILE_NAME).read_text(encoding="utf-8-sig").strip()
        return token if token.isascii() and token.isalnum() else ""
    return ""


def _list_listening_sockets(port: int) -> set[str]:
    """Return the TCP sockets that listen on `port`, as the links in /proc/PID/fd name them."""
    rows: list[list[str]] = []
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            rows += map(str.split, Path("/proc/net", table).read_text(encoding="ascii").splitlines())
    return {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{port:04X}") and row[3] == TCP_LISTEN_STATE}


def _read_links(directory: Path) -> list[str]:
    targets = []
    with suppress(OSError):  # the process belongs to another user, or has exited
        for link in directory.iterdir():
            with suppress(OSError):
                targets.append(os.readlink(link))
    return targets
