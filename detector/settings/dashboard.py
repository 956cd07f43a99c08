"""The dashboard's settings."""

import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from detector.settings.notifications import NotificationTarget
from detector.settings.validators import MAX_PORT, parse_listen_address

MAX_RETENTION_DAYS = 3660
CAMERA_PLACEHOLDERS = ("{train}", "{carriage}", "{microphone}", "{time}", "{unix_s}", "{unix_ms}")
EXECUTABLE_URL_SCHEMES = ("javascript", "vbscript", "data")
# A scheme, a host or an IPv6 address, a port and a path, without characters that would end a link in a text message.
PUBLIC_URL_PATTERN = re.compile(
    r"https?://([\w.-]+|\[[0-9a-f:.]+\])(:(?P<port>[0-9]{1,5}))?(/[\w.~%!$&'()*+,;=:@/-]*)?", re.IGNORECASE
)
WILDCARD_HOSTS = ("0.0.0.0", "::")


@dataclass(frozen=True)
class DashboardSettings:
    listen: str = "127.0.0.1:8080"
    """Any address but loopback needs accounts and `cert_file`."""
    retention_days: Annotated[float, Meta(ge=1, le=MAX_RETENTION_DAYS)] = 90.0
    """How long the history is kept. Open incidents stay longer."""
    escalate_after_s: Annotated[float, Meta(ge=1, le=3600)] = 60.0
    """An incident that nobody has taken for this long is escalated."""
    session_hours: Annotated[float, Meta(ge=0.01, le=168)] = 12.0
    """How long a login lasts."""
    camera_url: str | None = None
    """A video link that every operator can read. It may contain `{train}`, `{carriage}`, `{microphone}`, and the
    incident's start as `{time}` (RFC 3339, UTC), `{unix_s}` or `{unix_ms}`."""
    public_url: str | None = None
    """The page's address in links to incidents; by default, from `listen`."""
    notifications: tuple[NotificationTarget, ...] = ()
    """A list of targets, as in `[{name: guards, apprise_file: guards.txt}]`."""
    carriage_fault_after_s: Annotated[float, Meta(ge=1, le=86_400)] = 120.0
    """The delay before a deaf or unreachable carriage causes a notification."""
    cert_file: Path | None = None
    """The HTTPS certificate (PEM)."""
    key_file: Path | None = None
    """Its key, unless `cert_file` contains it."""
    roster_file: Path | None = None
    """The expected carriages, loaded at the first start after a change."""
    expiry_file: Path | None = None
    """The expiry dates that `provision` writes."""
    password_file: Path | None = None  # a key of release 0.1, accepted so that the dashboard can explain the upgrade
    """Obsolete. Without accounts, it prevents the start."""

    def __post_init__(self) -> None:
        parse_listen_address(self.listen)
        if self.camera_url is not None:
            _validate_camera_url(self.camera_url)
        if self.public_url is not None:
            _validate_public_url(self.public_url)
        if self.key_file and not self.cert_file:
            raise ValueError("key_file is set without cert_file; set both")

    @property
    def page_url(self) -> str:
        """The base of links to the page, with a trailing slash: `public_url`, or else the address in `listen`."""
        if self.public_url:
            return f"{self.public_url.rstrip('/')}/"
        host, port = parse_listen_address(self.listen) or ("127.0.0.1", 0)
        return self.format_url(socket.gethostname() if host in WILDCARD_HOSTS else host, port)

    def format_url(self, host: str, port: int) -> str:
        scheme = "https" if self.cert_file else "http"
        return f"{scheme}://[{host}]:{port}/" if ":" in host else f"{scheme}://{host}:{port}/"


def _validate_public_url(url: str) -> None:
    """Raise ValueError if `url` is invalid. The message omits it, because it may contain a password or a token."""
    match = PUBLIC_URL_PATTERN.fullmatch(url)
    if not match or not 1 <= int(match["port"] or MAX_PORT) <= MAX_PORT:
        raise ValueError(
            "public_url: not an http or https address, or it has a login, a space, ? or #; "
            "write the page's address, such as https://room.example/shout/"
        )


def _validate_camera_url(url: str) -> None:
    """Raise ValueError if `url` is invalid. The message omits it, because it may contain a password."""
    scheme = re.match(r"([a-z][a-z0-9+.-]*):", url.lower())
    if not scheme or scheme[1] in EXECUTABLE_URL_SCHEMES:
        raise ValueError("camera_url: not a link; write https://video.example/play?camera={train}-{carriage}&at={time}")
    if re.search(r"[{}]", re.sub("|".join(map(re.escape, CAMERA_PLACEHOLDERS)), "", url)):
        raise ValueError(f"camera_url: it has an unknown placeholder; use {', '.join(CAMERA_PLACEHOLDERS)}")
