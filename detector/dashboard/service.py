"""Constructs the dashboard's services. The mutable state behind them is not exposed."""

from collections import Counter
from collections.abc import Callable, Sequence

from detector.dashboard.clock import DAY_S, Clock
from detector.dashboard.fleet.audit_log import AuditLog
from detector.dashboard.fleet.credential_expiry import CredentialExpiryMonitor
from detector.dashboard.fleet.desired_state import DesiredStateManager
from detector.dashboard.fleet.gap_tracker import GapTracker
from detector.dashboard.fleet.health import HealthMonitor
from detector.dashboard.fleet.health_recorder import HealthRecorder
from detector.dashboard.fleet.inventory import FleetInventory
from detector.dashboard.fleet.operations import FleetOperations
from detector.dashboard.fleet.roster_file import apply_roster_file
from detector.dashboard.history.incident_reader import IncidentReader
from detector.dashboard.history.search import HistoryReader
from detector.dashboard.incidents.acknowledgements import AcknowledgementHandler
from detector.dashboard.incidents.correlator import EventCorrelator
from detector.dashboard.incidents.operations import IncidentOperations
from detector.dashboard.incidents.repository import IncidentRepository
from detector.dashboard.incidents.state_channel import IncidentChannel
from detector.dashboard.incidents.state_publisher import IncidentStatePublisher
from detector.dashboard.incidents.tracker import IncidentTracker
from detector.dashboard.incidents.verdict_publisher import VerdictPublisher
from detector.dashboard.ingestion.box_messages import BoxMessageHandler
from detector.dashboard.ingestion.clock_offsets import ClockOffsets
from detector.dashboard.live_updates import LivePublisher
from detector.dashboard.message_router import MessageRouter
from detector.dashboard.metrics import FleetCollector
from detector.dashboard.notifications.carriage_faults import CarriageFaultMonitor
from detector.dashboard.notifications.dispatcher import NotificationDispatcher
from detector.dashboard.notifications.notification import Channel
from detector.dashboard.periodic_tasks import PeriodicTasks
from detector.dashboard.publish_queue import PublishQueue
from detector.dashboard.status import StatusMonitor
from detector.dashboard.storage.database import Database
from detector.dashboard.storage.identity import MqttIdentity
from detector.settings.loader import Settings


class DashboardServices:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        clock: Clock,
        get_broker_problem: Callable[[], str | None],
        channels: Sequence[Channel] = (),
    ) -> None:
        options = settings.dashboard
        self.clock = clock
        self.errors = database.errors
        self.camera_url = options.camera_url
        self.page_url = options.page_url
        self.identity = MqttIdentity(database)
        self.publish_queue = queue = PublishQueue(database, settings.mqtt, self.identity, clock)

        repository = IncidentRepository(database)
        tracker = IncidentTracker(repository, clock, database.errors, options.escalate_after_s)
        tracker.add_listener(VerdictPublisher(queue).handle_entry)
        self.incident_states = states = IncidentStatePublisher(database, repository, tracker, queue, settings, clock)
        self.incident_channel = IncidentChannel(states, queue, settings.mqtt, clock)
        tracker.add_listener(states.handle_entry)
        correlator = EventCorrelator(repository, tracker, clock)
        acknowledgements = AcknowledgementHandler(database, repository, tracker, correlator, clock)
        recorder = HealthRecorder(database, clock)
        health = HealthMonitor(database, recorder, clock)
        boxes = BoxMessageHandler(repository, tracker, correlator, ClockOffsets(database, clock), health, clock)
        gaps = GapTracker(database, queue, clock)
        desired = DesiredStateManager(database, queue, clock)
        log = AuditLog(database, clock)
        self.notifications = notifications = NotificationDispatcher(
            channels, database, tracker, log, clock, options.page_url
        )
        tracker.add_listener(notifications.handle_entry)
        faults = CarriageFaultMonitor(database, health, options, clock, notifications.enqueue_notification)
        counts: Counter[str] = Counter()
        credentials = CredentialExpiryMonitor(options.expiry_file, clock)
        status = StatusMonitor(
            database, tracker, health, gaps, queue, notifications, counts, credentials, get_broker_problem, clock
        )

        self.live = live = LivePublisher(database, tracker, health, status, options.camera_url)
        self.history = HistoryReader(database.path, database.errors)
        self.incident_reader = IncidentReader(database, tracker)
        self.incidents = IncidentOperations(database, repository, tracker, correlator, live.publish_incidents)
        self.fleet = FleetOperations(database, health, gaps, desired, log, queue, clock)
        if options.roster_file:
            apply_roster_file(options.roster_file, self.fleet, database)
        self.inventory = FleetInventory(database, health, gaps, desired)
        self.metrics = FleetCollector(database, status, tracker, health, gaps, notifications, counts, credentials)
        handlers = (boxes, acknowledgements, states, health, gaps, desired)
        self.router = MessageRouter(database, *handlers, log, queue, live, counts, settings.mqtt, clock)
        retention_s = options.retention_days * DAY_S
        monitors = (tracker, states, health, recorder, gaps, live, notifications, faults)
        self.tasks = PeriodicTasks(database, self.history, *monitors, get_broker_problem, retention_s, clock)
