"""Constrained types for topics and topic levels, and the parser for listen addresses."""

from typing import Annotated

from msgspec import Meta

from detector.settings.parser import quote_value

MAX_PORT = 65_535

_TOPIC_PATTERN = r"[^+#$][^+#]{0,255}\Z"
_TOPIC_REMEDY = "use 1-256 characters without + # or a leading $"

TopicLevel = Annotated[
    str,
    str.isprintable,
    Meta(pattern=r"^[^/+#$.\s][^/+#]{0,63}\Z"),
    Meta(description="cannot be part of a topic; use 1-64 characters without / + # or a leading $ or ."),
]
Topic = Annotated[
    str, str.isprintable, Meta(pattern=f"^{_TOPIC_PATTERN}", description=f"is not a topic; {_TOPIC_REMEDY}")
]
TopicPrefix = Annotated[
    str,
    str.isprintable,
    Meta(pattern=r"^(?=(?:[^{}]|\{train\}|\{carriage\})*\Z)" + _TOPIC_PATTERN),
    Meta(description=f"is not a topic, or has an unknown placeholder; {_TOPIC_REMEDY}, and {{train}} or {{carriage}}"),
]


def parse_listen_address(text: str, key: str = "listen") -> tuple[str, int] | None:
    """Parse HOST:PORT, a port alone for loopback, or `off` (None). HOST:0 means any free port.

    Raises ValueError, which names the setting `key`.
    """
    if text.lower() in ("off", "no", "false"):
        return None
    host, _, port = text.rpartition(":")
    min_port = 0 if host else 1
    if not port.isdecimal() or not min_port <= int(port) <= MAX_PORT:
        raise ValueError(
            f"{key}: {quote_value(text)} is not an address; write HOST:PORT, such as 127.0.0.1:9464, or off"
        )
    return host.strip("[]") or "127.0.0.1", int(port)
