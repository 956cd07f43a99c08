"""The supervisors' operations on the fleet, for the Fleet page and the `fleet` command."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from detector.dashboard.clock import DAY_S, HOUR_S, Clock
from detector.dashboard.errors import ConflictError, NotFoundError, RequestError, StorageError
from detector.dashboard.fleet.audit_log import AuditLog
from detector.dashboard.fleet.carriage import Carriage, Health, PendingSelfTest, Report, format_name
from detector.dashboard.fleet.desired_state import DesiredStateManager
from detector.dashboard.fleet.gap_tracker import GapTracker
from detector.dashboard.fleet.health import MAX_CARRIAGE_COUNT, HealthMonitor
from detector.dashboard.fleet.overrides import (
    MODEL_KEY,
    QUIET_UNTIL_KEY,
    Edits,
    SettingValue,
    build_desired_state,
    expand_edits,
    pin_model,
)
from detector.dashboard.fleet.roster import normalize_name
from detector.dashboard.fleet.selection import format_targets, select_carriages
from detector.dashboard.publish_queue import PublishQueue
from detector.dashboard.storage.database import Database
from detector.protocol.messages import SelfTestRequest
from detector.settings.parser import normalize_key
from detector.settings.remote_control import MAX_QUIET_HOURS

RECENT_SWAP_S = 7 * DAY_S


@dataclass(frozen=True)
class FleetOperations:
    """Thread-safe. Each operation is validated before anything is stored, and returns its id in the audit log."""

    _database: Database
    _health: HealthMonitor
    _gaps: GapTracker
    _desired_states: DesiredStateManager
    _audit_log: AuditLog
    _publish_queue: PublishQueue
    _clock: Clock

    def change_settings(self, targets: Sequence[str], settings: Edits, microphone: str, author: str) -> int:
        """Apply `settings`: a model, and detection settings, which are for `microphone` alone if it is given."""
        edits = _parse_edits(settings, microphone)
        with self._run_transaction():
            carriages = self._select_carriages(targets)
            if model := edits.get(MODEL_KEY):
                edits[MODEL_KEY] = pin_model(model, (carriage.report for carriage in carriages))
            get_values = self._desired_states.get_requested_values
            per_carriage = [(carriage, expand_edits(edits, get_values(carriage))) for carriage in carriages]
            removed_keys = dict.fromkeys(key for _, expanded in per_carriage for key in expanded if key not in edits)
            summary = ", ".join(
                f"{key} {'as in its own file' if value is None else value}"
                for key, value in (edits | removed_keys).items()
            )
            return self._apply_edits(per_carriage, author, "change", f"{format_targets(targets)}: {summary}")

    def set_quiet_period(self, targets: Sequence[str], hours: float, author: str) -> int:
        """Suppress alarms for `hours`. 0 ends the quiet period."""
        if not 0 <= hours <= MAX_QUIET_HOURS:
            raise RequestError(f"{hours:g} hours is out of range; use 0 to {MAX_QUIET_HOURS}")
        until_s = self._clock.get_unix_s() + hours * HOUR_S if hours else None
        summary = f"quiet for {hours:g} h" if hours else "end of quiet"
        with self._run_transaction():
            edits = [(carriage, {QUIET_UNTIL_KEY: until_s}) for carriage in self._select_carriages(targets)]
            return self._apply_edits(edits, author, "quiet", f"{format_targets(targets)}: {summary}")

    def revert_change(self, change_id: int, author: str, *, is_forced: bool = False) -> int:
        """Restore the values that `change_id` replaced, and no others. Overwrite later changes only if `is_forced`."""
        with self._run_transaction():
            query = "SELECT train, carriage, replaced FROM change_targets WHERE change = ?"
            edits = [
                (carriage, msgspec.json.decode(replaced))
                for train, name, replaced in self._database.query_rows(tuple[str, str, str], query, (change_id,))
                if (carriage := self._health.carriages.get(format_name(train, name))) and carriage.is_in_service
            ]
            if not edits:
                cause = f"{change_id} is not a change of settings for carriages in service"
                raise NotFoundError(f"{cause}; see the list of changes")
            if not is_forced:
                self._validate_revert(change_id, edits)
            names = format_targets([carriage.name for carriage, _ in edits])
            return self._apply_edits(edits, author, "go_back", f"{names}: back to before change {change_id}")

    def request_self_test(self, targets: Sequence[str], author: str) -> int:
        with self._run_transaction():
            carriages = self._select_carriages(targets)
            if not any(carriage.is_reachable for carriage in carriages):
                raise ConflictError("none of these carriages is in contact; try again when one is")
            request = SelfTestRequest(id=uuid.uuid4().hex)
            for carriage in carriages:
                carriage.pending_self_test = PendingSelfTest(request.id, self._clock.get_unix_s())
                self._health.save_carriage(carriage)
                self._publish_queue.add_request(carriage.train, carriage.carriage, request)
            names = format_targets([carriage.name for carriage in carriages])
            return self._audit_log.add_entry(author, "self_test", f"{names}: self-test asked for")

    def retire_carriages(self, targets: Sequence[str], author: str) -> int:
        """Stop expecting and showing `targets`. Their history is retained, and their alarms are still shown."""
        with self._run_transaction():
            for carriage in self._select_carriages(targets):
                self._withdraw_box(carriage, "retired", f"retired, says {author}")
            return self._audit_log.add_entry(author, "retire", f"{format_targets(targets)}: retired")

    def replace_boxes(self, targets: Sequence[str], author: str) -> int:
        """Mark `targets` as missing until another box reports for each, unless one has recently taken over."""
        with self._run_transaction():
            carriages = self._select_carriages(targets)
            swapped_names = []
            for carriage in carriages:
                if carriage.box_changed_s and self._clock.get_unix_s() - carriage.box_changed_s < RECENT_SWAP_S:
                    swapped_names.append(carriage.name)
                    if not carriage.is_reachable:  # it may have failed too, so a second request withdraws it
                        carriage.box_changed_s = None
                        self._health.save_carriage(carriage)
                else:
                    self._withdraw_box(carriage, "missing", f"its box is being replaced, says {author}")
            summary = "its box is being replaced"
            if len(swapped_names) == len(carriages):
                summary = "its new box has reported already"
            elif swapped_names:
                summary += f"; in {format_targets(swapped_names)} the new box has reported already"
            return self._audit_log.add_entry(author, "replace", f"{format_targets(targets)}: {summary}")

    def restore_carriages(self, targets: Sequence[str], author: str) -> int:
        """Revert `retire_carriages` or `replace_boxes`. Other carriages in `targets` are skipped."""
        with self._run_transaction():
            selected = select_carriages(self._health.carriages.values(), targets, includes_retired=True)
            carriages = [carriage for carriage in selected if carriage.is_withdrawn]
            if not carriages:
                raise ConflictError("none of these carriages is retired or waits for a new box; see the inventory")
            for carriage in carriages:
                carriage.withdrawn_box = None
                self._health.set_health(carriage, "missing", f"put back in service by {author}")
            names = format_targets([carriage.name for carriage in carriages])
            return self._audit_log.add_entry(author, "restore", f"{names}: back in service")

    def set_roster(self, expected: Sequence[tuple[str, str]], author: str) -> int:
        """Replace the roster with `expected`, a list of trains and carriages."""
        with self._run_transaction():
            fleet = self._health.carriages
            by_normal_name = {normalize_name(name): name for name in fleet}
            roster = {}
            for parts in expected:
                name = format_name(*parts)
                roster[name if name in fleet else by_normal_name.setdefault(normalize_name(name), name)] = parts
            if (total := len(roster.keys() | fleet.keys())) > MAX_CARRIAGE_COUNT:
                raise RequestError(f"{total} carriages exceed {MAX_CARRIAGE_COUNT}; use several dashboards")
            for removed in [item for name, item in fleet.items() if item.is_on_roster and name not in roster]:
                removed.is_on_roster = False
                self._health.save_carriage(removed)
                if not removed.seen_s and removed.health == "missing":
                    self._health.remove_carriage(removed.name)
            for name, parts in roster.items():
                if name not in fleet:
                    carriage = self._health.get_or_create(*parts)
                    self._health.set_health(carriage, "missing", "on the roster, and never heard")
                fleet[name].is_on_roster = True
                self._health.save_carriage(fleet[name])
            missing_count = sum(fleet[name].health == "missing" for name in roster)
            description = f"roster of {len(roster)} carriages, {missing_count} of them missing"
            return self._audit_log.add_entry(author, "roster", description)

    def dismiss_losses(self, carriage_name: str, seen_count: int, author: str) -> None:
        """Clear a carriage's lost alerts, unless there are more than `seen_count`. It works on a full disk."""
        with self._database.lock:
            count = sum(loss.count for loss in self._gaps.list_losses() if loss.name == carriage_name)
            if count > seen_count:
                raise ConflictError("meanwhile more alerts were lost; look again")
            if count:
                self._gaps.dismiss_losses(carriage_name)
                description = f"{carriage_name}: has seen that {count} of its alerts were lost"
                self._audit_log.add_entry(author, "seen", description)
        self._database.try_flush()

    @contextmanager
    def _run_transaction(self) -> Iterator[None]:
        """Run an operation under the lock, and commit it. Reject it if the audit log cannot be written."""
        if not self._database.flush():
            cause = self._database.problem or "the disk is too slow"
            raise StorageError(f"the history cannot be written: {cause}; free the server's disk")
        with self._database.lock:
            yield
        if not self._database.flush():
            raise StorageError("the operation has taken effect, but is not stored yet; free the server's disk")

    def _select_carriages(self, targets: Sequence[str]) -> list[Carriage]:
        return select_carriages(self._health.carriages.values(), targets)

    def _apply_edits(self, edits: Sequence[tuple[Carriage, Edits]], author: str, action: str, description: str) -> int:
        for carriage, values in edits:
            self._desired_states.validate_change(carriage, values)
        change_id = self._audit_log.add_entry(author, action, description)
        for carriage, values in edits:
            self._desired_states.apply_change(carriage, values, change_id)
        return change_id

    def _validate_revert(self, change_id: int, edits: Sequence[tuple[Carriage, Edits]]) -> None:
        """Raise ConflictError if `edits`, which revert `change_id`, would overwrite the value of a later change."""
        query = """SELECT train || '/' || carriage, key, replaced, min(change) FROM change_targets, json_each(replaced)
                   WHERE change > ?1 AND state != 'refused'
                   AND key IN (SELECT key FROM change_targets, json_each(replaced) WHERE change = ?1) GROUP BY 1, 2"""
        rows = self._database.query_rows(tuple[str, str, str, int], query, (change_id,))
        next_changes = {(name, key): (later_id, replaced) for name, key, replaced, later_id in rows}
        for carriage, values in edits:
            for key in [key for key in values if (carriage.name, key) in next_changes]:
                later_id, replaced = next_changes[carriage.name, key]
                current = self._desired_states.get_requested_values(carriage).get(key)
                if current not in (values[key], msgspec.json.decode(replaced)[key]):
                    cause = (
                        f"{key} in {carriage.name} was changed again by change {later_id}, which would be overwritten"
                    )
                    raise ConflictError(f"{cause}; go back on that change first, or force this")

    def _withdraw_box(self, carriage: Carriage, health: Health, cause: str) -> None:
        carriage.withdrawn_box = carriage.report.box or carriage.withdrawn_box or ""
        carriage.report = Report()
        carriage.problems = {}
        carriage.has_listed_journal = False
        carriage.fault = carriage.pending_self_test = carriage.box_changed_s = None
        self._health.set_health(carriage, health, cause)
        self._audit_log.add_loss(carriage.name, self._gaps.mark_all_lost(carriage.name))


def _parse_edits(settings: Edits, microphone: str) -> dict[str, SettingValue | None]:
    """Normalize the keys of `settings`, validate the values, and convert all but the model to numbers."""
    edits: dict[str, SettingValue | None] = {}
    for raw_key, value in settings.items():
        key = normalize_key(raw_key).removeprefix("detection.")
        if key == QUIET_UNTIL_KEY or "/" in key:
            raise RequestError(f"{raw_key!r} is not a setting; name a detection setting, or {MODEL_KEY}")
        edits[f"{microphone}/{key}" if microphone and key != MODEL_KEY else key] = None if value == "" else value
    if not edits:
        raise RequestError("there is nothing to change; give a setting or a model")
    build_desired_state(1, *edits.items())
    for key, value in edits.items():
        try:
            edits[key] = value if key == MODEL_KEY or value is None else float(value)
        except ValueError:
            raise RequestError(f"{key}: {value!r} is not valid; write a number such as 0.5") from None
    return edits
