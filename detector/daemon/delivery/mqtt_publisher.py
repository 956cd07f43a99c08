"""Publishes to the broker on its own thread. No method that the detection loop calls here blocks."""

import contextlib
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from detector.daemon.delivery.echo_check import EchoTracker, UnconfirmedAlerts
from detector.daemon.delivery.outbox import Outbox
from detector.daemon.delivery.subscriptions import SubscriptionManager
from detector.error_boundary import REPORT_DURATION_S, ErrorBoundary
from detector.protocol.codec import Alert, Message
from detector.protocol.messages import REPLAY_BURST, JournalSpan
from detector.protocol.mqtt.connection import Connection, ConnectionFactory, MessageHandler, ReceivedMessage
from detector.protocol.mqtt.in_flight import InFlightWindow
from detector.protocol.mqtt.reconnect import Reconnector
from detector.protocol.problems import DeliveryProblem

ALERT_WINDOW_SIZE = 8  # a live alert never queues behind more messages than this
RETRY_DELAY_S = 3.0
MAX_RETRIES_PER_S = 100  # so that many failing alerts neither occupy the CPU nor starve those behind them
POLL_TIMEOUT_S = 1.0
NO_ECHO_REASON = "its messages do not come back, so under MQTT 3.1.1 this box may not write it, or may not read it"


@dataclass(frozen=True)
class _Publication:
    topic: str
    outbox_key: str | None = None  # None for retained state and for responses
    needs_echo: bool = False  # its PUBACK proves nothing


@dataclass
class _Session:
    """The state of one connection."""

    connection: Connection
    window: InFlightWindow[_Publication]
    echoes: EchoTracker[_Publication]
    echo_topics: Collection[str]
    retained: dict[str, Message] = field(default_factory=dict)  # as published; a restarted broker has lost them
    retry_at: dict[str, float] = field(default_factory=dict)  # by denied topic or failed outbox key

    def defer_retry(self, topic_or_key: str) -> None:
        self.retry_at[topic_or_key] = time.monotonic() + max(RETRY_DELAY_S, len(self.retry_at) / MAX_RETRIES_PER_S)


class MqttPublisher:
    """Under MQTT 3.1.1, a message on one of `echo_topics` counts as delivered only when it comes back."""

    def __init__(
        self,
        connection_factory: ConnectionFactory,
        outbox: Outbox,
        create_will: Callable[[], Message | None],
        *,
        errors: ErrorBoundary,
        echo_topics: Collection[str] = (),
    ) -> None:
        self._outbox = outbox
        self._create_will = create_will
        self._errors = errors
        self._echo_topics = echo_topics
        self._connection_factory = connection_factory
        self._reconnector = Reconnector(connection_factory.broker, errors)
        self._session: _Session | None = None
        self._unconfirmed = UnconfirmedAlerts()
        self._subscriptions = SubscriptionManager(errors)
        self._retained: dict[str, Message] = {}
        self._responses: deque[Message] = deque(maxlen=REPLAY_BURST)
        self._denials: dict[str, tuple[str, float]] = {}  # the cause and its monotonic time, by topic
        self._broker_limitation: str | None = None
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_reader.setblocking(False)
        self._wake_writer.setblocking(False)
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_thread, name="publisher", daemon=True)
        self._thread.start()

    @property
    def problems(self) -> dict[str, str]:
        cutoff = time.monotonic() - REPORT_DURATION_S  # nothing may be published on a denied topic again
        denials = (cause for cause, denied_at in self._denials.copy().values() if denied_at > cutoff)
        causes = {
            DeliveryProblem.PUBLISH_DENIED: next(denials, None),
            DeliveryProblem.CONNECTION_UNSTABLE: self._reconnector.instability,
            DeliveryProblem.BROKER_LIMITED: self._broker_limitation,
        }
        problems: dict[str, str] = {code: code.format_detail(cause) for code, cause in causes.items() if cause}
        return self._outbox.problems | self._subscriptions.problems | problems

    @property
    def connection_problem(self) -> str | None:
        return self._reconnector.problem

    @property
    def pending_count(self) -> int:
        return len(self._outbox)

    @property
    def lost_count(self) -> int:
        return self._outbox.lost_count

    @property
    def journal_spans(self) -> tuple[JournalSpan, ...]:
        return self._outbox.journal_spans

    @property
    def unlisted_boot_count(self) -> int:
        return self._outbox.unlisted_boot_count

    def send_alert(self, alert: Alert, captured_at: float) -> None:
        self._outbox.add_alert(alert, captured_at)
        self._wake_thread()

    def publish_retained(self, message: Message) -> None:
        self._retained[message.topic] = message
        self._wake_thread()

    def publish_response(self, message: Message) -> None:
        """Publish `message` at most once. A requester that gets no response repeats its request."""
        self._responses.append(message)
        self._wake_thread()

    def subscribe(self, topic: str, handler: MessageHandler, *, is_optional: bool = False) -> None:
        self._subscriptions.add_handler(topic, handler, is_optional=is_optional)
        self._wake_thread()

    def close(self, timeout_s: float) -> None:
        """Deliver as much as `timeout_s` allows. The rest stays on disk."""
        self._stop_event.set()
        self._wake_thread()
        self._thread.join(timeout_s / 2)
        self._outbox.close(timeout_s / 2)

    def _wake_thread(self) -> None:
        with contextlib.suppress(OSError):  # the socket is full, so the thread wakes anyway, or it is closed
            self._wake_writer.send(b".")

    def _run_thread(self) -> None:
        with self._wake_reader, self._wake_writer:
            self._reconnector.run(self._open_connection, self._serve_connection, self._stop_event)

    def _open_connection(self, timeout_s: float) -> Connection:
        will = None
        with self._errors.guard("mqtt_will"):
            will = self._create_will()
        return self._connection_factory.connect(will, self._handle_message, timeout_s)

    def _handle_message(self, message: ReceivedMessage) -> None:
        if self._session:
            self._session.echoes.handle_message(message)
        self._subscriptions.dispatch_message(message)

    def _serve_connection(self, connection: Connection) -> None:
        """Publish until `close` has been called and no message is in flight."""
        self._broker_limitation = connection.limitation
        echo_topics = self._echo_topics if connection.version == "3.1.1" else ()
        self._subscriptions.reset_session(time.monotonic(), echo_topics)
        timeout_s = connection.response_timeout_s
        session = _Session(connection, InFlightWindow(connection, timeout_s), EchoTracker(timeout_s), echo_topics)
        self._session = session
        while True:
            now = time.monotonic()
            is_stopping = self._stop_event.is_set()
            session.retry_at = {name: deadline for name, deadline in session.retry_at.items() if now < deadline}
            for task in (self._renew_subscriptions, self._send_alerts, self._send_retained, self._send_responses):
                with self._errors.guard("publisher_task"):
                    task(session)
            if is_stopping and not session.window and not session.echoes.pending_tokens:
                return
            for publication, denial in self._poll_results(session):
                with self._errors.guard("publisher_puback") as result:
                    self._handle_result(session, publication, denial)
                if result.has_failed:  # otherwise it would be published again in a busy loop
                    session.defer_retry(publication.outbox_key or publication.topic)
            with contextlib.suppress(BlockingIOError):
                self._wake_reader.recv(4096)

    def _poll_results(self, session: _Session) -> list[tuple[_Publication, str | None]]:
        """Return each publication whose outcome is now known, with the reason if it was denied."""
        pubacks = session.window.poll(POLL_TIMEOUT_S, self._wake_reader)
        results = [(publication, denial) for publication, denial in pubacks if not publication.needs_echo]
        for publication, has_returned in session.echoes.pop_results(unacknowledged=set(session.window)):
            is_denied = not has_returned and publication.topic not in self._subscriptions.denied_topics
            results.append((publication, NO_ECHO_REASON if is_denied else None))
        return results

    def _publish_payload(self, session: _Session, topic: str, payload: bytes, outbox_key: str | None = None) -> None:
        """Publish the alert `outbox_key`, or else retained state."""
        needs_echo = topic in session.echo_topics and topic not in self._subscriptions.denied_topics
        publication = _Publication(topic, outbox_key, needs_echo)
        session.window.publish(publication, topic, payload, retain=outbox_key is None)
        if needs_echo:
            session.echoes.expect_echo(publication, topic, payload)

    def _renew_subscriptions(self, session: _Session) -> None:
        self._subscriptions.subscribe_if_due(session.connection, time.monotonic())

    def _send_alerts(self, session: _Session) -> None:
        window = session.window
        self._unconfirmed.release_one_if_due()
        excluded = {publication.outbox_key for publication in (*window, *session.echoes.pending_tokens)}
        excluded.update(session.retry_at, self._unconfirmed.keys)
        for item in self._outbox.get_transmissions(time.monotonic(), window.count_free(ALERT_WINDOW_SIZE), excluded):
            with self._errors.guard("publisher_message") as result:
                self._publish_payload(session, item.topic, item.payload, item.key)
            if result.has_failed:  # it stays in the outbox, and the next alert gets its slot at once
                session.defer_retry(item.key)
                self._wake_thread()

    def _send_retained(self, session: _Session) -> None:
        for topic, message in self._retained.copy().items():
            is_due = session.retained.get(topic) is not message and topic not in session.retry_at
            if is_due and session.window.count_free():
                with self._errors.guard("publisher_message") as result:
                    self._publish_payload(session, topic, message.encode_payload().encode())
                    session.retained[topic] = message
                if result.has_failed:
                    session.defer_retry(topic)

    def _send_responses(self, session: _Session) -> None:
        while self._responses and session.window.count_free():
            message = self._responses.popleft()
            session.window.publish(_Publication(message.topic), message.topic, message.encode_payload())

    def _handle_result(self, session: _Session, publication: _Publication, denial: str | None) -> None:
        topic, key = publication.topic, publication.outbox_key
        if denial is None:
            self._denials.pop(topic, None)
            if key:
                self._outbox.mark_delivered(key)
            if key and publication.needs_echo:
                self._unconfirmed.release_all()
            return
        self._denials[topic] = f"the broker rejects {topic}: {denial}", time.monotonic()
        if not publication.needs_echo:
            session.defer_retry(topic)
            session.retained.pop(topic, None)
        elif key:  # the topic is not deferred, because new alerts may well be delivered
            self._unconfirmed.add_key(key, self._outbox.max_transmission_count)
