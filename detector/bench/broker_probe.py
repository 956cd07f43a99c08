"""Short connections to the broker with the box's credentials. None has a will, and none retains a message."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import cast

from detector.daemon.monitoring import bridge_state
from detector.daemon.monitoring.certificate_expiry import CertificateExpiryMonitor
from detector.daemon.service import create_message_factory
from detector.errors import InputError
from detector.protocol.codec import InvalidMessageError, Message, decode_payload, get_topic
from detector.protocol.desired_state import DesiredState
from detector.protocol.messages import HEARTBEAT_INTERVAL_S, ShoutMessage, StatusMessage
from detector.protocol.mqtt.connection import (
    POLL_INTERVAL_S,
    BrokerError,
    Connection,
    ConnectionFactory,
    MessageHandler,
    ReceivedMessage,
)
from detector.protocol.problems import DeliveryProblem
from detector.settings.broker import BrokerAddress
from detector.settings.loader import Settings

STATUS_TIMEOUT_S = 1.2 * HEARTBEAT_INTERVAL_S
MAX_STATUS_AGE_S = 2.5 * HEARTBEAT_INTERVAL_S
TAKEOVER_MESSAGE = "the broker allows one connection for this box, and the service uses it; stop the service for bench"


@dataclass
class BrokerState:
    desired: bytes = b""  # the retained document, which the service applies when it connects
    status: StatusMessage | None = None  # only if a daemon is publishing it now
    is_bridge_connected: bool | None = None  # None if the broker has no bridge for this train
    fault: str | None = None


def read_broker_state(settings: Settings, *, is_service_running: bool = False) -> BrokerState:
    """Read the box's retained topics. If `is_service_running`, wait up to STATUS_TIMEOUT_S for its status."""
    state = BrokerState()
    status_topic = get_topic(settings.topic_prefix, StatusMessage)
    desired_topic = f"{settings.topic_prefix}/{DesiredState.type}"
    certificates = CertificateExpiryMonitor(settings.mqtt)
    bridge = bridge_state.BridgeMonitor(settings.topic_prefix, lambda: certificates.train)

    def handle_message(message: ReceivedMessage) -> None:
        if message.topic == status_topic:
            state.status = _decode_current_status(bytes(message.payload))
        elif message.topic == desired_topic:
            state.desired = bytes(message.payload)
        else:
            bridge.handle_message(message)

    with _open_connection(settings, handle_message) as connection:
        try:
            _receive_retained(connection, [status_topic, desired_topic] if settings.remote_control else [status_topic])
            _poll_until(connection, lambda: bool(state.status) or not is_service_running, STATUS_TIMEOUT_S)
        except BrokerError as error:
            raise InputError(TAKEOVER_MESSAGE if is_service_running else str(error)) from None
        if bridge.train:
            with suppress(BrokerError):  # this permission is optional, and some brokers disconnect to deny it
                _receive_retained(connection, [bridge_state.TOPIC_FILTER])
        state.is_bridge_connected = bridge.is_connected
        state.fault = _find_delivery_fault(connection, bridge)
    return state


def check_round_trip(settings: Settings) -> None:
    """Raise InputError unless a probe comes back from the broker."""
    probe = create_message_factory(settings).create_probe(time.time())
    publish_with_echo(settings, [probe], [get_topic(settings.topic_prefix, ShoutMessage)])


def publish_with_echo(settings: Settings, messages: Sequence[Message], readable_topics: Sequence[str] = ()) -> None:
    """Publish `messages`. Raise InputError unless each comes back, and the broker grants `readable_topics`."""
    pending = {message.encode_payload().encode(): message.topic for message in messages}

    def handle_echo(message: ReceivedMessage) -> None:
        pending.pop(bytes(message.payload), None)

    with _open_connection(settings, handle_echo) as connection:
        connection.subscribe(dict.fromkeys([*pending.values(), *readable_topics], 0))
        for message in messages:
            connection.publish(message)
        _poll_until(connection, lambda: not pending, connection.response_timeout_s)
    if pending:
        raise InputError(f"{min(pending.values())} does not come back; let this box write and read its own topics")


@contextmanager
def _open_connection(settings: Settings, on_message: MessageHandler) -> Iterator[Connection]:
    """Yield a connection, and convert any BrokerError to an InputError."""
    factory = ConnectionFactory(cast(BrokerAddress, settings.broker), settings.mqtt, f"bench{uuid.uuid4().hex[:16]}")
    try:
        with closing(factory.connect(on_message=on_message)) as connection:
            yield connection
    except BrokerError as error:
        raise InputError(str(error)) from None


def _receive_retained(connection: Connection, topics: Sequence[str]) -> None:
    """Subscribe to those of `topics` that the broker grants, and wait for their retained messages."""
    for _ in range(2):  # the second SUBACK follows the retained messages of the first subscription
        try:
            connection.subscribe(dict.fromkeys(topics, 0))
        except BrokerError:
            if not connection.denied_topics:
                raise


def _poll_until(connection: Connection, is_done: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not is_done() and time.monotonic() < deadline:
        connection.poll(POLL_INTERVAL_S)


def _decode_current_status(payload: bytes) -> StatusMessage | None:
    """Return None if `payload` is invalid, or if its daemon has stopped since."""
    with suppress(InvalidMessageError):
        status = decode_payload(payload, StatusMessage)
        if status.state in ("online", "degraded") and abs(time.time() - status.time) <= MAX_STATUS_AGE_S:
            return status
    return None


def _find_delivery_fault(connection: Connection, bridge: bridge_state.BridgeMonitor) -> str | None:
    if mismatch := bridge.problems.get(DeliveryProblem.BRIDGE_MISMATCH):
        return mismatch
    if bridge.is_connected is False:
        return DeliveryProblem.BRIDGE_DOWN.format_detail(f"the bridge of {bridge.train} is not connected to the shore")
    return connection.limitation and DeliveryProblem.BROKER_LIMITED.format_detail(connection.limitation)
