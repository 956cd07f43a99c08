"""Builds the OpenAPI document of `/api/v1`. FastAPI describes the parameters, and msgspec the bodies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from fastapi.openapi.utils import get_openapi
from starlette.routing import BaseRoute

from detector.dashboard.web.api_requests import EXAMPLE_BODIES, ActionRequest
from detector.dashboard.web.api_responses import CarriagePage, Error, IncidentPage, IncidentRecord
from detector.dashboard.web.auth_middleware import API_PREFIX

API_VERSION = "1.0"
SCHEMA_REFERENCE = "#/components/schemas/{name}"


class ErrorResponse(NamedTuple):
    name: str
    description: str


ERRORS_BY_STATUS = {
    401: ErrorResponse("Unauthorized", "The token is missing, wrong or revoked."),
    403: ErrorResponse("Forbidden", "The token's role does not allow this."),
    404: ErrorResponse("NotFound", "The incident never existed, or has passed the retention period."),
    409: ErrorResponse("Conflict", "Nothing was changed. Get the incident, and decide again."),
    413: ErrorResponse("TooLarge", "The body is too large."),
    422: ErrorResponse("Invalid", "A parameter or the body is invalid."),
    503: ErrorResponse("Unavailable", "The history cannot be read."),
}


def describe_operation(
    response_type: type, *error_statuses: int, body_type: type[ActionRequest] | None = None
) -> dict[str, Any]:
    """Return a route's `openapi_extra`. `error_statuses` are those besides the ones that every route can return."""
    responses: dict[str, object] = {"200": {"description": "Success.", "content": _describe_content(response_type)}}
    for status in sorted({401, 403, 422, 503, *error_statuses}):
        responses[str(status)] = {"$ref": f"#/components/responses/{ERRORS_BY_STATUS[status].name}"}
    if body_type is None:
        return {"responses": responses}
    is_required = any(field.required for field in msgspec.structs.fields(body_type))
    content = _describe_content(body_type, example=EXAMPLE_BODIES[body_type])
    return {"requestBody": {"required": is_required, "content": content}, "responses": responses}


def _describe_content(content_type: type, **fields: object) -> dict[str, object]:
    return {"application/json": {"schema": {"$ref": SCHEMA_REFERENCE.format(name=content_type.__name__)}, **fields}}


def build_openapi_document(routes: Sequence[BaseRoute]) -> dict[str, Any]:
    """Describe `routes`, whose paths are relative to API_PREFIX."""
    document = get_openapi(title="shout-detector", version=API_VERSION, routes=routes)
    for operation in (operation for path in document["paths"].values() for operation in path.values()):
        # FastAPI has added its own validation error, which the server never sends.
        operation["responses"]["422"] = {"$ref": operation["responses"]["422"]["$ref"]}
    body_types = (IncidentPage, IncidentRecord, CarriagePage, Error, *EXAMPLE_BODIES)
    return {
        "openapi": document["openapi"],
        "info": document["info"] | {"description": "The dashboard's incidents, and its carriages' health."},
        "servers": [{"url": "../..", "description": "The page's address, relative to that of `openapi.json`."}],
        "security": [{"token": []}],
        "paths": {API_PREFIX + path: operations for path, operations in document["paths"].items()},
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "responses": {
                name: {"description": description, "content": _describe_content(Error)}
                for name, description in ERRORS_BY_STATUS.values()
            },
            "schemas": msgspec.json.schema_components(body_types, ref_template=SCHEMA_REFERENCE)[1],
        },
    }
