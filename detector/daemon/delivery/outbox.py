"""The queue of unacknowledged alerts and requested replays, in the order of their transmission."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from detector.daemon.delivery.journal import Journal
from detector.daemon.delivery.outbox_codec import BoxAddress, Delivered, Dropped, Entry, OutboxContents, Record
from detector.daemon.delivery.outbox_store import OutboxStore
from detector.error_boundary import ErrorBoundary
from detector.protocol.codec import Alert
from detector.protocol.field_types import MAX_SAFE_INTEGER, Interval
from detector.protocol.interval_set import clip_intervals, select_numbers, subtract_intervals
from detector.protocol.messages import EARLIER_BOOT_COUNT, LISTED_BOOT_COUNT, MAX_REPLAY_MESSAGES, JournalSpan
from detector.protocol.problems import DeliveryProblem
from detector.settings.broker import MqttSettings

LATE_THRESHOLD_S = 5.0

type Milestone = Literal["sent", "stored"]
type MilestoneObserver = Callable[[Milestone, Alert, float, float], None]
"""Called when a live alert passes a milestone, with its `captured_at` and `added_at`."""


@dataclass(frozen=True)
class Transmission:
    key: str
    topic: str
    payload: bytes


@dataclass(frozen=True)
class _RecentAlert:
    alert: Alert
    captured_at: float
    added_at: float


class Outbox:
    """A thread-safe queue in memory, with a copy on disk. All times are time.monotonic()."""

    def __init__(
        self,
        state_directory: Path,
        capacity: int,
        on_milestone: MilestoneObserver = lambda *_: None,
        journal_capacity: int = MqttSettings.journal_messages,
        *,
        errors: ErrorBoundary,
        address: BoxAddress | None = None,
    ) -> None:
        self._address = address
        self._capacity = capacity
        self._on_milestone = on_milestone
        self._errors = errors
        self._lock = threading.RLock()  # the store calls back from its thread, and holds no lock of its own then
        self._live: dict[str, Entry] = {}
        self._backlog: dict[str, Entry] = {}
        self._replays: dict[str, Entry] = {}
        self._recent: dict[str, _RecentAlert] = {}  # not late yet, whether delivered or not
        self._pending_alarm_counts: Counter[str] = Counter()  # by event id
        self._journal = Journal(journal_capacity)
        self.lost_count = 0
        self._has_overflowed = False  # since it was last empty
        on_saved = partial(self._report_milestone, "stored")
        self._store = OutboxStore(state_directory, self._restore_contents, on_saved, self._create_snapshot, errors)
        self._store.start()

    def __len__(self) -> int:
        with self._lock:
            return len(self._live) + len(self._backlog)

    @property
    def problems(self) -> dict[str, str]:
        with self._lock:
            code = DeliveryProblem.OUTBOX_OVERFLOW
            detail = code.format_detail(f"{self.lost_count} messages were dropped")
            return self._store.problems | ({code: detail} if self._has_overflowed else {})

    @property
    def max_transmission_count(self) -> int:
        """The number of pending alerts and replays."""
        with self._lock:
            return len(self) + len(self._replays)

    @property
    def has_attempted_load(self) -> bool:
        return self._store.has_attempted_load

    @property
    def journal_spans(self) -> tuple[JournalSpan, ...]:
        with self._lock:
            return self._journal.list_spans(LISTED_BOOT_COUNT)

    @property
    def unlisted_boot_count(self) -> int:
        with self._lock:
            return max(self._journal.boot_count - LISTED_BOOT_COUNT, 0)

    def has_boot(self, boot_id: str) -> bool:
        with self._lock:
            return self._journal.get_last_number(boot_id) is not None

    def list_earlier_spans(self, boot_id: str) -> tuple[JournalSpan, ...]:
        with self._lock:
            return self._journal.list_spans(EARLIER_BOOT_COUNT, before=boot_id)

    def add_alert(self, alert: Alert, captured_at: float) -> None:
        added_at = time.monotonic()
        entry = Entry.from_alert(alert, captured_at)
        with self._lock:
            self._demote_late_alerts(captured_at)  # while disconnected, nothing else calls it
            self._live[entry.key] = entry
            self._recent[entry.key] = _RecentAlert(alert, captured_at, added_at)
            self._pending_alarm_counts[entry.event_id] += entry.is_alarm
            with self._errors.guard("outbox_journal"):
                self._journal.extend_span(entry)
            self._store.append_record(entry)
            self._enforce_capacity()

    def get_transmissions(self, now: float, max_count: int, excluded: Container[str | None] = ()) -> list[Transmission]:
        """Return live alerts, then the backlog from its oldest, then replays, except `excluded` keys and topics."""
        with self._lock:
            self._demote_late_alerts(now)
            entries = chain(self._live.values(), self._backlog.values(), self._replays.values())
            eligible = (entry for entry in entries if entry.key not in excluded and entry.topic not in excluded)
            return [self._prepare_transmission(entry, now) for entry in islice(eligible, max_count)]

    def mark_delivered(self, key: str) -> None:
        """Move the entry `key` to the journal after its PUBACK, so that a subscriber can request a replay."""
        with self._lock:
            self._replays.pop(key, None)
            if entry := self._remove_entry(key):
                with self._errors.guard("outbox_journal"):
                    self._journal.add_entry(entry)
                self._store.append_record(Delivered(key))

    def queue_replay(self, boot_id: str, requested: Sequence[Interval]) -> tuple[int, list[Interval]]:
        """Queue the `requested` journal entries, and return their count and the unrecoverable numbers.

        An entry made under another train or carriage is unrecoverable: its topic would not reach the requester.
        """
        prefix = f"{self._address.prefix}/" if self._address else ""
        with self._lock:
            stored = self._journal.get_entries(boot_id)
            entries = {number: entry for number, entry in stored.items() if entry.topic.startswith(prefix)}
            numbers = select_numbers(sorted(entries), requested)[:MAX_REPLAY_MESSAGES]
            self._replays |= {entries[number].key: entries[number] for number in numbers}
            pending = chain(self._live.values(), self._backlog.values())
            available = {entry.number for entry in pending if entry.boot == boot_id and entry.number} | entries.keys()
            last_number = self._journal.get_last_number(boot_id)
        issued = clip_intervals(requested, (1, MAX_SAFE_INTEGER if last_number is None else last_number))
        return len(numbers), subtract_intervals(issued, ((number, number) for number in available))

    def close(self, timeout_s: float) -> None:
        self._store.close(timeout_s)

    def _prepare_transmission(self, entry: Entry, now: float) -> Transmission:
        payload = bytes(entry.payload)  # an alert without its flags is better than none
        with self._errors.guard("outbox_record"):
            is_late = entry.key not in self._recent
            payload = entry.encode_with_flags(now, is_late=is_late, is_replay=entry.key in self._replays)
        self._report_milestone("sent", entry.key)
        return Transmission(entry.key, entry.topic, payload)

    def _demote_late_alerts(self, now: float) -> None:
        for key in [key for key, recent in self._recent.items() if now - recent.captured_at > LATE_THRESHOLD_S]:
            del self._recent[key]
            if key in self._live:
                self._backlog[key] = self._live.pop(key)

    def _remove_entry(self, key: str) -> Entry | None:
        entry = self._live.pop(key, None) or self._backlog.pop(key, None)
        if entry:
            self._pending_alarm_counts[entry.event_id] -= entry.is_alarm
            if not self._pending_alarm_counts[entry.event_id]:
                del self._pending_alarm_counts[entry.event_id]
            self._has_overflowed &= len(self) > 0
        return entry

    def _report_milestone(self, milestone: Milestone, key: str) -> None:
        with self._lock, self._errors.guard("outbox_milestone"):
            if key in self._live and (recent := self._recent.get(key)):
                self._on_milestone(milestone, recent.alert, recent.captured_at, recent.added_at)

    def _restore_contents(self, contents: OutboxContents) -> None:
        if address := self._address:  # so that the alerts of a misspelt name arrive once it is corrected
            with self._errors.guard("outbox_record"):
                contents.pending = {key: entry.correct_letter_case(address) for key, entry in contents.pending.items()}
                contents.delivered = [entry.correct_letter_case(address) for entry in contents.delivered]
        with self._lock:
            self._backlog = contents.pending | self._backlog
            self._pending_alarm_counts.update(entry.event_id for entry in contents.pending.values() if entry.is_alarm)
            self.lost_count += contents.lost_count
            with self._errors.guard("outbox_journal"):
                self._journal.restore_boots(contents.spans.values(), contents.delivered)

    def _create_snapshot(self) -> list[Record]:
        with self._lock:
            spans = self._journal.spans
            delivered = list(self._journal)
            pending = [*self._backlog.values(), *self._live.values()]
        return [*spans, *delivered, *pending, *(Delivered(entry.key) for entry in delivered)]

    def _enforce_capacity(self) -> None:
        """Drop the oldest entries, beginning with events that have no pending alarm message."""
        while len(self) > self._capacity:
            pending = chain(self._backlog.values(), self._live.values())
            notice_key = next((entry.key for entry in pending if not self._pending_alarm_counts[entry.event_id]), None)
            key = notice_key or next(chain(self._backlog, self._live))
            self._remove_entry(key)
            self._store.append_record(Dropped(key))
            self.lost_count += 1
            self._has_overflowed = True
