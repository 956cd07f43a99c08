"""The names under which the dashboard appears at the broker."""

import hashlib
import secrets

from detector.dashboard.storage.database import Database, DocumentStore

IDENTITY_KIND = "identity"
CLIENT_ID_NAME = "client_id"
SENDER_ID_LENGTH = 16


def create_client_id() -> str:
    return f"dash{secrets.token_hex(8)}"


class MqttIdentity:
    """`client_id` names the persistent session. It is secret, since some brokers give the session to any client."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._documents = DocumentStore(database, IDENTITY_KIND, str)
        if CLIENT_ID_NAME not in self._documents.by_name:
            self.save_client_id(create_client_id())
            database.flush()

    @property
    def client_id(self) -> str:
        return self._documents.by_name[CLIENT_ID_NAME]

    @property
    def sender_id(self) -> str:
        """The `boot` of this dashboard's verdicts, which does not reveal `client_id`."""
        return hashlib.sha256(self.client_id.encode()).hexdigest()[:SENDER_ID_LENGTH]

    def save_client_id(self, client_id: str) -> None:
        with self._database.lock:
            self._documents.save(CLIENT_ID_NAME, client_id)
            self._database.request_flush()
