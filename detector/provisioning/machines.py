"""The machines that get a directory in the output."""

from dataclasses import dataclass
from typing import Literal

from detector.provisioning.addresses import SshAddress
from detector.settings.loader import Settings

SETTINGS_DIRECTORY = "/etc/shout-detector"


@dataclass(frozen=True)
class Machine:
    role: Literal["shore", "dashboard", "broker", "box"]
    directory: str  # relative to the output directory
    install_directory: str  # on the machine
    ssh: SshAddress | None = None
    train: str | None = None
    carriage: str | None = None
    settings: Settings | None = None  # of a box or the dashboard
    broker_port: int | None = None  # of the shore's or a train's broker
