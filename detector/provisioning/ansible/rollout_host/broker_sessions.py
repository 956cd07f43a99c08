"""Keeps a broker's queues when `use_username_as_clientid`, which release 0.2.0 did not set, is turned on or off."""

import struct
from collections.abc import Mapping
from pathlib import Path

from .files import read_file
from .rename_sessions import CLIENT, Chunk, find_user_names, read_chunks, rename_sessions, replace_file
from .request import StepError


def is_client_id_assigned(config_path: Path) -> bool:
    config = read_file(config_path)
    return config is not None and b"use_username_as_clientid true" in config.content.splitlines()


class SessionStore:
    """The persistence file of a stopped broker."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._chunks = list(read_chunks(path.read_bytes())) if path.exists() else []
        except (ValueError, struct.error) as error:
            raise StepError(f"{path}: {error}; delete it while Mosquitto is stopped and its queues are empty") from None
        self._user_names = find_user_names(self._chunks)

    def list_client_ids(self) -> dict[str, str]:
        """Return the id of each user's latest session that is not named after the user, by user name."""
        clients = sorted((chunk for chunk in self._chunks if chunk.chunk_type == CLIENT), key=Chunk.read_expiry_time)
        return {
            user.decode(): client_id.decode()
            for client_id in (client.client_id for client in clients)
            if client_id and (user := self._user_names.get(client_id)) and user != client_id
        }

    def set_client_ids(self, client_ids: Mapping[str, str]) -> None:
        """Give the sessions of each user their id in `client_ids`, or else the user's name."""
        new_ids = {
            client_id: client_ids.get(user.decode(), "").encode() or user
            for client_id, user in self._user_names.items()
        }
        if any(client_id != new_id for client_id, new_id in new_ids.items()):
            replace_file(self._path, rename_sessions(self._chunks, new_ids))
