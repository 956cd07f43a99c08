"""Records which incident each carriage's topic retains, so that the message can be deleted when the incident expires.

The bridge does not queue a deletion, so it is sent twice: at once, and after the carriage's next heartbeat.
"""

from detector.dashboard.incidents.repository import IncidentRepository
from detector.dashboard.storage.database import Database, DocumentStore

DOCUMENT_KIND = "retained_incident"

type CarriageKey = tuple[str, str]  # the train and the carriage


class RetainedStateIndex:
    """Callers hold the database's lock."""

    def __init__(self, database: Database, repository: IncidentRepository) -> None:
        self._repository = repository
        self._ids = DocumentStore(database, DOCUMENT_KIND, int)  # by carriage name
        self._awaiting_heartbeat: set[CarriageKey] = set()
        self._awaiting_second_deletion: set[CarriageKey] = set()

    def get_incident_id(self, key: CarriageKey) -> int | None:
        return self._ids.get("/".join(key))

    def list_keys(self) -> list[CarriageKey]:
        return list(map(_parse_name, self._ids.by_name))

    def list_expired_keys(self) -> list[CarriageKey]:
        """Return the carriages whose incident is no longer in the history, and whose deletion is due."""
        deleted_ids = self._repository.find_deleted_ids(list(self._ids.by_name.values()))
        keys = (_parse_name(name) for name, incident_id in self._ids.by_name.items() if incident_id in deleted_ids)
        return [key for key in keys if key not in self._awaiting_heartbeat]

    def record_state(self, key: CarriageKey, incident_id: int) -> None:
        self._cancel_deletion(key)
        if self.get_incident_id(key) != incident_id:
            self._ids.save("/".join(key), incident_id)

    def record_deletion(self, key: CarriageKey) -> None:
        if key in self._awaiting_second_deletion:
            self.remove_carriage(key)
        else:
            self._awaiting_heartbeat.add(key)

    def record_heartbeat(self, key: CarriageKey) -> bool:
        """Return whether the second deletion for `key` has become due."""
        if key not in self._awaiting_heartbeat:
            return False
        self._awaiting_heartbeat.remove(key)
        self._awaiting_second_deletion.add(key)
        return True

    def remove_carriage(self, key: CarriageKey) -> None:
        self._cancel_deletion(key)
        self._ids.remove("/".join(key))

    def _cancel_deletion(self, key: CarriageKey) -> None:
        self._awaiting_heartbeat.discard(key)
        self._awaiting_second_deletion.discard(key)


def _parse_name(name: str) -> CarriageKey:
    train, _, carriage = name.partition("/")
    return train, carriage
