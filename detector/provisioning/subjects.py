"""Lists the certificates that a fleet needs, and the files that hold each."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from detector.provisioning.fleet_file import STANDBY_CLIENT, TRAIN_CLIENTS
from detector.provisioning.machine_settings import TLS_FILE_NAMES
from detector.provisioning.machines import DASHBOARD, SHORE, get_train_directory
from detector.provisioning.mosquitto_config import SHORE_USER_PREFIX
from detector.provisioning.schema import Fleet, Train

CLIENT_FILE_NAMES = (TLS_FILE_NAMES["ca_file"], TLS_FILE_NAMES["cert_file"], TLS_FILE_NAMES["key_file"])
SHORE_FILE_NAMES = ("certs/shore-ca.pem", "certs/shore.pem", "certs/shore.key")
BROKER_FILE_NAMES = ("certs/ca.pem", "certs/broker.pem", "certs/broker.key")
BRIDGE_FILE_NAMES = ("certs/shore-ca.pem", "certs/train.pem", "certs/train.key")


@dataclass(frozen=True)
class Subject:
    target: str  # its name for --renew and --revoke, such as T01/2
    authority: str
    common_name: str
    directory: str
    file_names: tuple[str, str, str] = CLIENT_FILE_NAMES  # the authority's certificate, its own, and its key
    hosts: tuple[str, ...] = ()  # only a broker has any
    is_box: bool = False


def get_owner(target: str) -> str:
    """Return the train that `target` belongs to, or "shore", or "dashboard"."""
    return target.partition("/")[0]


def is_target_selected(target: str, selection: Collection[str]) -> bool:
    return target in selection or get_owner(target) in selection


def list_subjects(fleet: Fleet) -> list[Subject]:
    subjects = [
        Subject(SHORE, SHORE, SHORE, SHORE, SHORE_FILE_NAMES, fleet.shore.host),
        Subject(DASHBOARD, SHORE, SHORE_USER_PREFIX, DASHBOARD),
    ]
    for name in (STANDBY_CLIENT, *fleet.shore.clients):
        subjects.append(Subject(f"{SHORE}/{name}", SHORE, f"{SHORE_USER_PREFIX}.{name}", f"clients/{SHORE}/{name}"))
    return subjects + [subject for train in fleet.trains for subject in _list_train_subjects(train)]


def _list_train_subjects(train: Train) -> Iterator[Subject]:
    broker_target, broker_directory = f"{train.name}/broker", get_train_directory(train.name, "broker")
    yield Subject(broker_target, train.name, "broker", broker_directory, BROKER_FILE_NAMES, train.broker_host)
    yield Subject(broker_target, SHORE, train.name, broker_directory, BRIDGE_FILE_NAMES)
    for name in (*TRAIN_CLIENTS, *train.clients):
        yield Subject(f"{train.name}/{name}", train.name, name, f"clients/{train.name}/{name}")
    for name in (carriage.name for carriage in train.carriages):
        yield Subject(f"{train.name}/{name}", train.name, name, get_train_directory(train.name, name), is_box=True)
