"""One channel's pending deliveries, and the attempts to deliver them."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import get_args

from msgspec import Struct

from detector.dashboard.clock import Clock
from detector.dashboard.errors import EntryPoint
from detector.dashboard.notifications.notification import (
    MAX_PENDING_COUNT,
    Channel,
    Delivery,
    DeliveryError,
    Notification,
)
from detector.dashboard.notifications.page_scheduler import PageScheduler
from detector.dashboard.notifications.page_text import select_latest_notifications
from detector.dashboard.notifications.repository import DeliveryRepository, Result
from detector.dashboard.notifications.webhook_scheduler import WebhookScheduler
from detector.dashboard.storage.database import Database
from detector.throttled_log import ThrottledLogger

log = logging.getLogger(__name__)

OVERFLOW_DROP_COUNT = 200  # dropping takes linear time, so it is done in bulk
COMMIT_TIMEOUT_S = 1.0
COMMIT_POLL_INTERVAL_S = 0.002


class ChannelStatus(Struct, frozen=True):
    name: str
    target: str
    kind: str
    events: tuple[str, ...]
    trains: tuple[str, ...] | None
    problem: str | None
    pending: int
    failures: int  # this count and those in `results` start at 0 with the process
    results: dict[Result, int]


class ChannelQueue:
    """Callers hold the database's lock, except for `deliver_batch` and `send_test`, which wait for the network."""

    def __init__(
        self,
        channel: Channel,
        database: Database,
        repository: DeliveryRepository,
        clock: Clock,
        get_current: Callable[[Notification], Notification],
    ) -> None:
        self.channel = channel
        self._database = database
        self._repository = repository
        self._clock = clock
        self._get_current = get_current
        self._scheduler = PageScheduler() if channel.is_paging else WebhookScheduler()
        self._has_work = threading.Condition(database.lock)
        self._pending: dict[int, Delivery] = {}
        self._failed_numbers: set[int] = set()
        self._failure_count = 0
        self._result_counts: dict[Result, int] = dict.fromkeys(get_args(Result), 0)
        self._problem_log = ThrottledLogger(log)
        self.worker_count = self._scheduler.worker_count
        self.problem: str | None = None  # the latest failure, until a success leaves no failed delivery pending

    def get_status(self) -> ChannelStatus:
        target = self.channel.target
        return ChannelStatus(
            name=self.channel.name,
            target=target.name,
            kind="apprise" if self.channel.is_paging else "webhook",
            events=target.events,
            trains=target.trains,
            problem=self.problem,
            pending=len(self._pending),
            failures=self._failure_count,
            results=dict(self._result_counts),
        )

    def add_notification(self, notification: Notification) -> None:
        number = self._repository.add_pending(self.channel, notification)
        commit_deadline = time.monotonic() + COMMIT_TIMEOUT_S
        now = self._clock.get_monotonic_s()
        self.add_delivery(Delivery(number, notification, now, self._database.write_count, commit_deadline))

    def add_delivery(self, delivery: Delivery) -> None:
        if len(self._pending) >= MAX_PENDING_COUNT:
            oldest = list(itertools.islice(self._pending.values(), OVERFLOW_DROP_COUNT))
            self._drop_deliveries(oldest, f"{MAX_PENDING_COUNT} are pending")
        self._pending[delivery.number] = delivery
        self._scheduler.add_delivery(delivery, self._clock.get_monotonic_s())
        self._has_work.notify()

    def drop_expired(self, is_expired: Callable[[float], bool]) -> None:
        """Drop the deliveries whose notification's time `is_expired`."""
        expired = [delivery for delivery in self._pending.values() if is_expired(delivery.notification.at_s)]
        self._drop_deliveries(expired, "they have expired")

    def deliver_batch(self, timeout_s: float = 0.0) -> bool:
        """Make one attempt, and return True. If nothing is due, wait up to `timeout_s` for more, and return False."""
        with self._has_work:
            if not (batch := self._scheduler.start_batch(self._clock.get_monotonic_s())):
                self._has_work.wait(timeout_s)
                return False
            for delivery in batch:
                delivery.is_in_flight = True
        self._wait_for_commit(batch[-1])
        error_message = self._send_notifications([delivery.notification for delivery in batch])
        with self._has_work:
            for delivery in batch:
                delivery.is_in_flight = False
                if error_message:
                    delivery.failure_count += 1
                    self._failed_numbers.add(delivery.number)
                else:
                    self._finish_delivery(delivery, "sent" if len(batch) == 1 else "summarised")
            self._scheduler.finish_batch(batch, self._clock.get_monotonic_s(), has_failed=bool(error_message))
            self._record_attempt(error_message)
            self._has_work.notify()
        return True

    def send_test(self, notification: Notification) -> str | None:
        """Send `notification` once, ahead of the queue. Return the cause of its failure, or None."""
        error_message = self._send_notifications([notification])
        with self._database.lock:
            self._record_attempt(error_message)
            if not error_message and isinstance(self._scheduler, PageScheduler):  # a webhook's back-off is short
                self._scheduler.reset_backoff()
        return error_message

    def _wait_for_commit(self, delivery: Delivery) -> None:
        """Wait until the incident's number would survive a crash. A failing disk must not stop the paging, though."""
        while self._database.committed_count < delivery.write_count:
            if self._database.problem or time.monotonic() > delivery.commit_deadline:
                return
            time.sleep(COMMIT_POLL_INTERVAL_S)

    def _send_notifications(self, notifications: Sequence[Notification]) -> str | None:
        """Return the cause of the failure, or None."""
        try:
            if self.channel.is_paging:
                notifications = select_latest_notifications(notifications, self._get_current)
            self.channel.sender.send_notifications(notifications)
        except DeliveryError as error:
            return str(error)
        except Exception as error:
            self._database.errors.record_error(EntryPoint.NOTIFICATION, error)
            return "an internal error"
        return None

    def _record_attempt(self, error_message: str | None) -> None:
        self._failure_count += bool(error_message)
        if error_message and error_message != self.problem:
            line = f"notifications to {self.channel.name} fail: {error_message}; check that target"
            self._problem_log.log_line(logging.WARNING, line)
        if error_message:
            self.problem = error_message
        elif self.problem and not self._failed_numbers:
            self._problem_log.log_line(logging.INFO, f"notifications to {self.channel.name} succeed again")
            self.problem = None

    def _drop_deliveries(self, deliveries: list[Delivery], cause: str) -> None:
        if not (deliveries := [delivery for delivery in deliveries if not delivery.is_in_flight]):
            return
        self._scheduler.drop_deliveries(deliveries)
        for delivery in deliveries:
            self._finish_delivery(delivery, "dropped")
        self.problem = self.problem or "some were dropped"
        line = f"dropped {len(deliveries)} notifications to {self.channel.name}, because {cause}; check that target"
        self._problem_log.log_line(logging.ERROR, line)

    def _finish_delivery(self, delivery: Delivery, result: Result) -> None:
        del self._pending[delivery.number]
        self._failed_numbers.discard(delivery.number)
        self._result_counts[result] += 1
        self._repository.save_result(delivery.number, self.channel.name, result, self._clock.get_unix_s())
