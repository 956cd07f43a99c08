"""Decides, from a box's reports, which changes it has applied and which document it must get next.

A box takes a document whole or not at all. So the changes that it has not answered are queued, and are normally sent
together. After a refusal they are sent singly, until the refused one is known. That one is withdrawn, so it can neither
block the others nor apply itself later.
"""

import copy
import math
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from detector.dashboard.fleet.carriage import MAX_CLOCK_SKEW_S, Carriage
from detector.dashboard.fleet.overrides import (
    MODEL_KEY,
    QUIET_UNTIL_KEY,
    Edits,
    SettingValue,
    Values,
    apply_edits,
    find_mismatch,
    get_reported_model,
    get_reported_overrides,
    is_valid_value,
)
from detector.protocol.field_types import MAX_SAFE_INTEGER

MAX_QUEUED_CHANGES = 32
QUIET_TOLERANCE_S = 60.0
CARRIED_OVER = 0  # the change id of an earlier setting that the box no longer has, as after a replacement
NO_REMOTE_CONTROL_REASON = "this box takes no changes; set remote_control in its file, or upgrade it"
FOREIGN_SETTINGS_REASON = "the box has since taken settings from somewhere else"
EXHAUSTED_REVISION_REASON = "the box is at the highest revision, and takes no other; upgrade it"

ChangeState = Literal["pending", "applied", "refused", "superseded"]


class Change(Struct, frozen=True):
    change_id: int  # in the fleet log
    edits: dict[str, SettingValue | None]
    replaced: dict[str, SettingValue | None]  # the edits that revert it


class DesiredSettings(Struct, omit_defaults=True):
    """One carriage's overrides, stored as JSON. `change`, `replaced`, `state` and `reason` are the last change's."""

    change: int
    revision: int  # of the published document
    values: Values  # of the published document: `accepted`, with the first `sent_count` of `queue`
    replaced: dict[str, SettingValue | None]
    accepted: Values = field(default_factory=dict)
    state: ChangeState = "pending"
    reason: str = ""
    accepted_revision: int = 0
    queue: tuple[Change, ...] = ()  # oldest first
    sent_count: int = 0
    clock_offset_s: float = 0.0  # of the box, as assumed in the published document
    dropped_reason: str = ""  # why a carried-over setting was withdrawn


class Reconciler:
    """Updates `settings`, a copy of the stored ones. The caller stores them and `outcomes`, and publishes them."""

    def __init__(self, carriage: Carriage, stored: DesiredSettings | None, now_s: float) -> None:
        self._carriage = carriage
        self._report = report = carriage.report
        self._now_s = now_s
        if stored is None:
            values = get_reported_overrides(report, {})
            stored = DesiredSettings(0, report.revision, values, {}, values, accepted_revision=report.revision)
        self.settings = settings = copy.copy(stored)
        self.outcomes: list[tuple[Change, ChangeState, str]] = []
        self.has_new_document = False
        if not settings.queue and settings.values != settings.accepted:
            self._upgrade_settings()

    @property
    def requested_values(self) -> Values:
        return apply_edits(self.settings.accepted, *(change.edits for change in self.settings.queue))

    def add_change(self, change_id: int, edits: Edits, *, is_deferred: bool) -> None:
        """Queue `edits`, and send the whole queue unless it `is_deferred` until the box's next report."""
        settings, report = self.settings, self._report
        values = self.requested_values
        change = Change(change_id, dict(edits), {key: values.get(key) for key in edits})
        settings.change, settings.replaced, settings.dropped_reason = change_id, change.replaced, ""
        if self._carriage.is_reachable and not report.has_remote_control:
            self._record_outcome(change, "refused", NO_REMOTE_CONTROL_REASON)
            return
        for earlier in settings.queue:
            if earlier.edits.keys() <= edits.keys():
                self._record_outcome(earlier, "superseded")
        if QUIET_UNTIL_KEY in edits:  # the end of quiet must not wait behind a refused change
            self._remove_quiet(keeps_accepted=edits[QUIET_UNTIL_KEY] is not None)
        if len(settings.queue) >= MAX_QUEUED_CHANGES:
            first, second, *others = settings.queue
            self._record_outcome(first, "superseded")
            settings.queue = (replace(second, edits=first.edits | second.edits), *others)
            settings.sent_count = max(settings.sent_count - 1, 0)
        settings.queue += (change,)
        is_exhausted = report.revision == MAX_SAFE_INTEGER and report.overrides is None
        self._record_outcome(change, "pending", EXHAUSTED_REVISION_REASON if is_exhausted else "")
        self._remove_expired_quiet()
        if not is_deferred:
            self._send_changes()

    def process_report(self) -> None:
        settings, report = self.settings, self._report
        if not report.has_remote_control:
            self._handle_local_only_box()
        elif settings.revision < report.revision != settings.accepted_revision:
            self._adopt_reported_settings()
        elif report.refused_revision == settings.revision:
            self._handle_refusal()
        elif report.revision == settings.revision:
            self._handle_confirmation()
        elif self._has_lost_settings and settings.state == "applied":
            self._record_last_outcome("pending")
        if self._remove_expired_quiet() or (settings.queue and not settings.sent_count):
            self._send_changes()

    @property
    def _has_lost_settings(self) -> bool:
        return self._report.revision < max(self.settings.accepted_revision, 1)

    def _upgrade_settings(self) -> None:
        """Convert settings of an older release, which has no queue and leaves refused values published."""
        settings = self.settings
        if settings.state == "refused" and self._report.revision <= settings.revision:
            self._send_changes()
            return
        edits = dict.fromkeys(settings.accepted.keys() - settings.values.keys()) | settings.values
        changed = {key: value for key, value in edits.items() if settings.accepted.get(key) != value}
        settings.queue = (Change(settings.change, changed, settings.replaced),)
        settings.sent_count = 1

    def _send_changes(self, count: int | None = None) -> None:
        """Create a document with the first `count` queued changes, or with all."""
        settings = self.settings
        changes = settings.queue[:count]
        settings.values = apply_edits(settings.accepted, *(change.edits for change in changes))
        settings.sent_count = len(changes)
        settings.clock_offset_s = self._carriage.clock_offset_s
        # A revision based on the time is new to the box, even after the dashboard's database was recreated.
        revisions = (settings.revision, self._report.revision, int(self._now_s))
        settings.revision = max(revision for revision in revisions if revision < MAX_SAFE_INTEGER) + 1
        self.has_new_document = True

    def _pop_sent_changes(self) -> tuple[Change, ...]:
        settings = self.settings
        changes, settings.queue = settings.queue[: settings.sent_count], settings.queue[settings.sent_count :]
        settings.sent_count = 0
        return changes

    def _record_outcome(self, change: Change, state: ChangeState, reason: str = "") -> None:
        settings = self.settings
        if change.change_id == CARRIED_OVER:
            if state == "refused":
                settings.dropped_reason = reason
                if change.edits.keys() & settings.replaced.keys() and settings.state == "pending":
                    self._record_last_outcome(state, reason)
            return
        self.outcomes.append((change, state, reason))
        if change.change_id == settings.change:
            settings.state, settings.reason = state, reason

    def _record_last_outcome(self, state: ChangeState, reason: str = "") -> None:
        self._record_outcome(Change(self.settings.change, {}, self.settings.replaced), state, reason)

    def _handle_local_only_box(self) -> None:
        settings = self.settings
        if settings.state == "applied":
            self._record_last_outcome("pending", NO_REMOTE_CONTROL_REASON)
        if changes := settings.queue:
            for change in changes:
                self._record_outcome(change, "refused", NO_REMOTE_CONTROL_REASON)
            settings.queue = ()
            self._send_changes()

    def _adopt_reported_settings(self) -> None:
        """Base later changes on what the box uses. The stored settings are outdated, as after a restore from backup."""
        settings = self.settings
        for change in self._pop_sent_changes():
            self._record_outcome(change, "superseded", FOREIGN_SETTINGS_REASON)
        if not settings.queue and settings.state != "refused":
            self._record_last_outcome("superseded", FOREIGN_SETTINGS_REASON)
        settings.values = settings.accepted = get_reported_overrides(self._report, settings.values)
        settings.revision = settings.accepted_revision = self._report.revision

    def _handle_refusal(self) -> None:
        settings, reason = self.settings, self._report.refusal
        sent_keys = {key for change in settings.queue[: settings.sent_count] for key in change.edits}
        is_accepted_model_refused = reason.startswith(f"{MODEL_KEY}:") and MODEL_KEY not in sent_keys
        is_accepted_suspect = self._has_lost_settings or not settings.sent_count or is_accepted_model_refused
        if settings.accepted and is_accepted_suspect:
            keys = sorted(settings.accepted, key=lambda key: key != MODEL_KEY)  # the other settings may depend on it
            settings.queue = (
                *(Change(CARRIED_OVER, {key: settings.accepted[key]}, {}) for key in keys),
                *settings.queue,
            )
            settings.accepted = {}
            self._send_changes(1)
        elif settings.sent_count > 1:
            self._send_changes(1)
        elif settings.sent_count:
            self._record_outcome(self._pop_sent_changes()[0], "refused", reason)
            self._send_changes()

    def _handle_confirmation(self) -> None:
        settings, report = self.settings, self._report
        has_clock_stepped = abs(self._carriage.clock_offset_s - settings.clock_offset_s) > MAX_CLOCK_SKEW_S
        if has_clock_stepped and self._is_quiet_shortened(settings.values):
            self._send_changes()
        elif not settings.sent_count and find_mismatch(settings.values, report):
            self._adopt_reported_settings()
        else:
            self._verify_sent_changes()
            settings.accepted_revision = report.revision
            if settings.accepted != settings.values:
                self._send_changes()
            elif MODEL_KEY in settings.values and is_valid_value(MODEL_KEY, model := get_reported_model(report)):
                settings.values = settings.accepted = settings.values | {MODEL_KEY: model}  # pins the hash
            if not settings.queue and settings.state == "pending":
                self._record_last_outcome("applied")

    def _verify_sent_changes(self) -> None:
        """Accept each sent change whose values the box reports, apart from those that a later change has replaced."""
        settings = self.settings
        changes = self._pop_sent_changes()
        for index, change in enumerate(changes, 1):
            later_keys = {key for later in changes[index:] for key in later.edits}
            edits = {key: value for key, value in change.edits.items() if key not in later_keys}
            if not edits:
                self._record_outcome(change, "superseded")
            elif mismatch := find_mismatch(edits, self._report):
                self._record_outcome(change, "refused", mismatch)
            elif self._is_quiet_shortened(edits):
                settings.accepted = apply_edits(settings.accepted, {QUIET_UNTIL_KEY: self._report.quiet_until_s})
                self._record_outcome(change, "refused", "the box grants less quiet; see its remote_limits.quiet_hours")
            else:
                settings.accepted = apply_edits(settings.accepted, edits)
                self._record_outcome(change, "applied")

    def _is_quiet_shortened(self, edits: Edits) -> bool:
        until_s = float(edits.get(QUIET_UNTIL_KEY) or 0)
        if self._report.quiet_until_s is None:
            return until_s > self._now_s + 1
        return until_s > self._report.quiet_until_s + QUIET_TOLERANCE_S

    def _remove_expired_quiet(self) -> bool:
        """Return whether it was present. The box then needs a new document, in case its own period runs longer."""
        is_expired = float(self.requested_values.get(QUIET_UNTIL_KEY, math.inf)) <= self._now_s
        if is_expired:
            self._remove_quiet(keeps_accepted=False)
        return is_expired

    def _remove_quiet(self, *, keeps_accepted: bool) -> None:
        """Remove every request for quiet from the queue. A change without edits ends as superseded."""
        settings = self.settings
        settings.queue = tuple(
            replace(change, edits={key: value for key, value in change.edits.items() if key != QUIET_UNTIL_KEY})
            for change in settings.queue
        )
        if not keeps_accepted:
            settings.accepted = apply_edits(settings.accepted, {QUIET_UNTIL_KEY: None})
