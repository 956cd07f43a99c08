"""Login, logout, and the change of one's own password."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field

from detector.dashboard.accounts.sessions import SessionManager
from detector.dashboard.accounts.store import MAX_NAME_LENGTH, MAX_PASSWORD_LENGTH
from detector.dashboard.web.request_models import RequestBody, build_json_response


class LoginBody(BaseModel):
    name: str = Field(max_length=MAX_NAME_LENGTH)
    password: str = Field("", max_length=MAX_PASSWORD_LENGTH)


class PasswordBody(BaseModel):
    password: str = Field(max_length=MAX_PASSWORD_LENGTH)
    new_password: str = Field(max_length=MAX_PASSWORD_LENGTH)


class LogoutBody(RequestBody):
    keeps_watching: bool = False


def create_session_router(sessions: SessionManager, cookie_name: str) -> APIRouter:
    router = APIRouter(prefix="/api")

    def set_cookie(request: Request, secret: str, response: Response | None = None) -> Response:
        """Set the cookie to `secret`. It has no path, so it applies to `api/` under any prefix of a proxy."""
        is_encrypted = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
        response = response or build_json_response({})
        response.set_cookie(
            cookie_name, secret, None if secret else 0, path=None, secure=is_encrypted, httponly=True, samesite="strict"
        )
        return response

    @router.get("/session")
    def get_login_method() -> Response:
        return build_json_response({"has_accounts": sessions.has_accounts})

    @router.post("/session")
    def log_in(body: LoginBody, request: Request) -> Response:
        return set_cookie(request, sessions.log_in(body.name, body.password, request.scope["secret"]))

    @router.get("/session-link")
    def log_in_with_link(request: Request, token: str = "") -> Response:
        """Redirect to the page, which removes `token` from the address bar. A wrong one ends at the login form."""
        response = RedirectResponse("../", 303)
        secret = sessions.log_in_with_link(token, request.scope["secret"])
        return set_cookie(request, secret, response) if secret else response

    @router.delete("/session")
    def log_out(body: LogoutBody, request: Request) -> Response:
        return set_cookie(request, sessions.log_out(request.scope["secret"], keeps_watching=body.keeps_watching))

    @router.post("/password")
    def change_password(body: PasswordBody, request: Request) -> Response:
        sessions.change_password(request.scope["user"].name, body.password, body.new_password, request.scope["secret"])
        return build_json_response({})

    return router
