"""The dashboard's periodic tasks. A task that raises is reported, and the others still run."""

from collections.abc import Callable
from dataclasses import dataclass

from detector.core.shout_tracker import MAX_HOLD_COUNT
from detector.dashboard.clock import MINUTE_S, Clock
from detector.dashboard.errors import EntryPoint
from detector.dashboard.fleet.carriage import format_name
from detector.dashboard.fleet.gap_tracker import GapTracker
from detector.dashboard.fleet.health import HealthMonitor
from detector.dashboard.fleet.health_recorder import HealthRecorder
from detector.dashboard.history.search import HistoryReader
from detector.dashboard.incidents.state_publisher import IncidentStatePublisher
from detector.dashboard.incidents.tracker import IncidentTracker
from detector.dashboard.live_updates import LivePublisher
from detector.dashboard.notifications.carriage_faults import CarriageFaultMonitor
from detector.dashboard.notifications.dispatcher import NotificationDispatcher
from detector.dashboard.storage.database import Database
from detector.dashboard.storage.retention import purge_history
from detector.dashboard.storage.retention_clock import BoxClock, RetentionClock

TICK_INTERVAL_S = 0.5
SAVE_INTERVAL_S = 5.0
LISTENING_SAVE_INTERVAL_S = MINUTE_S
DEFAULT_HOLD_S = 4.0
MAX_TRANSIT_S = 5.0  # from a connected box to the dashboard
RECENT_ROW_COUNT = 12


@dataclass
class PeriodicTasks:
    """Call `update_state` and `update_history` every TICK_INTERVAL_S, on two threads: the latter waits for the disk."""

    _database: Database
    _history: HistoryReader
    _tracker: IncidentTracker
    _incident_states: IncidentStatePublisher
    _health: HealthMonitor
    _recorder: HealthRecorder
    _gaps: GapTracker
    _live: LivePublisher
    _notifications: NotificationDispatcher
    _faults: CarriageFaultMonitor
    _get_broker_problem: Callable[[], str | None]
    _retention_s: float
    _clock: Clock

    def __post_init__(self) -> None:
        self._saved_at = self._listening_saved_at = self._clock.get_monotonic_s()
        self._recent_committed_count = -1
        self._retention_clock = RetentionClock(
            self._database, self._clock, self._retention_s, self._recorder.last_running_s
        )

    def update_state(self) -> None:
        with self._database.lock:
            self._run_tasks(self._health.check_timeouts, self._run_incident_timers, self._request_replays)
            self._run_tasks(self._live.publish_incidents, self._check_faults, self._live.publish_carriages)

    def update_history(self) -> None:
        if self._clock.get_monotonic_s() - self._saved_at > SAVE_INTERVAL_S:
            self._saved_at = self._clock.get_monotonic_s()
            with self._database.lock:
                self._run_tasks(self._health.check_clock, self._record_uptime, self._purge_expired)
            self._run_tasks(self._database.flush)
        self._run_tasks(self._refresh_recent)

    def save_history(self) -> None:
        """Commit everything, before a query that must see it, and at shutdown."""
        with self._database.lock:
            self._run_tasks(self._recorder.save_listening_time, self._record_uptime)
        self._database.flush()

    def _run_tasks(self, *tasks: Callable[[], object]) -> None:
        for task in tasks:
            with self._database.errors.guard(EntryPoint.PERIODIC_TASK):
                task()

    def _run_incident_timers(self) -> None:
        self._tracker.run_timers(self._get_update_timeout_s)

    def _get_update_timeout_s(self, train: str, carriage: str) -> float:
        state = self._health.carriages.get(format_name(train, carriage))
        hold_s = state.report.detection.get("hold_s") if state and state.is_reachable else None
        return MAX_HOLD_COUNT * (hold_s or DEFAULT_HOLD_S) + MAX_TRANSIT_S

    def _check_faults(self) -> None:
        self._faults.check_carriages(is_connected=self._get_broker_problem() is None)

    def _request_replays(self) -> None:
        if self._database.problem is None:
            self._gaps.request_replays(self._health.carriages)

    def _record_uptime(self) -> None:
        self._recorder.record_uptime(is_connected=self._get_broker_problem() is None)
        if self._saved_at - self._listening_saved_at > LISTENING_SAVE_INTERVAL_S:
            self._listening_saved_at = self._saved_at
            self._recorder.save_listening_time()

    def _purge_expired(self) -> None:
        time = self._retention_clock.update_time(self._list_box_clocks())
        self._notifications.drop_expired(time, self._retention_s)
        if self._database.problem is None:
            self._incident_states.schedule_expiry_checks()  # it sees the previous purge, which is committed
            purge_history(self._database, time, self._retention_s)

    def _list_box_clocks(self) -> list[BoxClock]:
        return [
            BoxClock(offset_s, bool(carriage.report.is_clock_synced))
            for name, carriage in self._health.carriages.items()
            if carriage.is_reachable and carriage.boot
            if (offset_s := self._health.get_clock_offset_s(name, carriage.boot)) is not None
        ]

    def _refresh_recent(self) -> None:
        if self._database.committed_count != self._recent_committed_count:
            self._recent_committed_count = self._database.committed_count
            self._live.publish_recent(self._history.find_recent(RECENT_ROW_COUNT))
