"""The keys of the fleet file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from detector.provisioning.addresses import Host, IpAddress, Port

AUTHORITY_DAYS = 7300
DEFAULT_CONFIG_DIRECTORY = "/etc/mosquitto"
DEFAULT_DATA_DIRECTORY = "/var/lib/mosquitto"

# A name becomes a directory, a topic level, a word in an ACL, and part of a common name of at most 64 characters.
# The roster reads 1.0 as 1, as a spreadsheet means it.
Name = Annotated[
    str,
    Meta(pattern=r"(?a)^(?!\d+\.0+\Z)(?=.{1,39}\Z)\w[\w-]*(?:\.[\w-]+)*\Z"),
    Meta(description="is not a valid name; use 1-39 ASCII letters, digits, - or _, with single dots, and no final .0"),
]
Days = Annotated[int, Meta(ge=1, le=AUTHORITY_DAYS)]
Directory = Annotated[
    str, Meta(pattern=r"(?a)^[\w./-]{1,200}\Z", description="is not a valid path; use letters, digits and . / - _")
]
UserName = Annotated[
    str, Meta(pattern=r"(?a)^\w[\w.-]{0,31}\Z", description="is not a user name; write one such as mosquitto")
]
SettingsSection = dict[str, Any] | None


@dataclass(frozen=True)
class Carriage:
    name: Name
    """The carriage's name."""
    ssh: str | None = None
    """Overrides `ssh.box`."""
    settings: SettingsSection = None
    """Overrides the train's `settings`."""


@dataclass(frozen=True)
class Train:
    name: Name
    """The train's name."""
    broker_host: tuple[Host, ...]
    """Like `shore.host`."""
    carriages: tuple[Carriage, ...]
    """A list of names or sections."""
    broker_port: Port = 8883
    """Its broker's port."""
    broker_listen: IpAddress | None = None
    """Like `shore.listen`."""
    broker_ssh: str | None = None
    """Overrides `ssh.broker`."""
    clients: tuple[Name, ...] = ()
    """Like `shore.clients`."""
    settings: SettingsSection = None
    """Overrides `defaults`, key by key."""

    def __post_init__(self) -> None:
        _require_items(broker_host=self.broker_host, carriages=self.carriages)


@dataclass(frozen=True)
class Shore:
    host: tuple[Host, ...]
    """Host names or IP addresses. Clients use the first."""
    port: Port = 8884
    """The broker's port."""
    listen: IpAddress | None = None
    """The broker's only IP address; by default, all."""
    ssh: str | None = None
    """`[USER@]HOST[:PORT]` for the playbook; by default, `host`."""
    clients: tuple[Name, ...] = ()
    """Further programs, which get a certificate and may read."""

    def __post_init__(self) -> None:
        _require_items(host=self.host)


@dataclass(frozen=True)
class SshPatterns:
    broker: str | None = None
    """The brokers' SSH address; by default, `"{train}-broker"`."""
    box: str | None = None
    """The boxes' SSH address; by default, `"{train}-{carriage}"`."""


@dataclass(frozen=True)
class Lifetimes:
    certificate_days: Days = 825
    """A certificate's validity."""
    # A broker never fetches its list, so an earlier expiry than the authority's protects nothing.
    revocation_list_days: Days | None = None
    """By default, as long as the authority."""


@dataclass(frozen=True)
class MosquittoOptions:
    config_dir: Directory = DEFAULT_CONFIG_DIRECTORY
    """Mosquitto's configuration directory."""
    data_dir: Directory = DEFAULT_DATA_DIRECTORY
    """Its persistence directory."""
    user: UserName | None = None
    """Its user, if root starts it; by default, `mosquitto`."""


@dataclass(frozen=True)
class Fleet:
    shore: Shore
    trains: tuple[Train, ...]
    """A list of sections."""
    format: Literal["1"] = "1"
    """This file's format."""
    defaults: SettingsSection = None
    """Settings for every box. `mqtt.prefix` must end in `/{train}/{carriage}`."""
    dashboard: SettingsSection = None
    """The `dashboard` keys, and its `state_dir`, `broker`, `mqtt` and `ssh`."""
    models: tuple[Path, ...] = ()
    """Files that the control room may choose."""
    ssh: SshPatterns = field(default_factory=SshPatterns)
    lifetimes: Lifetimes = field(default_factory=Lifetimes)
    mosquitto: MosquittoOptions = field(default_factory=MosquittoOptions)

    def __post_init__(self) -> None:
        _require_items(trains=self.trains)


def _require_items(**items_by_key: tuple[object, ...]) -> None:
    for key, items in items_by_key.items():
        if not items:
            raise ValueError(f"{key}: it is empty; give at least one")
