"""The dashboard's own problems and totals, for the page's banner and for the metrics."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from detector.dashboard.clock import Clock
from detector.dashboard.fleet.credential_expiry import CredentialExpiryMonitor
from detector.dashboard.fleet.gap_tracker import AlertLoss, GapTracker
from detector.dashboard.fleet.health import HealthMonitor
from detector.dashboard.incidents.tracker import IncidentTracker
from detector.dashboard.notifications.dispatcher import NotificationDispatcher
from detector.dashboard.publish_queue import PublishQueue
from detector.dashboard.storage.database import Database
from detector.protocol.codec import SKIP_REASONS

MAX_LISTED_LOSSES = 50


class Problems(Struct, frozen=True):
    broker: str | None
    storage: str | None
    publishing: str | None
    notifications: str | None
    internal: str | None
    credentials: str | None
    clock: bool


class DashboardStatus(Struct, frozen=True):
    now_s: float
    problems: Problems
    open_alarms: int
    skipped: int
    alerts_missing: int
    alerts_lost: int
    losses: list[AlertLoss]


@dataclass(frozen=True)
class StatusMonitor:
    """Callers hold the database's lock."""

    _database: Database
    _tracker: IncidentTracker
    _health: HealthMonitor
    _gaps: GapTracker
    _publish_queue: PublishQueue
    _notifications: NotificationDispatcher
    _message_counts: Counter[str]
    _credentials: CredentialExpiryMonitor
    _get_broker_problem: Callable[[], str | None]
    _clock: Clock

    def get_status(self) -> DashboardStatus:
        losses = self._gaps.list_losses()
        problems = Problems(
            broker=self._get_broker_problem(),
            storage=self._database.warning,
            notifications=self._notifications.problem,
            publishing=self._publish_queue.problem,
            internal=self._database.errors.problem,
            credentials=self._credentials.problem,
            clock=self._health.is_clock_wrong,
        )
        return DashboardStatus(
            now_s=self._clock.get_unix_s(),
            problems=problems,
            open_alarms=len(self._tracker.list_open_alarms()),
            skipped=sum(self._message_counts[reason] for reason in SKIP_REASONS),
            alerts_missing=sum(self._gaps.count_missing().values()),
            alerts_lost=sum(loss.count for loss in losses),
            losses=losses[:MAX_LISTED_LOSSES],
        )
