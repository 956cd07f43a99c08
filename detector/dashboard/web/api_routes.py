"""The routes of `/api/v1`, for other systems. Their docstrings are the descriptions in the OpenAPI document."""

import hashlib
import heapq
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Annotated

import msgspec
from fastapi import Depends, FastAPI, Query, Response

from detector.dashboard.errors import ConflictError
from detector.dashboard.fleet.carriage import Carriage
from detector.dashboard.history.incident_reader import IncidentFilter
from detector.dashboard.history.search import MAX_ROW_ID
from detector.dashboard.incidents.api_decisions import REVISION_REMEDY
from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.log_entries import Closed, Noted, Taken
from detector.dashboard.incidents.public_view import build_public_incident
from detector.dashboard.service import DashboardServices
from detector.dashboard.web.api_document import build_openapi_document, describe_operation
from detector.dashboard.web.api_requests import (
    WHITESPACE,
    ActionRequest,
    CarriageQuery,
    CloseRequest,
    IdempotencyKey,
    IncidentQuery,
    NoteRequest,
    RawBody,
    TakeRequest,
    decode_body,
    reject_query,
    reject_repeated_parameters,
)
from detector.dashboard.web.api_responses import (
    CarriagePage,
    IncidentPage,
    IncidentRecord,
    build_carriage_health,
    build_incident_record,
)
from detector.dashboard.web.request_models import Author, EntryHeader, RowId, build_json_response

DIGEST_LENGTH = 24


def create_api(services: DashboardServices) -> FastAPI:
    """Return the application to mount at API_PREFIX. It sends no redirect, which would lose a proxy's path prefix."""
    api = FastAPI(openapi_url=None, redirect_slashes=False, generate_unique_id_function=attrgetter("name"))
    routes = ApiRoutes(services)
    for path, endpoint, operation in (
        ("/incidents", routes.list_incidents, describe_operation(IncidentPage)),
        ("/carriages", routes.list_carriages, describe_operation(CarriagePage)),
        ("/incidents/{incident_id}", routes.get_incident, describe_operation(IncidentRecord, 404)),
    ):
        api.add_api_route(path, endpoint, dependencies=[Depends(reject_repeated_parameters)], openapi_extra=operation)
    for name, action, body_type in (
        ("take", routes.take_incident, TakeRequest),
        ("note", routes.add_note, NoteRequest),
        ("close", routes.close_incident, CloseRequest),
    ):
        api.add_api_route(
            f"/incidents/{{incident_id}}/{name}",
            action,
            methods=["POST"],
            dependencies=[Depends(reject_query)],
            openapi_extra=describe_operation(IncidentRecord, 404, 409, 413, body_type=body_type),
        )

    get_document = cache(lambda: build_openapi_document(api.routes))

    @api.get("/openapi.json", include_in_schema=False)
    def get_openapi_document() -> Response:
        return build_json_response(get_document())

    return api


@dataclass(frozen=True)
class ApiRoutes:
    _services: DashboardServices

    def list_incidents(self, query: Annotated[IncidentQuery, Query()]) -> Response:
        """List open and closed incidents, the highest `id` first, which is the order in which they arrived."""
        search = IncidentFilter(
            train=query.train, carriage=query.carriage, stages=query.stage, from_s=query.since, to_s=query.until
        )
        matches = self._services.incident_reader.find_incidents(
            search, query.limit + 1, int(query.cursor or MAX_ROW_ID)
        )
        page = [build_public_incident(incident, self._services.page_url) for incident in matches[: query.limit]]
        return build_json_response(IncidentPage(page, str(page[-1].id) if len(matches) > query.limit else None))

    def list_carriages(self, query: Annotated[CarriageQuery, Query()]) -> Response:
        """List the health of each carriage, in the order of their names."""
        candidates = (
            carriage
            for carriage in self._services.inventory.list_carriages()
            if query.train in ("", carriage.train)
            and query.carriage in ("", carriage.carriage)
            and (not query.health or carriage.health in query.health)
            and _encode_cursor(carriage) > query.cursor
        )
        matches = heapq.nsmallest(query.limit + 1, candidates, key=_encode_cursor)
        page = matches[: query.limit]
        next_cursor = _encode_cursor(page[-1]) if len(matches) > query.limit else None
        return build_json_response(CarriagePage(list(map(build_carriage_health, page)), next_cursor))

    def get_incident(self, incident_id: RowId) -> Response:
        """Get an incident. If another has absorbed it, the response is that other one, with its own `id`."""
        return self._build_response(self._services.incident_reader.get_incident(incident_id))

    def take_incident(self, incident_id: RowId, content: RawBody, author: Author, key: IdempotencyKey = "") -> Response:
        """Take an incident. `needs_attention` stays true if it has an alarm that `revision` does not cover."""
        body = decode_body(content, TakeRequest)
        decision = Taken(**self._build_header(incident_id, body, author, key))
        return self._apply_decision(incident_id, decision, body.revision, has_key=bool(key))

    def add_note(self, incident_id: RowId, content: RawBody, author: Author, key: IdempotencyKey = "") -> Response:
        """Add a note to an open or a closed incident."""
        body = decode_body(content, NoteRequest)
        note = Noted(**self._build_header(incident_id, body, author, key), text=body.text.strip(WHITESPACE))
        return self._build_response(self._services.incidents.add_note(incident_id, note))

    def close_incident(
        self, incident_id: RowId, content: RawBody, author: Author, key: IdempotencyKey = ""
    ) -> Response:
        """Close an incident with a verdict. It is a conflict if it has an alarm that `revision` does not cover."""
        body = decode_body(content, CloseRequest)
        header = self._build_header(incident_id, body, author, key)
        decision = Closed(**header, verdict=body.verdict, note=body.note.strip(WHITESPACE))
        return self._apply_decision(incident_id, decision, body.revision, has_key=bool(key))

    def _build_header(self, incident_id: int, body: ActionRequest, author: str, key: str) -> EntryHeader:
        """Derive the request id, which is the same for each retry. Raise ConflictError if `key` had another `body`."""
        prefix = _compute_digest(author, key)
        request_id = prefix + _compute_digest(type(body).__name__, body)
        request_ids = self._services.incident_reader.get_incident(incident_id).request_ids
        if key and any(other.startswith(prefix) and other != request_id for other in request_ids):
            raise ConflictError("this Idempotency-Key was used for another action; give each action its own key")
        return EntryHeader(at_s=self._services.clock.get_unix_s(), author=author, request_id=request_id)

    def _apply_decision(
        self, incident_id: int, decision: Taken | Closed, seen_revision: int | None, *, has_key: bool
    ) -> Response:
        incident = self._services.incidents.apply_api_decision(incident_id, decision, seen_revision)
        # Without a key or a revision, a new attempt equals a retry, and must not seem to succeed if it had no effect.
        if not has_key and seen_revision is None and not _has_effect(incident, decision):
            raise ConflictError(f"you have sent this before, and it no longer holds; {REVISION_REMEDY}")
        return self._build_response(incident)

    def _build_response(self, incident: Incident) -> Response:
        return build_json_response(build_incident_record(incident, self._services.page_url))


def _has_effect(incident: Incident, decision: Taken | Closed) -> bool:
    if isinstance(decision, Taken):
        return incident.handling.taken is not None and incident.handling.taken.author == decision.author
    return incident.verdict is not None and incident.verdict.verdict == decision.verdict


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:DIGEST_LENGTH]


def _encode_cursor(carriage: Carriage) -> str:
    """Encode the name of `carriage` as text that needs no escaping in a URL, and that sorts as the name does."""
    return carriage.name.encode().hex()
