"""Searches, the export, timelines and summaries."""

from collections.abc import Callable
from typing import Annotated
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from detector.dashboard.clock import DAY_S, MAX_STORED_UNIX_S, Clock
from detector.dashboard.errors import RequestError
from detector.dashboard.history.export import export_events
from detector.dashboard.history.search import HistoryReader, QueryText, SearchFilter
from detector.dashboard.history.summaries import rank_by_false_alarms, summarize_shift
from detector.dashboard.history.timeline import build_timeline
from detector.dashboard.web.request_models import build_download_headers, build_json_response
from detector.settings.dashboard import MAX_RETENTION_DAYS

UnixTime = Annotated[float, Query(ge=0, le=MAX_STORED_UNIX_S)]


class ExportFilter(SearchFilter):
    zone: QueryText = ""


def create_history_router(history: HistoryReader, save_history: Callable[[], None], clock: Clock) -> APIRouter:
    router = APIRouter(prefix="/api")

    @router.get("/events")
    def find_events(search: Annotated[SearchFilter, Query()]) -> Response:
        _check_period(search.from_s, search.to_s)
        return build_json_response(history.find_events(search))

    @router.get("/events.csv")
    def download_events(search: Annotated[ExportFilter, Query()]) -> Response:
        _check_period(search.from_s, search.to_s)
        chunks = export_events(history, search, _parse_zone(search.zone))
        return StreamingResponse(chunks, media_type="text/csv", headers=build_download_headers("shout-events.csv"))

    @router.get("/incidents")
    def find_incidents(search: Annotated[SearchFilter, Query()]) -> Response:
        _check_period(search.from_s, search.to_s)
        return build_json_response(history.find_incidents(search))

    @router.get("/noisiest")
    def get_ranking(days: Annotated[float, Query(gt=0, le=MAX_RETENTION_DAYS)] = 7) -> Response:
        from_s = clock.get_unix_s() - days * DAY_S
        return build_json_response({"from_s": from_s, "carriages": rank_by_false_alarms(history, from_s)})

    @router.get("/shift")
    def get_shift_summary(from_s: UnixTime, to_s: UnixTime) -> Response:
        _check_period(from_s, to_s)
        save_history()
        return build_json_response(summarize_shift(history, from_s, to_s))

    @router.get("/timeline")
    def get_timeline(train: QueryText, carriage: QueryText, from_s: UnixTime, to_s: UnixTime) -> Response:
        _check_period(from_s, to_s)
        save_history()
        return build_json_response(build_timeline(history, train, carriage, from_s, to_s, clock.get_unix_s()))

    return router


def _check_period(from_s: float, to_s: float) -> None:
    if from_s > to_s:
        raise RequestError("the period ends before it begins; swap its two times")


def _parse_zone(name: str) -> ZoneInfo | None:
    try:
        return ZoneInfo(name) if name else None
    except ValueError, KeyError, OSError:
        raise RequestError(f"{name!r} is not a time zone; write it as Europe/Paris, or leave it out") from None
