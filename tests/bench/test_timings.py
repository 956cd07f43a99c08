"""Checks the latency calculations against hand-computed timestamps."""

import numpy as np
import pytest

from detector.bench.arrival_times import ArrivalTimes
from detector.bench.envelope import compute_envelope, estimate_path_delay_s
from detector.bench.instrumented_daemon import AlertTimestamps, DaemonTrace
from detector.bench.measurement import Measurement
from detector.bench.player import Playback
from detector.bench.timings import STAGES, compute_percentiles, compute_timings
from detector.offline.labels import Label
from tests.support import audio


@pytest.fixture
def played_envelope(one_scream):
    return compute_envelope(one_scream[:, None], 16_000, 104)


def test_path_delay_is_estimated_in_noise(one_scream, played_envelope):
    captured = compute_envelope(0.1 * (one_scream + audio.make_ride(4, seed=2))[:, None], 16_000, 104.123)
    assert estimate_path_delay_s(played_envelope, captured, 101.5) == pytest.approx(0.123, abs=0.004)


def test_silent_capture_gives_no_path_delay(played_envelope):
    captured = compute_envelope(np.zeros((64_000, 1)), 16_000, 104)
    assert estimate_path_delay_s(played_envelope, captured, 101.5) is None


@pytest.mark.parametrize(("output_latency_s", "subtracted_ms"), [(0.08, 80), (0.5, 120)])
def test_output_latency_is_subtracted_up_to_measured_delay(
    one_scream, played_envelope, output_latency_s, subtracted_ms
):
    """The scream is written at 101.5 s and captured at 101.62 s. Its alert arrives at 102 s, its alarm at 103 s."""
    timeline = np.array([[0, 100], [4, 104]])
    timestamps = AlertTimestamps(101.9, 101.91, 0.001, 0.002, 101.95, 101.96)
    measurement = Measurement(
        DaemonTrace(
            alerts={"a": timestamps},
            arrivals=ArrivalTimes({"a": 102}, {"a": 103}),
            envelopes=[compute_envelope(one_scream[:, None], 16_000, 104.12)],
        ),
        playback=Playback(played_envelope, timeline, output_latency_s),
        timeline=timeline,
    )
    timings = compute_timings(measurement, [Label(1.5, 2.5, "shout")])
    (alert,) = timings.alerts_ms.values()
    (alarm,) = timings.alarms_ms.values()
    assert alert["total"] == pytest.approx(500 - subtracted_ms, abs=3)
    assert sum(alert[stage] for stage in STAGES) == pytest.approx(alert["total"], abs=0.1)
    assert alarm["first_cry_to_alarm"] == pytest.approx(1500 - subtracted_ms, abs=3)


def test_percentiles_are_measured_values():
    percentiles = compute_percentiles([{"total": value} for value in range(1, 21)])
    assert percentiles == {"total": {"p50": 10, "p95": 19, "p99": 20, "max": 20}}
