"""Fleet management, for the Fleet page and the `fleet` command."""

from collections.abc import Callable
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from detector.dashboard.clock import Clock
from detector.dashboard.fleet.health import MAX_CARRIAGE_COUNT
from detector.dashboard.fleet.inventory import RATE_WINDOW_S, FleetInventory, InventoryRow, format_inventory_csv
from detector.dashboard.fleet.operations import FleetOperations
from detector.dashboard.fleet.roster import parse_roster
from detector.dashboard.fleet.threshold_suggestion import VERDICT_WINDOW_S, suggest_threshold
from detector.dashboard.history import fleet_log, summaries
from detector.dashboard.history.search import MAX_ROW_ID, HistoryReader, QueryText
from detector.dashboard.web.request_models import (
    Author,
    RequestBody,
    RowId,
    build_download_headers,
    build_json_response,
)

Action = Literal["self_test", "retire", "replace", "restore"]
Target = Annotated[str, Field(min_length=1, max_length=200)]


class TargetsBody(RequestBody):
    targets: list[Target] = Field(min_length=1, max_length=MAX_CARRIAGE_COUNT)


class ChangeBody(TargetsBody):
    settings: dict[QueryText, float | QueryText | None] = Field(max_length=32)
    microphone: QueryText = ""


class QuietBody(TargetsBody):
    hours: float


class RevertBody(RequestBody):
    force: bool = False


class LossBody(RequestBody):
    name: Target
    count: int


def create_inventory_router(
    inventory: FleetInventory, history: HistoryReader, save_history: Callable[[], None], clock: Clock
) -> APIRouter:
    router = APIRouter(prefix="/api/fleet")

    def find_rows(query: str) -> list[InventoryRow]:
        return inventory.find_rows(
            query, summaries.compute_false_alarm_rates(history, clock.get_unix_s() - RATE_WINDOW_S)
        )

    @router.get("/inventory")
    def get_inventory(find: QueryText = "") -> Response:
        return build_json_response(find_rows(find))

    @router.get("/inventory.csv")
    def download_inventory(find: QueryText = "") -> Response:
        save_history()
        content = format_inventory_csv(find_rows(find))
        return Response(content, media_type="text/csv", headers=build_download_headers("shout-inventory.csv"))

    @router.get("/suggestion")
    def get_suggestion(target: Annotated[str, Query(max_length=200)]) -> Response:
        carriage = inventory.get_carriage(target)
        from_s = clock.get_unix_s() - VERDICT_WINDOW_S
        judged = summaries.find_judged_incidents(history, carriage.train, carriage.carriage, from_s)
        return build_json_response(suggest_threshold(carriage, judged, summaries.find_real_scores(history, from_s)))

    @router.get("/log")
    def list_log_entries(before: Annotated[int, Query(ge=0, le=MAX_ROW_ID)] = MAX_ROW_ID) -> Response:
        save_history()
        return build_json_response(fleet_log.list_entries(history, before))

    @router.get("/log/{entry_id}")
    def get_log_entry(entry_id: RowId) -> Response:
        save_history()
        return build_json_response(fleet_log.read_entry(history, entry_id))

    return router


def create_operations_router(operations: FleetOperations, history: HistoryReader) -> APIRouter:
    """Each route under /api/fleet responds with the entry that it has added to the audit log."""
    router = APIRouter(prefix="/api")

    def build_response(entry_id: int) -> Response:
        return build_json_response(fleet_log.read_entry(history, entry_id))

    @router.post("/fleet/change")
    def change_settings(body: ChangeBody, author: Author) -> Response:
        return build_response(operations.change_settings(body.targets, body.settings, body.microphone, author))

    @router.post("/fleet/quiet")
    def set_quiet_period(body: QuietBody, author: Author) -> Response:
        return build_response(operations.set_quiet_period(body.targets, body.hours, author))

    @router.post("/fleet/log/{change_id}/go_back")
    def revert_change(change_id: RowId, body: RevertBody, author: Author) -> Response:
        return build_response(operations.revert_change(change_id, author, is_forced=body.force))

    @router.put("/fleet/roster")
    async def set_roster(request: Request, author: Author) -> Response:
        content = await request.body()
        return await run_in_threadpool(lambda: build_response(operations.set_roster(parse_roster(content), author)))

    @router.post("/fleet/{action}")
    def run_action(action: Action, body: TargetsBody, author: Author) -> Response:
        operation = {
            "self_test": operations.request_self_test,
            "retire": operations.retire_carriages,
            "replace": operations.replace_boxes,
            "restore": operations.restore_carriages,
        }[action]
        return build_response(operation(body.targets, author))

    @router.post("/losses/dismiss")  # outside /api/fleet, because operators use it too
    def dismiss_losses(body: LossBody, author: Author) -> Response:
        operations.dismiss_losses(body.name, body.count, author)
        return build_json_response({})

    return router
