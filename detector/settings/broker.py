"""The broker's address, and the MQTT connection settings."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import unquote, urlsplit

from msgspec import Meta

from detector.settings.validators import TopicPrefix

DEFAULT_PORTS = {"mqtt": 1883, "tcp": 1883, "mqtts": 8883, "ssl": 8883}


class BrokerAddress:
    """A parsed broker URL. Its string form omits the password."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"mqtt://{url}")
            self.port = parts.port or DEFAULT_PORTS[parts.scheme]
            self.host = (parts.hostname or "").encode("idna").decode()
            if (
                parts.scheme not in DEFAULT_PORTS
                or not re.fullmatch(r"[\w.:%-]{1,253}", self.host)
                or parts.path.strip("/")
                or "@" in parts.query + parts.fragment  # an unescaped password, whose start would be parsed as the port
            ):
                raise ValueError
        except ValueError, KeyError:
            raise ValueError("not a broker's address; write mqtt://HOST:PORT, or mqtts://HOST:PORT for TLS") from None
        self.tls = DEFAULT_PORTS[parts.scheme] == DEFAULT_PORTS["mqtts"]
        self.username = parts.username and unquote(parts.username)
        self.password = parts.password and unquote(parts.password)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BrokerAddress) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.host, self.port))

    def __repr__(self) -> str:
        return f"{'mqtts' if self.tls else 'mqtt'}://{self.host}:{self.port}"


@dataclass(frozen=True)
class MqttSettings:
    prefix: TopicPrefix = "metro/{train}/{carriage}"
    """The start of every topic."""
    protocol: Literal["auto", "5", "3.1.1"] = "auto"
    """`auto` prefers 5, under which a broker reports its limits."""
    username: str | None = None
    """The login at the broker."""
    password_file: Path | None = None
    """Its password; by default, the systemd credential `mqtt-password`."""
    ca_file: Path | None = None
    """The broker's authority (PEM); by default, the system's."""
    cert_file: Path | None = None
    """The client certificate (PEM)."""
    key_file: Path | None = None
    """Its key, unless `cert_file` contains it."""
    outbox_messages: Annotated[int, Meta(ge=10, le=50_000)] = 10_000
    """How many undelivered messages are kept."""
    journal_messages: Annotated[int, Meta(ge=10, le=50_000)] = 5000
    """How many delivered messages are kept for replay."""
    onvif: bool = False
    """Also sends each alarm as an ONVIF-format event."""

    def __post_init__(self) -> None:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file is set without cert_file; set both")

    def format_prefix(self, train: str, carriage: str) -> str:
        return self.prefix.format(train=train, carriage=carriage).rstrip("/")
