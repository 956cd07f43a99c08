"""The state of one carriage. It is stored as JSON, so a field is never renamed."""

from typing import Literal, Self, get_args

from msgspec import Struct, field

from detector.core.types import UNKNOWN_PHASE
from detector.dashboard.clock import clamp_unix_s
from detector.protocol.messages import DetectionValues, Overrides, StatusMessage
from detector.settings.detection import DetectionSettings

Health = Literal["online", "degraded", "deaf", "silent", "lost", "stopped", "missing", "retired"]
IN_SERVICE_STATES = tuple(health for health in get_args(Health) if health != "retired")
REACHABLE_STATES = ("online", "degraded", "deaf")
LISTENING_STATES = ("online", "degraded")
DOCUMENT_KIND = "carriage"
MAX_CLOCK_SKEW_S = 30.0
DETECTION_KEYS = frozenset(vars(DetectionSettings()))


def format_name(train: str, carriage: str) -> str:
    """Join `train` and `carriage`, neither of which can contain a slash."""
    return f"{train}/{carriage}"


class SelfTest(Struct, frozen=True):
    at_s: float
    has_passed: bool
    detail: str
    event_id: str
    request_id: str = ""


class PendingSelfTest(Struct, frozen=True):
    request_id: str
    at_s: float
    is_overdue: bool = False


class Fault(Struct, frozen=True):
    """A reachable box's latest period of bad health, which an outage does not end."""

    health: Health
    since_s: float
    causes: tuple[str, ...]  # problem codes, and `MICROPHONE/CODE` for each affected microphone


class Report(Struct, frozen=True, omit_defaults=True):
    """The fields of a box's status that the dashboard stores. Quiet and self-tests are timed by its clock."""

    box: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    model_name: str = ""
    model_sha256: str = ""
    installed_models: tuple[str, ...] = ()
    model_hashes: dict[str, str] = field(default_factory=dict)
    detection: DetectionValues = field(default_factory=dict)
    microphones: dict[str, DetectionValues] = field(default_factory=dict)  # settings by microphone, if overridden
    has_remote_control: bool = False
    revision: int = 0
    overrides: dict[str, float] | None = None  # by `SETTING` or `MICROPHONE/SETTING`; None for an older box
    has_model_override: bool = False
    refused_revision: int | None = None
    refusal: str = ""
    quiet_until_s: float | None = None
    certificate_expires_s: float | None = None
    is_clock_synced: bool = False
    self_test: SelfTest | None = None

    @classmethod
    def from_status(cls, status: StatusMessage, clock_offset_s: float) -> Self:
        self_test = None
        if test := status.self_test:
            self_test = SelfTest(
                clamp_unix_s(test.time + clock_offset_s), test.passed, test.detail, test.event or "", test.id
            )
        return cls(
            box=status.box or "",
            versions={name: status.versions[name] for name in ("software", "model") if name in status.versions},
            model_name=status.model.name if status.model else "",
            model_sha256=status.model.sha256 if status.model else "",
            installed_models=status.installed_models,
            model_hashes=status.model_hashes,
            detection=status.detection or {},
            microphones={microphone.name: microphone.detection or {} for microphone in status.microphones},
            has_remote_control=status.remote_control,
            revision=status.revision,
            overrides=_flatten_overrides(status.overrides) if status.overrides else None,
            has_model_override=bool(status.overrides and status.overrides.model),
            refused_revision=status.refused.revision if status.refused else None,
            refusal=status.refused.reason if status.refused else "",
            quiet_until_s=_clamp_optional(status.quiet_until and status.quiet_until + clock_offset_s),
            certificate_expires_s=_clamp_optional(status.certificate_expires),
            is_clock_synced=status.clock_synced,
            self_test=self_test,
        )


def _flatten_overrides(overrides: Overrides) -> dict[str, float]:
    sections = {"": overrides.detection} | {f"{name}/": values for name, values in overrides.microphones.items()}
    return {
        prefix + key: value
        for prefix, values in sections.items()
        for key, value in values.items()
        if value is not None and key in DETECTION_KEYS
    }


def _clamp_optional(unix_s: float | None) -> float | None:
    return None if unix_s is None else clamp_unix_s(unix_s)


class Carriage(Struct, omit_defaults=True):
    train: str
    carriage: str
    health: Health = "silent"
    since_s: float = 0.0  # when its health last changed
    seen_s: float = 0.0  # when its last status arrived
    phase: str = UNKNOWN_PHASE
    level_dbfs: float | None = None
    problems: dict[str, str] = field(default_factory=dict)  # details by code
    report: Report = field(default_factory=Report)
    latest: dict[str, tuple[str, int]] = field(default_factory=dict)  # boot and seq, by type of message
    is_on_roster: bool = False
    withdrawn_box: str | None = None  # the id of a retired or replaced box, whose status is ignored
    has_listed_journal: bool = False
    delivered_test_id: str = ""  # the latest test alert that has arrived
    pending_self_test: PendingSelfTest | None = None
    clock_offset_s: float = 0.0  # the dashboard's time minus the box's; 0 if that is small
    fault: Fault | None = None
    box_changed_s: float | None = None  # when this box took over from another

    @property
    def name(self) -> str:
        return format_name(self.train, self.carriage)

    @property
    def boot(self) -> str | None:
        """The boot id in its latest status."""
        return self.latest["status"][0] if "status" in self.latest else None

    @property
    def is_reachable(self) -> bool:
        return self.health in REACHABLE_STATES

    @property
    def is_in_service(self) -> bool:
        return self.health != "retired"

    @property
    def is_withdrawn(self) -> bool:
        """Whether it is retired, or waits for another box."""
        return self.withdrawn_box is not None or not self.is_in_service

    @property
    def current_phase(self) -> str:
        return self.phase if self.is_reachable else UNKNOWN_PHASE
