"""Assembles the routes and the static files, and maps exceptions to responses."""

import sqlite3

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from detector.dashboard.accounts.sessions import SessionManager
from detector.dashboard.errors import (
    ConflictError,
    NotFoundError,
    NotLoggedInError,
    RequestError,
    StorageError,
    TooManyAttemptsError,
)
from detector.dashboard.service import DashboardServices
from detector.dashboard.web.api_routes import create_api
from detector.dashboard.web.auth_middleware import (
    API_PREFIX,
    INTERNAL_ERROR_DETAIL,
    AuthMiddleware,
    build_error_response,
)
from detector.dashboard.web.fleet_routes import create_inventory_router, create_operations_router
from detector.dashboard.web.history_routes import create_history_router
from detector.dashboard.web.listener import BoundedListener
from detector.dashboard.web.live_routes import create_incident_router, create_live_router
from detector.dashboard.web.notification_routes import create_notification_router
from detector.dashboard.web.session_routes import create_session_router

STATUS_BY_ERROR = {
    NotLoggedInError: 401,
    NotFoundError: 404,
    ConflictError: 409,
    RequestError: 422,
    TooManyAttemptsError: 429,
    StorageError: 503,
}
API_REMEDY = f"see {API_PREFIX}/openapi.json"
DETAILS_BY_STATUS = {
    404: f"there is no such path; {API_REMEDY}",
    405: f"this path does not accept that method; {API_REMEDY}",
}


def create_app(services: DashboardServices, sessions: SessionManager, listener: BoundedListener) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    cookie_name = f"shout_{services.identity.client_id[-6:]}"  # browsers share cookies between the ports of a host
    registry = CollectorRegistry()
    registry.register(services.metrics)
    ProcessCollector(registry=registry)

    @app.get("/metrics")
    def get_metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    history, clock, save_history = services.history, services.clock, services.tasks.save_history
    for router in (
        create_live_router(services.live),
        create_incident_router(services.incidents, history, services.camera_url, clock),
        create_session_router(sessions, cookie_name),
        create_history_router(history, save_history, clock),
        create_inventory_router(services.inventory, history, save_history, clock),
        create_notification_router(services.notifications),
        create_operations_router(services.fleet, history),
    ):
        app.include_router(router)
    api = create_api(services)
    # Starlette raises again after the handler for Exception, so AuthMiddleware still reports it.
    for error_type in (RequestError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_type, _handle_error)
        api.add_exception_handler(error_type, _handle_error)
    app.mount(API_PREFIX, api)
    app.mount("/", StaticFiles(packages=[("detector.dashboard.web", "static")], html=True))
    return AuthMiddleware(app, sessions, cookie_name, services.errors, listener)


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case RequestError():
            return build_error_response(STATUS_BY_ERROR[type(error)], str(error))
        case RequestValidationError():
            return build_error_response(422, _format_validation_error(error, request.scope["path"]))
        case HTTPException():
            detail = DETAILS_BY_STATUS.get(error.status_code, error.detail)
            response = build_error_response(error.status_code, detail)
            response.headers.update(error.headers or {})
            return response
        case ClientDisconnect():
            return build_error_response(400, "the request is incomplete; send it again")
        case sqlite3.Error():
            return build_error_response(503, f"the history failed: {error}; check the server's disk")
    return build_error_response(500, INTERNAL_ERROR_DETAIL)


def _format_validation_error(error: RequestValidationError, path: str) -> str:
    first = error.errors()[0]
    name = [part for part in first["loc"] if isinstance(part, str)][-1]  # the others are indices
    cause = first["msg"].removeprefix("Value error, ")
    needs_remedy = path.startswith(API_PREFIX) and first["type"] != "value_error"
    return f"{name!a}: {cause}; {API_REMEDY}" if needs_remedy else f"{name!a}: {cause}"
