"""Finds the carriages of running trains that have not been listening for a while."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlencode

from detector.dashboard.clock import Clock
from detector.dashboard.fleet.carriage import LISTENING_STATES, Carriage
from detector.dashboard.fleet.health import HEARTBEAT_TIMEOUT_S, HealthMonitor
from detector.dashboard.notifications.notification import CarriageFault, Notification
from detector.dashboard.storage.database import Database, DocumentStore
from detector.protocol.field_types import format_timestamp
from detector.settings.dashboard import DashboardSettings

DOCUMENT_KIND = "notified_fault"
CHECK_INTERVAL_S = 1.0
RECOVERY_FACTOR = 5  # a carriage is notified again only after listening for this many times `carriage_fault_after_s`


@dataclass
class _Observation:
    is_listening: bool
    train_seen_s: float  # the time of the train's latest heartbeat when the observation began
    duration_s: float = 0.0


class CarriageFaultMonitor:
    """Counts time only while a box of the train is reachable, so tunnels and the dashboard's outages do not count.

    `enqueue` returns whether any target has subscribed to the notification. Callers hold the database's lock.
    """

    def __init__(
        self,
        database: Database,
        health: HealthMonitor,
        options: DashboardSettings,
        clock: Clock,
        enqueue: Callable[[Notification], bool],
    ) -> None:
        self._health = health
        self._options = options
        self._clock = clock
        self._enqueue = enqueue
        self._notified = DocumentStore(database, DOCUMENT_KIND, str)
        self._observations: dict[str, _Observation] = {}
        self._checked_at = clock.get_monotonic_s()

    def check_carriages(self, *, is_connected: bool) -> None:
        """Notify each new fault once. `is_connected` says whether the dashboard has its broker."""
        elapsed_s = self._clock.get_monotonic_s() - self._checked_at
        if elapsed_s < CHECK_INTERVAL_S:
            return
        self._checked_at += elapsed_s
        if not is_connected:
            return
        carriages = {name: item for name, item in self._health.carriages.items() if not item.is_withdrawn}
        for name in (self._observations.keys() | self._notified.by_name.keys()) - carriages.keys():
            self._reset_carriage(name)
        seen_s_by_train: dict[str, float] = {}
        for carriage in carriages.values():
            if carriage.is_reachable:
                seen_s_by_train[carriage.train] = max(carriage.seen_s, seen_s_by_train.get(carriage.train, 0))
        for name, carriage in carriages.items():
            if carriage.health in LISTENING_STATES and name not in self._notified.by_name:
                self._observations.pop(name, None)
            elif carriage.train in seen_s_by_train and carriage.report.quiet_until_s is None:
                self._observe_carriage(carriage, seen_s_by_train[carriage.train], min(elapsed_s, HEARTBEAT_TIMEOUT_S))

    def _observe_carriage(self, carriage: Carriage, train_seen_s: float, elapsed_s: float) -> None:
        is_listening = carriage.health in LISTENING_STATES
        observation = self._observations.get(carriage.name)
        if observation is None or observation.is_listening != is_listening:
            self._observations[carriage.name] = _Observation(is_listening, train_seen_s)
            return
        observation.duration_s += elapsed_s
        delay_s = self._options.carriage_fault_after_s
        if is_listening:
            if observation.duration_s >= RECOVERY_FACTOR * delay_s:
                self._reset_carriage(carriage.name)
            return
        # In a tunnel the boxes time out one after another, so a later heartbeat must confirm that the train runs.
        is_confirmed = carriage.is_reachable or train_seen_s != observation.train_seen_s
        is_due = is_confirmed and observation.duration_s >= delay_s and carriage.name not in self._notified.by_name
        if is_due and self._enqueue(self._build_notification(carriage)):
            self._notified.save(carriage.name, carriage.health)

    def _reset_carriage(self, name: str) -> None:
        self._observations.pop(name, None)
        self._notified.remove(name)

    def _build_notification(self, carriage: Carriage) -> Notification:
        query = urlencode({"train": carriage.train, "carriage": carriage.carriage})
        fault = CarriageFault(
            train=carriage.train,
            carriage=carriage.carriage,
            health=carriage.health,
            since=format_timestamp(carriage.since_s),
            problems=list(carriage.problems.values()),
            url=f"{self._options.page_url}#carriage?{query}",
        )
        return Notification(key=uuid.uuid4().hex, event="carriage_fault", at_s=self._clock.get_unix_s(), fault=fault)
