"""Finds gaps in each box's numbered alerts, requests replays, and counts the alerts that are unrecoverable."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct, field

from detector.dashboard.clock import MINUTE_S, Clock
from detector.dashboard.fleet.boot_search import BootSearch
from detector.dashboard.fleet.carriage import Carriage, format_name
from detector.dashboard.publish_queue import PublishQueue
from detector.dashboard.storage.database import Database, DocumentStore
from detector.protocol.field_types import MAX_SAFE_INTEGER, Interval
from detector.protocol.interval_set import clip_intervals, count_numbers, merge_intervals, subtract_intervals
from detector.protocol.messages import (
    EARLIER_BOOT_COUNT,
    MAX_REPLAY_INTERVALS,
    MAX_REPLAY_MESSAGES,
    REPLAY_INTERVAL_S,
    BoxMessage,
    JournalSpan,
    ReplayRequest,
    ReplayResult,
    ShoutMessage,
    StatusMessage,
)

INITIAL_DELAY_S = 2.0  # a missing alert may still be in transit
MAX_BACKOFF_S = MINUTE_S
MAX_REQUESTED_ALERTS = 300  # for the whole fleet in one round, so that replays do not delay live alarms
MAX_RETAINED_JOURNALS = 32  # for each carriage, besides those that its box lists
MAX_JOURNAL_COUNT = 256  # for each carriage; the gaps of older journals count as lost
MAX_SPANS_PER_STATUS = 64
MAX_INCOMPLETE_FOR_SEARCH = 32  # earlier boots are requested only when their journals will fit
MAX_GAP_COUNT = 2000  # in one journal; further gaps are merged into the last
MAX_INTERVAL_COUNT = 2 * MAX_GAP_COUNT  # a message that would split the intervals further leaves them unchanged
EVICTED_BOOT = "/evicted"  # the journal that counts the losses of evicted ones


class Journal(Struct, omit_defaults=True):
    """The alerts of one boot, which are numbered from 1. It is stored as JSON."""

    train: str
    carriage: str
    boot: str
    box: str | None
    created_s: float = field(name="found_s")
    highest: int = 0
    missing: list[Interval] = field(default_factory=list)
    lost: list[Interval] = field(default_factory=list)  # until an operator dismisses them
    lost_s: float = 0.0

    @property
    def carriage_name(self) -> str:
        return format_name(self.train, self.carriage)

    @property
    def name(self) -> str:
        return f"{self.carriage_name}/{self.boot}"


class AlertLoss(Struct, frozen=True):
    name: str  # of the carriage
    count: int
    at_s: float


@dataclass
class _Backoff:
    due_at: float  # monotonic
    delay_s: float = INITIAL_DELAY_S
    attempt_count: int = 0


class GapTracker:
    """Callers hold the database's lock."""

    def __init__(self, database: Database, publish_queue: PublishQueue, clock: Clock) -> None:
        self._publish_queue = publish_queue
        self._clock = clock
        self._documents = DocumentStore(database, "journal", Journal)
        self._search = BootSearch(database)
        self._by_carriage: defaultdict[str, dict[str, Journal]] = defaultdict(dict)
        self._backoffs: dict[str, _Backoff] = {}  # for each carriage that has gaps or unlisted boots
        self._names_with_losses: set[str] = set()
        self.recovered_count = 0
        self.lost_count = 0
        for journal in sorted(self._documents.by_name.values(), key=lambda journal: journal.created_s):
            self._by_carriage[journal.carriage_name][journal.boot] = journal
        for name in self._by_carriage:
            self._evict_journals(name, set(), MAX_JOURNAL_COUNT)

    def handle_shout(self, message: ShoutMessage) -> None:
        is_known = message.boot in self._by_carriage.get(format_name(message.train, message.carriage), ())
        if not message.number or (message.test and not is_known):  # `bench` has no journal
            return
        journal = self._get_or_create(message, message.boot)
        received = (message.number, message.number)
        if message.replayed and clip_intervals(journal.missing, received):
            self.recovered_count += 1
            if backoff := self._backoffs.get(journal.carriage_name):  # request more once this replay has ended
                backoff.delay_s = INITIAL_DELAY_S
                backoff.due_at = self._clock.get_monotonic_s() + REPLAY_INTERVAL_S
        _extend_journal(journal, message.number)
        _set_intervals(journal, *(subtract_intervals(part, [received]) for part in (journal.missing, journal.lost)))
        self._save_journal(journal)
        self._evict_journals(journal.carriage_name, {message.boot}, max_count=4 * MAX_RETAINED_JOURNALS)

    def handle_status(self, status: StatusMessage, *, is_first: bool) -> None:
        """Record the journals in `status`. If it `is_first`, alerts that the box has dropped are not missing."""
        name, spans = format_name(status.train, status.carriage), status.journal[-MAX_SPANS_PER_STATUS:]
        if boots := [span.boot for span in spans]:
            has_earlier, is_known = status.earlier_boots > 0, boots[0] in self._by_carriage[name]
            self._search.handle_listing(name, status.box, boots, has_earlier=has_earlier, is_oldest_known=is_known)
        self._record_spans(status, spans, is_first=is_first)
        self._evict_journals(name, set(boots), MAX_RETAINED_JOURNALS + len(boots))

    def handle_replay_result(self, result: ReplayResult, *, has_duplicate_box: bool) -> int:
        """Return the count of alerts that `result` shows to be lost."""
        name = format_name(result.train, result.carriage)
        if result.earlier is not None and result.journal == self._search.get_cursor(name):
            spans, is_first = self._search.handle_page(name, result.earlier[-EARLIER_BOOT_COUNT:])
            self._record_spans(result, spans, is_first=is_first)
            self._evict_journals(name, set(), MAX_JOURNAL_COUNT)
            self.reset_backoff(name)
        journal = self._by_carriage.get(name, {}).get(result.journal)
        if journal is None or (has_duplicate_box and result.box != journal.box):  # it is the other box's journal
            return 0
        lost_count = self._mark_lost(journal, result.gone[:MAX_REPLAY_INTERVALS])
        self._update_indexes(name)
        return lost_count

    def mark_all_lost(self, carriage_name: str) -> int:
        """Mark the missing alerts of a removed box as lost, and return their count."""
        journals = self._by_carriage.get(carriage_name, {}).values()
        lost_count = sum(self._mark_lost(journal, journal.missing) for journal in journals)
        self._search.remove_carriage(carriage_name)
        self._update_indexes(carriage_name)
        return lost_count

    def request_replays(self, carriages: Mapping[str, Carriage]) -> None:
        now = self._clock.get_monotonic_s()
        due = sorted((backoff.due_at, name) for name, backoff in self._backoffs.items() if backoff.due_at <= now)
        requested_count = 0
        for name in (name for _, name in due if name in carriages and carriages[name].is_reachable):
            backoff = self._backoffs[name]
            incomplete = [journal for journal in self._by_carriage[name].values() if journal.missing]
            requests = [_build_replay_request(journal) for journal in incomplete]
            if len(incomplete) < MAX_INCOMPLETE_FOR_SEARCH and (cursor := self._search.get_cursor(name)):
                requests.append(ReplayRequest(boot=cursor, ranges=((0, 0),), list_earlier=True))
            request = requests[-1 - backoff.attempt_count % len(requests)]
            requested_count += min(count_numbers(request.ranges), MAX_REPLAY_MESSAGES)
            if requested_count > MAX_REQUESTED_ALERTS:
                return
            self._publish_queue.add_request(carriages[name].train, carriages[name].carriage, request)
            backoff.attempt_count += 1
            backoff.due_at = now + backoff.delay_s
            backoff.delay_s = min(2 * backoff.delay_s, MAX_BACKOFF_S)

    def reset_backoff(self, carriage_name: str) -> None:
        if carriage_name in self._backoffs:
            self._backoffs[carriage_name] = _Backoff(self._clock.get_monotonic_s() + INITIAL_DELAY_S)

    def count_missing(self) -> dict[str, int]:
        """Return the count of missing alerts by carriage name."""
        return {
            name: count
            for name in self._backoffs
            if (count := sum(count_numbers(journal.missing) for journal in self._by_carriage[name].values()))
        }

    def list_losses(self) -> list[AlertLoss]:
        """Return the losses that no operator has dismissed."""
        losses = []
        for name in sorted(self._names_with_losses):
            journals = self._by_carriage[name].values()
            count = sum(count_numbers(journal.lost) for journal in journals)
            losses.append(AlertLoss(name, count, max(journal.lost_s for journal in journals)))
        return losses

    def dismiss_losses(self, carriage_name: str) -> None:
        for journal in self._by_carriage.get(carriage_name, {}).values():
            if journal.lost:
                journal.lost = []
                self._save_journal(journal)
        self._update_indexes(carriage_name)

    def _mark_lost(self, journal: Journal, unrecoverable: Sequence[Interval]) -> int:
        remaining = subtract_intervals(journal.missing, unrecoverable)
        lost = subtract_intervals(journal.missing, remaining)
        if not (lost and _set_intervals(journal, remaining, merge_intervals(journal.lost + lost))):
            return 0
        journal.lost_s = self._clock.get_unix_s()
        self.lost_count += count_numbers(lost)
        self._save_journal(journal)
        self.reset_backoff(journal.carriage_name)
        return count_numbers(lost)

    def _get_or_create(self, sender: BoxMessage, boot: str) -> Journal:
        journals = self._by_carriage[format_name(sender.train, sender.carriage)]
        if boot not in journals:
            journals[boot] = Journal(sender.train, sender.carriage, boot, sender.box, self._clock.get_unix_s())
        return journals[boot]

    def _record_spans(self, sender: BoxMessage, spans: Sequence[JournalSpan], *, is_first: bool) -> None:
        for span in spans:
            journal = self._get_or_create(sender, span.boot)
            if span.last > journal.highest or is_first:
                _extend_journal(journal, span.last)
                if is_first:
                    journal.missing = subtract_intervals(journal.missing, [(0, span.first - 1)])
                self._save_journal(journal)

    def _evict_journals(self, carriage_name: str, pinned_boots: set[str], max_count: int) -> None:
        """Evict complete journals beyond `max_count`, and any beyond MAX_JOURNAL_COUNT. Then update the indexes."""
        journals = self._by_carriage[carriage_name]
        if len(journals) > max_count:
            pinned_boots = pinned_boots | self._search.get_listed_boots(carriage_name) | {EVICTED_BOOT}
            unpinned = [journal for journal in journals.values() if journal.boot not in pinned_boots]
            incomplete = [journal for journal in unpinned if journal.missing or journal.lost]
            complete = [journal for journal in unpinned if not (journal.missing or journal.lost)]
            evicted = complete[: max(len(journals) - len(incomplete) - max_count, len(journals) - MAX_JOURNAL_COUNT, 0)]
            evicted += incomplete[: max(len(journals) - len(evicted) - MAX_JOURNAL_COUNT, 0)]
            for journal in evicted:
                del journals[journal.boot]
                self._documents.remove(journal.name)
                self._count_evicted_losses(journal)
        self._update_indexes(carriage_name)

    def _count_evicted_losses(self, evicted: Journal) -> None:
        if count := count_numbers(evicted.missing + evicted.lost):
            initial = Journal(evicted.train, evicted.carriage, EVICTED_BOOT, None, evicted.created_s)
            total = self._by_carriage[evicted.carriage_name].setdefault(EVICTED_BOOT, initial)
            total.lost = [(1, min(count_numbers(total.lost) + count, MAX_SAFE_INTEGER))]
            total.lost_s = self._clock.get_unix_s()
            self.lost_count += count_numbers(evicted.missing)
            self._save_journal(total)

    def _save_journal(self, journal: Journal) -> None:
        self._documents.save(journal.name, journal)

    def _update_indexes(self, carriage_name: str) -> None:
        journals = self._by_carriage[carriage_name].values()
        if any(journal.missing for journal in journals) or self._search.get_cursor(carriage_name):
            self._backoffs.setdefault(carriage_name, _Backoff(self._clock.get_monotonic_s() + INITIAL_DELAY_S))
        else:
            self._backoffs.pop(carriage_name, None)
        if any(journal.lost for journal in journals):
            self._names_with_losses.add(carriage_name)
        else:
            self._names_with_losses.discard(carriage_name)


def _build_replay_request(journal: Journal) -> ReplayRequest:
    return ReplayRequest(boot=journal.boot, ranges=tuple(journal.missing[:MAX_REPLAY_INTERVALS]))


def _set_intervals(journal: Journal, missing: list[Interval], lost: list[Interval]) -> bool:
    """Replace the intervals of `journal` unless they would grow beyond MAX_INTERVAL_COUNT. Return whether it did."""
    if len(missing) + len(lost) > max(MAX_INTERVAL_COUNT, len(journal.missing) + len(journal.lost)):
        return False
    journal.missing, journal.lost = missing, lost
    return True


def _extend_journal(journal: Journal, last_number: int) -> None:
    """Mark the numbers above `journal.highest`, up to `last_number`, as missing."""
    if last_number <= journal.highest:
        return
    if len(journal.missing) >= MAX_GAP_COUNT:
        journal.missing[-1] = (journal.missing[-1][0], last_number)
    else:
        journal.missing = merge_intervals([*journal.missing, (journal.highest + 1, last_number)])
    journal.highest = last_number
