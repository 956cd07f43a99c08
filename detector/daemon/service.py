"""Assembles the daemon's components, runs them, and shuts them down in order."""

import logging
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from detector.audio.source import Source
from detector.core.pipeline import Pipeline
from detector.daemon.box_id import get_box_id
from detector.daemon.delivery.mqtt_publisher import MqttPublisher
from detector.daemon.delivery.outbox import Outbox
from detector.daemon.delivery.outbox_codec import BoxAddress
from detector.daemon.delivery.replay import ReplayHandler
from detector.daemon.delivery.sink import Sink
from detector.daemon.delivery.stdout_sink import StdoutSink
from detector.daemon.detection.audio_input import AudioInput
from detector.daemon.detection.event_merger import EventMerger
from detector.daemon.detection.loop import DetectionLoop
from detector.daemon.monitoring import bridge_state, linux
from detector.daemon.monitoring.certificate_expiry import CertificateExpiryMonitor
from detector.daemon.monitoring.duplicate_detection import DuplicateBoxDetector
from detector.daemon.monitoring.level_floor import LevelFloorMonitor
from detector.daemon.monitoring.metrics import Metrics
from detector.daemon.remote_control.config_manager import ConfigManager
from detector.daemon.remote_control.config_worker import ConfigWorker
from detector.daemon.reporting.alert_sender import AlertSender
from detector.daemon.reporting.event_dispatcher import EventDispatcher
from detector.daemon.reporting.phase_reporter import PhaseReporter
from detector.daemon.reporting.status_reporter import StatusReporter, get_internal_error_problems
from detector.daemon.self_test.runner import SelfTestRunner
from detector.daemon.supervisor import Supervisor
from detector.daemon.vehicle_telemetry import VehicleTelemetry
from detector.error_boundary import ErrorBoundary
from detector.protocol.codec import Message, get_topic
from detector.protocol.message_factory import MessageFactory
from detector.protocol.messages import ShoutMessage, StatusMessage
from detector.protocol.mqtt.connection import ConnectionFactory
from detector.protocol.problems import DeliveryProblem
from detector.protocol.reports import AlertContext
from detector.settings.loader import Settings
from detector.settings.validators import parse_listen_address

log = logging.getLogger(__name__)

CLOSE_TIMEOUT_S = 2.0
DRAIN_TIMEOUT_S = 60.0
DRAIN_POLL_INTERVAL_S = 0.02


def create_message_factory(
    settings: Settings, version: str = "", *, box: str | None = None, is_test: bool = False
) -> MessageFactory:
    return MessageFactory(settings.topic_prefix, settings.train, settings.carriage, version, box=box, is_test=is_test)


def create_last_will(message_factory: MessageFactory) -> Message:
    return message_factory.create_status(time.time(), "lost", {})


def run_service(
    settings: Settings,
    sources: Mapping[str, Source],
    should_stop: Callable[[], bool],
    metrics: Metrics | None = None,
    *,
    is_test: bool = False,
    supervisor: Supervisor | None = None,
) -> bool:
    """Run until `should_stop()` is true or all `sources` end. Return False if their alerts remain undelivered.

    With `is_test`, the daemon flags its alerts as tests, publishes nothing else, and accepts no requests.
    """
    with ExitStack() as stack:
        daemon = _Daemon(stack, settings, sources, metrics or Metrics(), supervisor or Supervisor(), is_test=is_test)
        linux.release_free_memory()
        linux.notify_systemd("READY=1")
        stack.callback(linux.notify_systemd, "STOPPING=1")
        daemon.loop.run(settings.microphone, should_stop)
        return _drain_sink(daemon.sink, should_stop)


class _Daemon:
    """Creates the components, and registers their shutdown on `stack`."""

    def __init__(
        self,
        stack: ExitStack,
        settings: Settings,
        sources: Mapping[str, Source],
        metrics: Metrics,
        supervisor: Supervisor,
        *,
        is_test: bool,
    ) -> None:
        self._settings = settings
        self._metrics = metrics
        self._supervisor = supervisor
        self._errors = errors = ErrorBoundary()
        self._vehicle = VehicleTelemetry(settings.vehicle)
        self._certificates = CertificateExpiryMonitor(settings.mqtt, errors, self._get_broker_certificate)
        self._config = ConfigManager(replace(settings, remote_control=False) if is_test else settings, errors)
        has_id = settings.broker and not is_test  # without a broker, the daemon writes no state
        box = get_box_id(settings.state_directory) if has_id else None
        model_version = self._config.effective_config.model.description.version
        self._message_factory = factory = create_message_factory(settings, model_version, box=box, is_test=is_test)
        self._duplicates = DuplicateBoxDetector(factory)
        self._connection_factory: ConnectionFactory | None = None

        self.sink = self._open_sink()
        stack.callback(self.sink.close, CLOSE_TIMEOUT_S)
        metrics.register_components(self.sink, self._vehicle, errors, has_broker=bool(settings.broker))
        self._status = StatusReporter(factory, self.sink, self._publish_retained, metrics, errors)
        self._status.providers += [self._config, self._certificates]
        stack.push(self._publish_final_status)
        self._phase = PhaseReporter(factory, self._publish_retained, metrics, self._vehicle)
        with errors.guard("phase"):
            self._phase.publish_if_changed(time.monotonic())
        self._alerts = AlertSender(factory, self.sink, metrics, self._get_alert_context, has_onvif=settings.mqtt.onvif)
        self.loop = self._create_loop(sources)

        for topic in settings.vehicle.topics:
            self.sink.subscribe(topic, self._vehicle.handle_message)
        if not is_test:
            self._start_request_handlers(stack)
        if address := parse_listen_address(settings.metrics):
            from detector.daemon.monitoring.http_server import MonitoringServer

            stack.callback(MonitoringServer(address, metrics.registry, self._get_problems, errors).close)

    def _open_sink(self) -> Sink:
        settings = self._settings
        factory = self._message_factory
        if settings.broker is None:
            log.warning("no broker is configured, so messages are printed as JSON lines; set one with --broker")
            return StdoutSink(sys.stdout.fileno())
        # Unless the broker assigns client ids, boxes cloned from one disk image then cannot evict each other.
        self._connection_factory = ConnectionFactory(settings.broker, settings.mqtt, f"shout{factory.boot}")
        mqtt = settings.mqtt
        outbox = Outbox(
            settings.state_directory,
            mqtt.outbox_messages,
            self._metrics.record_milestone,
            mqtt.journal_messages,
            errors=self._errors,
            address=BoxAddress(factory.prefix, settings.train, settings.carriage),
        )
        publisher = MqttPublisher(
            self._connection_factory,
            outbox,
            lambda: None if factory.is_test else create_last_will(factory),
            errors=self._errors,
            echo_topics=[get_topic(factory.prefix, message_type) for message_type in (ShoutMessage, StatusMessage)],
        )
        if not factory.is_test:
            replayer = ReplayHandler(
                outbox, factory, publisher.publish_response, lambda: bool(self._duplicates.problems)
            )
            publisher.subscribe(replayer.topic, replayer.handle_request)
        return publisher

    def _create_loop(self, sources: Mapping[str, Source]) -> DetectionLoop:
        config = self._config.effective_config
        names = [microphone.name for microphone in self._settings.placements]
        pipeline = Pipeline(config.model.create_stream(len(names)), config.rule, self._metrics.get_stage_timer)
        for microphone, rule in enumerate(config.rules.values()):
            pipeline.set_rule(microphone, rule)
        dispatcher = EventDispatcher(
            EventMerger(names, pipeline.rate_hz), self._alerts, self._phase, self._status, self._errors
        )
        inputs = [AudioInput(name, source, self._settings) for name, source in sources.items()]
        return DetectionLoop(inputs, pipeline, dispatcher, self._metrics, self._errors)

    def _start_request_handlers(self, stack: ExitStack) -> None:
        config = self._config
        level_floor = LevelFloorMonitor(
            lambda: self._metrics.microphones,
            lambda: config.effective_config.rules,
            self._settings.microphone.fault_delay_s,
        )
        self_test = SelfTestRunner(
            lambda: config.settings,
            lambda: config.effective_config.model,
            lambda: config.effective_config.rules,
            lambda: self._metrics.microphones,
            lambda: level_floor.problems,
            self.loop,
            self._alerts,
            self._message_factory,
            self._errors,
        )
        stack.callback(self_test.close)
        self.sink.subscribe(
            self._duplicates.topic, partial(self._duplicates.handle_status, self._status.request_heartbeat)
        )
        self.sink.subscribe(self_test.topic, self_test.handle_request)
        bridge = bridge_state.BridgeMonitor(self._settings.topic_prefix, lambda: self._certificates.train)
        if bridge.train:
            self.sink.subscribe(bridge_state.TOPIC_FILTER, bridge.handle_message, is_optional=True)
            self._status.providers.append(bridge)
        worker = ConfigWorker(config, self.loop, self.sink, self._reload_credentials, self._errors)
        stack.callback(worker.close)
        self._supervisor.set_reload_handler(worker.request_reload)
        self._status.providers += [self._duplicates, self_test, level_floor, worker]

    def _reload_credentials(self) -> None:
        if self._connection_factory:
            self._connection_factory.reload_credentials()
        self._certificates.reload_certificates()

    def _get_broker_certificate(self) -> bytes | None:
        return self._connection_factory.broker_certificate if self._connection_factory else None

    def _publish_retained(self, message: Message) -> None:
        if not self._message_factory.is_test:  # a test run must not overwrite the real box's retained state
            self.sink.publish_retained(message)

    def _get_alert_context(self) -> AlertContext:
        """Omit the optional fields if they raise, so that the alert is still sent."""
        context = AlertContext(environment=self._phase.state)
        with self._errors.guard("alert_context"):
            context = replace(context, quiet=self._config.store.quiet_until_s is not None)
            next_stop, position = self._vehicle.next_stop, self._vehicle.position
            return replace(context, next_stop=next_stop, position=position, clock_synced=linux.is_clock_synced())
        return context

    def _get_problems(self) -> dict[str, str]:
        problems = self.loop.get_problems() | get_internal_error_problems(self._errors)
        if connection_error := self.sink.connection_problem:
            problems[DeliveryProblem.BROKER_UNREACHABLE] = connection_error
        return problems

    def _publish_final_status(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._status.publish_final_status(has_crashed=error_type is not None or self._supervisor.has_failed)


def _drain_sink(sink: Sink, should_stop: Callable[[], bool]) -> bool:
    """Wait until `sink` has delivered everything or `should_stop()` is true. Return False on a timeout."""
    deadline = time.monotonic() + DRAIN_TIMEOUT_S
    while sink.pending_count and not should_stop():
        if time.monotonic() > deadline:
            cause = sink.connection_problem or next(iter(sink.problems.values()), "the broker is slow")
            log.error("%d messages are undelivered and wait for the next run: %s", sink.pending_count, cause)
            return False
        linux.notify_systemd("WATCHDOG=1")
        time.sleep(DRAIN_POLL_INTERVAL_S)
    return True
