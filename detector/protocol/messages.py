"""The schema of every message. Field names are JSON keys, and docs/asyncapi.yaml documents each one.

A decoder ignores unknown fields, and a field that an older box omits has a default.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import force_setattr

from detector.core.types import UNKNOWN_PHASE, Severity, ShoutState
from detector.protocol import problems
from detector.protocol.field_types import Count, Interval, Level, Name, Probability, ShortText, Time

HEARTBEAT_INTERVAL_S = 10.0
MAX_EVENT_DURATION_S = 1e9
MAX_REPLAY_INTERVALS = 100
MAX_REPLAY_MESSAGES = 200
REPLAY_INTERVAL_S = 1.0
REPLAY_BURST = 10
LISTED_BOOT_COUNT = 24  # in a status
EARLIER_BOOT_COUNT = 100  # in a replay result

StatusState = Literal["online", "degraded", "stopped", "lost"]
Verdict = Literal["real", "false", "withdrawn"]
CheckOutcome = Literal["passed", "failed", "skipped"]
DetectionValues = dict[ShortText, float | None]  # the keys of DetectionSettings, with the effective values


class JsonObject(Struct, frozen=True, kw_only=True):
    """The base class of all messages and their nested objects."""


class MessageBody(JsonObject, frozen=True, kw_only=True, tag_field="type"):
    """A complete message. Its `type` is also the last level of its topic."""

    schema: Literal[1] = 1


class BoxMessage(MessageBody, frozen=True, kw_only=True):
    train: Name
    carriage: Name
    time: Time
    boot: ShortText
    seq: Count
    box: ShortText | None = None


class Position(JsonObject, frozen=True, kw_only=True):
    latitude: Annotated[float, Meta(ge=-90, le=90)]
    longitude: Annotated[float, Meta(ge=-180, le=180)]


class ShoutMessage(BoxMessage, frozen=True, kw_only=True, tag="shout"):
    id: ShortText
    state: ShoutState
    severity: Severity
    confidence: Probability
    duration_s: Annotated[float, Meta(ge=0, le=MAX_EVENT_DURATION_S)]
    # The remaining fields are optional, so that an alarm without them is still displayed.
    onset: Time | None = None
    alarm_time: Time | None = None
    level_dbfs: Level | None = None
    microphone: ShortText = ""
    environment: ShortText = UNKNOWN_PHASE
    sound: ShortText | None = None
    amid: tuple[ShortText, ...] = ()
    danger: Probability | None = None
    scores: tuple[Probability, ...] = ()
    next_stop: ShortText | None = None
    position: Position | None = None
    number: Count | None = None  # in the journal of its boot
    late: bool = False
    replayed: bool = False
    test: bool = False
    quiet: bool = False
    interrupted: bool = False  # an `end` because the audio stopped
    clock_synced: bool = False
    queued_s: Annotated[float, Meta(ge=0)] = 0.0  # a lower bound on the time from `time` until it was sent


class EnvironmentMessage(BoxMessage, frozen=True, kw_only=True, tag="environment"):
    state: ShortText
    confidence: Probability = 0.0
    source: ShortText = "acoustic"


class Problem(JsonObject, frozen=True, kw_only=True):
    code: ShortText
    detail: str = ""
    group: ShortText = ""  # an older box omits it, so __post_init__ derives it from `code`

    def __post_init__(self) -> None:
        if not self.group and self.code in problems.PROBLEMS_BY_CODE:
            force_setattr(self, "group", problems.PROBLEMS_BY_CODE[self.code].group)

    @property
    def blocks_detection(self) -> bool:
        return self.group in problems.DETECTION_BLOCKING_GROUPS


class MicrophoneStatus(JsonObject, frozen=True, kw_only=True):
    name: ShortText
    level_dbfs: Level | None = None
    problem: ShortText | None = None
    detection: DetectionValues | None = None  # if it differs from the box's


class OutboxCounts(JsonObject, frozen=True, kw_only=True):
    waiting: Count = 0
    lost: Count = 0


class JournalSpan(JsonObject, frozen=True, kw_only=True):
    """One boot has numbered its shout messages 1 to `last`. Those from `first` on may still be replayed."""

    boot: ShortText
    first: Count
    last: Count


class ModelIdentity(JsonObject, frozen=True, kw_only=True):
    name: str
    sha256: ShortText


class Rejection(JsonObject, frozen=True, kw_only=True):
    revision: Count | None = None
    reason: str


class Overrides(JsonObject, frozen=True, kw_only=True):
    """The settings of the `desired` document that is in force."""

    detection: DetectionValues = field(default_factory=dict)
    microphones: dict[ShortText, DetectionValues] = field(default_factory=dict)
    model: ShortText | None = None


class SelfTestResult(JsonObject, frozen=True, kw_only=True):
    id: ShortText
    time: Time
    passed: bool
    model: CheckOutcome
    microphone: CheckOutcome
    event: ShortText | None = None  # the id of the shout that it sent
    detail: str = ""


class StatusMessage(BoxMessage, frozen=True, kw_only=True, tag="status"):
    state: StatusState
    problems: tuple[Problem, ...] = ()
    versions: dict[ShortText, ShortText] = field(default_factory=dict)
    microphones: tuple[MicrophoneStatus, ...] = ()
    outbox: OutboxCounts = OutboxCounts()
    journal: tuple[JournalSpan, ...] = ()
    earlier_boots: Count = 0  # in the journal, before those that are listed
    clock_synced: bool = False
    remote_control: bool = False
    revision: Count = 0
    refused: Rejection | None = None
    overrides: Overrides | None = None
    detection: DetectionValues | None = None
    model: ModelIdentity | None = None
    installed_models: tuple[str, ...] = ()
    model_hashes: dict[ShortText, ShortText] = field(default_factory=dict)
    quiet_until: Time | None = None
    certificate_expires: Time | None = None
    self_test: SelfTestResult | None = None

    @property
    def is_deaf(self) -> bool:
        """Whether the model or every microphone has failed, so that no shout can be detected."""
        if any(problem.group == "model" for problem in self.problems):
            return True
        blocking_codes = {problem.code for problem in self.problems if problem.blocks_detection}
        has_working_microphone = any(microphone.problem not in blocking_codes for microphone in self.microphones)
        return bool(blocking_codes) and not (len(self.microphones) > 1 and has_working_microphone)


class Probe(BoxMessage, frozen=True, kw_only=True, tag="probe"):
    """Tests the permission to publish under the prefix. Subscribers ignore it."""


class ReplayRequest(MessageBody, frozen=True, kw_only=True, tag="replay"):
    boot: ShortText
    ranges: Annotated[tuple[Interval, ...], Meta(min_length=1, max_length=MAX_REPLAY_INTERVALS)]
    list_earlier: bool = False


class ReplayResult(BoxMessage, frozen=True, kw_only=True, tag="replay_result"):
    journal: ShortText  # the requested boot
    resent: Count
    gone: tuple[Interval, ...] = ()
    earlier: tuple[JournalSpan, ...] | None = None  # the boots before `journal`, if they were requested


class SelfTestRequest(MessageBody, frozen=True, kw_only=True, tag="self_test"):
    id: ShortText = ""


class Acknowledgement(MessageBody, frozen=True, kw_only=True, tag="acknowledgement"):
    """A verdict from the dashboard or a train's security system. Only `id` and `verdict` are required."""

    id: ShortText
    verdict: Verdict
    train: Name | None = None
    carriage: Name | None = None
    time: Time | None = None
    boot: ShortText = ""
    seq: Count = 0
    note: str = ""
    operator: ShortText = ""
    source: ShortText = ""
    incident: ShortText | None = None
    duration_s: Annotated[float, Meta(ge=0, le=MAX_EVENT_DURATION_S)] | None = None  # of the event, when it was judged


class OnvifSource(JsonObject, frozen=True, kw_only=True, rename="pascal"):
    audio_source: str
    rule: str


class OnvifData(JsonObject, frozen=True, kw_only=True, rename="pascal"):
    sound_class: Literal["Scream"] = field(default="Scream", name="Class")
    score: Probability


class OnvifEvent(JsonObject, frozen=True, kw_only=True, rename="pascal"):
    utc_time: Time
    source: OnvifSource
    data: OnvifData
