"""The plain text of a page or a summary."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

from detector.dashboard.incidents.public_view import PublicIncident
from detector.dashboard.notifications.notification import CarriageFault, Notification, Subject

MAX_LISTED_SUBJECTS = 10
MAX_LISTED_TRAINS = 40
MAX_TEXT_LENGTH = 300
ZERO_WIDTH_SPACE = "\u200b"
# By event: the title of its page, and its plural in the title of a summary.
LABELS = {
    "opened": ("Alarm", "alarms"),
    "repeated": ("Alarm again", "repeated alarms"),
    "escalated": ("Unattended alarm", "unattended alarms"),
    "taken": ("Incident taken", "incidents taken"),
    "closed": ("Incident closed", "incidents closed"),
    "carriage_fault": ("Carriage not listening", "carriages not listening"),
}
LATE_LABELS = ("Late alarm", "late alarms")
SHOUTING_SENTENCES = {
    "going_on": "The shouting goes on.",
    "ended": "The shouting has ended.",
    "unknown": "It is unknown whether the shouting goes on.",
}


class Page(NamedTuple):
    title: str
    body: str


TEST_PAGE = Page("Test notification", "A supervisor has sent this test from the shout detector. Nothing has happened.")


def select_latest_notifications(
    notifications: Sequence[Notification], get_current: Callable[[Notification], Notification]
) -> list[Notification]:
    """Return each subject's last notification, newest first. Those that a page lists get the current state."""
    by_subject: dict[Subject, Notification] = {}
    for notification in notifications:
        if not notification.is_follow_up or notification.subject not in by_subject:  # it hides no escalation
            by_subject[notification.subject] = notification
    return [
        get_current(item) if index < MAX_LISTED_SUBJECTS else item
        for index, item in enumerate(reversed(by_subject.values()))
    ]


def format_page(notifications: Sequence[Notification], page_url: str) -> Page:
    """Format the page for one notification, or the summary of several. A summary links to `page_url`."""
    if len(notifications) > 1:
        return _format_summary(notifications, page_url)
    (notification,) = notifications
    if (data := notification.incident or notification.fault) is None:
        return TEST_PAGE
    # Some services render markup in a title, which Apprise does not escape.
    train, carriage = (re.sub(r"[^\w .-]", "?", name) for name in (data.train, data.carriage))
    return Page(
        f"{_get_labels(notification)[0]}: train {train}, carriage {carriage}",
        _format_details(data, notification.taken_by),
    )


def _format_summary(notifications: Sequence[Notification], page_url: str) -> Page:
    counts = Counter(map(_get_labels, notifications))
    title = ", ".join(f"{count} {label.lower() if count == 1 else plural}" for (label, plural), count in counts.items())
    listed, unlisted = notifications[:MAX_LISTED_SUBJECTS], notifications[MAX_LISTED_SUBJECTS:]
    paragraphs = [f"{title}.\n{page_url}"]
    paragraphs += [_format_details(data, item.taken_by) for item in listed if (data := item.incident or item.fault)]
    if trains := sorted({item.train for item in unlisted}):
        names = ", ".join(map(_escape_text, trains[:MAX_LISTED_TRAINS]))
        suffix = " and others" if len(trains) > MAX_LISTED_TRAINS else ""
        paragraphs.append(f"And {len(unlisted)} more, in these trains: {names}{suffix}.")
    return Page(f"Summary: {title}", "\n\n".join(paragraphs))


def _get_labels(notification: Notification) -> tuple[str, str]:
    is_late_alarm = notification.is_late and notification.event in ("opened", "repeated")
    return LATE_LABELS if is_late_alarm else LABELS[notification.event]


def _format_details(data: PublicIncident | CarriageFault, taken_by: str) -> str:
    location = f"Train {_escape_text(data.train)}, carriage {_escape_text(data.carriage)}"
    if isinstance(data, CarriageFault):
        cause = _escape_text("; ".join(data.problems))
        sentences = [f"{location} has been {data.health} since {_format_time(data.since)}{cause and ': '}{cause}."]
    else:
        sound = "a scream" if data.sound == "scream" else "shouting"
        caveat = " or earlier (the box's clock was not synchronised)" if data.undated else ""
        sentences = [
            f"{location}: {sound} at {_format_time(data.start)}{caveat}.",
            f"Next stop: {_escape_text(data.next_stop or 'unknown')}.",
            SHOUTING_SENTENCES[data.shouting],
            _format_stage(data, taken_by),
        ]
    return f"{' '.join(sentences)}\n{data.url}"


def _format_stage(incident: PublicIncident, taken_by: str) -> str:
    if incident.merged_into is not None:
        return f"It is now part of incident {incident.merged_into}."
    if incident.verdict:
        return f"It is closed as {incident.verdict}."
    if incident.stage != "taken":
        return "Nobody has taken it."
    return f"It is taken by {_escape_text(taken_by)}." if taken_by else "It is taken."


def _format_time(timestamp: str) -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%H:%M:%S %Z on %Y-%m-%d")


def _escape_text(text: str) -> str:
    """Keep the untrusted `text` on one line, and break chat services' mentions. `apprise_markup` escapes the rest."""
    line = "".join(character if character.isprintable() else " " for character in text[:MAX_TEXT_LENGTH])
    return re.sub(r"@|<(?=[!#]|[^>]*\|)", rf"\g<0>{ZERO_WIDTH_SPACE}", line)
