"""A period in which a box's events raise no alarm. A wrong wall clock never lengthens it."""

import math
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

import msgspec

from detector.daemon.monitoring import linux
from detector.protocol.desired_state import DesiredState
from detector.settings.remote_control import MAX_QUIET_HOURS, SECONDS_PER_HOUR

CHECKPOINT_INTERVAL_S = 300.0
CLOCK_TOLERANCE_S = 1.0
MAX_QUIET_S = MAX_QUIET_HOURS * SECONDS_PER_HOUR
KERNEL_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")


class QuietCheckpoint(msgspec.Struct, frozen=True):
    """The field names are keys of the stored file."""

    until_s: float  # Unix time
    allowance_s: float  # the remainder of the box's limit
    saved_s: float  # Unix time
    kernel_boot_id: str = ""
    saved_monotonic_s: float = 0.0
    has_rebooted: bool = False


@dataclass(frozen=True)
class QuietPeriod:
    initial_until_s: float  # Unix time, by the wall clock at the start
    deadline: float  # monotonic
    allowance_deadline: float  # monotonic; when the box's limit, counted across restarts, runs out
    has_rebooted: bool = False  # the downtime is known only once the wall clock is set, so that clock can end it too

    @classmethod
    def start(cls, duration_s: float, allowance_s: float) -> Self:
        """Start a period that lasts `duration_s`, or `allowance_s` if that is shorter."""
        now = time.monotonic()
        duration_s = max(min(duration_s, allowance_s), 0)
        return cls(round(time.time() + duration_s, 3), now + duration_s, now + allowance_s)

    @classmethod
    def from_checkpoint(cls, checkpoint: QuietCheckpoint) -> Self | None:
        """Resume a period, unless the downtime is unknown: after a reboot, with a wall clock that has moved back."""
        is_same_boot = checkpoint.kernel_boot_id and checkpoint.kernel_boot_id == read_kernel_boot_id()
        has_rebooted = checkpoint.has_rebooted or not is_same_boot
        elapsed_s = max(
            time.monotonic() - checkpoint.saved_monotonic_s if is_same_boot else -math.inf,
            time.time() - checkpoint.saved_s if has_rebooted else -math.inf,
        )
        if elapsed_s < 0:
            return None
        allowance_s = checkpoint.allowance_s + (CHECKPOINT_INTERVAL_S - elapsed_s if is_same_boot else 0)
        period = cls.start(checkpoint.until_s - checkpoint.saved_s - elapsed_s, allowance_s)
        return replace(period, has_rebooted=has_rebooted)

    @property
    def remaining_s(self) -> float:
        wall_clock_remaining_s = self.initial_until_s - time.time() if self.has_rebooted else math.inf
        return min(self.deadline - time.monotonic(), wall_clock_remaining_s)

    @property
    def is_active(self) -> bool:
        return self.remaining_s > 0

    @property
    def until_s(self) -> float:
        """The end by the present wall clock. It is constant between steps of that clock, as the status requires."""
        step_s = time.time() + self.remaining_s - self.initial_until_s
        return self.initial_until_s + (round(step_s) if abs(step_s) > CLOCK_TOLERANCE_S else 0)

    def limit_duration(self, max_duration_s: float) -> Self:
        if self.remaining_s <= max_duration_s:
            return self
        return replace(self.start(max_duration_s, max_duration_s), has_rebooted=self.has_rebooted)

    def to_checkpoint(self) -> QuietCheckpoint:
        """Deduct the time until the next checkpoint in advance, so that reboots cannot extend the period."""
        now = time.monotonic()
        allowance_s = self.allowance_deadline - now - CHECKPOINT_INTERVAL_S
        return QuietCheckpoint(self.until_s, allowance_s, time.time(), read_kernel_boot_id(), now, self.has_rebooted)


def compute_quiet_duration_s(desired: DesiredState, *, is_retained: bool) -> float:
    """Return what remains of the quiet period in `desired`, which may be negative.

    The requested length is measured by the sender's clock alone. The box's clock only deducts the document's age. An
    age above MAX_QUIET_S is taken for a clock error, unless the clock is synchronised or the document `is_retained`.
    """
    until_s = desired.quiet_until or 0.0
    if desired.time is None:
        return min(until_s - time.time(), _infer_max_duration_s(desired.revision, until_s))
    age_s = max(time.time() - desired.time, 0)
    is_clock_error = age_s > MAX_QUIET_S and not (is_retained or linux.is_clock_synced())
    return until_s - desired.time - (0 if is_clock_error else age_s)


def _infer_max_duration_s(revision: int, until_s: float) -> float:
    """Return the length requested by an older dashboard, which omits `time` but derives `revision` from it."""
    duration_s = until_s - (revision - 1)
    return duration_s if 0 < duration_s <= MAX_QUIET_S + 1 else math.inf


@cache
def read_kernel_boot_id() -> str:
    """Return an id that is constant for as long as the monotonic clock is continuous, or "" if there is none."""
    try:
        return KERNEL_BOOT_ID_PATH.read_text().strip()
    except OSError:
        return ""
