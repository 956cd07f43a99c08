"""The state of an incident. Its content derives from the latest version of each event, whatever their order."""

from typing import Literal, NamedTuple

from msgspec import Struct

from detector.dashboard.incidents.events import Event
from detector.dashboard.incidents.log_entries import Acknowledged, Closed, Noted, Shelved, Taken

MAX_GAP_S = 30.0  # between the alarms of one incident

Stage = Literal["new", "taken", "closed"]
Shouting = Literal["going_on", "ended", "unknown"]


class Span(NamedTuple):
    start_s: float
    end_s: float

    def is_near(self, start_s: float, duration_s: float) -> bool:
        return start_s <= self.end_s + MAX_GAP_S and start_s + duration_s >= self.start_s - MAX_GAP_S


class AlarmVersion(NamedTuple):
    """The duration that an alarm had from the incident's `revision` on."""

    revision: int
    event_id: str
    duration_s: float


class Handling(Struct, frozen=True):
    """The operators' decisions that are in force."""

    taken: Taken | None = None
    closed: Closed | None = None


class Incident(Struct, frozen=True, kw_only=True):
    """Its dictionaries are replaced, and never mutated."""

    number: int
    train: str
    carriage: str
    opened_s: float
    updated_s: float
    changed_s: float  # of the latest entry that makes a closed incident visible again
    revision: int = 0  # the count of entries; a decision names the revision that its author was shown
    merged_into: int | None = None

    # Derived from events.
    span: Span
    box_span: Span | None = None  # by the box's clock, if that is untrusted
    latest: Event  # of `events`
    current: Event  # the carriage's latest, which may be a nearby notice; a box has one open event at a time
    events: dict[str, Event] = {}  # by id
    context: dict[tuple[str, str, str], Event] = {}  # the train's other events that are or were near, by key
    alarm_versions: tuple[AlarmVersion, ...] = ()
    scores: tuple[float, ...] = ()  # of `latest`
    is_contact_lost: bool = False  # until a message arrives on time

    # Derived from actions and timers.
    handling: Handling = Handling()
    undo_stack: tuple[Handling, ...] = ()
    verdict: Closed | None = None  # an operator's, or else the train's; it covers every alarm
    overridden_verdict: Closed | None = None  # an operator's verdict after which the shouting continued
    decided_revision: int = 0  # of the latest change to `handling` or `verdict`
    decided_by: str = ""  # the author of that change
    shelved: Shelved | None = None
    remarks: tuple[Noted | Closed, ...] = ()  # every entry with an operator's text
    acknowledgements: tuple[Acknowledged, ...] = ()
    train_verdicts: dict[str, Acknowledged] = {}  # the latest acknowledgement, by event id
    overruled_receipts: frozenset[str] = frozenset()
    receipts: frozenset[str] = frozenset()  # of acknowledgements
    request_ids: tuple[str, ...] = ()
    first_taken_s: float | None = None  # set by any decision of an operator
    is_waiting: bool = False  # it has an alarm that no decision covers, and is not shelved
    waiting_since_s: float = 0.0
    is_escalated: bool = False
    alert_count: int = 0  # the page plays a sound at each increment

    @property
    def is_late(self) -> bool:
        return all(event.late for event in self.events.values())

    @property
    def has_alarm(self) -> bool:
        return bool(self.alarm_versions)

    @property
    def has_operator_entry(self) -> bool:
        return self.first_taken_s is not None or bool(self.remarks or self.overruled_receipts)

    @property
    def stage(self) -> Stage:
        """A judged notice needs no attention, so it stays closed if its verdict is undone."""
        if self.verdict or not self.alarm_versions:
            return "closed"
        return "taken" if self.handling.taken else "new"

    @property
    def shouting(self) -> Shouting:
        if self.current.state == "end":
            return "unknown" if self.current.interrupted else "ended"
        return "unknown" if self.is_contact_lost else "going_on"

    @property
    def sound(self) -> str:
        """The most serious sound of its events, which is empty if the box reports none."""
        return max((event.sound for event in self.events.values()), key=lambda sound: (sound == "scream", sound))

    @property
    def can_undo(self) -> bool:
        return bool(self.undo_stack or self.verdict)

    @property
    def first(self) -> Event:
        return min(self.events.values(), key=get_onset_key)

    def is_near(self, event: Event) -> bool:
        """Return whether `event`, of the same train, lies within MAX_GAP_S of the incident."""
        if not self.span.is_near(event.at_s, event.duration_s):
            return False
        if event.carriage != self.carriage or event.box_at_s is None or self.box_span is None:
            return True
        # The events of a backlog may share one arrival time. The box's unsynchronised clock still gives their spacing.
        return self.box_span.is_near(event.box_at_s, event.duration_s)

    def list_nearby_events(self) -> list[Event]:
        return list(filter(self.is_near, self.context.values()))


def get_onset_key(event: Event) -> tuple[float, str, int, str]:
    return event.at_s, event.carriage, event.seq, event.id
