"""Derives the train's phase and location from the telemetry on its own MQTT topics, until that data expires."""

import json
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from detector.protocol.field_types import MAX_SHORT_TEXT_LENGTH
from detector.protocol.messages import Position
from detector.protocol.mqtt.connection import ReceivedMessage
from detector.settings.parser import BOOLEAN_SPELLINGS
from detector.settings.vehicle import VehicleSettings

log = logging.getLogger(__name__)

MAX_PAYLOAD_BYTES = 16 * 1024
M_S_PER_UNIT = {"m/s": 1.0, "km/h": 1 / 3.6}
DOOR_STATES = BOOLEAN_SPELLINGS | {"open": True, "closed": False}
MIN_MOVING_SPEED_M_S = 0.3
MAX_SPEED_M_S = 150.0
ENTRY_ACCELERATION_M_S2 = 0.3  # hysteresis: a departure or an arrival starts above this acceleration
EXIT_ACCELERATION_M_S2 = 0.15  # and ends below this one
TREND_WINDOW_S = 2.0
MIN_TREND_WINDOW_S = 0.5
MAX_SPEED_SAMPLES = 1000
POSITION_MAX_AGE_S = 30.0
NEXT_STOP_MAX_AGE_S = 30 * 60.0  # trains publish it only when it changes
SILENCE_WARNING_DELAY_S = 120.0


class _Reading[T](NamedTuple):
    value: T | None = None
    received_at: float = -math.inf


class VehicleTelemetry:
    """The publisher's thread writes each reading as one attribute, so other threads read it without a lock."""

    def __init__(self, settings: VehicleSettings, clock: Callable[[], float] = time.monotonic) -> None:
        self._settings = settings
        self._clock = clock
        self._speed_samples: deque[tuple[float, float]] = deque(maxlen=MAX_SPEED_SAMPLES)  # (time, speed in m/s)
        self._speed_phase: _Reading[str] = _Reading()
        self._doors_open: _Reading[bool] = _Reading()
        self._next_stop: _Reading[str] = _Reading()
        self._position: _Reading[Position] = _Reading()
        self._silence_deadline = clock() + SILENCE_WARNING_DELAY_S
        self.silent_topics = set(settings.topics)
        self.invalid_message_count = 0

    def get_phase(self, acoustic_phase: str) -> str | None:
        """Return the phase from speed and doors, or None if `acoustic_phase` should be used."""
        self._log_silent_topics()
        phase = self._get_unexpired(self._speed_phase, self._settings.max_age_s)
        if phase is None and self._get_unexpired(self._doors_open, self._settings.max_age_s):
            phase = "standby"
        # Telemetry cannot distinguish the compressor from standby.
        return None if (phase, acoustic_phase) == ("standby", "compressor") else phase

    @property
    def next_stop(self) -> str | None:
        return self._get_unexpired(self._next_stop, NEXT_STOP_MAX_AGE_S)

    @property
    def position(self) -> Position | None:
        return self._get_unexpired(self._position, POSITION_MAX_AGE_S)

    def handle_message(self, message: ReceivedMessage) -> None:
        settings = self._settings
        handlers = [(settings.next_stop_topic, self._update_next_stop)]
        if not message.retain:  # a retained speed or position may be days old
            handlers.append((settings.speed_topic, self._update_speed))
            handlers.append((settings.doors_topic, self._update_doors))
            handlers.append((settings.position_topic, self._update_position))
        self.silent_topics = self.silent_topics - {message.topic}
        for topic, handler in handlers:
            if topic == message.topic:
                try:
                    handler(bytes(message.payload))
                except ValueError, LookupError, TypeError, RecursionError:
                    self.invalid_message_count += 1

    def _get_unexpired[T](self, reading: _Reading[T], max_age_s: float) -> T | None:
        return reading.value if self._clock() - reading.received_at <= max_age_s else None

    def _log_silent_topics(self) -> None:
        """Warn once, because Mosquitto accepts a subscription that its ACL forbids and then delivers nothing."""
        if self.silent_topics and self._clock() > self._silence_deadline:
            self._silence_deadline = math.inf
            log.warning("%s", format_silent_topics_warning(self.silent_topics))

    def _update_doors(self, payload: bytes) -> None:
        state = _extract_value(payload, self._settings.doors_field).lower()
        self._doors_open = _Reading(DOOR_STATES[state], self._clock())

    def _update_next_stop(self, payload: bytes) -> None:
        self._next_stop = _Reading()  # even an invalid message supersedes the previous stop
        name = _extract_value(payload, self._settings.next_stop_field)[:MAX_SHORT_TEXT_LENGTH]
        self._next_stop = _Reading("".join(filter(str.isprintable, name)) or None, self._clock())

    def _update_position(self, payload: bytes) -> None:
        if not _is_json_object(payload):
            raise ValueError("a position must be a JSON object")
        fields = {"latitude": self._settings.latitude_field, "longitude": self._settings.longitude_field}
        degrees = {name: float(_extract_value(payload, field)) for name, field in fields.items()}
        self._position = _Reading(msgspec.convert(degrees, Position), self._clock())

    def _update_speed(self, payload: bytes) -> None:
        settings = self._settings
        speed_m_s = abs(float(_extract_value(payload, settings.speed_field))) * M_S_PER_UNIT[settings.speed_unit]
        if not speed_m_s <= MAX_SPEED_M_S:
            raise ValueError(f"speed is {speed_m_s} m/s; expected at most {MAX_SPEED_M_S}")
        now = self._clock()
        if now - self._speed_phase.received_at > settings.max_age_s:
            self._speed_samples.clear()
        self._speed_samples.append((now, speed_m_s))
        while len(self._speed_samples) > 2 and now - self._speed_samples[1][0] >= TREND_WINDOW_S:
            self._speed_samples.popleft()
        self._speed_phase = _Reading(self._classify_speed(now, speed_m_s), now)

    def _classify_speed(self, now: float, speed_m_s: float) -> str | None:
        start_time, start_speed_m_s = self._speed_samples[0]
        if speed_m_s < MIN_MOVING_SPEED_M_S:
            return "standby"
        if now - start_time < MIN_TREND_WINDOW_S:
            return None
        acceleration_m_s2 = (speed_m_s - start_speed_m_s) / (now - start_time)
        candidate = "departure" if acceleration_m_s2 > 0 else "arrival"
        threshold_m_s2 = EXIT_ACCELERATION_M_S2 if self._speed_phase.value == candidate else ENTRY_ACCELERATION_M_S2
        if abs(acceleration_m_s2) > threshold_m_s2 or start_speed_m_s < MIN_MOVING_SPEED_M_S:
            return candidate
        return "cruise"


def format_silent_topics_warning(topics: set[str]) -> str:
    return f"nothing has come on {', '.join(sorted(topics))}; check the topic's name, its sender and the broker's ACL"


def _is_json_object(payload: bytes) -> bool:
    return payload.lstrip().startswith(b"{")


def _extract_value(payload: bytes, field_path: str) -> str:
    """Return a scalar `payload` as text, or the value at the dotted `field_path` of a JSON object."""
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"payload has {len(payload)} bytes; expected at most {MAX_PAYLOAD_BYTES}")
    if not _is_json_object(payload):
        return payload.decode().strip().strip('"')
    value: Any = json.loads(payload)
    for key in field_path.split("."):
        value = value[key]
    if isinstance(value, dict | list):
        raise TypeError(f"{field_path} is not a scalar")
    return "" if value is None else str(value)
