"""The records from which MessageFactory creates messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from detector.core.types import UNKNOWN_PHASE, Severity, ShoutState, Sound
from detector.protocol.field_types import Time
from detector.protocol.messages import (
    DetectionValues,
    JournalSpan,
    ModelIdentity,
    OutboxCounts,
    Overrides,
    Position,
    Rejection,
    SelfTestResult,
)

SCORE_STEP_S = 0.5
MAX_SCORE_COUNT = 60


@dataclass(frozen=True)
class ShoutReport:
    """The current state of the box's event, merged over all its microphones."""

    event_number: int
    state: ShoutState
    severity: Severity
    confidence: float
    level_dbfs: float
    microphone: str
    age_s: float  # since the onset
    duration_s: float
    sound: Sound = "shout"
    amid: tuple[str, ...] = ()
    alarm_after_s: float | None = None  # from the onset until it became an alarm
    danger: float | None = None  # the highest danger score so far, if the rule uses it
    scores: tuple[float, ...] = ()  # the highest shout score in each SCORE_STEP_S, oldest first
    is_interrupted: bool = False  # it has ended because the audio did


@dataclass(frozen=True, kw_only=True)
class AlertContext:
    """The fields of a shout message that do not come from the audio."""

    environment: str = UNKNOWN_PHASE
    next_stop: str | None = None
    position: Position | None = None
    quiet: bool = False
    clock_synced: bool = False


@dataclass(frozen=True, kw_only=True)
class StatusFields:
    """The optional fields of a status message, which the daemon's components fill in."""

    outbox: OutboxCounts = field(default_factory=OutboxCounts)
    journal: tuple[JournalSpan, ...] = ()
    earlier_boots: int = 0
    clock_synced: bool = False
    remote_control: bool = False
    revision: int = 0
    refused: Rejection | None = None
    overrides: Overrides | None = None
    detection: DetectionValues | None = None
    microphone_detection: Mapping[str, DetectionValues] = field(default_factory=dict)  # by name, where it differs
    model: ModelIdentity | None = None
    model_version: str | None = None  # overrides the version at start-up
    installed_models: tuple[str, ...] = ()
    model_hashes: dict[str, str] = field(default_factory=dict)
    quiet_until: Time | None = None
    certificate_expires: Time | None = None
    self_test: SelfTestResult | None = None


@dataclass(frozen=True)
class MicrophoneState:
    name: str
    level_dbfs: float | None
    problems: Mapping[str, str]

    @property
    def has_signal(self) -> bool:
        return self.level_dbfs is not None
