"""Host names, IP addresses and SSH addresses in the fleet file."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from detector.settings.validators import MAX_PORT

HOST_NAME_PATTERN = re.compile(r"(?![\d.]+\Z)(?=.{1,253}\Z)\w[\w-]{0,62}(?:\.\w[\w-]{0,62})*", re.ASCII)
SSH_ADDRESS_PATTERN = re.compile(
    r"(?:(?P<user>\w[\w.-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9A-Fa-f:]+)\])(?::(?P<port>\d{1,5}))?", re.ASCII
)


@dataclass(frozen=True)
class SshAddress:
    host: str
    user: str | None = None
    port: int | None = None


def parse_ssh_address(text: str, train: str = "", carriage: str = "") -> SshAddress | None:
    """Parse [USER@]HOST[:PORT], with `train` and `carriage` in place of their placeholders. Return None if invalid."""
    match = SSH_ADDRESS_PATTERN.fullmatch(text.replace("{train}", train or "{").replace("{carriage}", carriage or "{"))
    if not match or not 1 <= int(match["port"] or MAX_PORT) <= MAX_PORT:
        return None
    return SshAddress(match["host"] or match["ipv6"], match["user"], int(match["port"]) if match["port"] else None)


def is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return "%" not in text  # a scope id cannot be part of a certificate


def is_host(text: str) -> bool:
    return is_ip_address(text) or bool(HOST_NAME_PATTERN.fullmatch(text))


def normalize_host(host: str) -> str:
    """Return one spelling for each name or IP address `host`, and one for the usual names of loopback."""
    host = str(ipaddress.ip_address(host)) if is_ip_address(host) else host.lower().removesuffix(".")
    return "127.0.0.1" if host in ("localhost", "::1") else host


def format_broker_url(host: str, port: int) -> str:
    return f"mqtts://[{host}]:{port}" if ":" in host else f"mqtts://{host}:{port}"


Host = Annotated[
    str,
    is_host,
    Meta(description="is not a host name or an IP address; write it without a port, and several as [FIRST, SECOND]"),
]
IpAddress = Annotated[str, is_ip_address, Meta(description="is not an IP address; write one such as 10.0.0.1")]
Port = Annotated[int, Meta(ge=1, le=MAX_PORT)]
