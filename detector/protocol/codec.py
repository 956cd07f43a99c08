"""Converts between typed messages and MQTT topics with JSON payloads. All received data is validated."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, override

import msgspec

from detector.protocol.field_types import Time, format_timestamp
from detector.protocol.messages import (
    Acknowledgement,
    EnvironmentMessage,
    MessageBody,
    ReplayResult,
    ShoutMessage,
    StatusMessage,
)
from detector.settings.broker import MqttSettings

MAX_PAYLOAD_BYTES = 32 * 1024
INCIDENT_TOPIC_LEVEL = "incident"  # its payload is the dashboard's PublicIncident, which has no `type`
SKIP_REASONS = ("oversized", "malformed", "wrong_topic", "too_many_carriages")

IncomingMessage = ShoutMessage | EnvironmentMessage | StatusMessage | ReplayResult | Acknowledgement
"""The messages that the dashboard receives."""


@dataclass(frozen=True)
class Message:
    """A topic and a JSON object, ready to publish or to store."""

    topic: str
    payload: dict[str, Any]

    @classmethod
    def from_body(cls, prefix: str, body: MessageBody) -> Self:
        return cls(get_topic(prefix, body), to_json_object(body))

    def encode_payload(self, *, late: bool = False) -> str:
        """Return the payload as JSON. `late` sets the field of that name, if the payload has one."""
        payload = self.payload | {"late": True} if late and "late" in self.payload else self.payload
        return msgspec.json.encode(payload).decode()


class EmptyMessage(Message):
    """Deletes the retained message of its topic."""

    @override
    def encode_payload(self, *, late: bool = False) -> str:
        return ""


@dataclass(frozen=True)
class Alert:
    """A message that needs reliable delivery. `event_id` and `is_alarm` set its priority in a full outbox."""

    message: Message
    event_id: str
    is_alarm: bool


class InvalidMessageError(Exception):
    """A received message must be skipped. The text is one of SKIP_REASONS."""


def get_topic(prefix: str, message_type: MessageBody | type[MessageBody]) -> str:
    return f"{prefix}/{message_type.__struct_config__.tag}"


def get_incident_topic(prefix: str) -> str:
    return f"{prefix}/{INCIDENT_TOPIC_LEVEL}"


def is_incident_topic(topic: str) -> bool:
    return topic.endswith(get_incident_topic(""))


def to_json_object(value: object) -> dict[str, Any]:
    return msgspec.to_builtins(value, enc_hook=format_timestamp)


def decode_payload[B: MessageBody](payload: bytes, message_type: type[B]) -> B:
    return _decode_json(payload, message_type)


def parse_message(topic: str, payload: bytes, mqtt: MqttSettings) -> IncomingMessage:
    """Decode `payload` and check it against `topic`, which supplies an acknowledgement's missing train or carriage."""
    message: IncomingMessage
    if topic.endswith(get_topic("", Acknowledgement)):
        message = decode_payload(payload, Acknowledgement)
        match = _compile_prefix_pattern(mqtt.prefix).fullmatch(topic.rpartition("/")[0])
        missing = {key: name for key, name in match.groupdict().items() if not getattr(message, key)} if match else {}
        message = msgspec.structs.replace(message, **missing)
    else:
        message = _decode_json(payload, IncomingMessage)
    # The broker's ACL authorises only the topic, so these checks stop one box from impersonating another.
    if not (message.train and message.carriage):
        raise InvalidMessageError("wrong_topic")
    if topic != get_topic(mqtt.format_prefix(message.train, message.carriage), message):
        raise InvalidMessageError("wrong_topic")
    return message


def get_prefix_filter(mqtt: MqttSettings) -> str:
    """Return the topic filter that matches the prefix of every carriage."""
    return "/".join("+" if "{" in level else level for level in mqtt.prefix.rstrip("/").split("/"))


def get_subscriptions(mqtt: MqttSettings) -> dict[str, int]:
    """Return the dashboard's QoS by topic filter. State uses QoS 0, so that heartbeats displace no queued alerts."""
    prefix = get_prefix_filter(mqtt)
    qos_by_type: dict[type[MessageBody], int] = {
        ShoutMessage: 1,
        Acknowledgement: 1,
        ReplayResult: 0,
        StatusMessage: 0,
        EnvironmentMessage: 0,
    }
    return {get_topic(prefix, message_type): qos for message_type, qos in qos_by_type.items()}


def _decode_json(payload: bytes, message_type: Any) -> Any:
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise InvalidMessageError("oversized")
    try:
        return _get_decoder(message_type).decode(payload)
    except msgspec.DecodeError, ValueError, RecursionError:
        raise InvalidMessageError("malformed") from None


@cache
def _get_decoder(message_type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(message_type, dec_hook=lambda _, text: Time(msgspec.convert(text, str)))


@cache
def _compile_prefix_pattern(prefix: str) -> re.Pattern[str]:
    pattern = re.escape(prefix.rstrip("/"))
    for key in ("train", "carriage"):
        placeholder = re.escape(f"{{{key}}}")
        pattern = pattern.replace(placeholder, f"(?P<{key}>[^/]{{1,64}})", 1).replace(placeholder, f"(?P={key})")
    return re.compile(pattern)
