"""Numbered updates for the live page, which polls for those after its last position."""

import threading
import uuid
from collections import deque
from collections.abc import Callable

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from detector.dashboard.errors import EntryPoint
from detector.dashboard.fleet.carriage import Carriage, Health
from detector.dashboard.fleet.health import HealthMonitor
from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.repository import IncidentRow
from detector.dashboard.incidents.serializers import EventView, IncidentCard, build_card
from detector.dashboard.incidents.tracker import IncidentTracker
from detector.dashboard.status import DashboardStatus, StatusMonitor
from detector.dashboard.storage.database import Database

MAX_BUFFERED_UPDATES = 200


class CarriageView(Struct, frozen=True):
    train: str
    carriage: str
    health: Health
    since_s: float
    phase: str
    problems: list[str]
    quiet_until_s: float | None


class LiveUpdate(DashboardStatus, frozen=True, kw_only=True):
    """A snapshot of the page's state, or the parts of it that have changed."""

    is_snapshot: bool = False
    incidents: list[IncidentCard] | UnsetType = UNSET
    order: list[int] | UnsetType = UNSET  # the ids of all visible incidents, the most urgent first
    carriages: list[CarriageView] | UnsetType = UNSET
    removed: list[str] | UnsetType = UNSET  # carriage names
    recent: list[EventView | IncidentRow] | UnsetType = UNSET


class UpdateFeed:
    """A thread-safe ring buffer of encoded updates."""

    def __init__(self) -> None:
        self._run_id = uuid.uuid4().hex[:8]  # invalidates positions from before a restart
        self._lock = threading.Lock()
        self._updates: deque[msgspec.Raw] = deque(maxlen=MAX_BUFFERED_UPDATES)
        self._update_count = 0
        self._callbacks: set[Callable[[], object]] = set()

    @property
    def position(self) -> str:
        return f"{self._run_id}-{self._update_count}"

    def append(self, update: object) -> None:
        content = msgspec.Raw(msgspec.json.encode(update))
        with self._lock:
            self._updates.append(content)
            self._update_count += 1
            callbacks, self._callbacks = self._callbacks, set()
        for callback in callbacks:
            callback()

    def read_after(
        self, position: str, on_update: Callable[[], object] | None = None
    ) -> tuple[str, list[msgspec.Raw]] | None:
        """Return the new position and the updates after `position`, or None if the reader needs a snapshot.

        If there are no updates yet, call `on_update` once at the next one.
        """
        run_id, _, index = position.partition("-")
        with self._lock:
            unread_count = self._update_count - int(index) if index.isdecimal() else -1
            if run_id != self._run_id or not 0 <= unread_count <= len(self._updates):
                return None
            if on_update and not unread_count:
                self._callbacks.add(on_update)
            return self.position, list(self._updates)[len(self._updates) - unread_count :]


class LivePublisher:
    """Thread-safe. Appends the changes since its last update to `feed`."""

    def __init__(
        self,
        database: Database,
        tracker: IncidentTracker,
        health: HealthMonitor,
        status: StatusMonitor,
        camera_url: str | None,
    ) -> None:
        self._lock = database.lock
        self._errors = database.errors
        self._tracker = tracker
        self._health = health
        self._status = status
        self._camera_url = camera_url
        self._visible: dict[int, tuple[Incident, IncidentCard]] = {}
        self._recent: list[EventView | IncidentRow] = []
        self.feed = UpdateFeed()

    def publish_incidents(self) -> None:
        with self._lock, self._errors.guard(EntryPoint.LIVE_UPDATE):
            visible = {}
            changed = []
            for incident in self._tracker.list_visible():
                if (published := self._visible.get(incident.number)) and published[0] is incident:
                    visible[incident.number] = published
                    continue
                with self._errors.guard(EntryPoint.LIVE_UPDATE):
                    changed.append(build_card(incident, self._camera_url))
                    visible[incident.number] = (incident, changed[-1])
            if changed or list(visible) != list(self._visible):
                self.feed.append(
                    LiveUpdate(**asdict(self._status.get_status()), incidents=changed, order=list(visible))
                )
            self._visible = visible  # only now, so that a failed update is repeated

    def publish_carriages(self) -> None:
        """Publish an update even if nothing has changed, because the page uses it as a heartbeat."""
        with self._lock:
            status = asdict(self._status.get_status())
            names = self._health.pop_changed_names()
            carriages = filter(None, map(self._health.carriages.get, names))
            views = {carriage.name: _build_view(carriage) for carriage in carriages if carriage.is_in_service}
            self.feed.append(LiveUpdate(**status, carriages=list(views.values()), removed=list(names - views.keys())))

    def publish_recent(self, recent: list[EventView | IncidentRow]) -> None:
        with self._lock:
            if recent != self._recent:
                self._recent = recent
                self.feed.append(LiveUpdate(**asdict(self._status.get_status()), recent=recent))

    def get_snapshot(self) -> tuple[str, LiveUpdate]:
        """Return the feed's position, and the page's complete state at that position."""
        with self._lock:
            return self.feed.position, LiveUpdate(
                **asdict(self._status.get_status()),
                is_snapshot=True,
                incidents=[card for _, card in self._visible.values()],
                order=list(self._visible),
                carriages=list(map(_build_view, self._health.list_in_service())),
                recent=self._recent,
            )


def _build_view(carriage: Carriage) -> CarriageView:
    return CarriageView(
        train=carriage.train,
        carriage=carriage.carriage,
        health=carriage.health,
        since_s=carriage.since_s,
        phase=carriage.current_phase,
        problems=list(carriage.problems.values()),
        quiet_until_s=carriage.report.quiet_until_s,
    )
