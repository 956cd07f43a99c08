"""Loads the settings from a YAML file, then the environment, then flags. A later source overrides an earlier one."""

import dataclasses
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from detector.errors import InputError
from detector.settings import parser
from detector.settings.broker import BrokerAddress, MqttSettings
from detector.settings.dashboard import DashboardSettings
from detector.settings.detection import DetectionSettings
from detector.settings.microphones import MicrophonePlacement, MicrophoneSettings, validate_placements
from detector.settings.remote_control import RemoteLimits, SelfTestSettings
from detector.settings.validators import TopicLevel, parse_listen_address
from detector.settings.vehicle import VehicleSettings

ENVIRONMENT_PREFIX = "SHOUT_DETECTOR_"
PATH_KEY_SUFFIXES = ("_file", "_dir", "model")


def _get_default_train_name() -> str:
    return re.sub(r"[^\w-]", "-", socket.gethostname().partition(".")[0]) or "train"


@dataclass(frozen=True)
class Settings:
    format: Literal["1"] = "1"
    """This file's format."""
    train: TopicLevel = field(default_factory=_get_default_train_name)
    """The train's name in topics; by default, the host name."""
    carriage: TopicLevel = "1"
    """The carriage's name in topics."""
    input: str = "default"
    """A name from `shout-detector devices`, an rtsp:// or rtp:// URL, an .sdp or audio file, or `-` for raw PCM."""
    broker: BrokerAddress | None = None
    """`mqtt://HOST:PORT`, or `mqtts://HOST:PORT` for verified TLS. Without it, a box prints its messages."""
    metrics: str = "127.0.0.1:9464"
    """The address of `/metrics` and `/health`, or `off`."""
    state_dir: Path | None = None
    """By default, systemd's `StateDirectory`, or else a directory in `~/.local/state/shout-detector`."""
    model: Path | None = None
    """An ONNX file that replaces the shipped model."""
    models_dir: Path | None = None
    """The models that the control room may choose; by default, `models` in `state_dir`."""
    remote_control: bool = False
    """Lets the control room change `detection` and the model, and request quiet."""
    microphone: MicrophoneSettings = field(default_factory=MicrophoneSettings)
    microphones: tuple[MicrophonePlacement, ...] = ()
    """Up to 32, as in `[{name: front, channel: 1}]`. Without this list, all channels count as one."""
    detection: DetectionSettings = field(default_factory=DetectionSettings)
    mqtt: MqttSettings = field(default_factory=MqttSettings)
    vehicle: VehicleSettings = field(default_factory=VehicleSettings)
    remote_limits: RemoteLimits = field(default_factory=RemoteLimits)
    self_test: SelfTestSettings = field(default_factory=SelfTestSettings)
    dashboard: DashboardSettings = field(default_factory=DashboardSettings)

    def __post_init__(self) -> None:
        parse_listen_address(self.metrics, "metrics")
        if not self.input.strip():
            raise ValueError("input is empty; name a device from `shout-detector devices`, or remove the key")
        validate_placements(self.placements)
        if self.broker and not self.broker.tls and (self.mqtt.ca_file or self.mqtt.cert_file):
            raise ValueError("mqtt has TLS files, but the broker's URL is not encrypted; start it with mqtts://")
        if self.broker and self.mqtt.password_file and not (self.mqtt.username or self.broker.username):
            raise ValueError("mqtt.password_file is set without mqtt.username; set both")

    @property
    def placements(self) -> list[MicrophonePlacement]:
        placements = self.microphones or (MicrophonePlacement(self.microphone.name),)
        return [dataclasses.replace(placement, input=placement.input or self.input) for placement in placements]

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(placement.input for placement in self.placements))

    def get_required_channel_count(self, input_name: str) -> int:
        return max(placement.channel or 1 for placement in self.placements if placement.input == input_name)

    @property
    def topic_prefix(self) -> str:
        return self.mqtt.format_prefix(self.train, self.carriage)

    @property
    def state_directory(self) -> Path:
        return self.get_state_directory(self.train, self.carriage)

    @property
    def models_directory(self) -> Path:
        return self.models_dir or self.state_directory / "models"

    def get_state_directory(self, *subdirectories: str) -> Path:
        if directory := self.state_dir or os.environ.get("STATE_DIRECTORY"):  # systemd sets the latter
            return Path(directory)
        state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return Path(state_home, "shout-detector", *subdirectories)


def load_settings(
    path: Path | None, flags: Mapping[str, object], environment: Mapping[str, str] = os.environ
) -> Settings:
    """Merge the file at `path`, `environment` and `flags`. Flags that are None or are not settings keys are ignored."""
    document = parser.read_yaml(path) if path else {}
    keys_by_variable = {ENVIRONMENT_PREFIX + key.upper().replace(".", "_"): key for key in parser.list_keys(Settings)}
    if path:
        _resolve_paths(document, path.parent)
    for variable, value in environment.items():
        if variable.startswith(ENVIRONMENT_PREFIX):
            if variable not in keys_by_variable:
                suggestion = parser.find_nearest_name(variable, keys_by_variable)
                raise InputError(f"unknown variable {variable}; the nearest valid one is {suggestion}")
            _set_key(document, keys_by_variable[variable], value)
    for key in keys_by_variable.values():
        if flags.get(key) is not None:
            _set_key(document, key, flags[key])
    if isinstance(inputs := flags.get("input"), list):
        _apply_input_flags(document, inputs)
    return parser.parse_document(Settings, document)


def _set_key(document: dict[str, Any], key: str, value: object) -> None:
    section, _, name = key.rpartition(".")
    if section and not document.get(section):
        document[section] = {}
    if isinstance(target := document[section] if section else document, dict):
        target[name] = value


def _apply_input_flags(document: dict[str, Any], inputs: list[str]) -> None:
    """Replace the file's inputs with `inputs`. A single input keeps a `microphones` list that only selects channels."""
    document["input"] = inputs[0]
    if len(inputs) > 1:
        document["microphones"] = [{"name": str(index), "input": name} for index, name in enumerate(inputs, 1)]
    elif any(isinstance(placement, dict) and "input" in placement for placement in document.get("microphones") or ()):
        del document["microphones"]


def _resolve_paths(document: dict[str, Any], base_directory: Path) -> None:
    """Expand the paths in `document`, and make them relative to `base_directory`."""
    for key, value in document.items():
        if isinstance(value, dict):
            _resolve_paths(value, base_directory)
        elif isinstance(value, list):
            for item in value:
                if isinstance(item, dict):
                    _resolve_paths(item, base_directory)
        elif key.endswith(PATH_KEY_SUFFIXES) and isinstance(value, str) and value not in parser.NULL_SPELLINGS:
            document[key] = base_directory / os.path.expanduser(os.path.expandvars(value))
