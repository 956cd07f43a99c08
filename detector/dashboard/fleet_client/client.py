"""An HTTP client for the dashboard's API."""

import http.client
import json
import ssl
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from detector.dashboard.loopback import is_loopback
from detector.dashboard.storage import state_directory
from detector.errors import InputError
from detector.settings.secrets import read_password

REQUEST_TIMEOUT_S = 60


class DashboardClient:
    """Follows no redirect and uses no proxy, so that the token is sent only to `url`."""

    def __init__(self, url: str, token_file: Path | None, ca_file: Path | None) -> None:
        """Without `token_file`, a loopback `url` gets the access token of the dashboard on this machine."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._port = parts.port
            self._host = (parts.hostname or "").encode("idna").decode()
            if parts.scheme not in ("http", "https") or not self._host or parts.username:
                raise ValueError
        except ValueError:
            raise InputError("--url: not a dashboard's address; write https://HOST:PORT/, with no login") from None
        self._base_path = quote(parts.path.rstrip("/"), safe="/%") + "/api/"
        self._tls = _create_tls_context(ca_file) if parts.scheme == "https" else None
        token = (read_password(token_file, "--token-file") or "").strip()
        if token_file and not (token.isascii() and token.isalnum()):
            raise InputError(f"{token_file}: its first line is not a token; save there what `accounts token` prints")
        if token and not self._tls and not is_loopback(self._host):
            raise InputError("--url: the token would cross the network unencrypted; use https://")
        if not token_file and is_loopback(self._host):
            token = _find_access_token(self._port or (http.client.HTTPS_PORT if self._tls else http.client.HTTP_PORT))
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def get(self, path: str, **query: str) -> Any:
        return self._parse_json(self.get_bytes(path, **query))

    def get_bytes(self, path: str, **query: str) -> bytes:
        return self._send_request("GET", f"{path}?{urlencode(query, errors='replace')}")

    def post_json(self, path: str, **fields: object) -> Any:
        return self._parse_json(self._send_request("POST", path, json.dumps(fields).encode(), "application/json"))

    def put_csv(self, path: str, content: bytes) -> Any:
        return self._parse_json(self._send_request("PUT", path, content, "text/csv"))

    def _send_request(self, method: str, path: str, body: bytes | None = None, content_type: str = "") -> bytes:
        headers = self._headers | ({"Content-Type": content_type} if content_type else {})
        try:
            with closing(self._create_connection()) as connection:
                connection.request(method, self._base_path + path, body, headers)
                response = connection.getresponse()
                content = response.read()
        except ssl.SSLCertVerificationError as error:
            raise InputError(f"{self._host} is not trusted: {error.verify_message}; check --ca-file") from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"cannot reach the dashboard: {cause}; check --url, and that it runs") from None
        if response.status == http.HTTPStatus.UNAUTHORIZED:
            remedy = "give --token-file with one from `accounts token`, or without accounts with its access-token file"
            raise InputError(f"the dashboard needs a valid token; {remedy}")
        if response.status != http.HTTPStatus.OK:
            raise InputError(self._parse_json(content).get("detail", f"the dashboard returned HTTP {response.status}"))
        return content

    def _create_connection(self) -> http.client.HTTPConnection:
        if self._tls:
            return http.client.HTTPSConnection(self._host, self._port, timeout=REQUEST_TIMEOUT_S, context=self._tls)
        return http.client.HTTPConnection(self._host, self._port, timeout=REQUEST_TIMEOUT_S)

    def _parse_json(self, content: bytes) -> Any:
        try:
            return json.loads(content)
        except ValueError:
            raise InputError(f"{self._host} returned no JSON, so it is not a dashboard; check --url") from None


def _find_access_token(port: int) -> str:
    """Return the access token of the dashboard on `port`, or else that of the default state directory, or else ""."""
    with suppress(InputError):
        directory = state_directory.find_listener_directory(port) or state_directory.resolve_state_directory()
        return state_directory.read_access_token(directory)
    return ""


def _create_tls_context(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"--ca-file: {error.strerror}; give a readable PEM file") from None
