"""Authenticates each request, rejects cross-site ones, and checks the user's role."""

import asyncio
from dataclasses import dataclass
from urllib.parse import urlencode

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import cookie_parser
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from detector.dashboard.accounts.sessions import SessionManager, User
from detector.dashboard.errors import EntryPoint
from detector.dashboard.web.listener import BoundedListener
from detector.error_boundary import ErrorBoundary

API_PREFIX = "/api/v1"
MAX_REQUEST_BYTES = 32 * 1024
MAX_FLEET_REQUEST_BYTES = 1024 * 1024  # for a roster, or a long list of targets
INTERNAL_ERROR_DETAIL = "the dashboard had an internal error; see its log"
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'self'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache, private",
}
NAVIGATION_PATHS = ("/", "/api/session-link")  # a link on another site may open these
PUBLIC = None
# The first matching prefix applies. Static files hold no data, and the login form needs them.
ROLES_BY_PREFIX = (
    ("/api/session", PUBLIC),
    ("/api/live", ("watcher", "operator", "supervisor")),
    ("/api/fleet", ("supervisor",)),
    ("/api", ("operator", "supervisor")),
    ("/metrics", ("metrics", "operator", "supervisor")),
    ("", PUBLIC),
)
API_READING_ROLES = ("reader", "operator", "supervisor")


@dataclass
class AuthMiddleware:
    """Adds `user` and the cookie's `secret` to the scope. As the outermost layer, it reports unexpected exceptions."""

    _app: ASGIApp
    _sessions: SessionManager
    _cookie_name: str
    _errors: ErrorBoundary
    _listener: BoundedListener

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_responded = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_responded
            if message["type"] == "http.response.start":
                has_responded = True
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            self._listener.record_activity(scope)
            await send(message)

        with self._errors.guard(EntryPoint.HTTP_REQUEST) as result:
            headers = Headers(scope=scope)
            scope["secret"] = cookie_parser(headers.get("cookie", "")).get(self._cookie_name, "")
            scheme, _, token = headers.get("authorization", "").partition(" ")
            token = token.strip() if scheme.lower() == "bearer" else ""
            # Routes use another thread pool, so slow requests cannot starve this call.
            scope["user"] = user = await asyncio.to_thread(self._sessions.authenticate_request, scope["secret"], token)
            self._listener.record_activity(scope)
            rejection = _check_origin(scope, headers) or _check_role(scope, user, token) or _check_size(scope, headers)
            app = rejection or _redirect_login_link(scope) or self._app
            await app(scope, _limit_body(scope, receive), send_with_headers)
        if result.has_failed and not has_responded:
            await build_error_response(500, INTERNAL_ERROR_DETAIL)(scope, receive, send_with_headers)


def build_error_response(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


def _redirect_login_link(scope: Scope) -> Response | None:
    """Forward `/?token=` to a route under `api/`, because a cookie's path is that of the URL which sets it."""
    token = QueryParams(scope["query_string"]).get("token") if scope["path"] == "/" else None
    return RedirectResponse(f"api/session-link?{urlencode({'token': token})}", 303) if token else None


def _check_origin(scope: Scope, headers: Headers) -> Response | None:
    is_document = (scope["method"], headers.get("sec-fetch-dest")) == ("GET", "document")
    is_navigation = is_document and scope["path"] in NAVIGATION_PATHS
    if not (_is_same_origin(headers) or is_navigation):
        return build_error_response(403, "cross-site requests are not allowed; use the dashboard's own page")
    return None


def _get_allowed_roles(scope: Scope) -> tuple[str, ...] | None:
    if scope["method"] in ("GET", "HEAD") and scope["path"].startswith(f"{API_PREFIX}/"):
        return API_READING_ROLES
    return next(roles for prefix, roles in ROLES_BY_PREFIX if scope["path"].startswith(prefix))


def _check_role(scope: Scope, user: User | None, token: str) -> Response | None:
    roles = _get_allowed_roles(scope)
    if roles is None or (user and user.role in roles):
        return None
    if user is None and token:
        return build_error_response(401, "the token is wrong or revoked; get one with `shout-detector accounts token`")
    if user is None or user.role == "watcher":
        return build_error_response(401, "nobody is logged in; log in, or give a bearer token")
    return build_error_response(403, f"this needs the role {' or '.join(roles)}; ask a supervisor")


def _get_max_body_bytes(scope: Scope) -> int:
    return MAX_FLEET_REQUEST_BYTES if scope["path"].startswith("/api/fleet") else MAX_REQUEST_BYTES


def _format_size_error(scope: Scope) -> str:
    return f"the request is too large; keep it within {_get_max_body_bytes(scope) // 1024} KiB"


def _check_size(scope: Scope, headers: Headers) -> Response | None:
    if int(headers.get("content-length", "0")) > _get_max_body_bytes(scope):
        return build_error_response(413, _format_size_error(scope))
    return None


def _limit_body(scope: Scope, receive: Receive) -> Receive:
    """Wrap `receive` so that it also limits a chunked body, whose length is not known in advance."""
    remaining_bytes = _get_max_body_bytes(scope)

    async def receive_within_limit() -> Message:
        nonlocal remaining_bytes
        message = await receive()
        remaining_bytes -= len(message.get("body", b""))
        if remaining_bytes < 0:
            raise HTTPException(413, _format_size_error(scope))  # FastAPI turns any other exception into a 400
        return message

    return receive_within_limit


def _is_same_origin(headers: Headers) -> bool:
    """Return whether `headers` come from the dashboard's page, or from a client that is not a browser."""
    if site := headers.get("sec-fetch-site"):
        return site in ("same-origin", "none")
    return "origin" not in headers or headers["origin"].partition("://")[2] == headers.get("host")
