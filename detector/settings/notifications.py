"""The settings of one notification target."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, get_args

from msgspec import Meta

from detector.settings.validators import TopicLevel

NotificationEvent = Literal["opened", "repeated", "escalated", "taken", "closed", "carriage_fault", "test"]
TargetName = Annotated[
    str, str.isprintable, Meta(pattern=r"^\S.{0,63}\Z", description="is not a name; use 1-64 printable characters")
]


@dataclass(frozen=True)
class NotificationTarget:
    name: TargetName
    """The name in commands and metrics."""
    webhook: str | None = field(default=None, repr=False)  # its path or query may hold a token
    """The URL to post to."""
    secret_file: Path | None = None
    """The webhook's signing secrets."""
    ca_file: Path | None = None
    """The webhook's authority; by default, the system's."""
    apprise_file: Path | None = None
    """A file of Apprise URLs, instead of `webhook`."""
    events: tuple[NotificationEvent, ...] = get_args(NotificationEvent)
    """The events to send."""
    trains: tuple[TopicLevel, ...] | None = None
    """By default, all trains."""

    def __post_init__(self) -> None:
        if error_message := self._find_error():
            raise ValueError(f"target {self.name!r} {error_message}")

    def is_subscribed(self, event: NotificationEvent, train: str) -> bool:
        """Return whether the target wants `event` of `train`. The case of a train's name is ignored."""
        return event in self.events and (self.trains is None or train.casefold() in map(str.casefold, self.trains))

    def _find_error(self) -> str | None:
        if (self.webhook is None) == (self.apprise_file is None):
            return "needs exactly one of webhook and apprise_file; set one"
        if self.webhook and not self.secret_file:
            return "has a webhook without secret_file; set both"
        if self.apprise_file and (self.secret_file or self.ca_file):
            return "has secret_file or ca_file, which apply only to a webhook; remove them"
        if not self.events or self.trains == ():
            return "has an empty list of events or trains; fill it, or remove the key to select all"
        if any("," in train for train in self.trains or ()):
            return "has a comma in a train's name; write the list in brackets, as in [T01, T02]"
        return None
