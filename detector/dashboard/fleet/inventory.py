"""The inventory, with one row for each carriage."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import asdict, replace

from detector.dashboard.clock import DAY_S
from detector.dashboard.csv_format import format_csv
from detector.dashboard.errors import RequestError
from detector.dashboard.fleet.carriage import MAX_CLOCK_SKEW_S, Carriage, Health
from detector.dashboard.fleet.desired_state import DesiredStateManager
from detector.dashboard.fleet.gap_tracker import GapTracker
from detector.dashboard.fleet.health import HealthMonitor
from detector.dashboard.fleet.inventory_query import SearchTerms, find_matching_indices
from detector.dashboard.fleet.reconciler import DesiredSettings
from detector.dashboard.fleet.selection import select_carriages
from detector.dashboard.storage.database import Database
from detector.dashboard.text_folding import fold_text
from detector.protocol.field_types import format_timestamp
from detector.protocol.messages import DetectionValues

RATE_WINDOW_S = 30 * DAY_S
CSV_COLUMNS = (
    *("train", "carriage", "health", "problems", "last_heard", "box", "software", "model", "model_name"),
    *("model_sha256", "settings", "remote_control", "change", "change_state", "change_reason", "quiet_until"),
    *("self_test", "self_test_time", "certificate_expires", "clock_synced", "on_roster", "alerts_missing"),
    *("false_alarms", "listening_hours", "false_alarms_per_hour"),
)
TIME_COLUMNS = ("last_heard", "quiet_until", "self_test_time", "certificate_expires")
SELF_TEST_WAITING = "waiting for an answer"


class FalseAlarmRate(Struct, frozen=True):
    false_alarms: int = 0
    listening_hours: float = 0.0
    false_alarms_per_hour: float | None = None


class InventoryRow(FalseAlarmRate, frozen=True, kw_only=True):
    """`fleet list --json` prints it, so its fields are released. Times are Unix seconds."""

    name: str
    train: str
    carriage: str
    health: Health
    problems: str
    last_heard: float | None
    box: str
    software: str
    model: str
    model_name: str
    model_sha256: str
    installed_models: tuple[str, ...]
    model_hashes: dict[str, str]
    detection: DetectionValues
    settings: str
    remote_control: bool
    change: int | None
    change_state: str
    change_reason: str
    quiet_until: float | None
    self_test: str
    self_test_time: float | None
    certificate_expires: float | None
    clock_synced: bool
    on_roster: bool
    alerts_missing: int
    remarks: str
    is_withdrawn: bool
    needs_attention: bool


@dataclass(frozen=True)
class FleetInventory:
    """Thread-safe. It copies the state under the lock, and reads only the copies after that."""

    _database: Database
    _health: HealthMonitor
    _gaps: GapTracker
    _desired_states: DesiredStateManager

    def find_rows(self, query: str, rates: Mapping[str, FalseAlarmRate]) -> list[InventoryRow]:
        """Return the rows that match every word of `query`, with their `rates`, in natural order."""
        with self._database.lock:
            carriages = self._health.copy_carriages()
            missing_counts = self._gaps.count_missing()
            settings = self._desired_states.copy_settings()
        has_roster = any(carriage.is_on_roster for carriage in carriages)
        rows = [
            _build_row(carriage, settings.get(carriage.name), missing_counts.get(carriage.name, 0), has_roster)
            for carriage in carriages
        ]
        matches = (rows[index] for index in find_matching_indices(list(map(_build_search_terms, rows)), query))
        rows = [replace(row, **asdict(rates.get(row.name, FalseAlarmRate()))) for row in matches]
        return sorted(rows, key=lambda row: (_split_natural_key(row.train), _split_natural_key(row.carriage)))

    def list_carriages(self) -> list[Carriage]:
        with self._database.lock:
            return self._health.copy_carriages()

    def get_carriage(self, target: str) -> Carriage:
        carriage, *others = select_carriages(self.list_carriages(), [target])
        if others:
            raise RequestError(f"{target!r} is more than one carriage; write it as {carriage.name}")
        return carriage


def format_inventory_csv(rows: Iterable[InventoryRow]) -> str:
    cells = (row | {key: row[key] and format_timestamp(row[key]) for key in TIME_COLUMNS} for row in map(asdict, rows))
    return format_csv(cells, CSV_COLUMNS, has_header=True)


def _build_row(
    carriage: Carriage, desired: DesiredSettings | None, missing_count: int, has_roster: bool
) -> InventoryRow:
    report = carriage.report
    shared = report.detection
    overrides = [f"{name}: {_format_settings(values, shared)}" for name, values in report.microphones.items() if values]
    warnings = _list_warnings(carriage, desired, missing_count, has_roster)
    notes = {
        "quiet": report.quiet_until_s,
        "clock not synchronised": carriage.is_reachable and not report.is_clock_synced,
    }
    self_test = _describe_self_test(carriage)
    has_open_change = desired is not None and desired.state in ("pending", "refused")
    has_fault = carriage.health != "online" or self_test not in ("", "passed", SELF_TEST_WAITING)
    return InventoryRow(
        name=carriage.name,
        train=carriage.train,
        carriage=carriage.carriage,
        health=carriage.health,
        problems="; ".join(carriage.problems.values()),
        last_heard=carriage.seen_s or None,
        box=report.box,
        software=report.versions.get("software", ""),
        model=report.versions.get("model", ""),
        model_name=report.model_name,
        model_sha256=report.model_sha256,
        installed_models=report.installed_models,
        model_hashes=report.model_hashes,
        detection=shared,
        settings="; ".join([_format_settings(shared, {}), *overrides]),
        remote_control=report.has_remote_control,
        change=desired.change if desired else None,
        change_state=desired.state if desired else "",
        change_reason=desired.reason or desired.dropped_reason if desired else "",
        quiet_until=report.quiet_until_s,
        self_test=self_test,
        self_test_time=_get_self_test_time_s(carriage),
        certificate_expires=report.certificate_expires_s,
        clock_synced=report.is_clock_synced,
        on_roster=carriage.is_on_roster,
        alerts_missing=missing_count,
        remarks=", ".join([*warnings, *(note for note, applies in notes.items() if applies)]),
        is_withdrawn=carriage.is_withdrawn,
        needs_attention=carriage.is_in_service and (has_fault or has_open_change or bool(warnings)),
    )


def _list_warnings(
    carriage: Carriage, desired: DesiredSettings | None, missing_count: int, has_roster: bool
) -> list[str]:
    warnings = {
        "not on the roster": has_roster and not carriage.is_on_roster and carriage.is_in_service,
        "alerts missing": missing_count > 0,
        "an earlier setting was refused": desired and desired.dropped_reason,
        "clock wrong": carriage.is_reachable and abs(carriage.clock_offset_s) > MAX_CLOCK_SKEW_S,
    }
    return [warning for warning, applies in warnings.items() if applies]


def _get_self_test_time_s(carriage: Carriage) -> float | None:
    self_test = carriage.pending_self_test or carriage.report.self_test
    return self_test.at_s if self_test else None


def _build_search_terms(row: InventoryRow) -> SearchTerms:
    def fold_texts(*texts: str) -> tuple[str, ...]:
        return tuple(map(fold_text, texts))

    versions = (row.software, row.model, row.model_name, row.model_name.removesuffix(".onnx"))
    texts = (row.name, *versions, row.health, row.problems, row.settings, row.change_state, row.self_test, row.remarks)
    text = "\n".join(fold_texts(*texts))
    names, ids = fold_texts(row.train, row.name), fold_texts(row.box, row.model_sha256)
    return SearchTerms(names, fold_texts(*versions), ids, text, row.needs_attention)


def _format_settings(values: DetectionValues, defaults: DetectionValues) -> str:
    return " ".join(f"{key}={value:g}" for key, value in values.items() if value not in (None, defaults.get(key)))


def _describe_self_test(carriage: Carriage) -> str:
    if request := carriage.pending_self_test:
        return "no answer" if request.is_overdue else SELF_TEST_WAITING
    test = carriage.report.self_test
    if test is None:
        return ""
    if not test.has_passed:
        return f"failed: {test.detail}"
    if carriage.health == "deaf":
        return "failed: the box is deaf"
    return "passed" if test.event_id in ("", carriage.delivered_test_id) else "its test alert has not arrived"


def _split_natural_key(name: str) -> list[str | int]:
    """Split `name` into text and numbers, so that 10 sorts after 9."""
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(re.split(r"(\d+)", name))]
