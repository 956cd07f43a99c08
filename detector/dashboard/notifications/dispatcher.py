"""Distributes notifications to the channels' queues, and runs their workers."""

import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct
from msgspec.structs import replace

from detector.dashboard.clock import DAY_S, Clock
from detector.dashboard.errors import ConflictError, EntryPoint, NotFoundError
from detector.dashboard.fleet.audit_log import AuditLog
from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.log_entries import Entry
from detector.dashboard.incidents.public_view import build_public_incident
from detector.dashboard.incidents.tracker import IncidentTracker
from detector.dashboard.notifications.channel_queue import ChannelQueue, ChannelStatus
from detector.dashboard.notifications.incident_events import derive_notifications
from detector.dashboard.notifications.notification import Channel, Delivery, Notification
from detector.dashboard.notifications.repository import DeliveryRepository
from detector.dashboard.storage.database import Database
from detector.dashboard.storage.retention_clock import RetentionTime

log = logging.getLogger(__name__)

MAX_AGE_S = 7 * DAY_S
POLL_INTERVAL_S = 0.2  # for back-offs that end; a new notification wakes a worker at once
STOP_TIMEOUT_S = 1.0  # an attempt that takes longer is repeated after the next start
MAX_LISTED_PROBLEMS = 3


class TestResult(Struct, frozen=True):
    name: str
    error: str | None


class NotificationDispatcher:
    """Callers hold the database's lock, except for `list_statuses`, `send_test` and `run_workers`."""

    def __init__(
        self,
        channels: Sequence[Channel],
        database: Database,
        tracker: IncidentTracker,
        audit_log: AuditLog,
        clock: Clock,
        page_url: str,
    ) -> None:
        self._database = database
        self._tracker = tracker
        self._audit_log = audit_log
        self._clock = clock
        self._page_url = page_url
        self._test_lock = threading.Lock()
        repository = DeliveryRepository(database)
        self.queues = [ChannelQueue(channel, database, repository, clock, self._get_current) for channel in channels]
        with database.lock:
            self._restore_deliveries(repository)

    @property
    def problem(self) -> str | None:
        """The failing channels, for the page's banner."""
        failures = [f"{queue.channel.name} ({queue.problem})" for queue in self.queues if queue.problem]
        suffix = " and others" if len(failures) > MAX_LISTED_PROBLEMS else ""
        return f"cannot notify {', '.join(failures[:MAX_LISTED_PROBLEMS])}{suffix}" if failures else None

    def list_statuses(self) -> list[ChannelStatus]:
        with self._database.lock:
            return [queue.get_status() for queue in self.queues]

    def handle_entry(self, previous: Incident | None, incident: Incident, entry: Entry) -> None:
        if self.queues:
            for notification in derive_notifications(previous, incident, entry, self._page_url):
                self.enqueue_notification(notification)

    def enqueue_notification(self, notification: Notification) -> bool:
        """Queue `notification` for each subscribed channel, and return whether there is one."""
        queues = [queue for queue in self.queues if queue.channel.is_subscribed(notification)]
        for queue in queues:
            queue.add_notification(notification)
        return bool(queues)

    def drop_expired(self, retention_time: RetentionTime, retention_s: float) -> None:
        cutoff_s = retention_time.now_s - min(retention_s, MAX_AGE_S)
        exempt_from_s, exempt_to_s = retention_time.exempt_period
        for queue in self.queues:
            queue.drop_expired(lambda at_s: at_s < cutoff_s and not exempt_from_s <= at_s <= exempt_to_s)

    def send_test(self, names: Sequence[str], author: str) -> list[TestResult]:
        """Send a test to the targets `names`, by default to all that subscribe to `test`, and wait for the results."""
        queues = self._select_test_queues(names)
        if not self._test_lock.acquire(blocking=False):
            raise ConflictError("another test is being sent; wait for its result")
        try:
            notification = Notification(key=uuid.uuid4().hex, event="test", at_s=self._clock.get_unix_s())
            with self._database.lock:
                targets = ", ".join(dict.fromkeys(queue.channel.target.name for queue in queues))
                self._audit_log.add_entry(author, "test_notification", f"test notification to {targets}")
            with ThreadPoolExecutor(len(queues)) as pool:
                return list(
                    pool.map(lambda queue: TestResult(queue.channel.name, queue.send_test(notification)), queues)
                )
        finally:
            self._test_lock.release()

    def run_workers(self, stop_event: threading.Event) -> None:
        def deliver_notifications(queue: ChannelQueue) -> None:
            while not stop_event.is_set():
                with self._database.errors.guard(EntryPoint.NOTIFICATION) as result:
                    queue.deliver_batch(POLL_INTERVAL_S)
                if result.has_failed:
                    stop_event.wait(POLL_INTERVAL_S)

        workers = [
            threading.Thread(target=deliver_notifications, args=(queue,), name="notifications", daemon=True)
            for queue in self.queues
            for _ in range(queue.worker_count)
        ]
        for worker in workers:
            worker.start()
        stop_event.wait()
        deadline = time.monotonic() + STOP_TIMEOUT_S
        for worker in workers:
            worker.join(deadline - time.monotonic())

    def _select_test_queues(self, names: Sequence[str]) -> list[ChannelQueue]:
        targets = {queue.channel.target.name: queue.channel.target for queue in self.queues}
        if not targets:
            raise NotFoundError("there are no notification targets; add one to dashboard.notifications")
        if unknown_names := [name for name in names if name not in targets]:
            raise NotFoundError(f"there is no target {unknown_names[0]!r}; use {' or '.join(targets)}")
        if not (names := names or [name for name, target in targets.items() if "test" in target.events]):
            raise NotFoundError(f"no target has the event test; name {' or '.join(targets)}")
        return [queue for queue in self.queues if queue.channel.target.name in names]

    def _get_current(self, notification: Notification) -> Notification:
        """Return `notification` with its incident's current state and owner, for a page."""
        with self._database.lock:
            incident = self._tracker.get(notification.incident.id) if notification.incident else None
        if incident is None:
            return notification
        taken = incident.handling.taken
        data = build_public_incident(incident, self._page_url)
        return replace(notification, incident=data, taken_by=taken.author if taken else "")

    def _restore_deliveries(self, repository: DeliveryRepository) -> None:
        """Assign each stored delivery to the channel with its name, or else to one with its destination."""
        by_name = {queue.channel.name: queue for queue in self.queues}
        by_fingerprint = {queue.channel.fingerprint: queue for queue in self.queues}
        dropped_counts: Counter[str] = Counter()
        for number, name, fingerprint, notification in repository.load_pending():
            if queue := by_name.get(name) or by_fingerprint.get(fingerprint):
                queue.add_delivery(Delivery(number, notification, self._clock.to_monotonic_s(notification.at_s)))
            else:
                repository.save_result(number, name, "dropped", self._clock.get_unix_s())
                dropped_counts[name] += 1
        for name, count in dropped_counts.items():
            log.warning("dropped %d notifications to %s, which is no longer in the settings", count, name)
