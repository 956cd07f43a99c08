"""Shout messages that the broker has acknowledged, retained in case a later hop loses them.

Each boot numbers its messages from 1. A counter shared by all boots could repeat a number, because an alert is sent
before it is on disk and the power may fail in between. A subscriber could then not detect the loss of the second alert.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, islice

from detector.daemon.delivery.outbox_codec import Entry, Span
from detector.protocol.messages import JournalSpan

MAX_BOOT_COUNT = 5000  # a boot's span outlives its entries, so that their loss can still be counted


@dataclass
class _BootJournal:
    first_number: int = 1  # lower numbers have been evicted
    last_number: int = 0
    entries: dict[int, Entry] = field(default_factory=dict)


class Journal:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._boots: dict[str, _BootJournal] = {}  # oldest first
        self._entry_count = 0

    @property
    def spans(self) -> list[Span]:
        return [Span(boot_id, boot.first_number, boot.last_number) for boot_id, boot in self._boots.items()]

    @property
    def boot_count(self) -> int:
        return len(self._boots)

    def list_spans(self, max_count: int, before: str | None = None) -> tuple[JournalSpan, ...]:
        """Return the latest `max_count` spans, oldest first. With `before`, only boots that precede that one count."""
        boots: Iterator[tuple[str, _BootJournal]] = reversed(self._boots.items())
        if before is not None:
            boots = islice(dropwhile(lambda item: item[0] != before, boots), 1, None)
        spans = (JournalSpan(boot=boot_id, first=boot.first_number, last=boot.last_number) for boot_id, boot in boots)
        return tuple(islice(spans, max_count))[::-1]

    def __iter__(self) -> Iterator[Entry]:
        return (entry for boot in self._boots.values() for entry in boot.entries.values())

    def get_last_number(self, boot_id: str) -> int | None:
        return self._boots[boot_id].last_number if boot_id in self._boots else None

    def get_entries(self, boot_id: str) -> dict[int, Entry]:
        return self._boots[boot_id].entries if boot_id in self._boots else {}

    def extend_span(self, entry: Entry) -> None:
        """Announce a new `entry` before its delivery, so that subscribers can detect its loss."""
        if entry.number:
            boot = self._boots.setdefault(entry.boot, _BootJournal())
            boot.last_number = max(boot.last_number, entry.number)
            self._evict_oldest()

    def add_entry(self, entry: Entry) -> None:
        if entry.number and entry.boot in self._boots:
            self._insert_entry(entry, entry.number)
            self._evict_oldest()

    def restore_boots(self, spans: Iterable[Span], entries: Iterable[Entry]) -> None:
        """Insert the `spans` and `entries` of earlier boots before those of the current one."""
        self._boots = {span.boot: _BootJournal(span.first, span.last) for span in spans} | self._boots
        for entry in entries:
            if entry.number:
                self._insert_entry(entry, entry.number)
        self._evict_oldest()

    def _insert_entry(self, entry: Entry, number: int) -> None:
        entries = self._boots[entry.boot].entries
        self._entry_count += number not in entries
        entries[number] = entry

    def _evict_oldest(self) -> None:
        while len(self._boots) > MAX_BOOT_COUNT:
            self._entry_count -= len(self._boots.pop(next(iter(self._boots))).entries)
        for boot in self._boots.values():
            if self._entry_count <= self._capacity:
                return
            for number in sorted(boot.entries)[: self._entry_count - self._capacity]:
                del boot.entries[number]
                boot.first_number = max(boot.first_number, number + 1)
                self._entry_count -= 1
