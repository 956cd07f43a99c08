"""Stores the deliveries. A finished one stays, without its content, as part of its incident's record."""

import itertools
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from detector.dashboard.errors import EntryPoint
from detector.dashboard.notifications.notification import Channel, Notification
from detector.dashboard.storage.database import Database, RowQuery

Result = Literal["sent", "summarised", "dropped"]


class NotificationRecord(Struct, frozen=True):
    """Who was notified of what, and when. While `state` is pending, `at_s` is when it was queued."""

    target: str
    event: str
    state: Literal["pending"] | Result
    at_s: float


def read_notification_records(query_rows: RowQuery, incident_id: int) -> list[NotificationRecord]:
    query = "SELECT target, event, state, at_s FROM notifications WHERE incident = ? ORDER BY at_s, number"
    return query_rows(NotificationRecord, query, (incident_id,))


class DeliveryRepository:
    """Callers hold the database's lock, so a row commits with the log entry that causes it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._numbers = itertools.count(database.get_next_id("notifications"))

    def load_pending(self) -> Iterator[tuple[int, str, str, Notification]]:
        """Yield the number, channel name, fingerprint and notification of each pending row. Drop an invalid one."""
        query = """SELECT number, target, fingerprint, CAST(content AS BLOB) FROM notifications
                   WHERE state = 'pending' ORDER BY number"""
        for number, name, fingerprint, content in self._database.query_rows(tuple[int, str, str, bytes], query):
            try:
                yield number, name, fingerprint, msgspec.json.decode(content, type=Notification)
            except (ValueError, RecursionError) as error:
                self._database.errors.record_error(EntryPoint.STORED_ROW, error)
                self.save_result(number, name, "dropped", None)

    def add_pending(self, channel: Channel, notification: Notification) -> int:
        """Return the number of the new row."""
        number = next(self._numbers)
        row = {
            "number": number,
            "incident": notification.incident and notification.incident.id,
            "target": channel.name,
            "fingerprint": channel.fingerprint,
            "event": notification.event,
            "state": "pending",
            "at_s": notification.at_s,
            "content": msgspec.json.encode(notification).decode(),
        }
        self._database.put("notifications", row)
        self._database.request_flush()
        return number

    def save_result(self, number: int, channel_name: str, result: Result, at_s: float | None) -> None:
        statement = (
            "UPDATE notifications SET target = ?, state = ?, at_s = coalesce(?, at_s), content = '' WHERE number = ?"
        )
        self._database.write(statement, (channel_name, result, at_s, number))
        self._database.write("DELETE FROM notifications WHERE number = ? AND incident ISNULL", (number,))
        self._database.request_flush()
