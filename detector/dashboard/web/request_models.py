"""The request types and the response helpers that the routes share."""

from typing import Annotated, TypedDict

import msgspec
from fastapi import Depends, Path, Request, Response
from pydantic import BaseModel, ConfigDict

from detector.dashboard.history.search import MAX_ROW_ID


class RequestBody(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid", str_strip_whitespace=True)


class EntryHeader(TypedDict):
    at_s: float
    author: str
    request_id: str


async def _get_author(request: Request) -> str:
    return request.scope["user"].signature


Author = Annotated[str, Depends(_get_author)]
RowId = Annotated[int, Path(ge=0, lt=MAX_ROW_ID, examples=[1])]


def build_json_response(content: object) -> Response:
    """Encode `content` with msgspec. FastAPI's slower encoder would delay alarms during a long response."""
    return Response(msgspec.json.encode(content), media_type="application/json")


def build_download_headers(file_name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{file_name}"'}
