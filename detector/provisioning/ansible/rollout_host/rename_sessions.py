#!/usr/bin/env python3
"""Renames each session in Mosquitto's persistence file to its user name, as `use_username_as_clientid` expects.

Stop the broker, run `rename_sessions.py /var/lib/mosquitto/mosquitto.db`, and start the broker. The sessions of one
user are merged. The original file is kept beside it. This script needs only the Python 3 of the broker's system.
"""

from __future__ import annotations

import argparse
import os
import shutil
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

FILE_HEADER = b"\x00\xb5\x00mosquitto db" + struct.pack(">II", 0, 6)  # format 6, of Mosquitto 2
CHUNK_HEADER = struct.Struct(">II")  # the type, and the length of the body
MESSAGE, SUBSCRIPTION, CLIENT = 3, 5, 6  # the chunk types that name a client id
ID_LENGTH_OFFSETS = {MESSAGE: 10, SUBSCRIPTION: 4, CLIENT: 14}
ID_OFFSETS = {MESSAGE: 16, SUBSCRIPTION: 12, CLIENT: 24}
CLIENT_LAST_PACKET_ID_OFFSET, CLIENT_USER_LENGTH_OFFSET = 12, 18
MESSAGE_PACKET_ID_OFFSET, MESSAGE_DIRECTION_OFFSET = 8, 15
MAX_PACKET_ID = 65535


class Chunk(NamedTuple):
    chunk_type: int
    body: bytes

    def read_uint16(self, offset: int) -> int:
        return int.from_bytes(self.body[offset : offset + 2], "big")

    def read_expiry_time(self) -> int:
        return struct.unpack_from("=q", self.body)[0] or sys.maxsize  # 0 if it is connected, or never expires

    def replace_uint16(self, offset: int, value: int) -> Chunk:
        return self._replace(body=self.body[:offset] + value.to_bytes(2, "big") + self.body[offset + 2 :])

    @property
    def id_range(self) -> slice:
        start = ID_OFFSETS[self.chunk_type]
        return slice(start, start + self.read_uint16(ID_LENGTH_OFFSETS[self.chunk_type]))

    @property
    def client_id(self) -> bytes | None:
        return self.body[self.id_range] if self.chunk_type in ID_OFFSETS else None

    @property
    def suffix(self) -> bytes:
        """The bytes after the client id: a client's user name, or a subscription's topic."""
        return self.body[self.id_range.stop :]

    def replace_client_id(self, client_id: bytes) -> Chunk:
        renamed = self._replace(body=self.body[: self.id_range.start] + client_id + self.suffix)
        return renamed.replace_uint16(ID_LENGTH_OFFSETS[self.chunk_type], len(client_id))


def read_chunks(data: bytes) -> Iterator[Chunk]:
    if not data.startswith(FILE_HEADER):
        raise ValueError("not a persistence file of Mosquitto 2")
    offset = len(FILE_HEADER)
    while offset < len(data):
        chunk_type, length = CHUNK_HEADER.unpack_from(data, offset)
        offset += CHUNK_HEADER.size + length
        if offset > len(data):
            raise ValueError("the file is truncated")
        chunk = Chunk(chunk_type, data[offset - length : offset])
        if chunk_type == CLIENT and length != chunk.id_range.stop + chunk.read_uint16(CLIENT_USER_LENGTH_OFFSET):
            raise ValueError("its sessions have an unknown layout")  # the padding depends on the architecture
        yield chunk


def find_user_names(chunks: list[Chunk]) -> dict[bytes | None, bytes]:
    """Return the user name by client id. A bridge's local session keeps its id."""
    return {
        chunk.client_id: chunk.suffix
        for chunk in chunks
        if chunk.chunk_type == CLIENT and chunk.suffix and not chunk.body[chunk.id_range].startswith(b"local.")
    }


def rename_sessions(chunks: list[Chunk], user_names: dict[bytes | None, bytes]) -> list[Chunk]:
    """Return `chunks` with one session for each user, which has the subscriptions and queues of all its sessions."""
    result: list[Chunk] = []
    client_indexes: dict[bytes, int] = {}  # in `result`, by user name
    queued: set[tuple[bytes, bytes]] = set()  # user names and store ids
    users = list(user_names.values())
    merged_users = {user for user in users if users.count(user) > 1}
    last_packet_ids = dict.fromkeys(merged_users, 0)
    for chunk in chunks:
        user = user_names.get(chunk.client_id)
        if user is None:
            result.append(chunk)
            continue
        renamed = chunk.replace_client_id(user)
        if chunk.chunk_type == CLIENT:
            if client_indexes.setdefault(user, len(result)) == len(result):
                result.append(renamed)
            else:  # keep the session that was used last, which expires last
                index = client_indexes[user]
                result[index] = max(result[index], renamed, key=Chunk.read_expiry_time)
        elif chunk.chunk_type == SUBSCRIPTION or user not in merged_users:
            result.append(renamed)
        elif chunk.body[MESSAGE_DIRECTION_OFFSET] and (user, chunk.body[:8]) not in queued:  # an outgoing message
            queued.add((user, chunk.body[:8]))
            last_packet_ids[user] = last_packet_ids[user] % MAX_PACKET_ID + 1
            result.append(renamed.replace_uint16(MESSAGE_PACKET_ID_OFFSET, last_packet_ids[user]))
    for user, packet_id in last_packet_ids.items():
        index = client_indexes[user]
        result[index] = result[index].replace_uint16(CLIENT_LAST_PACKET_ID_OFFSET, packet_id)
    return result


def replace_file(path: Path, chunks: list[Chunk]) -> Path:
    """Replace `path` atomically, with the same owner and mode. Return the path of the original's copy."""
    backup_path = path.with_name(f"{path.name}.{time.time_ns()}.original")
    temporary_path = path.with_name(f"{path.name}.renamed")
    with temporary_path.open("wb") as file:
        shutil.copymode(path, temporary_path)
        os.chown(temporary_path, path.stat().st_uid, path.stat().st_gid)
        file.write(FILE_HEADER)
        file.writelines(CHUNK_HEADER.pack(chunk.chunk_type, len(chunk.body)) + chunk.body for chunk in chunks)
        file.flush()
        os.fsync(file.fileno())
    os.link(path, backup_path)
    temporary_path.replace(path)
    return backup_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the mosquitto.db of a stopped broker")
    parser.add_argument(
        "--skip-user",
        action="append",
        default=[],
        type=os.fsencode,
        metavar="USER",
        help="a user of another listener, whose sessions keep their ids; may be repeated",
    )
    options = parser.parse_args()
    path = options.path
    try:
        chunks = list(read_chunks(path.read_bytes()))
        user_names = {old: user for old, user in find_user_names(chunks).items() if user not in options.skip_user}
        renames = {old: new for old, new in user_names.items() if old and old != new}
        if not renames:
            print("every session is named after its user already")
            return
        backup_path = replace_file(path, rename_sessions(chunks, user_names))
    except (OSError, ValueError, struct.error) as error:
        sys.exit(f"rename_sessions.py: {path}: {error}; nothing was changed; give the broker's mosquitto.db, as root")
    for old, new in renames.items():
        print(f"renamed the session {old.decode(errors='replace')!r} to {new.decode(errors='replace')!r}")
    print(f"the original file is {backup_path}")


if __name__ == "__main__":
    main()
