"""Merges the fleet file's sections into the settings file of a box or of the dashboard."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import yaml

from detector.provisioning.addresses import format_broker_url
from detector.provisioning.attachments import MODELS_SUBDIRECTORY, AttachmentReader
from detector.provisioning.fleet_file import FleetFile
from detector.provisioning.machines import GENERATED_HEADER
from detector.provisioning.schema import SettingsSection
from detector.provisioning.settings_checks import validate_settings
from detector.settings import parser
from detector.settings.broker import MqttSettings
from detector.settings.loader import Settings
from detector.settings.parser import DocumentError, KeyPath

BOX_FILE_NAME = "config.yaml"
DASHBOARD_FILE_NAME = "dashboard.yaml"
TLS_FILE_NAMES = {"ca_file": "ca.pem", "cert_file": "client.pem", "key_file": "client.key"}
TABLE_FILE_NAMES = {"roster_file": "roster.csv", "expiry_file": "expiries.csv"}
DASHBOARD_TOP_LEVEL_KEYS = ("broker", "state_dir", "mqtt")
PREFIX_PATTERN = re.compile(r"((?:[\w.-]+/)+)\{train\}/\{carriage\}/?", re.ASCII)


class _Layer(NamedTuple):
    key_path: KeyPath  # of the document's root in the fleet file
    document: SettingsSection


@dataclass(frozen=True)
class SettingsFiles:
    settings: Settings
    files: dict[str, bytes]  # the settings file and its attachments, by relative path


class _VerbatimDumper(yaml.CSafeDumper):
    """Writes each string as the user wrote it, so that `true` and `0.9` are not quoted."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


class SettingsBuilder:
    def __init__(self, fleet_file: FleetFile) -> None:
        self._fleet_file = fleet_file
        self._fleet = fleet_file.fleet
        self._attachments = AttachmentReader(fleet_file.path.parent)
        self._models: dict[str, bytes] = {}
        try:
            for index, path in enumerate(self._fleet.models):
                self._attachments.attach_file(self._models, path, ("models", index), MODELS_SUBDIRECTORY)
        except DocumentError as error:
            raise fleet_file.create_error(error.key_path, error) from None
        mqtt_defaults = (self._fleet.defaults or {}).get("mqtt")
        prefix = mqtt_defaults.get("prefix") if isinstance(mqtt_defaults, dict) else None
        self._prefix = str(prefix or MqttSettings.prefix)
        if not (match := PREFIX_PATTERN.fullmatch(self._prefix)):
            cause = f"mqtt.prefix: the ACLs cannot express {parser.quote_value(self._prefix)}"
            raise fleet_file.create_error(("defaults", "mqtt", "prefix"), f"{cause}; write ROOT/{{train}}/{{carriage}}")
        self.topic_root = match[1]

    def build_box_settings(self, train_index: int, carriage_index: int) -> SettingsFiles:
        train = self._fleet.trains[train_index]
        carriage = train.carriages[carriage_index]
        layers = [
            _Layer(("defaults",), self._fleet.defaults),
            _Layer(("trains", train_index, "settings"), train.settings),
            _Layer(("trains", train_index, "carriages", carriage_index, "settings"), carriage.settings),
        ]
        for layer in layers:
            if "dashboard" in (layer.document or {}):  # its secret files would be copied to the boxes
                message = "dashboard: this is not a box's setting; move the section to the top level"
                raise self._fleet_file.create_error((*layer.key_path, "dashboard"), message)
        base = {
            "broker": format_broker_url(train.broker_host[0], train.broker_port),
            "state_dir": "/var/lib/shout-detector",
        }
        identity = {"train": train.name, "carriage": carriage.name}
        result = self._build_files(BOX_FILE_NAME, identity, base, layers, {"mqtt": TLS_FILE_NAMES}, train.broker_host)
        return SettingsFiles(result.settings, result.files | self._models)

    def build_dashboard_settings(self) -> SettingsFiles:
        shore = self._fleet.shore
        section = {key: value for key, value in (self._fleet.dashboard or {}).items() if key != "ssh"}
        top_level = {key: section.pop(key) for key in DASHBOARD_TOP_LEVEL_KEYS if key in section}
        layers = [_Layer(("dashboard",), top_level), _Layer((), {"dashboard": section})]
        base = {
            "broker": format_broker_url(shore.host[0], shore.port),
            "state_dir": "/var/lib/shout-dashboard",
            "mqtt": {"prefix": self._prefix},
        }
        generated = {"mqtt": TLS_FILE_NAMES, "dashboard": TABLE_FILE_NAMES}
        return self._build_files(DASHBOARD_FILE_NAME, {}, base, layers, generated, shore.host)

    def _build_files(
        self,
        file_name: str,
        identity: dict[str, str],
        base: dict[str, Any],
        layers: Sequence[_Layer],
        generated: dict[str, dict[str, str]],
        broker_hosts: Sequence[str],
    ) -> SettingsFiles:
        """Apply `layers` to `base`. They may not set `identity`, nor the names of the `generated` files by section."""
        document = reduce(_merge_sections, (layer.document for layer in layers), base)
        reserved_names = [file_name, *(name for section in generated.values() for name in section.values())]
        files = dict.fromkeys(reserved_names, b"")
        try:
            _reject_generated_keys(document, identity | generated)
            settings = parser.parse_document(Settings, _merge_sections(generated, document) | identity)
            document = _merge_sections(self._attachments.attach_named_files(files, document), generated)
            validate_settings(settings, broker_hosts, self._prefix, self._fleet_file.path.parent)
        except DocumentError as error:
            raise self._fleet_file.create_error(self._find_source(error.key_path, layers), error) from None
        document.pop("format", None)
        # CSafeDumper quotes a name such as `no`, which other programs would not read as text.
        text = GENERATED_HEADER + yaml.dump({"format": 1} | identity, Dumper=yaml.CSafeDumper, sort_keys=False)
        text += yaml.dump(document, Dumper=_VerbatimDumper, sort_keys=False, allow_unicode=True, width=1000)
        attachments = {name: content for name, content in files.items() if name not in reserved_names}
        return SettingsFiles(settings, attachments | {file_name: text.encode()})

    def _find_source(self, key_path: KeyPath, layers: Sequence[_Layer]) -> KeyPath:
        """Return where the last of `layers` that has the most of the setting `key_path` has it in the fleet file."""

        def count_matching_keys(layer: _Layer) -> int:
            return len(self._fleet_file.find_existing_prefix(layer.key_path + key_path)) - len(layer.key_path)

        return max(reversed(layers), key=count_matching_keys).key_path + key_path


def _merge_sections(base: Any, override: Any) -> Any:
    """Return `base` with `override` applied. Sections are merged key by key, and any other value is replaced."""
    if not isinstance(base, dict):
        return override
    if override is None or override in parser.NULL_SPELLINGS:
        return base
    if not isinstance(override, dict):
        return override
    return base | {key: _merge_sections(base.get(key), value) for key, value in override.items()}


def _reject_generated_keys(document: Any, generated: dict[str, Any], key_path: KeyPath = ()) -> None:
    """Raise DocumentError if `document` sets a value that `generated` has."""
    for key, value in generated.items():
        if not isinstance(document, dict) or key not in document:
            continue
        if not isinstance(value, dict):
            message = f"{parser.format_key((*key_path, key))}: provision sets this key; remove it"
            raise DocumentError(message, (*key_path, key))
        _reject_generated_keys(document[key], value, (*key_path, key))
