"""Converts the timestamps of a measurement to latencies per alert and per alarm, and computes their percentiles."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from detector.bench.envelope import estimate_path_delay_s
from detector.bench.measurement import Measurement
from detector.core.types import FloatArray
from detector.offline.evaluation.event_metrics import MATCH_TOLERANCE_S
from detector.offline.labels import Label

STAGES = ("capture_and_buffering", "features", "inference", "evidence_and_vote", "storage", "network")
LATENCY_NAMES = (
    *STAGES,
    "total",
    "ring_to_subscriber",
    "decision_to_disk",
    "onset_to_dashboard",
    "first_cry_to_alarm",
    "first_cry_to_alarm_on_dashboard",
)
PERCENTILES = {"p50": 50, "p95": 95, "p99": 99, "max": 100}

Latencies = dict[str, float]


@dataclass
class Timings:
    """The latencies and the false-alert counts of one measurement."""

    alerts_ms: dict[Label, Latencies] = field(default_factory=dict)
    alarms_ms: dict[Label, Latencies] = field(default_factory=dict)
    false_alert_count: int = 0
    false_alarm_count: int = 0
    output_buffers_ms: list[float] = field(default_factory=list)


class _PlayedShout(NamedTuple):
    """When a shout left the output device, and the delay from there to its capture."""

    onset_at: float
    end_at: float
    capture_delay_s: float = 0.0
    output_buffer_s: float = 0.0

    def contains(self, timestamp: float) -> bool:
        return self.onset_at < timestamp - self.capture_delay_s <= self.end_at + MATCH_TOLERANCE_S


def compute_timings(measurement: Measurement, shouts: Sequence[Label]) -> Timings:
    """Time the first delivered alert and the first delivered alarm of each of `shouts`."""
    captured = np.concatenate(measurement.trace.envelopes) if measurement.trace.envelopes else None
    played = {shout: _locate_shout(measurement, captured, shout) for shout in shouts}
    timings = Timings()
    if measurement.playback:
        timings.output_buffers_ms = [1000 * span.output_buffer_s for span in played.values()]

    def find_shout(timestamp: float) -> Label | None:
        return next((shout for shout, span in played.items() if span.contains(timestamp)), None)

    for event_id, timestamps in measurement.trace.alerts.items():
        shout = find_shout(timestamps.captured_at)
        timings.false_alert_count += shout is None
        if shout and event_id in measurement.subscriber.alert_at:
            timings.alerts_ms.setdefault(shout, _compute_alert_latencies(measurement, event_id, played[shout]))
        if (alarm_at := measurement.subscriber.alarm_at.get(event_id)) is None:
            continue
        if shout := shout or find_shout(alarm_at):
            arrival_times = {
                "first_cry_to_alarm": alarm_at,
                "first_cry_to_alarm_on_dashboard": measurement.dashboard.alarm_at.get(event_id),
            }
            timings.alarms_ms.setdefault(shout, _compute_elapsed_ms(played[shout].onset_at, arrival_times))
        else:
            timings.false_alarm_count += 1
    return timings


def _locate_shout(measurement: Measurement, captured: FloatArray | None, shout: Label) -> _PlayedShout:
    onset_at, end_at = np.interp((shout.start_s, shout.end_s), *measurement.timeline.T).tolist()
    if measurement.playback is None or captured is None:
        return _PlayedShout(onset_at, end_at)
    path_delay_s = estimate_path_delay_s(measurement.playback.envelope, captured, onset_at)
    if path_delay_s is None:  # the driver's output latency is unconfirmed, so it is not subtracted
        return _PlayedShout(onset_at, end_at)
    buffer_s = min(measurement.playback.output_latency_s, path_delay_s)
    return _PlayedShout(onset_at + buffer_s, end_at + buffer_s, path_delay_s - buffer_s, buffer_s)


def _compute_alert_latencies(measurement: Measurement, event_id: str, shout: _PlayedShout) -> Latencies:
    alert = measurement.trace.alerts[event_id]
    received_at = measurement.subscriber.alert_at[event_id]
    sent_at = alert.milestones.get("sent", alert.enqueued_at)
    buffering_s = alert.vote_started_at - alert.captured_at - alert.features_s - alert.inference_s
    evidence_s = alert.captured_at - shout.capture_delay_s - shout.onset_at
    durations_s = {
        "capture_and_buffering": shout.capture_delay_s + buffering_s,
        "features": alert.features_s,
        "inference": alert.inference_s,
        "evidence_and_vote": evidence_s + alert.enqueued_at - alert.vote_started_at,
        "storage": sent_at - alert.enqueued_at,
        "network": received_at - sent_at,
        "ring_to_subscriber": received_at - alert.block_completed_at,
    }
    on_dashboard_at = measurement.dashboard.alert_at.get(event_id)
    return {
        **{name: _to_ms(duration_s) for name, duration_s in durations_s.items()},
        **_compute_elapsed_ms(shout.onset_at, {"total": received_at, "onset_to_dashboard": on_dashboard_at}),
        **_compute_elapsed_ms(alert.enqueued_at, {"decision_to_disk": alert.milestones.get("stored")}),
    }


def _compute_elapsed_ms(start_at: float, end_times: dict[str, float | None]) -> Latencies:
    return {name: _to_ms(end_at - start_at) for name, end_at in end_times.items() if end_at is not None}


def _to_ms(duration_s: float) -> float:
    return round(duration_s * 1000, 2)


def compute_percentiles(rows_ms: Sequence[Latencies]) -> dict[str, dict[str, float]]:
    """Return the nearest-rank percentiles of each latency in `rows_ms`, so that every result is a measured value."""
    columns = {name: [row[name] for row in rows_ms if name in row] for name in LATENCY_NAMES}
    return {
        name: {key: float(np.percentile(values, rank, method="inverted_cdf")) for key, rank in PERCENTILES.items()}
        for name, values in columns.items()
        if values
    }
