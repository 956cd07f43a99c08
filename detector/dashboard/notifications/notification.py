"""A notification, the channel that it leaves through, and its delivery."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

from detector.dashboard.fleet.carriage import Health, format_name
from detector.dashboard.incidents.public_view import PublicIncident
from detector.settings.notifications import NotificationEvent, NotificationTarget

MAX_BACKOFF_S = 30
MAX_PENDING_COUNT = 20_000  # of one channel

type Subject = int | str
"""An incident's id, or a carriage's name. The notifications of one subject are delivered in order."""


class DeliveryError(Exception):
    """An attempt has failed. The message is shown and logged, so it quotes neither the address nor the response."""


class CarriageFault(Struct, frozen=True, kw_only=True):
    train: str
    carriage: str
    health: Health
    since: str
    problems: list[str]
    url: str


class Notification(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """It is stored as JSON, so a field is never renamed. A test has neither `incident` nor `fault`."""

    key: str  # identifies what has happened
    event: NotificationEvent
    at_s: float
    incident: PublicIncident | None = None
    fault: CarriageFault | None = None
    is_late: bool = False  # the alarm that caused it arrived late
    is_follow_up: bool = False  # a further alarm of an incident that has already been notified
    is_webhook_only: bool = False  # a merge, or a further alarm that needs no attention
    taken_by: str = ""  # set only while a page is being sent, so that no name is stored or reaches a webhook

    @property
    def train(self) -> str:
        return data.train if (data := self.incident or self.fault) else ""

    @property
    def subject(self) -> Subject:
        if self.fault:
            return format_name(self.fault.train, self.fault.carriage)
        return self.incident.id if self.incident else self.key


class Sender(Protocol):
    def send_notifications(self, notifications: Sequence[Notification]) -> None:
        """Make one attempt within a deadline, or raise DeliveryError. Thread-safe."""


@dataclass(frozen=True)
class Channel:
    """A target's webhook, or one of its Apprise URLs. Each has its own queue."""

    name: str
    target: NotificationTarget
    fingerprint: str  # of its destination, by which a renamed channel keeps its queue
    sender: Sender

    @property
    def is_paging(self) -> bool:
        return self.target.webhook is None

    def is_subscribed(self, notification: Notification) -> bool:
        is_excluded = self.is_paging and notification.is_webhook_only
        return not is_excluded and self.target.is_subscribed(notification.event, notification.train)


@dataclass(eq=False)
class Delivery:
    """A notification that one channel has yet to deliver. The times are monotonic."""

    number: int  # of its row
    notification: Notification
    queued_at: float
    write_count: int = 0  # its row is durable once the database has committed this many writes
    commit_deadline: float = 0.0
    failure_count: int = 0
    is_in_flight: bool = False


def get_backoff_s(failure_count: int) -> float:
    return min(2.0 ** min(failure_count - 1, MAX_BACKOFF_S), MAX_BACKOFF_S)
