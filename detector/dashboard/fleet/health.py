"""Derives each carriage's health from its heartbeats."""

import copy
import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from detector.dashboard.clock import MINUTE_S, Clock
from detector.dashboard.fleet.carriage import (
    DOCUMENT_KIND,
    MAX_CLOCK_SKEW_S,
    REACHABLE_STATES,
    Carriage,
    Fault,
    Health,
    Report,
    format_name,
)
from detector.dashboard.fleet.health_recorder import HealthRecorder
from detector.dashboard.fleet.level_correlation import LevelCorrelationMonitor
from detector.dashboard.storage.database import Database, DocumentStore
from detector.protocol.codec import InvalidMessageError
from detector.protocol.messages import HEARTBEAT_INTERVAL_S, EnvironmentMessage, StatusMessage
from detector.protocol.problems import BoxProblem
from detector.settings.microphones import MAX_MICROPHONE_COUNT

HEARTBEAT_TIMEOUT_S = 2.5 * HEARTBEAT_INTERVAL_S
MIN_CLOCK_OFFSET_S = 5.0  # less may be the time in transit
SELF_TEST_TIMEOUT_S = 30.0
MAX_CARRIAGE_COUNT = 20_000
MAX_PROBLEM_COUNT = 8
MAX_PROBLEM_LENGTH = 300
MAX_TRACKED_BOOTS = 4
DUPLICATE_REPORT_DURATION_S = 15 * MINUTE_S
LEVEL_ANOMALY_CODE = "level_astray"
RESTART_CAUSE = "the box has restarted"


@dataclass
class _Contact:
    """A carriage's state that is not stored. The times are monotonic."""

    heartbeat_at: float = -math.inf
    clock_offset_s: float | None = None  # monotonic time minus the box's time, in its latest boot
    seq_by_boot: dict[str, int] = field(default_factory=dict)
    interleaved_at: float = -math.inf  # when heartbeats of two boots last alternated


class HealthMonitor:
    """Callers hold the database's lock."""

    def __init__(self, database: Database, recorder: HealthRecorder, clock: Clock) -> None:
        self._recorder = recorder
        self._clock = clock
        self._documents = DocumentStore(database, DOCUMENT_KIND, Carriage)
        self._level_monitor = LevelCorrelationMonitor()
        self._contacts: dict[str, _Contact] = {}
        self._changed_names: set[str] = set()
        self.carriages = self._documents.by_name
        self.is_clock_wrong = False  # as of the last `check_clock`
        for name, carriage in self.carriages.items():
            if carriage.is_reachable:  # heartbeats are not stored, but a timeout would have been
                carriage.seen_s = max(carriage.seen_s, recorder.last_running_s)
            self._contacts[name] = _Contact(heartbeat_at=clock.to_monotonic_s(carriage.seen_s))

    def get_or_create(self, train: str, carriage: str) -> Carriage:
        name = format_name(train, carriage)
        if name not in self.carriages:
            if len(self.carriages) >= MAX_CARRIAGE_COUNT:
                raise InvalidMessageError("too_many_carriages")
            self._contacts[name] = _Contact()
            self.save_carriage(Carriage(train, carriage, since_s=self._clock.get_unix_s()))
        return self.carriages[name]

    def list_in_service(self) -> list[Carriage]:
        return [carriage for carriage in self.carriages.values() if carriage.is_in_service]

    def copy_carriages(self) -> list[Carriage]:
        """Return copies that can be read without the lock: their fields are replaced, and never mutated."""
        return [copy.copy(carriage) for carriage in self.carriages.values()]

    def pop_changed_names(self) -> set[str]:
        """Return the names of the carriages that have changed since the last call."""
        names, self._changed_names = self._changed_names, set()
        return names

    def save_carriage(self, carriage: Carriage) -> None:
        self._documents.save(carriage.name, carriage)
        self._changed_names.add(carriage.name)

    def remove_carriage(self, name: str) -> None:
        self._documents.remove(name)
        self._contacts.pop(name, None)
        self._changed_names.add(name)

    def set_health(self, carriage: Carriage, health: Health, cause: str = "", *, is_restart: bool = False) -> None:
        since_s = (carriage.seen_s if health == "silent" else 0) or self._clock.get_unix_s()
        if health != carriage.health:
            carriage.health = health
            carriage.since_s = carriage.fault.since_s if carriage.fault and carriage.fault.health == health else since_s
        if not carriage.is_reachable:
            carriage.level_dbfs = None
        self._recorder.record_change(carriage.train, carriage.carriage, since_s, health, cause, is_restart=is_restart)
        self.save_carriage(carriage)

    def handle_phase(self, message: EnvironmentMessage) -> None:
        carriage = self.get_or_create(message.train, message.carriage)
        boot, seq = carriage.latest.get("environment", (message.boot, -1))
        if (boot == message.boot and message.seq < seq) or not carriage.is_in_service:
            return
        carriage.latest = carriage.latest | {"environment": (message.boot, message.seq)}
        if carriage.phase != message.state:
            carriage.phase = message.state
            self._changed_names.add(carriage.name)
            self._recorder.record_sample(carriage)

    def handle_status(self, status: StatusMessage, *, is_retained: bool) -> Carriage | None:
        """Return the updated carriage, or None if `status` is outdated or comes from a withdrawn box."""
        carriage = self.get_or_create(status.train, status.carriage)
        contact = self._contacts[carriage.name]
        if _is_withdrawn(carriage, status, is_retained) or self._is_outdated(carriage, status, is_retained):
            return None
        if status.state == "lost":  # a will's other fields, and its time, date from when the box connected
            if carriage.health != "lost":
                carriage.problems = _extract_problems(status)
                self.set_health(carriage, "lost", "; ".join(carriage.problems.values()))
            return carriage

        is_restart = carriage.boot not in (None, status.boot) and status.boot not in contact.seq_by_boot
        carriage.latest = carriage.latest | {"status": (status.boot, status.seq)}
        if status.box and (carriage.withdrawn_box or carriage.report.box) not in ("", status.box):
            carriage.box_changed_s = self._clock.get_unix_s()
            carriage.fault = carriage.pending_self_test = None
        carriage.withdrawn_box = None
        self._update_contact(carriage, status, is_retained)
        levels = {item.name: item.level_dbfs for item in status.microphones if item.level_dbfs is not None}
        carriage.level_dbfs = max(levels.values(), default=None)
        if not is_retained:
            self._level_monitor.record_levels(carriage.train, carriage.carriage, levels, self._clock.get_monotonic_s())
        self._update_health(carriage, status, is_restart)
        self._recorder.record_sample(carriage)
        return carriage

    def check_timeouts(self) -> None:
        """Expire heartbeats, requests for a self-test, and reported quiet periods."""
        now, now_s = self._clock.get_monotonic_s(), self._clock.get_unix_s()
        for name, carriage in self.carriages.items():
            if carriage.is_reachable and now - self._contacts[name].heartbeat_at > HEARTBEAT_TIMEOUT_S:
                self.set_health(carriage, "silent")
            if (
                (request := carriage.pending_self_test)
                and not request.is_overdue
                and now_s > request.at_s + SELF_TEST_TIMEOUT_S
            ):
                carriage.pending_self_test = replace(request, is_overdue=True)
                self.save_carriage(carriage)
            if (carriage.report.quiet_until_s or math.inf) <= now_s:
                carriage.report = replace(carriage.report, quiet_until_s=None)
                self.save_carriage(carriage)

    def check_clock(self) -> None:
        """Set `is_clock_wrong` if most boxes with a synchronised clock disagree with the dashboard's."""
        epoch_offset_s = self._clock.get_unix_s() - self._clock.get_monotonic_s()
        offsets_s = (
            self._contacts[name].clock_offset_s
            for name, carriage in self.carriages.items()
            if carriage.is_reachable and carriage.report.is_clock_synced
        )
        votes = [abs(offset_s + epoch_offset_s) > MAX_CLOCK_SKEW_S for offset_s in offsets_s if offset_s is not None]
        self.is_clock_wrong = sum(votes) > len(votes) / 2

    def has_duplicate_box(self, name: str) -> bool:
        return name in self.carriages and BoxProblem.DUPLICATE_BOX in self.carriages[name].problems

    def get_clock_offset_s(self, name: str, boot: str) -> float | None:
        """Return the dashboard's time minus that of carriage `name`, if it is known for `boot`."""
        carriage = self.carriages.get(name)
        if carriage is None or carriage.boot != boot:
            return None
        offset_s = self._contacts[name].clock_offset_s
        return None if offset_s is None else offset_s + self._clock.get_unix_s() - self._clock.get_monotonic_s()

    def _is_outdated(self, carriage: Carriage, status: StatusMessage, is_retained: bool) -> bool:
        boot, seq = carriage.latest.get("status", (status.boot, -1))
        if status.state == "lost":  # outdated if it is the will of a daemon that has since restarted
            is_alive = self._clock.get_monotonic_s() - self._contacts[carriage.name].heartbeat_at < HEARTBEAT_INTERVAL_S
            return boot != status.boot and not is_retained and is_alive
        # The broker redelivers a retained status at each connection, so a repeated one is no heartbeat.
        return boot == status.boot and (status.seq < seq or (is_retained and status.seq == seq))

    def _update_contact(self, carriage: Carriage, status: StatusMessage, is_retained: bool) -> None:
        contact = self._contacts[carriage.name]
        now = self._clock.get_monotonic_s()
        if is_retained:  # it may be days old
            contact.heartbeat_at = max(contact.heartbeat_at, self._clock.to_monotonic_s(status.time))
            contact.clock_offset_s = None
            carriage.seen_s = max(self._clock.get_unix_s() - (now - contact.heartbeat_at), 0)
            return
        self._recorder.add_listening_time(carriage, min(now - contact.heartbeat_at, HEARTBEAT_TIMEOUT_S))
        contact.heartbeat_at = now
        contact.clock_offset_s = now - status.time
        carriage.seen_s = self._clock.get_unix_s()
        offset_s = carriage.seen_s - status.time
        if abs(offset_s - carriage.clock_offset_s) > MIN_CLOCK_OFFSET_S:
            carriage.clock_offset_s = offset_s if abs(offset_s) > MIN_CLOCK_OFFSET_S else 0.0

        # A boot that continues after a heartbeat from another boot belongs to a second box.
        last_boot = next(reversed(contact.seq_by_boot), None)
        if status.seq > contact.seq_by_boot.pop(status.boot, math.inf) and status.boot != last_boot:
            contact.interleaved_at = now
        contact.seq_by_boot[status.boot] = status.seq
        if len(contact.seq_by_boot) > MAX_TRACKED_BOOTS:
            del contact.seq_by_boot[next(iter(contact.seq_by_boot))]

    def _update_health(self, carriage: Carriage, status: StatusMessage, is_restart: bool) -> None:
        problems = _extract_problems(status) | self._detect_problems(carriage)
        health: Health = status.state
        if status.state != "stopped":
            if self._clock.get_monotonic_s() - self._contacts[carriage.name].heartbeat_at > HEARTBEAT_TIMEOUT_S:
                health = "silent"
            elif status.is_deaf:
                health = "deaf"
            elif problems:
                health = "degraded"
        is_transition = is_restart or health != carriage.health or problems.keys() != carriage.problems.keys()
        if health in REACHABLE_STATES:
            fault = _update_fault(carriage, health, _list_causes(status, problems), self._clock.get_unix_s())
            is_transition |= fault != carriage.fault
            carriage.fault = fault
        report = Report.from_status(status, carriage.clock_offset_s)
        if _is_self_test_answered(carriage, report):
            carriage.pending_self_test = None
        is_modified = problems != carriage.problems or report != carriage.report
        carriage.problems = problems
        carriage.report = report
        if is_transition:
            causes = [RESTART_CAUSE] * is_restart + list(problems.values())
            self.set_health(carriage, health, "; ".join(causes), is_restart=is_restart)
        elif is_modified:
            self.save_carriage(carriage)

    def _detect_problems(self, carriage: Carriage) -> dict[str, str]:
        """Return, by code, the problems of `carriage` that only the dashboard can detect."""
        problems = {}
        duplicate = BoxProblem.DUPLICATE_BOX
        elapsed_s = self._clock.get_monotonic_s() - self._contacts[carriage.name].interleaved_at
        if elapsed_s < HEARTBEAT_TIMEOUT_S:
            problems[str(duplicate)] = duplicate.format_detail("two boxes report for this carriage")
        elif elapsed_s < DUPLICATE_REPORT_DURATION_S:
            problems[str(duplicate)] = (
                "two boxes reported for this carriage, and one has timed out; check that it still runs"
            )
        if anomalies := self._level_monitor.list_anomalies(carriage.train, carriage.carriage):
            problems[LEVEL_ANOMALY_CODE] = f"{'; '.join(anomalies)}; check whether it is covered or broken"
        return problems


def _extract_problems(status: StatusMessage) -> dict[str, str]:
    problems = status.problems[:MAX_PROBLEM_COUNT]
    return {problem.code: problem.detail[:MAX_PROBLEM_LENGTH] or problem.code for problem in problems}


def _list_causes(status: StatusMessage, problems: dict[str, str]) -> tuple[str, ...]:
    microphones = status.microphones[:MAX_MICROPHONE_COUNT]
    return tuple(sorted([*problems, *(f"{item.name}/{item.problem}" for item in microphones if item.problem)]))


def _update_fault(carriage: Carriage, health: Health, causes: tuple[str, ...], now_s: float) -> Fault | None:
    """Return the fault of `carriage` in `health`. Its start survives an outage if one of its `causes` does."""
    if health == "online":
        return None
    if health == carriage.health:
        return Fault(health, carriage.since_s, causes)
    previous = carriage.fault
    if previous and previous.health == health and (health == "deaf" or set(causes) & set(previous.causes)):
        return Fault(health, previous.since_s, causes)
    return Fault(health, now_s, causes)


def _is_self_test_answered(carriage: Carriage, report: Report) -> bool:
    """A later test, such as a scheduled one, counts as an answer too."""
    request, result = carriage.pending_self_test, report.self_test
    if not (request and result):
        return False
    return result.request_id == request.request_id or result.at_s > request.at_s + MIN_CLOCK_OFFSET_S


def _is_withdrawn(carriage: Carriage, status: StatusMessage, is_retained: bool) -> bool:
    """Return whether `status` is from the withdrawn box. Without a box id, a live heartbeat of a new boot is not."""
    if carriage.withdrawn_box is None:
        return False
    if status.box:
        return status.box == carriage.withdrawn_box
    return carriage.boot == status.boot or is_retained or status.state in ("lost", "stopped")
