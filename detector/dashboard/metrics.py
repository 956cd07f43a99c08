"""Exports the fleet to Prometheus, which cannot scrape a train."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from detector.dashboard.errors import EntryPoint
from detector.dashboard.fleet.carriage import IN_SERVICE_STATES, Carriage
from detector.dashboard.fleet.credential_expiry import CredentialExpiry, CredentialExpiryMonitor
from detector.dashboard.fleet.gap_tracker import GapTracker
from detector.dashboard.fleet.health import HealthMonitor
from detector.dashboard.incidents.incident import Incident
from detector.dashboard.incidents.tracker import IncidentTracker
from detector.dashboard.notifications.channel_queue import ChannelStatus
from detector.dashboard.notifications.dispatcher import NotificationDispatcher
from detector.dashboard.status import StatusMonitor
from detector.dashboard.storage.database import Database
from detector.protocol.codec import SKIP_REASONS
from detector.protocol.problems import BoxProblem

PREFIX = "shout_fleet_"
MAX_INCIDENT_SERIES = 200


@dataclass(frozen=True, eq=False)
class FleetCollector:
    _database: Database
    _status: StatusMonitor
    _tracker: IncidentTracker
    _health: HealthMonitor
    _gaps: GapTracker
    _notifications: NotificationDispatcher
    _message_counts: Counter[str]
    _credentials: CredentialExpiryMonitor

    def collect(self) -> list[Metric]:
        with self._database.lock:
            metrics = [*self._build_gauges(), *self._build_counters()]
            metrics += _build_notification_metrics(self._notifications.list_statuses())
            carriages = self._health.copy_carriages()
        return [*metrics, *_build_carriage_metrics([carriage for carriage in carriages if carriage.is_in_service])]

    def _build_gauges(self) -> Iterator[Metric]:
        status = self._status.get_status()
        escalated = [incident for incident in self._tracker.list_open_alarms() if incident.is_escalated]
        yield _build_escalated_metric(escalated)
        yield _build_expiry_metric(self._credentials.expiries)
        expiring_count = len(self._credentials.list_expiring())
        for name, help_text, value in (
            ("broker_connected", "1 while the dashboard is connected", status.problems.broker is None),
            ("storage_writable", "1 while the history can be written", status.problems.storage is None),
            ("publish_denied", "1 while the broker denies a type of message", status.problems.publishing is not None),
            ("clock_wrong", "1 while most boxes disagree with the dashboard's clock", status.problems.clock),
            ("expiring_credentials", "Certificates and revocation lists that expire within 90 days", expiring_count),
            ("open_alarms", "Incidents that nobody has closed", status.open_alarms),
            ("escalated_alarms", "Incidents that nobody has taken in time", len(escalated)),
            ("alarm_waiting_seconds", "Longest wait of an incident to be taken", self._tracker.get_max_wait_s()),
            ("alerts_missing", "Alerts that boxes have sent, and that have not arrived yet", status.alerts_missing),
        ):
            yield GaugeMetricFamily(PREFIX + name, help_text, value)

    def _build_counters(self) -> Iterator[Metric]:
        for name, help_text, value in (
            ("messages", "Messages received", self._message_counts["received"]),
            ("alerts_recovered", "Missing alerts that a box has sent again", self._gaps.recovered_count),
            ("alerts_lost", "Missing alerts that are unrecoverable", self._gaps.lost_count),
        ):
            yield CounterMetricFamily(PREFIX + name, help_text, value)
        labelled: tuple[tuple[str, str, str, Iterable[str], Mapping[str, int]], ...] = (
            ("messages_skipped", "Messages that could not be used", "reason", SKIP_REASONS, self._message_counts),
            ("acknowledgements", "Verdicts on incidents", "verdict", ("real", "false"), self._tracker.verdict_counts),
            ("internal_errors", "Unexpected exceptions", "entry_point", EntryPoint, self._database.errors.error_counts),
        )
        for name, help_text, label, label_values, counts in labelled:
            counter = CounterMetricFamily(PREFIX + name, help_text, labels=[label])
            for label_value in label_values:
                counter.add_metric([label_value], counts.get(label_value, 0))
            yield counter


def _build_escalated_metric(incidents: list[Incident]) -> Metric:
    """Export the most recently escalated of `incidents`, so that a new one raises an alert despite any backlog."""
    labels = ["train", "carriage", "incident"]
    help_text = f"1 for each of the latest {MAX_INCIDENT_SERIES} escalated incidents"
    metric = GaugeMetricFamily(f"{PREFIX}escalated_incident", help_text, labels=labels)
    for incident in heapq.nlargest(MAX_INCIDENT_SERIES, incidents, lambda item: (item.waiting_since_s, item.number)):
        metric.add_metric([incident.train, incident.carriage, str(incident.number)], 1)
    return metric


def _build_expiry_metric(expiries: list[CredentialExpiry]) -> Metric:
    help_text = "When a certificate or a revocation list expires"
    gauge = GaugeMetricFamily(f"{PREFIX}credential_expiry_timestamp_seconds", help_text, labels=["name", "kind"])
    for expiry in expiries:
        gauge.add_metric([expiry.name, expiry.kind], expiry.unix_s)
    return gauge


def _build_notification_metrics(channels: list[ChannelStatus]) -> Iterator[Metric]:
    labels = ["target"]
    states = GaugeMetricFamily(
        f"{PREFIX}notification_target_up", "0 while deliveries to the target fail", labels=labels
    )
    pending = GaugeMetricFamily(f"{PREFIX}notifications_pending", "The target's queue length", labels=labels)
    failures = CounterMetricFamily(f"{PREFIX}notification_failures", "Failed delivery attempts", labels=labels)
    results = CounterMetricFamily(f"{PREFIX}notifications", "Sent, summarised or dropped", labels=[*labels, "result"])
    for channel in channels:
        states.add_metric([channel.name], channel.problem is None)
        pending.add_metric([channel.name], channel.pending)
        failures.add_metric([channel.name], channel.failures)
        for result, count in channel.results.items():
            results.add_metric([channel.name, result], count)
    yield from (states, pending, failures, results)


def _build_carriage_metrics(carriages: list[Carriage]) -> Iterator[Metric]:
    totals = GaugeMetricFamily(f"{PREFIX}carriages", "Carriages by health", labels=["health"])
    counts = Counter(carriage.health for carriage in carriages)
    for health in IN_SERVICE_STATES:
        totals.add_metric([health], counts[health])
    yield totals
    reachable = [carriage for carriage in carriages if carriage.is_reachable]
    quiet_count = sum(carriage.report.quiet_until_s is not None for carriage in reachable)
    yield GaugeMetricFamily(f"{PREFIX}quiet_carriages", "Carriages in a quiet period", quiet_count)
    duplicate_count = sum(BoxProblem.DUPLICATE_BOX in carriage.problems for carriage in reachable)
    yield GaugeMetricFamily(f"{PREFIX}duplicate_carriages", "Carriages that two boxes report for", duplicate_count)

    labels = ["train", "carriage"]
    states = GaugeMetricFamily(f"{PREFIX}carriage_health", "1 for the current health", labels=[*labels, "health"])
    levels = GaugeMetricFamily(f"{PREFIX}carriage_level_dbfs", "The loudest microphone's level", labels=labels)
    for carriage in carriages:
        states.add_metric([carriage.train, carriage.carriage, carriage.health], 1)
        if carriage.level_dbfs is not None:
            levels.add_metric([carriage.train, carriage.carriage], carriage.level_dbfs)
    yield from (states, levels)
