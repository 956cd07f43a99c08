"""Reads and validates the fleet file. Each error names its line."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from detector.dashboard.fleet.health import MAX_CARRIAGE_COUNT
from detector.dashboard.fleet.roster import TOTAL_ROW_LABEL, normalize_name
from detector.errors import InputError
from detector.provisioning.schema import Fleet
from detector.settings import parser
from detector.settings.parser import DocumentError, KeyPath

MAX_FILE_SIZE_BYTES = 2 * 1024 * 1024
MAX_NESTING_DEPTH = parser.MAX_NESTING_DEPTH + 5  # a carriage's settings start five levels down
STANDBY_CLIENT = "standby"
TRAIN_CLIENTS = ("security", "vehicle")
# These are directories, or other clients' user names. A bridge's local client id begins with "local.".
RESERVED_NAMES = ("authorities", "broker", "control-room", "dashboard", "shore", TOTAL_ROW_LABEL, *TRAIN_CLIENTS)
RESERVED_PREFIX_PATTERN = re.compile(r"(control-room|local)\.", re.IGNORECASE)
RANGE_PATTERN = re.compile(r"\d+-\d+")


class FleetFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        content, self._line_numbers = parser.read_yaml_document(path, MAX_FILE_SIZE_BYTES, MAX_NESTING_DEPTH)
        try:
            _expand_carriage_names(content)
            self.fleet = parser.parse_document(Fleet, content)
        except DocumentError as error:
            raise self.create_error(error.key_path, error) from None
        self._validate_names()

    def find_existing_prefix(self, key_path: KeyPath) -> KeyPath:
        """Return the longest prefix of `key_path` that the file contains."""
        while key_path and key_path not in self._line_numbers:
            key_path = key_path[:-1]
        return key_path

    def get_line_number(self, key_path: KeyPath) -> int:
        return self._line_numbers.get(self.find_existing_prefix(key_path), 1)

    def create_error(self, key_path: KeyPath, message: object) -> InputError:
        return InputError(f"{self.path}: line {self.get_line_number(key_path)}: {message}")

    def _validate_names(self) -> None:
        trains = self.fleet.trains
        if (carriage_count := sum(len(train.carriages) for train in trains)) > MAX_CARRIAGE_COUNT:
            cause = f"{carriage_count} carriages exceed a dashboard's {MAX_CARRIAGE_COUNT}"
            raise self.create_error(("trains",), f"{cause}; divide them among several fleet files")
        self._validate_scope(_list_names(("shore", "clients"), self.fleet.shore.clients), STANDBY_CLIENT)
        self._validate_scope(_list_names(("trains",), (train.name for train in trains)))
        for index, train in enumerate(trains):
            carriages = _list_names(("trains", index, "carriages"), (carriage.name for carriage in train.carriages))
            self._validate_scope(carriages + _list_names(("trains", index, "clients"), train.clients))

    def _validate_scope(self, names: Sequence[tuple[KeyPath, str]], *reserved_names: str) -> None:
        """Reject one of `names` that is reserved, or that the dashboard would read as an earlier one."""
        earlier_names: dict[str, tuple[KeyPath, str]] = {}
        for key_path, name in names:
            if name.lower() in (*RESERVED_NAMES, *reserved_names) or RESERVED_PREFIX_PATTERN.match(name):
                raise self.create_error(key_path, f"the name {name!r} is reserved; choose another")
            earlier_path, earlier_name = earlier_names.setdefault(normalize_name(name), (key_path, name))
            if earlier_path != key_path:
                cause = f"the name {name!r} duplicates {earlier_name!r} in line {self.get_line_number(earlier_path)}"
                raise self.create_error(key_path, f"{cause}; names must differ by more than case or leading zeros")


def _list_names(list_path: KeyPath, names: Iterable[str]) -> list[tuple[KeyPath, str]]:
    return [((*list_path, index, "name"), name) for index, name in enumerate(names)]


def _expand_carriage_names(content: dict[str, Any]) -> None:
    """Replace each bare carriage name in `content` with a section. Reject a value that is not a list."""
    trains = content.get("trains") or []
    if not isinstance(trains, list):
        raise DocumentError("trains: this is a list; start each train with '- name: '", ("trains",))
    for index, train in enumerate(trains):
        if not isinstance(train, dict):
            raise DocumentError("trains: give each train a name, a broker_host and carriages", ("trains", index))
        if not (carriages := train.get("carriages")):
            continue
        # `3` could be a name or a count, and `[1-3]` a name or a range.
        if not isinstance(carriages, list) or (len(carriages) == 1 and RANGE_PATTERN.fullmatch(str(carriages[0]))):
            message = "trains.carriages: list their names, as in [1, 2, 3] or [{name: 1-3}], and not a count or a range"
            raise DocumentError(message, ("trains", index, "carriages"))
        train["carriages"] = [item if isinstance(item, dict) else {"name": item} for item in carriages]
