"""The representation of an incident that the HTTP API, webhooks and the MQTT topic `incident` share.

Trains' brokers and other organisations' systems keep it beyond the dashboard's retention period. It therefore omits
people's names, notes, and the camera link, which may contain a password. Never rename or remove a field.
"""

from typing import Annotated

from msgspec import Meta, Struct

from detector.core.types import Severity
from detector.dashboard.incidents.incident import Incident, Shouting, Stage
from detector.dashboard.incidents.log_entries import Verdict
from detector.protocol.field_types import format_timestamp

Timestamp = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]


class PublicIncident(Struct, frozen=True, kw_only=True):
    """One or more alarms of a carriage that are at most 30 s apart."""

    id: int
    train: str
    carriage: str
    stage: Stage
    shouting: Shouting
    sound: Annotated[str | None, Meta(description="`scream` or `shout`; null if the box does not say.")]
    start: Timestamp
    verdict: Verdict | None
    url: Annotated[str, Meta(description="Opens the incident on the dashboard's page.")]
    revision: Annotated[int, Meta(description="Grows with each change. A decision names the one that its author saw.")]
    end: Annotated[Timestamp | None, Meta(description="Null unless `shouting` is `ended`.")]
    severity: Annotated[Severity, Meta(description="`notice` for a judged event that raised no alarm.")]
    needs_attention: Annotated[bool, Meta(description="It has an alarm that no decision covers, and is not silenced.")]
    escalated: Annotated[bool, Meta(description="It has needed attention for longer than `escalate_after_s`.")]
    late: Annotated[bool, Meta(description="All its alarms arrived late, as after a tunnel.")]
    undated: Annotated[bool, Meta(description="The box's clock gave no usable time, so `start` may be far too late.")]
    next_stop: str | None
    merged_into: Annotated[int | None, Meta(description="The `id` that has absorbed it. It is then `closed`.")]


def build_public_incident(incident: Incident, page_url: str) -> PublicIncident:
    """Convert `incident`. `page_url` is `DashboardSettings.page_url`, which ends with a slash."""
    return PublicIncident(
        id=incident.number,
        train=incident.train,
        carriage=incident.carriage,
        stage=incident.stage if incident.merged_into is None else "closed",
        shouting=incident.shouting,
        sound=incident.sound or None,
        start=format_timestamp(incident.span.start_s),
        verdict=incident.verdict.verdict if incident.verdict else None,
        url=f"{page_url}#incident?number={incident.number}",
        revision=incident.revision,
        end=format_timestamp(incident.span.end_s) if incident.shouting == "ended" else None,
        severity="alarm" if incident.has_alarm else "notice",
        needs_attention=incident.is_waiting,
        escalated=incident.is_escalated,
        late=incident.is_late,
        undated=incident.first.is_undated,
        next_stop=incident.latest.next_stop or None,
        merged_into=incident.merged_into,
    )
