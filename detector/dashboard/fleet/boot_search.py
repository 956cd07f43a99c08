"""Finds the boots that began and dropped out of a box's status while no status arrived."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from detector.dashboard.storage.database import Database, DocumentStore
from detector.protocol.messages import EARLIER_BOOT_COUNT, JournalSpan


class _Listing(Struct, omit_defaults=True):
    """What one carriage's box has listed. It is stored as JSON."""

    box: str | None
    boots: list[str]  # of the latest status, oldest first
    cursor: str | None = None  # the boots before this one are still to be requested
    anchor: str | None = None  # the search ends at this boot, the latest that was listed before the interruption


class BootSearch:
    """Callers hold the database's lock."""

    def __init__(self, database: Database) -> None:
        self._listings = DocumentStore(database, "boot_listing", _Listing)

    def get_cursor(self, carriage_name: str) -> str | None:
        listing = self._listings.get(carriage_name)
        return listing.cursor if listing else None

    def get_listed_boots(self, carriage_name: str) -> set[str]:
        listing = self._listings.get(carriage_name)
        return set(listing.boots) if listing else set()

    def handle_listing(
        self, carriage_name: str, box: str | None, boots: list[str], *, has_earlier: bool, is_oldest_known: bool
    ) -> None:
        """Start a search if the box `has_earlier` boots, and its `boots` do not overlap those of its last status.

        Without a last status, `is_oldest_known` says whether the dashboard has followed the box up to the first boot.
        """
        previous = self._listings.get(carriage_name)
        if previous is None or previous.box != box:
            listing = _Listing(box, boots, boots[0] if has_earlier and not is_oldest_known else None)
        elif has_earlier and set(previous.boots).isdisjoint(boots):
            listing = _Listing(box, boots, boots[0], previous.anchor if previous.cursor else previous.boots[-1])
        else:
            listing = replace(previous, boots=boots)
        if listing != previous:
            self._listings.save(carriage_name, listing)

    def handle_page(self, carriage_name: str, page: Sequence[JournalSpan]) -> tuple[Sequence[JournalSpan], bool]:
        """Advance the search past `page`. Return its new spans, and whether they predate the first status."""
        listing = self._listings.by_name[carriage_name]
        boots = [span.boot for span in page]
        is_last_page = listing.anchor in boots or len(page) < EARLIER_BOOT_COUNT
        updated = _Listing(listing.box, listing.boots) if is_last_page else replace(listing, cursor=boots[0])
        self._listings.save(carriage_name, updated)
        start_index = boots.index(listing.anchor) if listing.anchor in boots else 0  # the anchor may have grown
        return page[start_index:], listing.anchor is None

    def remove_carriage(self, carriage_name: str) -> None:
        self._listings.remove(carriage_name)
