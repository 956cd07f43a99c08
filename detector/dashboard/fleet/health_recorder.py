"""Stores each carriage's health, levels and listening time, for timelines and false-alarm rates."""

from collections import defaultdict

from detector.dashboard.clock import DAY_S, MINUTE_S, Clock
from detector.dashboard.fleet.carriage import LISTENING_STATES, Carriage
from detector.dashboard.storage.database import Database, DocumentStore

LAST_RUNNING_NAME = "last_running_s"
DASHBOARD_OFFLINE = "blind"  # the stored health of the dashboard itself while it receives nothing
NOT_RUNNING_CAUSE = "the dashboard was not running"
NO_BROKER_CAUSE = "the dashboard had lost the broker"


class HealthRecorder:
    """Callers hold the database's lock."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._times = DocumentStore(database, "moment", float)
        self._listening_s: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._last_change_s: dict[tuple[str, str], float] = {}
        self._is_connected = False
        self.last_running_s = self._times.get(LAST_RUNNING_NAME) or 0.0
        if self.last_running_s:
            self.record_change("", "", self.last_running_s, DASHBOARD_OFFLINE, NOT_RUNNING_CAUSE)

    def record_change(
        self, train: str, carriage: str, at_s: float, health: str, cause: str, *, is_restart: bool = False
    ) -> None:
        if health == "silent":  # it is backdated to the last heartbeat, but must sort after that heartbeat's own row
            at_s = max(at_s, self._last_change_s.get((train, carriage), at_s))
        self._last_change_s[train, carriage] = at_s
        if not self._database.is_buffer_full:
            row = {"train": train, "carriage": carriage, "at_s": at_s, "health": health, "cause": cause}
            self._database.put("health_changes", row | {"is_restart": is_restart})

    def record_sample(self, carriage: Carriage) -> None:
        if self._database.problem or self._database.is_disk_full:  # samples must not use up the buffer or the reserve
            return
        now_s = self._clock.get_unix_s()
        key = {"minute": int(now_s // MINUTE_S), "train": carriage.train, "carriage": carriage.carriage, "at_s": now_s}
        self._database.put("samples", key | {"phase": carriage.current_phase, "level_dbfs": carriage.level_dbfs})

    def add_listening_time(self, carriage: Carriage, duration_s: float) -> None:
        if carriage.health in LISTENING_STATES:
            self._listening_s[carriage.train, carriage.carriage] += duration_s

    def record_uptime(self, *, is_connected: bool) -> None:
        now_s = self._clock.get_unix_s()
        self._times.save(LAST_RUNNING_NAME, now_s)
        if is_connected != self._is_connected:
            self._is_connected = is_connected
            health, cause = ("online", "") if is_connected else (DASHBOARD_OFFLINE, NO_BROKER_CAUSE)
            self.record_change("", "", now_s, health, cause)

    def save_listening_time(self) -> None:
        if self._database.problem or not self._listening_s:
            return
        now_s = self._clock.get_unix_s()
        upsert = "ON CONFLICT DO UPDATE SET seconds = seconds + excluded.seconds"
        for (train, carriage), duration_s in self._listening_s.items():
            row = (int(now_s // DAY_S), train, carriage, duration_s)
            self._database.write(f"INSERT INTO carriage_listening VALUES (?, ?, ?, ?) {upsert}", row)
        total = (int(now_s // MINUTE_S), sum(self._listening_s.values()))
        self._database.write(f"INSERT INTO fleet_listening VALUES (?, ?) {upsert}", total)
        self._listening_s.clear()
