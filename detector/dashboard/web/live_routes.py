"""The live page's updates, and the operators' actions on incidents.

Updates use long polling. An open stream would occupy one of the browser's six connections for each tab, and some
proxies would buffer it.
"""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from msgspec.structs import asdict
from pydantic import Field

from detector.dashboard.clock import MINUTE_S, Clock
from detector.dashboard.errors import NotFoundError
from detector.dashboard.history.search import MAX_ROW_ID, HistoryReader
from detector.dashboard.incidents.log_entries import (
    Closed,
    Decision,
    Merged,
    Noted,
    Shelved,
    Taken,
    Undone,
    Unshelved,
    Verdict,
)
from detector.dashboard.incidents.operations import MAX_NOTE_LENGTH, IncidentOperations
from detector.dashboard.incidents.serializers import build_card, build_details
from detector.dashboard.live_updates import LivePublisher
from detector.dashboard.notifications.repository import read_notification_records
from detector.dashboard.periodic_tasks import TICK_INTERVAL_S
from detector.dashboard.web.auth_middleware import build_error_response
from detector.dashboard.web.request_models import Author, EntryHeader, RequestBody, RowId, build_json_response

LONG_POLL_TIMEOUT_S = 4 * TICK_INTERVAL_S
MAX_REQUEST_ID_LENGTH = 64
MAX_INCIDENTS_PER_ACTION = 1000
MAX_SHELVING_MINUTES = 60

IncidentId = Annotated[int, Field(ge=0, lt=MAX_ROW_ID)]
SeenRevisions = Annotated[dict[IncidentId, int], Field(max_length=MAX_INCIDENTS_PER_ACTION)]


class ActionBody(RequestBody):
    request_id: str = Field("", max_length=MAX_REQUEST_ID_LENGTH)  # a retry with the same id changes nothing


class DecisionBody(ActionBody):
    revision: int
    related: SeenRevisions = Field(default_factory=dict)  # further incidents of the train that it applies to


class VerdictBody(ActionBody):
    verdict: Verdict
    note: str = Field("", max_length=MAX_NOTE_LENGTH)


class CloseBody(DecisionBody, VerdictBody):
    pass


class BulkCloseBody(VerdictBody):
    revisions: SeenRevisions


class ShelveBody(DecisionBody):
    minutes: float = Field(gt=0, le=MAX_SHELVING_MINUTES)


class NoteBody(ActionBody):
    text: str = Field(min_length=1, max_length=MAX_NOTE_LENGTH)
    related: list[IncidentId] = Field(default_factory=list, max_length=MAX_INCIDENTS_PER_ACTION)


def create_live_router(live: LivePublisher) -> APIRouter:
    router = APIRouter(prefix="/api")

    @router.get("/live")
    async def get_updates(request: Request, after: Annotated[str, Query(max_length=32)] = "") -> Response:
        position, updates = await _wait_for_updates(live, after)
        return build_json_response({"position": position, "updates": updates, "user": request.scope["user"]})

    return router


def create_incident_router(
    operations: IncidentOperations, history: HistoryReader, camera_url: str | None, clock: Clock
) -> APIRouter:
    router = APIRouter(prefix="/api")
    router.include_router(_create_decision_router(operations, camera_url, clock))

    @router.get("/incidents/{incident_id}")
    def get_incident(incident_id: RowId) -> Response:
        operations.ensure_saved(incident_id)
        if not (log := history.read_log(incident_id)):
            raise NotFoundError("there is no such incident; it may have passed the retention period")
        if isinstance(log[-1], Merged):
            return get_incident(log[-1].target)
        details = asdict(build_details(incident_id, log, camera_url))
        notifications = read_notification_records(history.query_rows, incident_id)
        return build_json_response(details | {"notifications": notifications})

    @router.post("/incidents/{incident_id}/note")
    def add_note(incident_id: RowId, body: NoteBody, author: Author) -> Response:
        note = Noted(**_build_header(body, author, clock), text=body.text)
        return build_json_response(build_card(operations.add_note(incident_id, note, body.related), camera_url))

    @router.post("/incidents/close")
    def close_incidents(request: Request, body: BulkCloseBody, author: Author) -> Response:
        if request.scope["user"].role != "supervisor":
            return build_error_response(403, "closing many incidents needs the role supervisor; ask a supervisor")
        skipped_ids = operations.close_incidents(body.revisions, _build_verdict(body, author, clock))
        return build_json_response({"skipped": skipped_ids})

    @router.post("/events/{event_number}/close")
    def close_event(event_number: RowId, body: VerdictBody, author: Author) -> Response:
        incident = operations.close_event(event_number, _build_verdict(body, author, clock))
        return build_json_response(build_card(incident, camera_url))

    return router


def _create_decision_router(operations: IncidentOperations, camera_url: str | None, clock: Clock) -> APIRouter:
    router = APIRouter(prefix="/incidents/{incident_id}")

    def apply_decision(incident_id: int, decision: Decision, body: DecisionBody) -> Response:
        incident = operations.apply_decision(incident_id, decision, body.revision, body.related)
        return build_json_response(build_card(incident, camera_url))

    @router.post("/take")
    def take_incident(incident_id: RowId, body: DecisionBody, author: Author) -> Response:
        return apply_decision(incident_id, Taken(**_build_header(body, author, clock)), body)

    @router.post("/close")
    def close_incident(incident_id: RowId, body: CloseBody, author: Author) -> Response:
        return apply_decision(incident_id, _build_verdict(body, author, clock), body)

    @router.post("/undo")
    def undo_decision(incident_id: RowId, body: DecisionBody, author: Author) -> Response:
        return apply_decision(incident_id, Undone(**_build_header(body, author, clock)), body)

    @router.post("/shelve")
    def shelve_incident(incident_id: RowId, body: ShelveBody, author: Author) -> Response:
        header = _build_header(body, author, clock)
        return apply_decision(incident_id, Shelved(**header, until_s=header["at_s"] + body.minutes * MINUTE_S), body)

    @router.post("/unshelve")
    def unshelve_incident(incident_id: RowId, body: DecisionBody, author: Author) -> Response:
        return apply_decision(incident_id, Unshelved(**_build_header(body, author, clock)), body)

    return router


def _build_header(body: ActionBody, author: str, clock: Clock) -> EntryHeader:
    return EntryHeader(at_s=clock.get_unix_s(), author=author, request_id=body.request_id)


def _build_verdict(body: VerdictBody, author: str, clock: Clock) -> Closed:
    return Closed(**_build_header(body, author, clock), verdict=body.verdict, note=body.note)


async def _wait_for_updates(live: LivePublisher, position: str) -> tuple[str, object]:
    """Return the new position, and the updates after `position` or else a snapshot."""
    loop = asyncio.get_running_loop()
    has_update = asyncio.Event()

    def notify_loop() -> None:
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(has_update.set)

    result = live.feed.read_after(position, notify_loop)
    if result and not result[1]:
        with suppress(TimeoutError):
            await asyncio.wait_for(has_update.wait(), LONG_POLL_TIMEOUT_S)
        result = live.feed.read_after(position)
    if result:
        return result
    position, snapshot = await asyncio.to_thread(live.get_snapshot)
    return position, [snapshot]
