"""One MQTT connection, driven by one thread.

Each connection is a new paho client, which bypasses paho's own queueing, retries and back-off.
"""

import contextlib
import copy
import math
import os
import select
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from detector.errors import InputError, format_exception_cause
from detector.protocol.codec import Message
from detector.protocol.mqtt.client import BoundedClient
from detector.settings.broker import BrokerAddress, MqttSettings
from detector.settings.secrets import read_password

MIN_KEEPALIVE_S = 5
MIN_RESPONSE_TIMEOUT_S = 4.0
MAX_CONNECT_TIMEOUT_S = 10.0  # for each of TCP, TLS and the CONNACK
TIMEOUT_ROUND_TRIPS = 2.5
SESSION_EXPIRY_S = 30 * 86_400
RECEIVE_MAXIMUM = 1000
POLL_INTERVAL_S = 0.1
UNSUPPORTED_PROTOCOL = 132
LOGIN_FAILURE_CODES = (134, 135, 140)
RETAIN_NOT_SUPPORTED = 154
QOS_NOT_SUPPORTED = 155
PASSWORD_CREDENTIAL = "mqtt-password"


class BrokerError(Exception):
    """The connection failed or was lost. The message is the cause, then the remedy."""


class BrokerTimeoutError(BrokerError):
    def __init__(self, broker: BrokerAddress) -> None:
        super().__init__(f"{broker} does not respond in time; check the network, its latency and the broker's load")


class ConnectionRejectedError(BrokerError):
    def __init__(self, message: str, reason_code: int) -> None:
        super().__init__(message)
        self.reason_code = reason_code


ReceivedMessage = mqtt.MQTTMessage
type MessageHandler = Callable[[ReceivedMessage], None]


@dataclass(frozen=True)
class _ConnectOptions:
    protocol: MQTTProtocolVersion
    is_persistent: bool
    timeout_s: float
    keepalive_s: int
    will_qos: int = 1
    will_retain: bool = True


class Connection:
    def __init__(
        self, client: mqtt.Client, broker: BrokerAddress, on_message: MessageHandler, options: _ConnectOptions
    ) -> None:
        self._client = client
        self.broker = broker
        self.round_trip_s = 0.0  # from the CONNECT to its CONNACK
        self._requested_topics: list[str] = []
        self.denied_topics: list[str] | None = None  # of the last SUBSCRIBE; None until its SUBACK
        self._qos = 1
        self._can_retain = True
        self._connack_reason: ReasonCode | None = None
        self._pubacks: list[tuple[int, ReasonCode]] = []
        self.max_in_flight = 20
        self.version = "5" if client.protocol == mqtt.MQTTv5 else "3.1.1"
        client.on_connect = lambda _client, _data, _flags, reason, properties: self._handle_connack(reason, properties)
        client.on_publish = lambda _client, _data, mid, reason, _properties: self._pubacks.append((mid, reason))
        client.on_message = lambda _client, _data, message: on_message(message)
        client.on_subscribe = lambda _client, _data, _mid, reasons, _properties: self._handle_suback(reasons)
        client.on_socket_open = _disable_nagle
        try:
            self._connect(options)
            self._wait_for_connack(options.timeout_s)
        except BaseException:
            self.abort()
            raise

    def _handle_connack(self, reason: ReasonCode, properties: object) -> None:
        self._connack_reason = reason
        self.max_in_flight = getattr(properties, "ReceiveMaximum", self.max_in_flight)  # paho enforces none of these
        self._qos = min(getattr(properties, "MaximumQoS", 1), 1)
        self._can_retain = bool(getattr(properties, "RetainAvailable", True))

    def _handle_suback(self, reasons: list[ReasonCode]) -> None:
        results = zip(self._requested_topics, reasons, strict=False)
        self.denied_topics = [topic for topic, reason in results if reason.is_failure]

    @property
    def limitation(self) -> str | None:
        """The required features that the broker lacks. Messages are then published without them."""
        features = {"QoS 1": self._qos, "retained messages": self._can_retain}
        missing = [feature for feature, is_supported in features.items() if not is_supported]
        return f"{self.broker} does not support {' or '.join(missing)}" if missing else None

    @property
    def response_timeout_s(self) -> float:
        return max(MIN_RESPONSE_TIMEOUT_S, TIMEOUT_ROUND_TRIPS * self.round_trip_s)

    @property
    def broker_certificate(self) -> bytes | None:
        sock = self._client.socket()
        return sock.getpeercert(binary_form=True) if isinstance(sock, ssl.SSLSocket) else None

    def _connect(self, options: _ConnectOptions) -> None:
        self._client.connect_timeout = options.timeout_s
        session_options: dict[str, Any] = {}
        if options.is_persistent and self.version == "5":
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.SessionExpiryInterval = SESSION_EXPIRY_S
            properties.ReceiveMaximum = RECEIVE_MAXIMUM
            session_options = {"clean_start": False, "properties": properties}
        try:
            self._client.connect(self.broker.host, self.broker.port, options.keepalive_s, **session_options)
        except ssl.SSLCertVerificationError as error:
            cause = error.verify_message.rstrip(".")
            raise BrokerError(
                f"{self.broker} is not trusted: {cause}; check mqtt.ca_file, the host name and the clock"
            ) from None
        except TimeoutError:
            raise BrokerTimeoutError(self.broker) from None
        except OSError as error:
            raise BrokerError(
                f"cannot reach {self.broker}: {format_exception_cause(error)}; check its address, and that it runs"
            ) from None

    def _wait_for_connack(self, timeout_s: float) -> None:
        sent_at = time.monotonic()
        with contextlib.suppress(BrokerError):
            while self._connack_reason is None and time.monotonic() - sent_at < timeout_s:
                self.poll(POLL_INTERVAL_S)
        self.round_trip_s = time.monotonic() - sent_at
        reason = self._connack_reason
        if reason is None and self.round_trip_s >= timeout_s:
            raise BrokerTimeoutError(self.broker)
        if reason is None:
            raise BrokerError(
                f"{self.broker} sent no MQTT CONNACK; check the port, mqtts://, that mqtt.cert_file is set and "
                "neither revoked nor expired, and that mqtt.protocol is auto"
            )
        if reason.is_failure:
            raise ConnectionRejectedError(f"{self.broker} rejects {_format_rejection(reason)}", reason.value)

    def publish(self, message: Message, *, retain: bool = False) -> int:
        return self.publish_payload(message.topic, message.encode_payload(), retain=retain)

    def publish_payload(self, topic: str, payload: str | bytes, *, retain: bool = False) -> int:
        """Publish an encoded `payload`, and return the packet id under which `poll` reports its PUBACK."""
        return self._client.publish(topic, payload, self._qos, retain and self._can_retain).mid

    def subscribe(self, qos_by_topic: Mapping[str, int], *, wait_for_ack: bool = True) -> None:
        """Send a SUBSCRIBE. `wait_for_ack` discards the PUBACKs that arrive meanwhile, so use it before publishing."""
        self._requested_topics = list(qos_by_topic)
        self.denied_topics = None
        deadline = time.monotonic() + self.response_timeout_s
        self._client.subscribe(list(qos_by_topic.items()))
        while wait_for_ack and self.denied_topics is None and time.monotonic() < deadline:
            self.poll(POLL_INTERVAL_S)
        if self.denied_topics:
            raise BrokerError(f"{self.broker} rejects a subscription to {', '.join(self.denied_topics)}; check its ACL")

    def acknowledge(self, packet_id: int) -> None:
        """Send the PUBACK for `packet_id`. In a persistent session, the broker redelivers the message until then."""
        self._client.ack(packet_id, qos=1)

    def poll(self, timeout_s: float, wake_socket: socket.socket | None = None) -> list[tuple[int, ReasonCode]]:
        """Wait for the broker or `wake_socket`, do the network I/O, and return the PUBACKs' packet ids and reasons."""
        client = self._client
        sock = client.socket()
        is_lost = sock is None
        if sock is not None:
            has_tls_data = isinstance(sock, ssl.SSLSocket) and sock.pending()
            writers = [sock] if client.want_write() else []
            readable, writable, _ = select.select(
                [sock, *filter(None, [wake_socket])], writers, [], 0 if has_tls_data or self._pubacks else timeout_s
            )
            try:
                is_readable = has_tls_data or sock in readable
                is_lost = bool((is_readable and client.loop_read()) or (writable and client.loop_write()))
                if self._connack_reason is not None:  # until then, paho would use the keepalive as a timeout
                    is_lost = is_lost or bool(client.loop_misc())
            except Exception:  # paho raises arbitrary exceptions on a malformed packet
                is_lost = True
        pubacks, self._pubacks = self._pubacks, []
        if is_lost and not pubacks:
            raise BrokerError(f"lost the connection to {self.broker}; check the broker and the network")
        return pubacks

    def close(self) -> None:
        """Send a DISCONNECT, so that the broker discards the will."""
        self._client.disconnect()
        self.abort()

    def abort(self) -> None:
        if sock := self._client.socket():
            sock.close()


def _format_rejection(reason: ReasonCode) -> str:
    if reason.value == UNSUPPORTED_PROTOCOL:
        return "this version of MQTT; set mqtt.protocol to auto"
    if reason.value in LOGIN_FAILURE_CODES:
        return f"the connection: {reason}; check the user name and password"
    return f"the connection: {reason}; check the broker's settings and its log"


def _disable_nagle(_client: mqtt.Client, _data: object, sock: Any) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # otherwise an alert may be delayed by 40 ms


class ConnectionFactory:
    """Opens connections to `broker`. It reads the credentials at once, so that a wrong path fails at start-up."""

    def __init__(
        self, broker: BrokerAddress, settings: MqttSettings, client_id: str, *, is_persistent: bool = False
    ) -> None:
        self.broker = broker
        self._settings = settings
        self._client_id = client_id
        self._is_persistent = is_persistent
        self._username = settings.username or broker.username
        self._min_timeout_s = 0.0  # follows from the round trip of the last connection
        self.broker_certificate: bytes | None = None  # as DER, from the last connection
        self.reload_credentials()

    def copy_with_client_id(self, client_id: str) -> Self:
        factory = copy.copy(self)
        factory._client_id = client_id
        return factory

    def reload_credentials(self) -> None:
        """Read the password file and the certificates for subsequent connections."""
        password = _load_password(self._settings) or self.broker.password
        self._tls_context = _create_tls_context(self._settings) if self.broker.tls else None
        self._password = password

    def connect(
        self,
        will: Message | None = None,
        on_message: MessageHandler = lambda _: None,
        timeout_s: float = MAX_CONNECT_TIMEOUT_S,
    ) -> Connection:
        """Connect, downgrading only an option that the broker explicitly rejects: MQTT 3.1.1 hides ACL denials."""
        options = _ConnectOptions(
            protocol=mqtt.MQTTv311 if self._settings.protocol == "3.1.1" else mqtt.MQTTv5,
            is_persistent=self._is_persistent,
            timeout_s=min(max(timeout_s, self._min_timeout_s), MAX_CONNECT_TIMEOUT_S),
            keepalive_s=max(MIN_KEEPALIVE_S, math.ceil(self._min_timeout_s)),
        )
        while True:
            try:
                return self._open_connection(options, will, on_message)
            except ConnectionRejectedError as error:
                fallbacks = {
                    RETAIN_NOT_SUPPORTED: replace(options, will_retain=False),
                    QOS_NOT_SUPPORTED: replace(options, will_qos=0),
                }
                if self._settings.protocol == "auto":
                    fallbacks[UNSUPPORTED_PROTOCOL] = replace(options, protocol=mqtt.MQTTv311)
                if fallbacks.get(error.reason_code, options) == options:
                    raise
                options = fallbacks[error.reason_code]

    def _open_connection(
        self, options: _ConnectOptions, will: Message | None, on_message: MessageHandler
    ) -> Connection:
        client = BoundedClient(
            CallbackAPIVersion.VERSION2,
            self._client_id,
            clean_session=None if options.protocol == mqtt.MQTTv5 else not self._is_persistent,
            protocol=options.protocol,
            reconnect_on_failure=False,
            manual_ack=self._is_persistent,
        )
        if self._username:
            client.username_pw_set(self._username, self._password)
        if self._tls_context:
            client.tls_set_context(self._tls_context)
        if will:
            client.will_set(will.topic, will.encode_payload(), options.will_qos, options.will_retain)
        connection = Connection(client, self.broker, on_message, options)
        self._min_timeout_s = TIMEOUT_ROUND_TRIPS * connection.round_trip_s
        self.broker_certificate = connection.broker_certificate
        return connection


def _load_password(settings: MqttSettings) -> str | None:
    path = settings.password_file
    if path is None and (credentials_directory := os.environ.get("CREDENTIALS_DIRECTORY")):
        credential_path = Path(credentials_directory, PASSWORD_CREDENTIAL)
        path = credential_path if os.path.exists(credential_path) else None
    return read_password(path, "mqtt.password_file")


def _create_tls_context(settings: MqttSettings) -> ssl.SSLContext:
    setting_name = "ca_file"
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
        setting_name = "cert_file or key_file"
        if settings.cert_file:
            context.load_cert_chain(settings.cert_file, settings.key_file, password="")  # never prompt
    except OSError as error:
        raise InputError(f"mqtt.{setting_name}: {error.strerror}; give a readable, unencrypted PEM file") from None
    return context
