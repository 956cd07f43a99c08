"""Rejects settings that parse, but contradict the brokers or would stop a service. Each raises DocumentError."""

import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from msgspec import structs

from detector.audio.capture.stream_config import parse_stream_address
from detector.audio.url_redaction import is_url_like
from detector.dashboard.loopback import is_loopback
from detector.dashboard.notifications.channels import open_channels
from detector.errors import InputError
from detector.provisioning.attachments import MACHINE_PATH_PREFIXES
from detector.settings.dashboard import DashboardSettings
from detector.settings.loader import Settings
from detector.settings.notifications import NotificationTarget
from detector.settings.parser import DocumentError, KeyPath
from detector.settings.validators import parse_listen_address


def validate_settings(settings: Settings, broker_hosts: Sequence[str], prefix: str, base_directory: Path) -> None:
    """Validate `settings` for a broker at `broker_hosts` and the fleet's topic `prefix`."""
    if not settings.broker or settings.broker.host not in (host.lower() for host in broker_hosts):
        cause = f"broker: its certificate is only for {', '.join(broker_hosts)}"
        raise DocumentError(f"{cause}; remove this key, or add the host to broker_host or shore.host", ("broker",))
    if settings.mqtt.prefix != prefix:
        raise DocumentError("mqtt.prefix: the whole fleet has one prefix; set it only in defaults", ("mqtt", "prefix"))
    for key, topic in structs.asdict(settings.vehicle).items():
        if key.endswith("_topic") and re.search(r"%|^\s|\s$", topic or ""):
            message = f"vehicle.{key}: an ACL cannot express {topic!r}; remove each % and any outer space"
            raise DocumentError(message, ("vehicle", key))
    _validate_stream_addresses(settings)
    _validate_listener(settings.dashboard)
    if settings.dashboard.notifications:
        _validate_notifications(settings.dashboard, base_directory)


def _validate_stream_addresses(settings: Settings) -> None:
    options = structs.replace(settings.microphone, ca_file=None)  # the file may exist only on the box
    inputs: dict[KeyPath, str] = {("input",): settings.input}
    inputs |= {("microphones", index, "input"): item.input for index, item in enumerate(settings.microphones)}
    for key_path, address in inputs.items():
        try:
            if is_url_like(address):
                parse_stream_address(address, options)
        except InputError as error:
            raise DocumentError(str(error), key_path) from None


def _validate_listener(options: DashboardSettings) -> None:
    address = parse_listen_address(options.listen)
    if not address or not (is_loopback(address[0]) or options.cert_file):
        message = "dashboard.listen: it is neither loopback nor served over TLS; set cert_file and key_file"
        raise DocumentError(message, ("dashboard", "listen"))


def _validate_notifications(options: DashboardSettings, base_directory: Path) -> None:
    """Load the targets as the dashboard does, without sending. Paths are relative to `base_directory`."""
    targets = tuple(filter(None, (_resolve_target(target, base_directory) for target in options.notifications)))
    try:
        with open_channels(replace(options, notifications=targets)):
            pass
    except InputError as error:
        indexes = [index for index, target in enumerate(options.notifications) if repr(target.name) in str(error)]
        raise DocumentError(str(error), ("dashboard", "notifications", *indexes[-1:])) from None


def _resolve_target(target: NotificationTarget, base_directory: Path) -> NotificationTarget | None:
    """Return `target` with its files below `base_directory`, or None if only the dashboard's machine can load it."""
    paths = {key: path for key, path in vars(target).items() if isinstance(path, Path)}
    is_on_machine = any(str(path).startswith(MACHINE_PATH_PREFIXES) for path in paths.values())
    if is_on_machine or (target.apprise_file and not find_spec("apprise")):
        return None
    return replace(target, **{key: base_directory / path for key, path in paths.items()})  # type: ignore[arg-type]
