"""Selects a webhook's outbound proxy from the environment, by the same rules as for Apprise's requests."""

import base64
import http.client
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from detector.dashboard.loopback import is_loopback
from detector.errors import InputError


class Proxy(NamedTuple):
    host: str
    port: int
    headers: dict[str, str]  # of the CONNECT request


def find_proxy(url: str) -> Proxy | None:
    """Return the proxy for `url`, or None. Raises InputError, which does not quote the proxy's login."""
    if is_loopback(urlsplit(url).hostname or ""):
        return None
    from requests.utils import get_environ_proxies, select_proxy  # the import is slow, and rarely needed

    if not (address := select_proxy(url, get_environ_proxies(url))):
        return None
    try:
        parts = urlsplit(address if "://" in address else f"http://{address}")
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError
        login = b":".join(unquote_to_bytes(text or "") for text in (parts.username, parts.password))
        headers = {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"} if parts.username else {}
        return Proxy(parts.hostname, parts.port or http.client.HTTP_PORT, headers)
    except ValueError:
        raise InputError("https_proxy or all_proxy is not an HTTP proxy; write http://HOST:PORT") from None
