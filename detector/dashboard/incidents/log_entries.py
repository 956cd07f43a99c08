"""The entries of an incident's log. They are stored as JSON, so a field is never renamed or removed."""

from typing import Literal

from msgspec import Struct

from detector.dashboard.incidents.events import Event
from detector.protocol import messages

Verdict = Literal["real", "false"]
Coverage = dict[str, float]
"""The alarms that the author of a decision had been shown: the duration of each, by event id."""


class _Entry(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    at_s: float
    author: str = ""  # empty for an entry by the dashboard itself
    request_id: str = ""  # chosen by the client, so that a retry appends nothing


class EventReceived(_Entry, frozen=True, kw_only=True, tag="heard"):
    """An update to one of the incident's events, or to a nearby event of its train."""

    event: Event
    is_fresh: bool = True  # the message was not late
    is_latest: bool = True  # no message with a higher seq had arrived
    scores: tuple[float, ...] = ()


class ContactLost(_Entry, frozen=True, kw_only=True, tag="contact_lost"):
    cause: str


class Escalated(_Entry, frozen=True, kw_only=True, tag="escalated"):
    pass


class Merged(_Entry, frozen=True, kw_only=True, tag="merged"):
    """The last entry of an incident whose events have moved to the incident `target`."""

    target: int


class Taken(_Entry, frozen=True, kw_only=True, tag="taken"):
    covers: Coverage | None = None  # None covers all earlier entries, as in format 2


class Noted(_Entry, frozen=True, kw_only=True, tag="noted"):
    text: str
    receipt: str = ""  # as in Closed


class Closed(_Entry, frozen=True, kw_only=True, tag="closed"):
    verdict: Verdict
    note: str = ""
    covers: Coverage | None = None  # as in Taken
    receipt: str = ""  # of the MQTT acknowledgement that caused it; only format 2 logs these as Closed


class Undone(_Entry, frozen=True, kw_only=True, tag="undone"):
    """Reverts the latest Taken or Closed, or overrules the train's verdict."""

    receipt: str = ""  # as in Closed


class Shelved(_Entry, frozen=True, kw_only=True, tag="shelved"):
    """Suppresses the incident's sound and escalation until `until_s`."""

    until_s: float


class Unshelved(_Entry, frozen=True, kw_only=True, tag="unshelved"):
    pass


class Acknowledged(_Entry, frozen=True, kw_only=True, tag="acknowledged"):
    """A verdict on one event, from the train's security system or from another dashboard."""

    event_id: str
    verdict: messages.Verdict
    receipt: str  # the deduplication key
    note: str = ""
    sent_s: float | None = None  # by the sender's clock
    duration_s: float | None = None  # of the event, as its author was shown it
    boot: str = ""
    seq: int = 0


Decision = Taken | Closed | Undone | Shelved | Unshelved
Entry = EventReceived | ContactLost | Escalated | Merged | Noted | Acknowledged | Decision
