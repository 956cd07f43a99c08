"""Converts a page to its service's format, so that its text stays text and its links work.

Apprise's own conversion escapes links in Markdown, prevents line wrapping in HTML, and is skipped for Telegram.
"""

import html
import math
import re

from apprise import NotifyBase, NotifyFormat, OverflowMode
from apprise.conversion import convert_between

LINK_PATTERN = re.compile(r"https?://\S+", re.IGNORECASE)  # a whole line, which text from MQTT never starts
MIN_LENGTH_LIMIT = 600  # Apprise's limit for an SMS gateway is one segment, but gateways send several
MARKDOWN_SERVICE_NAMES = ("Discord", "Mattermost")  # they render Markdown in what Apprise sends as text


def notify_service(service: NotifyBase, title: str, body: str, notify_type: str) -> bool:
    """Send the plain text `title` and `body` through `service`, and return whether it has accepted them."""
    body_format = service.resolve_format(NotifyFormat.TEXT)
    is_markdown = body_format == NotifyFormat.TEXT and str(service.service_name) in MARKDOWN_SERVICE_NAMES
    markup = NotifyFormat.MARKDOWN if is_markdown else body_format
    if service.title_maxlen <= 0:  # Apprise puts it in the body
        title = _convert_text(title, markup)
    paragraphs = body.split("\n\n")
    max_length = _get_max_length(service) - len(f"{title}\r\n")
    while len(body := _convert_text("\n\n".join(paragraphs), markup)) > max_length and len(paragraphs) > 1:
        paragraphs.pop()  # a summary's first paragraph has its counts and its link
    return service.notify(title=title, body=body, notify_type=notify_type, body_format=body_format)


def _get_max_length(service: NotifyBase) -> float:
    """Return the length above which `service` may reject a page. The URL's `overflow` can let Apprise handle that."""
    if service.overflow_mode != OverflowMode.UPSTREAM or service.body_maxlen <= 0:
        return math.inf
    return max(service.body_maxlen, MIN_LENGTH_LIMIT)


def _convert_text(text: str, markup: NotifyFormat) -> str:
    if markup == NotifyFormat.HTML:
        return "<br/>".join(map(_convert_html_line, text.split("\n")))
    if markup == NotifyFormat.MARKDOWN:
        return "\n".join(map(_convert_markdown_line, text.split("\n")))
    return text


def _convert_html_line(line: str) -> str:
    escaped = html.escape(line)
    return f'<a href="{escaped}">{escaped}</a>' if LINK_PATTERN.fullmatch(line) else escaped


def _convert_markdown_line(line: str) -> str:
    if LINK_PATTERN.fullmatch(line):
        return f"[Open the dashboard]({line.replace('(', '%28').replace(')', '%29')})"
    return str(convert_between(NotifyFormat.TEXT, NotifyFormat.MARKDOWN, line))  # type: ignore[no-untyped-call]
