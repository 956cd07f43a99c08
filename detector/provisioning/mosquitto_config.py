"""Adapts the files in mosquitto/ to one broker. As they stand, they are a valid configuration for a train T01."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.resources import files

from detector.provisioning.machines import GENERATED_HEADER
from detector.provisioning.schema import DEFAULT_CONFIG_DIRECTORY, DEFAULT_DATA_DIRECTORY, Fleet, Train

CONFIG_FILE_NAME = "mosquitto.conf"
REVOCATION_LIST_PATH = "certs/revoked.crl"
TEMPLATE_TRAIN = "T01"
TEMPLATE_TOPIC_ROOT = "metro/"
VEHICLE_TOPIC_ROOT = "vehicle/"
SHORE_USER_PREFIX = "control-room"


def create_shore_config(fleet: Fleet, topic_root: str, ca_path: str) -> dict[str, bytes]:
    """Return the shore broker's files by name. It accepts the clients of the authority at the relative `ca_path`."""
    shore = fleet.shore
    config = _render_template("shore.conf", fleet, topic_root)
    config = _configure_broker(config, fleet, shore.port, shore.listen, ca_path)
    acl = _render_template("shore.acl", fleet, topic_root)
    acl += _format_readers((f"{SHORE_USER_PREFIX}.{client}" for client in shore.clients), topic_root)
    return _encode_files({CONFIG_FILE_NAME: config, "shore.acl": acl})


def create_train_config(
    fleet: Fleet, train: Train, topic_root: str, ca_path: str, vehicle_topics: Iterable[str]
) -> dict[str, bytes]:
    """Return the files of the broker of `train`, as `create_shore_config` does. Its boxes read `vehicle_topics`."""
    config = _render_template("train.conf", fleet, topic_root)
    config = _configure_broker(config, fleet, train.broker_port, train.broker_listen, ca_path)
    bridge = _render_template("bridge.conf", fleet, topic_root, train.name)
    bridge = _set_option(bridge, "address", f"{fleet.shore.host[0]}:{fleet.shore.port}")
    acl = _render_template("train.acl", fleet, topic_root)
    for topic in sorted(set(vehicle_topics)):
        if not topic.startswith(VEHICLE_TOPIC_ROOT):
            acl += f"\npattern read {topic}\nuser vehicle\ntopic write {topic}\n"
    acl += _format_readers(train.clients, topic_root)
    return _encode_files({CONFIG_FILE_NAME: f"{config}\n{bridge}", "train.acl": acl})


@cache
def _read_template(name: str) -> str:
    return (files("detector.provisioning") / "mosquitto" / name).read_text()


def _render_template(name: str, fleet: Fleet, topic_root: str, train_name: str = TEMPLATE_TRAIN) -> str:
    """Replace the template's example values in one pass, so that a new value is never replaced again."""
    replacements = {
        DEFAULT_CONFIG_DIRECTORY: fleet.mosquitto.config_dir.rstrip("/"),
        DEFAULT_DATA_DIRECTORY: fleet.mosquitto.data_dir.rstrip("/"),
        TEMPLATE_TOPIC_ROOT: topic_root,
        TEMPLATE_TRAIN: train_name,
    }
    return re.sub("|".join(replacements), lambda match: replacements[match[0]], _read_template(name))


def _configure_broker(config: str, fleet: Fleet, port: int, address: str | None, ca_path: str) -> str:
    directory = fleet.mosquitto.config_dir.rstrip("/")
    if fleet.mosquitto.user:
        config = f"user {fleet.mosquitto.user}\n{config}"
    config = _set_option(config, "listener", f"{port} {address}" if address else str(port))
    return _set_option(config, "cafile", f"{directory}/{ca_path}\ncrlfile {directory}/{REVOCATION_LIST_PATH}")


def _set_option(config: str, option: str, value: str) -> str:
    return re.sub(rf"(?m)^{option} .*", lambda _: f"{option} {value}", config)


def _format_readers(user_names: Iterable[str], topic_root: str) -> str:
    return "".join(f"\nuser {name}\ntopic read {topic_root}#\n" for name in user_names)


def _encode_files(texts: Mapping[str, str]) -> dict[str, bytes]:
    return {name: (GENERATED_HEADER + text).encode() for name, text in texts.items()}
