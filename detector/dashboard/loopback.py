"""Recognises loopback hosts."""

import ipaddress
from contextlib import suppress


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"
