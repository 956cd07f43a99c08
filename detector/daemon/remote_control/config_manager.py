"""Maintains the effective configuration as desired-state documents arrive and the configuration file is reloaded."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from detector.daemon.remote_control.desired_state_store import DesiredStateStore
from detector.daemon.remote_control.effective_config import EffectiveConfig, resolve_config
from detector.error_boundary import ErrorBoundary
from detector.errors import InputError
from detector.protocol.desired_state import MAX_REASON_LENGTH, DesiredState, DesiredStateError, parse_desired_state
from detector.protocol.field_types import MAX_SAFE_INTEGER, Time
from detector.protocol.messages import Rejection
from detector.protocol.problems import BoxProblem
from detector.protocol.reports import StatusFields
from detector.settings.loader import Settings

log = logging.getLogger(__name__)

RELOADABLE_KEYS = ("detection", "model", "models_dir", "remote_control", "remote_limits", "self_test", "dashboard")
INTERNAL_ERROR_REASON = "the box failed to apply it; read the box's log"

type ConfigActivator = Callable[[EffectiveConfig], None]
"""Switches detection to a configuration, and returns once detection uses it."""


class ConfigManager:
    """Has one writer thread. Other threads only read its attributes, each of which is replaced atomically."""

    effective_config: EffectiveConfig

    def __init__(self, settings: Settings, errors: ErrorBoundary) -> None:
        self.settings = settings
        self.store = DesiredStateStore(settings.state_directory, settings.topic_prefix)
        self._errors = errors
        self._rejection: Rejection | None = None
        self._reload_problems: dict[str, str] = {}
        self._apply_settings(settings, None, lambda _: None)

    @property
    def problems(self) -> Mapping[str, str]:
        problems = self.effective_config.problems | self._reload_problems
        if rejection := self._rejection:
            problems[BoxProblem.DESIRED_REFUSED] = rejection.reason
        return problems

    def add_status_fields(self, fields: StatusFields) -> StatusFields:
        config = self.effective_config
        until_s = self.store.quiet_until_s  # read second, so that a new revision never comes with the old period
        return replace(
            fields,
            remote_control=self.settings.remote_control,
            revision=config.revision,
            refused=self._rejection,
            overrides=config.overrides,
            detection=dict(vars(config.rule)),
            microphone_detection={name: dict(vars(rule)) for name, rule in config.rules.items() if rule != config.rule},
            model=config.identity,
            model_version=config.model.description.version,
            quiet_until=None if until_s is None else Time(until_s),
        )

    def apply_desired_state(self, payload: bytes, activate: ConfigActivator, *, is_retained: bool = False) -> None:
        """Apply the document in `payload`, or report why it is rejected. No payload raises an exception."""
        if not (payload and self.settings.remote_control):  # deleting the retained document reverts nothing
            self._rejection = None
            return
        revision = None
        try:
            desired = parse_desired_state(payload)
            revision = desired.revision
            if not self._is_outdated(revision):
                self._apply_document(desired, activate, is_retained=is_retained)
            elif revision == self.effective_config.revision:
                self._rejection = None
        except DesiredStateError as error:
            if not (error.revision and self._is_outdated(error.revision)):
                self._reject_document(error.revision, str(error))
        except Exception as error:  # the document is retained, so a crash would recur after every restart
            self._reject_document(revision, self._describe_error("desired_state", error))

    def reload_settings(self, read_settings: Callable[[], Settings], activate: ConfigActivator) -> None:
        """Apply the RELOADABLE_KEYS of `read_settings()`, and report the other changed keys as needing a restart."""
        try:
            loaded = read_settings()
            settings = replace(self.settings, **{key: getattr(loaded, key) for key in RELOADABLE_KEYS})
            with self._roll_back_on_error(activate):
                self._apply_settings(settings, self.effective_config, activate)
        except Exception as error:
            reason = self._describe_error("reload", error)
            warning = ", and a restart may fail" if isinstance(error, InputError) else ""
            self._reload_problems = {BoxProblem.RELOAD_REFUSED: f"the old settings stay in force{warning}: {reason}"}
            return
        keys = (field.name for field in dataclasses.fields(Settings))
        pending = [key for key in keys if getattr(loaded, key) != getattr(settings, key)]
        detail = BoxProblem.RESTART_NEEDED.format_detail(f"a reload cannot change {', '.join(pending)}")
        self._reload_problems = {BoxProblem.RESTART_NEEDED: detail} if pending else {}
        log.info("reloaded the settings")

    def _is_outdated(self, revision: int) -> bool:
        """The stored revision is not outdated while it is inactive, as when its model was missing at start-up.

        No revision is higher than MAX_SAFE_INTEGER, so any may follow it.
        """
        stored = self.store.desired
        if stored and stored.revision == MAX_SAFE_INTEGER:
            return False
        return revision == self.effective_config.revision or (stored is not None and revision < stored.revision)

    def _apply_document(self, desired: DesiredState, activate: ConfigActivator, *, is_retained: bool) -> None:
        """Validate, activate and only then store `desired`. A failure restores the previous configuration."""
        config = resolve_config(self.settings, desired, self.effective_config)
        max_quiet_s = self.settings.remote_limits.max_quiet_s
        quiet_period = self.store.grant_quiet_period(desired, max_quiet_s, is_retained=is_retained)
        with self._roll_back_on_error(activate):
            activate(config)
            self.store.save(desired, quiet_period)
        self._rejection = None
        self.effective_config = config
        log.info("applied revision %d of the control room's settings", desired.revision)

    @contextmanager
    def _roll_back_on_error(self, activate: ConfigActivator) -> Iterator[None]:
        """Reactivate `effective_config` if the block raises, since a failed activation may be partly applied."""
        try:
            yield
        except Exception:
            activate(self.effective_config)
            raise

    def _apply_settings(self, settings: Settings, current: EffectiveConfig | None, activate: ConfigActivator) -> None:
        """Activate `settings` beneath the stored document, or alone if that document is invalid under them."""
        if settings.remote_control and not self.store.desired:
            with self._errors.guard("stored_desired_state"):
                self.store.load()
        desired = self.store.desired if settings.remote_control else None
        if current and desired:  # reject an invalid file now, not when the document is withdrawn
            resolve_config(settings, None, current)
        try:
            config = resolve_config(settings, desired, current)
        except Exception as error:
            if desired is None:
                raise
            config = resolve_config(settings, None, current)
            self._reject_document(desired.revision, self._describe_error("stored_desired_state", error))
        activate(config)
        if config.revision or not desired:
            self._rejection = None
        self.store.limit_quiet_period(settings.remote_limits.max_quiet_s if config.revision else 0)
        self.settings = settings
        self.effective_config = config

    def _describe_error(self, entry_point: str, error: Exception) -> str:
        """Return the reason to report for `error`, and record it at `entry_point` unless bad input caused it."""
        if isinstance(error, InputError):
            return str(error)
        self._errors.record_error(entry_point, error)
        return INTERNAL_ERROR_REASON

    def _reject_document(self, revision: int | None, reason: str) -> None:
        reason = reason[:MAX_REASON_LENGTH].encode(errors="replace").decode()
        self._rejection = Rejection(revision=revision, reason=reason)
