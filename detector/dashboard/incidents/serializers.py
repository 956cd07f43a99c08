"""The HTTP representations of events and incidents."""

import heapq
import math
from bisect import bisect_right
from itertools import accumulate
from operator import attrgetter
from typing import Literal
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import asdict

from detector.dashboard.incidents.coverage import get_acknowledgement_key
from detector.dashboard.incidents.events import Event, get_max_score
from detector.dashboard.incidents.incident import Incident, get_onset_key
from detector.dashboard.incidents.log_entries import Acknowledged, Closed, Entry, EventReceived, Noted, Taken
from detector.dashboard.incidents.notes import list_notes
from detector.dashboard.incidents.repository import IncidentRow, build_incident_row
from detector.dashboard.incidents.state_machine import apply_entry, replay_log
from detector.protocol.field_types import format_timestamp

MAX_SIMULTANEOUS_GAP_S = 1.0  # between two carriages' alarms for one sound
MAX_LISTED_REQUEST_IDS = 5


class EventView(Event, frozen=True, kw_only=True, omit_defaults=False):
    """An event that is encoded with all its fields."""


class IncidentCard(IncidentRow, frozen=True, kw_only=True):
    revision: int
    decided_revision: int
    request_ids: tuple[str, ...]  # the latest, which confirm an action whose response was lost
    alert_count: int
    is_waiting: bool
    waiting_since_s: float
    is_escalated: bool
    shelved_until_s: float | None
    can_undo: bool
    overridden_verdict: Closed | None
    last_note: Noted | None
    interrupted: bool
    sound: str
    amid: list[str]
    scores: tuple[float, ...]
    level_dbfs: float | None
    neighbours: list[str]
    related: list[int]  # the incidents of other carriages with a simultaneous alarm
    next_stop: str
    position: str
    camera: str | None


class DerivedStep(Struct):
    """A step of the record that is a change of state, and not an entry of the log."""

    kind: Literal["opened", "reopened", "repeated", "seen"]
    at_s: float
    author: str = ""


class IncidentDetails(IncidentCard, frozen=True, kw_only=True):
    events: list[EventView]  # the final state of its own and the nearby ones, oldest first
    steps: list[Entry | DerivedStep]


def build_card(incident: Incident, camera_url: str | None) -> IncidentCard:
    events = incident.events.values()
    others = _list_neighbour_events(incident)
    return IncidentCard(
        **asdict(build_incident_row(incident)),
        revision=incident.revision,
        decided_revision=incident.decided_revision,
        request_ids=incident.request_ids[-MAX_LISTED_REQUEST_IDS:],
        alert_count=incident.alert_count,
        is_waiting=incident.is_waiting,
        waiting_since_s=incident.waiting_since_s,
        is_escalated=incident.is_escalated,
        shelved_until_s=incident.shelved.until_s if incident.shelved else None,
        can_undo=incident.can_undo,
        overridden_verdict=incident.overridden_verdict,
        last_note=next(reversed(list_notes(incident)), None),
        interrupted=incident.current.interrupted,
        sound=incident.sound,
        amid=sorted({name for event in events for name in event.amid.split()}),
        scores=incident.scores,
        level_dbfs=get_max_score(*(event.level_dbfs for event in events)),
        neighbours=sorted({event.carriage for event in others}),
        related=_find_related_ids(incident, others),
        next_stop=incident.latest.next_stop,
        position=incident.latest.position,
        camera=camera_url and _format_camera_url(camera_url, incident),
    )


def build_details(incident_id: int, log: list[Entry], camera_url: str | None) -> IncidentDetails:
    incident = replay_log(incident_id, log[:1])
    steps: list[Entry | DerivedStep] = [DerivedStep("opened", incident.opened_s)] if incident.has_alarm else []
    for entry in log[1:]:
        previous, incident = incident, apply_entry(incident, entry)
        steps += _convert_to_steps(previous, incident, entry)
    acknowledgements = sorted(incident.acknowledgements, key=get_acknowledgement_key)
    events = sorted((*incident.events.values(), *incident.list_nearby_events()), key=get_onset_key)
    return IncidentDetails(
        **asdict(build_card(incident, camera_url)),
        events=[EventView(**asdict(event)) for event in events],
        steps=list(heapq.merge(steps, acknowledgements, key=attrgetter("at_s"))),
    )


def _convert_to_steps(previous: Incident, incident: Incident, entry: Entry) -> list[Entry | DerivedStep]:
    """Return the steps for `entry`, which has turned `previous` into `incident`. Acknowledgements give none."""
    steps: list[Entry | DerivedStep] = []
    owner = previous.handling.taken
    if isinstance(entry, Taken) and owner and owner.author == entry.author:
        steps.append(DerivedStep("seen", entry.at_s, entry.author))
    elif not isinstance(entry, EventReceived | Acknowledged):
        steps.append(entry)
    if incident.has_alarm and not previous.has_alarm:
        steps.append(DerivedStep("opened", entry.at_s))
    elif incident.overridden_verdict is not previous.overridden_verdict:
        steps.append(DerivedStep("reopened", entry.at_s))
    elif isinstance(entry, EventReceived) and owner and incident.is_waiting and not previous.is_waiting:
        steps.append(DerivedStep("repeated", entry.at_s))
    return steps


def _list_neighbour_events(incident: Incident) -> list[Event]:
    """Return the nearby events of other carriages, unless they are near only because they were delivered together."""

    def is_comparable(event: Event) -> bool:
        return not (event.late and event.is_undated)

    if not any(map(is_comparable, incident.events.values())):
        return []
    return [
        event for event in incident.list_nearby_events() if event.carriage != incident.carriage and is_comparable(event)
    ]


def _find_related_ids(incident: Incident, others: list[Event]) -> list[int]:
    """Return the incidents of those alarms in `others` that overlap an alarm of `incident`."""
    alarms = sorted((event for event in incident.events.values() if event.is_alarm), key=attrgetter("at_s"))
    max_ends_s = list(accumulate((alarm.end_s for alarm in alarms), max, initial=-math.inf))  # of each prefix
    incident_ids = set()
    for other in others:
        if other.incident is None or other.incident in incident_ids or not other.is_alarm:
            continue
        started_count = bisect_right(alarms, other.end_s + MAX_SIMULTANEOUS_GAP_S, key=attrgetter("at_s"))
        if other.at_s <= max_ends_s[started_count] + MAX_SIMULTANEOUS_GAP_S:
            incident_ids.add(other.incident)
    return sorted(incident_ids)


def _format_camera_url(template: str, incident: Incident) -> str:
    values = {
        "train": incident.train,
        "carriage": incident.carriage,
        "microphone": incident.first.microphone,
        "time": format_timestamp(incident.span.start_s),
        "unix_s": str(int(incident.span.start_s)),
        "unix_ms": str(int(incident.span.start_s * 1000)),
    }
    return template.format_map({name: quote(value, safe="") for name, value in values.items()})
