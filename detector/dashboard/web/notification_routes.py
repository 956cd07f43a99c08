"""The state of the notification targets, and test notifications."""

from fastapi import APIRouter, Response
from pydantic import Field

from detector.dashboard.history.search import QueryText
from detector.dashboard.notifications.channels import MAX_CHANNEL_COUNT
from detector.dashboard.notifications.dispatcher import NotificationDispatcher
from detector.dashboard.web.request_models import Author, RequestBody, build_json_response


class TestBody(RequestBody):
    names: list[QueryText] = Field(default_factory=list, max_length=MAX_CHANNEL_COUNT)


def create_notification_router(dispatcher: NotificationDispatcher) -> APIRouter:
    router = APIRouter(prefix="/api/fleet/notifications")  # /api/fleet is only for supervisors

    @router.get("")
    def list_channels() -> Response:
        return build_json_response(dispatcher.list_statuses())

    @router.post("/test")
    def send_test(body: TestBody, author: Author) -> Response:
        return build_json_response(dispatcher.send_test(body.names, author))

    return router
