"""Reads the targets' secret files, and validates them before the dashboard starts."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from detector.dashboard.notifications.apprise_sender import AppriseClient, AppriseSender
from detector.dashboard.notifications.notification import Channel, DeliveryError
from detector.dashboard.notifications.webhook_sender import WebhookSender
from detector.errors import InputError
from detector.settings.dashboard import DashboardSettings
from detector.settings.notifications import NotificationTarget

MAX_CHANNEL_COUNT = 100
MAX_FILE_LENGTH = 64 * 1024
SECRET_PREFIX = "whsec_"
MIN_KEY_BYTES = 16
SECRET_REMEDY = f"save the output of: echo {SECRET_PREFIX}$(openssl rand -base64 32)"
APPRISE_REMEDY = "write one Apprise URL on each line, as in mailtos://USER:PASSWORD@HOST?to=ADDRESS"


@contextmanager
def open_channels(options: DashboardSettings) -> Iterator[list[Channel]]:
    """Yield the channels of `options.notifications`. Raises InputError, which quotes no secret and no URL."""
    with closing(AppriseClient()) as client:
        channels: list[Channel] = []
        for target in options.notifications:
            try:
                for channel in _load_channels(target, client, options.page_url):
                    channels.append(channel)
                    if len(channels) > MAX_CHANNEL_COUNT:
                        raise InputError(f"more than {MAX_CHANNEL_COUNT} webhooks and URLs in all; remove some")
            except InputError as error:
                raise InputError(f"dashboard.notifications: target {target.name!r}: {error}") from None
        for name, count in Counter(channel.name for channel in channels).items():
            if count > 1:
                raise InputError(f"dashboard.notifications: {count} targets are named {name!r}; rename all but one")
        yield channels


def _load_channels(target: NotificationTarget, client: AppriseClient, page_url: str) -> Iterator[Channel]:
    if target.webhook and target.secret_file:
        lines = _read_lines(target.secret_file, "secret_file", SECRET_REMEDY)
        keys = [_decode_secret(line, location) for location, line in lines]
        sender = WebhookSender(target.webhook, keys, target.ca_file, page_url)
        yield Channel(target.name, target, _compute_fingerprint(target.webhook), sender)
    if target.apprise_file:
        for index, (location, url) in enumerate(_read_lines(target.apprise_file, "apprise_file", APPRISE_REMEDY), 1):
            _validate_apprise_url(url, location, client)
            name = target.name if index == 1 else f"{target.name} (URL {index})"
            fingerprint = _compute_fingerprint(f"{target.apprise_file.absolute()} {index}")  # the URL is a secret
            yield Channel(name, target, fingerprint, AppriseSender(client, url, page_url))


def _read_lines(path: Path, key: str, remedy: str) -> list[tuple[str, str]]:
    """Return the location and the text of each line of `path` that is neither blank nor a comment."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_LENGTH + 1)
    except UnicodeDecodeError:
        raise InputError(f"{key} {path} is not text in UTF-8; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        if re.search(f":/|{SECRET_PREFIX}", str(path)):
            raise InputError(f"{key} holds a secret or a URL; save that in a file, and give its path") from None
        raise InputError(f"{key} {path}: {getattr(error, 'strerror', 'not a path')}; give a readable file") from None
    if len(text) > MAX_FILE_LENGTH:
        raise InputError(f"{key} {path} is larger than {MAX_FILE_LENGTH // 1024} KiB; check that it is the right file")
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    result = [(f"{key} {path}, line {number}", line) for number, line in lines if line and not line.startswith("#")]
    if not result:
        raise InputError(f"{key} {path} is empty; {remedy}")
    return result


def _decode_secret(line: str, location: str) -> bytes:
    with suppress(ValueError):
        key = base64.b64decode((text := line.removeprefix(SECRET_PREFIX)) + "=" * (-len(text) % 4), validate=True)
        if line.startswith(SECRET_PREFIX) and len(key) >= MIN_KEY_BYTES:
            return key
    raise InputError(f"{location}: not {SECRET_PREFIX} and at least {MIN_KEY_BYTES} bytes in Base64; {SECRET_REMEDY}")


def _validate_apprise_url(url: str, location: str, client: AppriseClient) -> None:
    if not re.match(r"\w+://", url) or re.search(r"[\s,;]\w+://|\s#", url):
        raise InputError(f"{location}: not a single URL; {APPRISE_REMEDY}")
    try:
        client.run_request(set(), url=url)
    except DeliveryError as error:
        raise InputError(f"{location}: {error}; compare it with Apprise's manual for that service") from None


def _compute_fingerprint(destination: str) -> str:
    return hashlib.sha256(destination.encode(errors="replace")).hexdigest()[:16]
