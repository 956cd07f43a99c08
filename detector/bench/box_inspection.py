"""Determines the settings in force on a box, and finds whatever would keep its alarms from the operators."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from detector.bench import state_directory
from detector.bench.broker_probe import BrokerState, read_broker_state
from detector.bench.findings import Findings
from detector.daemon.remote_control import desired_state_store
from detector.daemon.remote_control.config_copy import open_config_copy
from detector.daemon.remote_control.effective_config import EffectiveConfig
from detector.daemon.running_service import is_service_running, validate_certificate_unused
from detector.error_boundary import ErrorBoundary
from detector.errors import InputError
from detector.protocol.field_types import format_timestamp
from detector.protocol.messages import StatusMessage
from detector.protocol.problems import BoxProblem
from detector.settings.loader import Settings, load_settings

COMPARED_KEYS = (
    "train",
    "carriage",
    "input",
    "microphones",
    "broker",
    "state_dir",
    "model",
    "detection",
    "remote_control",
)
HARMLESS_PROBLEMS = (BoxProblem.CERTIFICATE_EXPIRING, BoxProblem.DESIRED_REFUSED)


@dataclass(frozen=True)
class Box:
    settings: Settings  # its own, beneath the control room's
    box_id: str | None
    config: EffectiveConfig
    broker_state: BrokerState
    is_service_running: bool
    is_configured: bool  # whether a configuration file or a named input describes the box

    @property
    def status(self) -> StatusMessage | None:
        """The current status of this box's own service."""
        status = self.broker_state.status
        return status if status and self.box_id and status.box == self.box_id else None


def inspect_box(settings: Settings, config_path: Path | None, findings: Findings, *, is_playing: bool) -> Box:
    """Add the box's faults to `findings`. Raise InputError if bench could disturb a running service."""
    settings = _compare_with_file(settings, config_path, findings) if config_path else settings
    validate_certificate_unused(settings)
    is_configured = bool(config_path) or settings.inputs != Settings().inputs
    if not is_configured:
        findings.add_limitation("no --config was given")
    if not settings.broker:
        findings.add_limitation("no broker is configured")
    directory = settings.state_directory
    box_id = None
    if is_configured or settings.state_dir or state_directory.has_service_state(directory):
        box_id = _check_state_directory(directory, findings)
    is_running = is_service_running(directory)
    broker_state = BrokerState()
    if settings.broker and not (is_playing and is_running):
        broker_state = read_broker_state(settings, is_service_running=is_running)
    is_running = is_running or broker_state.status is not None
    if is_playing and is_running:
        raise InputError("the service is running, and would raise real alarms for the sounds of --play; stop it first")
    config = _resolve_config(settings, broker_state.desired, findings)
    box = Box(settings, box_id, config, broker_state, is_running, is_configured)
    if broker_state.fault:
        findings.add_fault(broker_state.fault)
    _check_service(box, findings)
    return box


def check_for_changes(box: Box, findings: Findings) -> None:
    """Add a fault if the control room has sent other settings since `box` was inspected."""
    settings = box.settings
    if settings.broker and settings.remote_control and read_broker_state(settings).desired != box.broker_state.desired:
        findings.add_fault("the control room changed the box's settings during the run; run bench again")


def _compare_with_file(settings: Settings, config_path: Path, findings: Findings) -> Settings:
    """Report the keys in which `settings` differ from the file. Restore its state_dir if the service uses that one."""
    with suppress(InputError):  # the file may be valid only together with the flags
        own = load_settings(config_path, {}, environment={})
        directories = (own.state_directory, settings.state_directory)
        if list(map(state_directory.has_service_state, directories)) == [True, False]:
            settings = replace(settings, state_dir=own.state_dir)
        if keys := [key for key in COMPARED_KEYS if getattr(own, key) != getattr(settings, key)]:
            findings.add_part(f"the file's {', '.join(keys)}", "flags or environment variables set other values")
    return settings


def _check_state_directory(directory: Path, findings: Findings) -> str | None:
    """Return the box's id, or None if it has none or it is unreadable. Raise InputError for the wrong user."""
    if not state_directory.is_writable(directory):
        if state_directory.has_other_owner(directory):
            remedy = "run bench as the service's user, and check state_dir and its owner"
            raise InputError(f"this user cannot read and write {directory}; {remedy}")
        findings.add_fault(f"{directory} is not a readable, writable directory; check state_dir")
    try:
        return state_directory.read_box_id(directory)
    except InputError as error:
        findings.add_fault(str(error))
        return None


def _resolve_config(settings: Settings, retained_document: bytes, findings: Findings) -> EffectiveConfig:
    """Apply the stored desired state and then `retained_document`, as the daemon does at its start."""
    errors = ErrorBoundary()
    with open_config_copy(settings, errors) as manager:
        if retained_document:
            manager.apply_desired_state(retained_document, lambda _: None, is_retained=True)
    config = manager.effective_config
    if errors.problem:
        path = settings.state_directory / desired_state_store.FILE_NAME
        findings.add_fault(f"cannot tell which settings are in force, since {path} is unreadable; check that file")
    if refusal := manager.problems.get(BoxProblem.DESIRED_REFUSED):
        findings.add_part("the control room's newest settings", f"the box refuses them: {refusal}")
    for detail in config.problems.values():
        findings.add_fault(detail)
    _check_quiet_period(manager.store.quiet_until_s, findings)
    return config


def _check_quiet_period(until_s: float | None, findings: Findings) -> None:
    if until_s is not None:
        until = f"{format_timestamp(until_s)[:16]}Z"
        findings.add_fault(f"the box is quiet until {until}, so it raises no alarm; end that on the Fleet page")


def _check_service(box: Box, findings: Findings) -> None:
    """Report the problems of a running service, and any difference between its settings and those that are tested."""
    if not (status := box.status):
        if other := box.broker_state.status:
            cause = f"box {other.box} reports as this carriage, and {box.settings.state_directory} is not its state"
            findings.add_fault(f"{cause}; check train, carriage and state_dir")
        elif box.is_service_running:
            cause = "cannot tell whether the box hears, since its service runs and no status arrives"
            findings.add_fault(f"{cause}; check the service's log and its broker, or stop it")
        findings.add_part("the running service", "it sent no status" if box.is_service_running else "none runs")
        return
    findings.add_part("the running service", f"its status was read, and is {status.state}", took_part=True)
    _check_quiet_period(status.quiet_until, findings)
    for problem in status.problems:
        if problem.code not in HARMLESS_PROBLEMS:
            findings.add_fault(f"the service reports {problem.code}: {problem.detail}")
    rules = {microphone.name: microphone.detection or status.detection for microphone in status.microphones}
    expected_rules = {name: vars(rule) for name, rule in box.config.rules.items()}
    if rules != expected_rules or (status.model and status.model.sha256) != box.config.identity.sha256:
        cause = "the service runs with other settings or another model than were tested"
        findings.add_fault(f"{cause}; give bench the service's --config, or restart the service")
