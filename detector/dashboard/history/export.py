"""Exports events as CSV."""

from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo

from msgspec.structs import asdict

from detector.dashboard.csv_format import format_csv
from detector.dashboard.history.search import INCIDENT_KINDS, EventMatch, HistoryReader, SearchFilter
from detector.protocol.field_types import format_timestamp

BATCH_SIZE = 2000
COLUMNS = (
    *("time", "train", "carriage", "severity", "duration_s", "confidence", "level_dbfs", "environment", "microphone"),
    *("late", "test", "verdict", "note", "operator", "judged", "id"),
    *("local_time", "incident", "taken_by", "notes", "sound", "amid", "quiet", "filed_by_arrival", "box_time"),
)


def export_events(history: HistoryReader, search: SearchFilter, zone: tzinfo | None = None) -> Iterator[str]:
    """Yield the events that match `search` as chunks of CSV. `zone` defaults to the server's time zone."""
    yield format_csv((), COLUMNS, has_header=True)
    for events in _read_event_batches(history, search):
        yield format_csv((_build_csv_row(event, zone) for event in events), COLUMNS, has_header=False)


def _read_event_batches(history: HistoryReader, search: SearchFilter) -> Iterator[list[EventMatch]]:
    """Yield the events that `search` lists or, if it lists incidents, all the events of those incidents."""
    if search.kind in INCIDENT_KINDS:
        while incidents := history.find_incidents(search, BATCH_SIZE):
            yield history.find_incident_events(incidents)
            search = search.advance_cursor(incidents[-1])
    else:
        while events := history.find_events(search, BATCH_SIZE):
            yield events
            search = search.advance_cursor(events[-1])


def _build_csv_row(event: EventMatch, zone: tzinfo | None) -> dict[str, object]:
    local_time = datetime.fromtimestamp(event.at_s, UTC).astimezone(zone)
    return asdict(event) | {
        "time": format_timestamp(event.at_s),
        "local_time": local_time.isoformat(timespec="milliseconds"),
        "judged": event.judged_s and format_timestamp(event.judged_s),
        "filed_by_arrival": event.box_at_s is not None,
        "box_time": None if event.box_at_s is None else format_timestamp(event.box_at_s),
    }
