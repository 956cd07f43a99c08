"""Persists the last applied desired state and its quiet period across restarts."""

import logging
import math
import time
from pathlib import Path
from typing import Literal

import msgspec

from detector.atomic_file import create_private_directory, write_atomically
from detector.daemon.remote_control.quiet_period import (
    CHECKPOINT_INTERVAL_S,
    QuietCheckpoint,
    QuietPeriod,
    compute_quiet_duration_s,
)
from detector.errors import InputError
from detector.protocol.desired_state import DesiredState, parse_desired_state

log = logging.getLogger(__name__)

FILE_NAME = "desired.json"


class _StoredState(msgspec.Struct, frozen=True):
    """The field names are the keys of the stored file."""

    format: Literal[1]
    topic: str
    document: msgspec.Raw
    quiet: QuietCheckpoint | None


class DesiredStateStore:
    def __init__(self, state_directory: Path, topic_prefix: str) -> None:
        self._path = state_directory / FILE_NAME
        self._topic_prefix = topic_prefix
        self._saved_at = -math.inf
        self._quiet_period: QuietPeriod | None = None
        self.desired: DesiredState | None = None

    @property
    def quiet_until_s(self) -> float | None:
        """The Unix time at which the active quiet period ends. Thread-safe."""
        period = self._quiet_period
        return period.until_s if period and period.is_active else None

    def load(self) -> None:
        """Load the stored state, if there is one for this carriage. An unreadable file is logged, and raises."""
        try:
            stored = msgspec.json.decode(self._path.read_bytes(), type=_StoredState)
            desired = parse_desired_state(bytes(stored.document))
        except FileNotFoundError, NotADirectoryError:
            return
        except OSError, ValueError, InputError:
            log.warning("%s cannot be read; the box uses its own settings until the broker sends others", self._path)
            raise
        if stored.topic == desired.to_message(self._topic_prefix).topic:
            self._quiet_period = QuietPeriod.from_checkpoint(stored.quiet) if stored.quiet else None
            self.desired = desired
            self.checkpoint_quiet_period()

    def grant_quiet_period(
        self, desired: DesiredState, max_duration_s: float, *, is_retained: bool
    ) -> QuietPeriod | None:
        """Return the period that `desired` requests, shortened to `max_duration_s`. Raises InputError if that is 0."""
        if desired.quiet_until is None:
            return None
        if self.desired and abs(desired.quiet_until - (self.desired.quiet_until or 0)) < 1:
            return self._quiet_period  # a change to another setting does not restart the period
        if not max_duration_s:
            raise InputError("quiet_until: this box may not be quiet; raise remote_limits.quiet_hours in its own file")
        return QuietPeriod.start(compute_quiet_duration_s(desired, is_retained=is_retained), max_duration_s)

    def save(self, desired: DesiredState, quiet_period: QuietPeriod | None) -> None:
        """Store both arguments. Raises InputError, and changes nothing, if an active period cannot be written."""
        try:
            self._write_file(desired, quiet_period)
        except OSError as error:
            cause = f"{self._path}: {error.strerror}"
            if quiet_period and quiet_period.is_active:  # every restart would reset its allowance
                raise InputError(f"quiet_until cannot be stored in {cause}; give a writable state_dir") from None
            log.warning("%s; after a restart, the box needs the broker to get its settings again", cause)
        self.desired = desired
        self._quiet_period = quiet_period

    def limit_quiet_period(self, max_duration_s: float) -> None:
        self._quiet_period = self._quiet_period.limit_duration(max_duration_s) if self._quiet_period else None

    def checkpoint_quiet_period(self) -> None:
        """Store the remaining allowance. Call this several times per CHECKPOINT_INTERVAL_S.

        A failed write ends the quiet period, because a restart could otherwise extend it.
        """
        if not (self.desired and self._quiet_period):
            return
        period = self._quiet_period if self._quiet_period.is_active else None
        if period is None or time.monotonic() - self._saved_at >= CHECKPOINT_INTERVAL_S / 2:
            try:
                self._write_file(self.desired, period)
            except OSError as error:
                log.warning("%s: %s; the quiet period has ended", self._path, error.strerror)
                period = None
            self._quiet_period = period

    def _write_file(self, desired: DesiredState, quiet_period: QuietPeriod | None) -> None:
        message = desired.to_message(self._topic_prefix)
        checkpoint = quiet_period.to_checkpoint() if quiet_period else None
        stored = _StoredState(1, message.topic, msgspec.Raw(message.encode_payload()), checkpoint)
        create_private_directory(self._path.parent)
        write_atomically(self._path, msgspec.json.encode(stored))
        self._saved_at = time.monotonic()
