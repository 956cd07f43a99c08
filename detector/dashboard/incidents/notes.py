"""Collects the text that people have added to an incident, so that no change of its verdict loses any."""

import heapq
from collections.abc import Iterator
from operator import attrgetter

from detector.dashboard.incidents.coverage import get_acknowledgement_key
from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.log_entries import Acknowledged, Noted


def list_notes(incident: Incident) -> list[Noted]:
    """Return the notes of `incident` and those of its verdicts that are not in force, oldest first."""
    by_operators = (
        entry
        if isinstance(entry, Noted)
        else Noted(at_s=entry.at_s, author=entry.author, text=f"Judged it {entry.verdict}. {entry.note}")
        for entry in incident.remarks
        if entry != incident.verdict
    )
    by_train = {(note.author, note.text): note for note in _convert_acknowledgements(incident)}
    return list(heapq.merge(by_operators, by_train.values(), key=attrgetter("at_s")))


def _convert_acknowledgements(incident: Incident) -> Iterator[Noted]:
    """Yield a note for each acknowledgement that says more than the verdict in force."""
    verdict = incident.verdict
    for entry in sorted(incident.acknowledgements, key=get_acknowledgement_key):
        is_current = entry.verdict != "withdrawn" and incident.train_verdicts[entry.event_id] is entry
        is_redundant = verdict is not None and entry.verdict == verdict.verdict and entry.note in ("", verdict.note)
        if (entry.note or is_current) and not is_redundant:
            text = f"{_describe_acknowledgement(incident, entry, is_current=is_current)} {entry.note}"
            yield Noted(at_s=entry.at_s, author=entry.author, text=text.strip())


def _describe_acknowledgement(incident: Incident, entry: Acknowledged, *, is_current: bool) -> str:
    if entry.verdict == "withdrawn":
        return "Withdraws its verdict."
    if not is_current:
        return f"Judged it {entry.verdict}."
    is_partial = incident.verdict is None and entry.receipt not in incident.overruled_receipts
    return f"Judges {'only a part of it' if is_partial else 'it'} {entry.verdict}."
