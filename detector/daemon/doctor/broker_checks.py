"""Connects to the broker as the daemon does, and tests the permissions that the daemon needs."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace

from paho.mqtt.client import topic_matches_sub

from detector.daemon.delivery.mqtt_publisher import NO_ECHO_REASON
from detector.daemon.doctor.check_result import CheckResult
from detector.daemon.monitoring import bridge_state, linux
from detector.daemon.monitoring.certificate_expiry import (
    CertificateExpiryMonitor,
    format_expiry_warning,
    parse_certificate_expiry,
)
from detector.daemon.running_service import validate_certificate_unused
from detector.daemon.service import create_last_will, create_message_factory
from detector.daemon.vehicle_telemetry import VehicleTelemetry, format_silent_topics_warning
from detector.errors import InputError
from detector.protocol.codec import Message, get_topic
from detector.protocol.desired_state import DesiredState
from detector.protocol.field_types import format_timestamp
from detector.protocol.message_factory import MessageFactory
from detector.protocol.messages import ReplayRequest, SelfTestRequest, ShoutMessage, StatusMessage
from detector.protocol.mqtt.connection import (
    LOGIN_FAILURE_CODES,
    POLL_INTERVAL_S,
    BrokerError,
    Connection,
    ConnectionFactory,
    ConnectionRejectedError,
    ReceivedMessage,
)
from detector.protocol.problems import DeliveryProblem
from detector.protocol.reports import AlertContext, ShoutReport
from detector.settings.loader import Settings

CREDENTIAL_STORE = "/etc/credstore"
VEHICLE_TIMEOUT_S = 3.0


def use_credential_store() -> None:
    """Read the service's credentials from systemd's credential store when running outside the unit."""
    if os.path.isdir(CREDENTIAL_STORE):
        os.environ.setdefault("CREDENTIALS_DIRECTORY", CREDENTIAL_STORE)


def check_broker(settings: Settings, *, send_test_alert: bool) -> Iterator[CheckResult]:
    if settings.broker is None:
        yield CheckResult("FAIL", "broker", "none is configured, so alerts would only be printed; set broker")
        return
    certificates = CertificateExpiryMonitor(settings.mqtt)
    yield from _check_certificate("the box's certificate", certificates.expiry_unix_s)
    message_factory = create_message_factory(settings, is_test=True)
    vehicle = VehicleTelemetry(settings.vehicle)
    bridge = bridge_state.BridgeMonitor(settings.topic_prefix, lambda: certificates.train)
    echoes: set[bytes] = set()

    def handle_message(message: ReceivedMessage) -> None:
        if topic_matches_sub(bridge_state.TOPIC_FILTER, message.topic):
            bridge.handle_message(message)
        elif message.topic == get_topic(settings.topic_prefix, ShoutMessage):
            echoes.add(bytes(message.payload))
        else:
            vehicle.handle_message(message)

    try:
        validate_certificate_unused(settings)
        connection_factory = ConnectionFactory(settings.broker, settings.mqtt, f"doctor{message_factory.boot}")
        with closing(connection_factory.connect(create_last_will(message_factory), handle_message)) as connection:
            yield CheckResult("ok", "broker", f"{settings.broker}, MQTT {connection.version}")
            if connection.limitation:
                yield CheckResult("FAIL", "broker", DeliveryProblem.BROKER_LIMITED.format_detail(connection.limitation))
            if der := connection.broker_certificate:
                yield from _check_certificate("the broker's certificate", parse_certificate_expiry(der))
            messages = (
                _create_test_alert(message_factory, settings)
                if send_test_alert
                else [message_factory.create_probe(time.time())]
            )
            yield _check_publishing(connection, messages, echoes)
            yield from _check_subscriptions(connection, settings, vehicle)
            if bridge.train:
                yield from _check_bridge(connection, bridge)
    except (BrokerError, InputError) as error:
        yield CheckResult("FAIL", "broker", f"{error}{_format_login_hint(error)}")


def _format_login_hint(error: Exception) -> str:
    directory = os.environ.get("CREDENTIALS_DIRECTORY")
    is_login_failure = isinstance(error, ConnectionRejectedError) and error.reason_code in LOGIN_FAILURE_CODES
    if is_login_failure and directory and not os.access(directory, os.R_OK | os.X_OK):
        return f"; if the password is in {directory}, run doctor as root"
    return ""


def _check_certificate(subject: str, expiry_unix_s: float | None) -> Iterator[CheckResult]:
    if warning := format_expiry_warning(subject, expiry_unix_s):
        yield CheckResult("warn", "certificate", f"{warning}; install a new one")
    elif expiry_unix_s:
        yield CheckResult("ok", "certificate", f"{subject} is valid until {format_timestamp(expiry_unix_s)}")


def _check_publishing(connection: Connection, messages: list[Message], echoes: set[bytes]) -> CheckResult:
    """Publish `messages`. `echoes` collects the payloads that arrive on the box's shout topic."""
    topic = messages[0].topic
    needs_echo = connection.version == "3.1.1" and topic.endswith(get_topic("", ShoutMessage))
    if needs_echo:
        connection.subscribe({topic: 0})
    for message in messages:
        _publish_confirmed(connection, message)
    deadline = time.monotonic() + connection.response_timeout_s
    while needs_echo and messages[0].encode_payload().encode() not in echoes:
        if time.monotonic() > deadline:
            raise BrokerError(f"it rejects {topic}: {NO_ECHO_REASON}; check its ACL")
        connection.poll(POLL_INTERVAL_S)
    if needs_echo or (connection.version == "5" and not connection.limitation):
        return CheckResult("ok", "publishing", f"{topic} is accepted")
    remedy = "run doctor with --test-alert" if connection.version == "3.1.1" else f"check that {topic} arrives"
    return CheckResult("warn", "publishing", f"this connection does not report denied messages; {remedy}")


def _check_subscriptions(
    connection: Connection, settings: Settings, vehicle: VehicleTelemetry
) -> Iterator[CheckResult]:
    topics = [
        get_topic(settings.topic_prefix, message_type)
        for message_type in (ReplayRequest, SelfTestRequest, StatusMessage)
    ]
    if settings.remote_control:
        topics.append(f"{settings.topic_prefix}/{DesiredState.type}")
    connection.subscribe(dict.fromkeys([*topics, *settings.vehicle.topics], 0))
    deadline = time.monotonic() + VEHICLE_TIMEOUT_S
    while vehicle.silent_topics and time.monotonic() < deadline:
        connection.poll(POLL_INTERVAL_S)
    if vehicle.silent_topics:
        yield CheckResult("warn", "vehicle", format_silent_topics_warning(vehicle.silent_topics))
    elif vehicle.invalid_message_count:
        yield CheckResult("warn", "vehicle", "a message could not be parsed; check the fields under `vehicle`")
    elif settings.vehicle.topics:
        yield CheckResult("ok", "vehicle", f"{', '.join(settings.vehicle.topics)} can be read")


def _check_bridge(connection: Connection, bridge: bridge_state.BridgeMonitor) -> Iterator[CheckResult]:
    with suppress(BrokerError):  # this permission is optional
        for _ in range(2):  # the second SUBACK follows the retained messages of the first subscription
            connection.subscribe({bridge_state.TOPIC_FILTER: 0})
    if mismatch := bridge.problems.get(DeliveryProblem.BRIDGE_MISMATCH):
        yield CheckResult("FAIL", "bridge", mismatch)
    elif bridge.is_connected:
        yield CheckResult("ok", "bridge", f"{bridge.train} is connected to the shore")
    elif bridge.is_connected is False:
        cause = f"{bridge.train} is not connected to the shore"
        yield CheckResult("warn", "bridge", DeliveryProblem.BRIDGE_DOWN.format_detail(cause))


def _create_test_alert(message_factory: MessageFactory, settings: Settings) -> list[Message]:
    start = ShoutReport(1, "start", "notice", 1.0, 0.0, settings.placements[0].name, 0.0, 0.0)
    context = AlertContext(clock_synced=linux.is_clock_synced())
    return [
        message_factory.create_shout(report, time.time(), context).message
        for report in (start, replace(start, state="end"))
    ]


def _publish_confirmed(connection: Connection, message: Message) -> None:
    connection.publish(message)
    deadline = time.monotonic() + connection.response_timeout_s
    while not (pubacks := connection.poll(POLL_INTERVAL_S)):
        if time.monotonic() > deadline:
            raise BrokerError("the broker does not acknowledge; check its load and its log")
    ((_, reason),) = pubacks
    if reason.is_failure:
        raise BrokerError(
            f"it rejects {message.topic}: {reason}; check its ACL, and that the login or certificate is this carriage's"
        )
