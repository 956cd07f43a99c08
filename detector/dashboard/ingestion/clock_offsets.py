"""Estimates the offset of each box's clock from its heartbeats, so that a delayed event gets its true time."""

from dataclasses import dataclass

from detector.dashboard.clock import Clock
from detector.dashboard.fleet.carriage import format_name
from detector.dashboard.storage.database import Database, DocumentStore
from detector.protocol.messages import HEARTBEAT_INTERVAL_S, ShoutMessage, StatusMessage

DOCUMENT_KIND = "clock_offsets"
MAX_JITTER_S = 2.0
MIN_CONFIRMATION_INTERVAL_S = HEARTBEAT_INTERVAL_S / 2
MAX_CLOCKS_PER_CARRIAGE = 4


@dataclass
class _Estimate:
    """Offsets are the dashboard's monotonic time minus the box's time."""

    offset_s: float
    sample_s: float  # the offset of the heartbeat that arrived at `sampled_at`
    sampled_at: float
    is_confirmed: bool = False

    def add_sample(self, sample_s: float, now: float) -> None:
        """A delay only raises `sample_s`, so adopt a higher one only if two heartbeats, spaced apart, agree on it."""
        self.offset_s = min(self.offset_s, sample_s)
        if abs(sample_s - self.sample_s) <= MAX_JITTER_S:
            if now - self.sampled_at < MIN_CONFIRMATION_INTERVAL_S:
                return
            self.offset_s = min(sample_s, self.sample_s)
            self.is_confirmed = True
        self.sample_s, self.sampled_at = sample_s, now


class ClockOffsets:
    """A box's clock is identified by its boot, and by whether it is synchronised, because synchronising steps it.

    The offsets of unsynchronised clocks are stored, for the alerts that the broker queues while the dashboard is down.
    Callers hold the database's lock.
    """

    def __init__(self, database: Database, clock: Clock) -> None:
        self._clock = clock
        self._documents = DocumentStore(database, DOCUMENT_KIND, dict[str, float])  # Unix offsets by boot
        self._estimates: dict[str, dict[tuple[str, bool], _Estimate]] = {}
        now, epoch_s = clock.get_monotonic_s(), self._get_epoch_s()
        for name, offsets_s in self._documents.by_name.items():
            self._estimates[name] = {
                (boot, False): _Estimate(offset_s - epoch_s, offset_s - epoch_s, now, is_confirmed=True)
                for boot, offset_s in offsets_s.items()
            }

    def record_heartbeat(self, status: StatusMessage) -> None:
        """Sample the clock of `status`, which must be neither retained nor a will."""
        name = format_name(status.train, status.carriage)
        now = self._clock.get_monotonic_s()
        sample_s = now - status.time
        estimates = self._estimates.setdefault(name, {})
        estimate = estimates.setdefault((status.boot, status.clock_synced), _Estimate(sample_s, sample_s, now))
        estimate.add_sample(sample_s, now)
        if len(estimates) > MAX_CLOCKS_PER_CARRIAGE:
            del estimates[next(iter(estimates))]
        if status.clock_synced:
            return
        epoch_s = self._get_epoch_s()
        stored_s = (self._documents.get(name) or {}).get(status.boot)
        if stored_s is None or abs(estimate.offset_s + epoch_s - stored_s) > MAX_JITTER_S:
            unsynced = {boot: item.offset_s + epoch_s for (boot, is_synced), item in estimates.items() if not is_synced}
            self._documents.save(name, unsynced)

    def get_offset_s(self, message: ShoutMessage | StatusMessage) -> float | None:
        """Return the dashboard's Unix time minus the time of the clock that stamped `message`, if it is known."""
        estimate = self._get_estimate(message)
        return None if estimate is None else estimate.offset_s + self._get_epoch_s()

    def is_confirmed(self, message: ShoutMessage | StatusMessage) -> bool:
        """Return whether the offset for `message` comes from heartbeats that were not delayed."""
        estimate = self._get_estimate(message)
        return estimate is not None and estimate.is_confirmed

    def _get_estimate(self, message: ShoutMessage | StatusMessage) -> _Estimate | None:
        estimates = self._estimates.get(format_name(message.train, message.carriage), {})
        return estimates.get((message.boot, message.clock_synced))

    def _get_epoch_s(self) -> float:
        return self._clock.get_unix_s() - self._clock.get_monotonic_s()
