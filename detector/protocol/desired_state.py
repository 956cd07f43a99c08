"""The settings that the dashboard requests for a box, validated like those in a configuration file."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from detector.errors import InputError
from detector.protocol.codec import MAX_PAYLOAD_BYTES, Message, to_json_object
from detector.protocol.field_types import MAX_SAFE_INTEGER, Time
from detector.protocol.messages import Overrides
from detector.settings.detection import DetectionSettings
from detector.settings.parser import parse_document
from detector.settings.validators import TopicLevel

MAX_REASON_LENGTH = 300
MODEL_NAME_PATTERN = re.compile(r"\w[\w.+ -]{0,94}\.onnx", re.ASCII)
SHIPPED_MODEL_NAME = "shout-detector.onnx"
HEADER_KEYS = ("train", "carriage", "boot", "seq")  # a sender may add them, as on other messages

ModelName = Annotated[
    str,
    msgspec.Meta(
        pattern=rf"(?a)^{MODEL_NAME_PATTERN.pattern}\Z",
        description="is not a model's name; give a file's name, such as line-2.onnx, without a directory",
    ),
]
HashPrefix = Annotated[
    str, msgspec.Meta(pattern=r"^[0-9a-f]{6,64}\Z", description="is not a hash; give 6 to 64 hexadecimal digits")
]


@dataclass(frozen=True)
class DesiredState:
    """An omitted key selects the box's local setting. The field names are the document's keys."""

    revision: Annotated[int, msgspec.Meta(ge=1, le=MAX_SAFE_INTEGER)]
    detection: DetectionSettings = field(default_factory=DetectionSettings)
    microphones: dict[TopicLevel, DetectionSettings] = field(default_factory=dict)  # overrides `detection`
    model: ModelName | None = None
    model_sha256: HashPrefix | None = None
    quiet_until: Time | None = None
    time: Time | None = None  # of sending, by the same clock as `quiet_until`
    schema: Literal[1] = 1
    type: Literal["desired"] = "desired"

    def to_overrides(self) -> Overrides:
        return msgspec.convert(_remove_unset_keys(to_json_object(self)), Overrides)

    def to_message(self, prefix: str) -> Message:
        return Message(f"{prefix}/{self.type}", _remove_unset_keys(to_json_object(self)))


class DesiredStateError(InputError):
    def __init__(self, reason: str, revision: int | None = None) -> None:
        super().__init__(reason[:MAX_REASON_LENGTH])
        self.revision = revision


def parse_desired_state(payload: bytes) -> DesiredState:
    """Validate `payload`. An unknown key is rejected, so that a misspelt setting is never reported as applied."""
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise DesiredStateError(f"larger than {MAX_PAYLOAD_BYTES // 1024} KiB")
    try:
        document = msgspec.json.decode(payload, type=dict[str, Any])
    except msgspec.DecodeError, ValueError, RecursionError:
        raise DesiredStateError("not a JSON object") from None
    try:
        return parse_document(DesiredState, {key: value for key, value in document.items() if key not in HEADER_KEYS})
    except InputError as error:
        revision = document.get("revision")
        is_valid_revision = type(revision) is int and 0 <= revision <= MAX_SAFE_INTEGER
        raise DesiredStateError(str(error), revision if is_valid_revision else None) from None


def _remove_unset_keys(document: dict[str, Any]) -> dict[str, Any]:
    nested = {key: _remove_unset_keys(value) if isinstance(value, dict) else value for key, value in document.items()}
    return {key: value for key, value in nested.items() if value not in (None, {})}
