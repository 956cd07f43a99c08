"""Stores and publishes the settings that each box should have."""

import dataclasses
import math

import msgspec

from detector.dashboard.clock import Clock, clamp_unix_s
from detector.dashboard.fleet.carriage import Carriage
from detector.dashboard.fleet.overrides import Edits, Values, apply_edits, build_desired_state
from detector.dashboard.fleet.reconciler import DesiredSettings, Reconciler
from detector.dashboard.publish_queue import PublishQueue
from detector.dashboard.storage.database import Database, DocumentStore
from detector.protocol.desired_state import SHIPPED_MODEL_NAME, DesiredState
from detector.protocol.field_types import Time
from detector.protocol.messages import HEARTBEAT_INTERVAL_S

RESEND_AFTER_S = 1.5 * HEARTBEAT_INTERVAL_S  # an intermediate broker may have lost the retained document


class DesiredStateManager:
    """Callers hold the database's lock."""

    def __init__(self, database: Database, publish_queue: PublishQueue, clock: Clock) -> None:
        self._database = database
        self._publish_queue = publish_queue
        self._clock = clock
        self._documents = DocumentStore(database, "wanted", DesiredSettings)
        self._published_at: dict[str, float] = {}
        self._reported_names: set[str] = set()  # since start-up

    def copy_settings(self) -> dict[str, DesiredSettings]:
        return dict(self._documents.by_name)

    def get_requested_values(self, carriage: Carriage) -> Values:
        return self._create_reconciler(carriage).requested_values

    def validate_change(self, carriage: Carriage, edits: Edits) -> None:
        """Raise RequestError unless `edits` give a valid document for `carriage`."""
        build_desired_state(1, *apply_edits(self.get_requested_values(carriage), edits).items())

    def apply_change(self, carriage: Carriage, edits: Edits, change_id: int) -> None:
        reconciler = self._create_reconciler(carriage)
        # Values from a restored backup may have been withdrawn since, which only the box's next report can show.
        is_unconfirmed = carriage.name not in self._reported_names and not carriage.is_reachable
        reconciler.add_change(change_id, edits, is_deferred=is_unconfirmed and bool(reconciler.settings.values))
        self._save_results(carriage, reconciler)

    def handle_report(self, carriage: Carriage) -> None:
        self._reported_names.add(carriage.name)
        if self._documents.get(carriage.name) is None:
            return
        reconciler = self._create_reconciler(carriage)
        reconciler.process_report()
        self._save_results(carriage, reconciler)
        report, settings = carriage.report, reconciler.settings
        is_answered = settings.revision in (report.revision, report.refused_revision)
        is_overdue = self._clock.get_monotonic_s() - self._published_at.get(carriage.name, -math.inf) > RESEND_AFTER_S
        if is_overdue and not is_answered and report.has_remote_control and carriage.is_reachable:
            self._publish_settings(carriage, settings)

    def _create_reconciler(self, carriage: Carriage) -> Reconciler:
        return Reconciler(carriage, self._documents.get(carriage.name), self._clock.get_unix_s())

    def _save_results(self, carriage: Carriage, reconciler: Reconciler) -> None:
        if reconciler.settings != self._documents.get(carriage.name):
            self._documents.save(carriage.name, reconciler.settings)
        for change, state, reason in reconciler.outcomes:
            row = {"change": change.change_id, "train": carriage.train, "carriage": carriage.carriage}
            row |= {"replaced": msgspec.json.encode(change.replaced).decode(), "state": state, "reason": reason}
            self._database.put("change_targets", row, (change.change_id, carriage.name))
        if reconciler.has_new_document:
            self._publish_settings(carriage, reconciler.settings)

    def _publish_settings(self, carriage: Carriage, settings: DesiredSettings) -> None:
        document = _build_document(carriage, settings, self._clock.get_unix_s())
        self._publish_queue.add_desired_state(carriage.train, carriage.carriage, document)
        self._published_at[carriage.name] = self._clock.get_monotonic_s()


def _build_document(carriage: Carriage, settings: DesiredSettings, now_s: float) -> DesiredState:
    """Build the document for `settings`, with times by the box's clock, and without what an older box would refuse."""
    document = build_desired_state(settings.revision, *settings.values.items())
    if document.quiet_until:
        until_s, sent_s = (clamp_unix_s(unix_s - settings.clock_offset_s) for unix_s in (document.quiet_until, now_s))
        document = dataclasses.replace(document, quiet_until=Time(until_s), time=Time(sent_s))
    report = carriage.report
    if report.overrides is None:
        is_unlisted = document.model == SHIPPED_MODEL_NAME and document.model not in report.installed_models
        document = dataclasses.replace(document, model=None if is_unlisted else document.model, model_sha256=None)
    return document
