"""The parameters and the bodies that `/api/v1` accepts."""

import codecs
import re
from datetime import datetime
from typing import Annotated

import msgspec
from fastapi import Depends, Header, Request
from msgspec import Meta, Struct
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from detector.dashboard.errors import RequestError
from detector.dashboard.fleet.carriage import Health
from detector.dashboard.history.search import UNBOUNDED_S
from detector.dashboard.incidents.incident import Stage
from detector.dashboard.incidents.log_entries import Verdict
from detector.dashboard.incidents.operations import MAX_NOTE_LENGTH
from detector.protocol.field_types import MAX_SAFE_INTEGER, MAX_SHORT_TEXT_LENGTH

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 500
MAX_KEY_LENGTH = 255
REPEATABLE_PARAMETERS = ("stage", "health")
WHITESPACE = " \t\r\n"
DECODED_PLUS_PATTERN = re.compile(r" (?=\d\d:\d\d\Z)")  # a query turns the plus of a UTC offset into a space

Revision = Annotated[
    Annotated[int, Meta(ge=1, le=MAX_SAFE_INTEGER)] | None,
    Meta(description="The incident's `revision` that you saw. Without it, only the first alarm is covered."),
]
IdempotencyKey = Annotated[
    str,
    Header(
        alias="Idempotency-Key",
        max_length=MAX_KEY_LENGTH,
        description="Identifies the action across retries. Without it, an identical request is a retry.",
    ),
]


class TakeRequest(Struct, frozen=True, forbid_unknown_fields=True):
    revision: Revision = None


class CloseRequest(Struct, frozen=True, forbid_unknown_fields=True):
    verdict: Verdict
    note: Annotated[str, Meta(max_length=MAX_NOTE_LENGTH)] = ""
    revision: Revision = None


class NoteRequest(Struct, frozen=True, forbid_unknown_fields=True):
    text: Annotated[str, Meta(min_length=1, max_length=MAX_NOTE_LENGTH, pattern=r"[^ \t\r\n]")]


type ActionRequest = TakeRequest | CloseRequest | NoteRequest

EXAMPLE_BODIES: dict[type[Struct], dict[str, object]] = {
    TakeRequest: {"revision": 3},
    CloseRequest: {"verdict": "false", "note": "Children playing", "revision": 3},
    NoteRequest: {"text": "Guard sent"},
}


def _parse_float(text: str) -> float:
    """Convert `3.0` to an int, since JSON Schema counts it as an integer."""
    value = float(text)
    return int(value) if value.is_integer() else value


_decoder = msgspec.json.Decoder(float_hook=_parse_float)


def decode_body[T: Struct](content: bytes, body_type: type[T]) -> T:
    """Decode `content` as JSON whatever its media type, which `curl -d` sets to that of a form. It may be empty."""
    try:
        document = _decoder.decode(content.removeprefix(codecs.BOM_UTF8).strip() or b"{}")
        return msgspec.convert(document, body_type)
    except (ValueError, RecursionError) as error:
        example = msgspec.json.encode(EXAMPLE_BODIES[body_type]).decode()
        raise RequestError(f"the body is invalid: {error}; send JSON in UTF-8, such as {example}") from None


async def _read_body(request: Request) -> bytes:
    return await request.body()


RawBody = Annotated[bytes, Depends(_read_body)]


def _parse_time(value: object) -> object:
    """Convert RFC 3339 text to Unix seconds. FastAPI also passes a field's default, which is a number."""
    if not isinstance(value, str):
        return value
    try:
        return msgspec.convert(DECODED_PLUS_PATTERN.sub("+", value), Annotated[datetime, Meta(tz=True)]).timestamp()
    except msgspec.ValidationError:
        raise ValueError("not a time with a zone; write it as 2027-01-08T17:30:00Z") from None


QueryTime = Annotated[float, BeforeValidator(_parse_time), WithJsonSchema({"type": "string", "format": "date-time"})]


class _ListQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    train: str = Field("", max_length=MAX_SHORT_TEXT_LENGTH, description="The exact name of a train.")
    carriage: str = Field("", max_length=MAX_SHORT_TEXT_LENGTH, description="The exact name of a carriage.")
    limit: int = Field(DEFAULT_PAGE_SIZE, ge=1, le=MAX_PAGE_SIZE, description="The size of a page.")


class IncidentQuery(_ListQuery):
    stage: list[Stage] = Field(default_factory=list, description="Repeat it for several stages.")
    # A factory keeps a default out of the OpenAPI document, where the type is a string.
    since: QueryTime = Field(default_factory=lambda: -UNBOUNDED_S, description="`start` is at or after this time.")
    until: QueryTime = Field(default_factory=lambda: UNBOUNDED_S, description="`start` is before this time.")
    cursor: str = Field("", pattern="^[0-9]{0,18}$", description="The previous page's `next_cursor`.")


class CarriageQuery(_ListQuery):
    health: list[Health] = Field(default_factory=list, description="Repeat it for several states.")
    cursor: str = Field("", pattern="^[0-9a-f]*$", description="The previous page's `next_cursor`.")


async def reject_repeated_parameters(request: Request) -> None:
    """Raise RequestError for a repeated filter, of which FastAPI would silently keep the last value."""
    seen_names: set[str] = set()
    for name, _ in request.query_params.multi_items():
        if name in seen_names and name not in REPEATABLE_PARAMETERS:
            raise RequestError(f"{name!a} is in the query more than once; send one request for each value")
        seen_names.add(name)


async def reject_query(request: Request) -> None:
    """Raise RequestError for the query of an action, since ignoring `?revision=` would change what it covers."""
    if name := next(iter(request.query_params), None):
        raise RequestError(f"{name!a} is in the query, and an action has none; put it in the JSON body")
