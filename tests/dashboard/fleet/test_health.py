"""The health that the dashboard derives from heartbeats."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from detector.dashboard.fleet.level_correlation import LevelCorrelationMonitor
from detector.dashboard.history.timeline import build_timeline
from detector.protocol.reports import MicrophoneState

FAILED_MICROPHONE = MicrophoneState("a", None, {"microphone_silent": ""})
WORKING_MICROPHONE = MicrophoneState("b", -40, {})


def get_problems(harness):
    return "; ".join(harness.get_snapshot().carriages[0].problems)


def get_periods(harness):
    harness.services.tasks.save_history()
    now_s = harness.clock.get_unix_s()
    return build_timeline(harness.history, "T1", "2", now_s - 600, now_s, now_s).periods


def test_outdated_status_is_ignored(harness):
    box = harness.create_box()
    outdated = box.create_status("degraded", {"outbox_unwritable": "full"})
    harness.receive(box.create_status(), outdated)
    assert harness.get_health() == ["online"]


def test_heartbeat_timeout_marks_carriage_silent(harness):
    harness.receive(harness.create_box().create_status())
    harness.advance_time(26)
    assert harness.get_health() == ["silent"]


def test_will_of_previous_boot_is_ignored(harness):
    box = harness.create_box()
    harness.receive(box.create_status())
    harness.advance_time(26)
    harness.receive(harness.create_box().create_status(), box.create_status("lost"))
    assert harness.get_health() == ["online"]


@pytest.mark.parametrize(("second", "expected"), [(WORKING_MICROPHONE, "degraded"), (FAILED_MICROPHONE, "deaf")])
def test_carriage_is_deaf_only_without_working_microphone(harness, second, expected):
    factory = harness.create_box().message_factory
    harness.receive(
        factory.create_status(
            harness.clock.get_unix_s(), "degraded", {"microphone_silent": "a"}, [FAILED_MICROPHONE, second]
        )
    )
    assert harness.get_health() == [expected]


def test_second_microphone_with_same_fault_is_recorded(harness):
    factory = harness.create_box().message_factory
    for failed_names in ("a", "ab"):
        states = [
            replace(FAILED_MICROPHONE if name in failed_names else WORKING_MICROPHONE, name=name) for name in "abc"
        ]
        harness.advance_time(10)
        problems = {"microphone_silent": failed_names}
        harness.receive(factory.create_status(harness.clock.get_unix_s(), "degraded", problems, states))
    assert [period.cause for period in get_periods(harness)] == ["a", "ab"]


@pytest.mark.parametrize("code", ["microphone_silent", "outbox_unwritable"])
@pytest.mark.parametrize(("outage", "is_continued"), [("timeout", True), ("will", True), ("recovery", False)])
def test_fault_keeps_its_start_across_an_outage(harness, code, outage, is_continued):
    box, start_s = harness.create_box(), harness.clock.get_unix_s()
    harness.receive(box.create_status("degraded", {code: ""}))
    if outage != "timeout":
        harness.receive(box.create_status("lost" if outage == "will" else "online"))
    harness.restart(downtime_s=60)
    harness.receive(box.create_status("degraded", {code: ""}))
    assert harness.get_snapshot().carriages[0].since_s == (start_s if is_continued else start_s + 60)


def test_outage_follows_the_last_heartbeat_in_the_timeline(harness, monkeypatch):
    read_counts = itertools.count()
    monkeypatch.setattr(harness.clock, "get_unix_s", lambda: harness.clock.true_time_s + next(read_counts) * 1e-5)
    harness.receive(harness.create_box().create_status())
    harness.advance_time(26)
    assert get_periods(harness)[-1].health == "silent"


def test_will_marks_carriage_lost(harness):
    box = harness.create_box()
    harness.receive(box.create_status())
    harness.receive(box.create_status("lost", {"crashed": "it has crashed"}), seq=0)
    assert harness.get_health() == ["lost"]
    assert get_problems(harness) == "it has crashed"


def test_cleared_status_removes_carriage(harness):
    status = harness.create_box().create_status()
    harness.receive(status)
    harness.receive_raw(status.topic, b"")
    assert harness.get_health() == []


def test_old_retained_status_is_no_heartbeat(harness):
    harness.receive(harness.create_box().create_status(ago_s=600), retain=True)
    assert harness.get_health() == ["silent"]


def test_heartbeat_timeout_continues_across_restart(harness):
    harness.receive(harness.create_box().create_status(ago_s=600), retain=True)
    harness.receive(harness.create_box("T2").create_status())
    harness.restart(downtime_s=5)
    assert harness.get_health() == ["silent", "online"]
    harness.restart(downtime_s=60)
    assert harness.get_health() == ["silent", "silent"]


@pytest.fixture(params=[-3600, 3600])
def stepped_clock(request, harness):
    """70 s after a step of the wall clock. T1 has stopped sending, and T2 has an open alarm."""
    final_status, box = harness.create_box("T1").create_status(clock_synced=True), harness.create_box("T2")
    harness.receive(final_status, box.create_status(clock_synced=True), box.create_shout())
    harness.clock.offset_s = request.param
    for _ in range(7):
        harness.advance_time(10)
        harness.receive(box.create_status(clock_synced=True))
        harness.receive(final_status, retain=True)


def test_clock_step_does_not_affect_timeouts(harness, stepped_clock):
    assert harness.get_health() == ["silent", "online"]
    assert harness.get_card().is_escalated


def test_clock_step_is_reported(harness, stepped_clock):
    assert harness.get_snapshot().problems.clock


def test_alternating_boots_are_reported_as_duplicate(harness):
    first, second = harness.create_box(), harness.create_box()
    harness.receive(first.create_status(), second.create_status(), second.create_status())
    assert harness.get_health() == ["online"]  # so far, it could be a restart
    harness.receive(first.create_status())
    assert harness.get_health() == ["degraded"]
    assert "two boxes report" in get_problems(harness)


def test_silence_of_duplicate_box_is_reported(harness):
    first, second = harness.create_box(), harness.create_box()
    harness.receive(first.create_status(), second.create_status(), first.create_status())
    for _ in range(3):
        harness.advance_time(10)
        harness.receive(first.create_status())
    assert "one has timed out" in get_problems(harness)


def simulate_levels(seed, step_count=200):
    """Return six carriages' levels, 10 s apart: one ride, with a separate gain and noise for each carriage."""
    rng = np.random.default_rng(seed)
    levels = np.resize(np.repeat([-60.0, -48, -38, -36, -46], [4, 1, 3, 3, 1]), step_count + 1)
    return np.array([levels[lag:][:step_count] + rng.normal(rng.uniform(-5, 5), 2.5, step_count) for lag in [0, 1] * 3])


def find_anomalous_carriages(levels):
    monitor = LevelCorrelationMonitor()
    for step_index, step_levels in enumerate(np.transpose(levels)):
        for carriage, level_dbfs in enumerate(step_levels):
            monitor.record_levels("T1", str(carriage), {"main": level_dbfs}, 10.0 * step_index)
    return [carriage for carriage in range(len(levels)) if monitor.list_anomalies("T1", str(carriage))]


@pytest.mark.parametrize("seed", range(5))
def test_correlated_levels_have_no_anomaly(seed):
    assert find_anomalous_carriages(simulate_levels(seed)) == []


@pytest.mark.parametrize("fault", ["flat", "uncorrelated", "attenuated"])
@pytest.mark.parametrize("seed", range(5))
def test_faulty_microphone_is_anomalous(seed, fault):
    levels, noise = simulate_levels(seed), np.random.default_rng(seed).normal(size=200)
    levels[2] = {"flat": -70 + 0.3 * noise, "uncorrelated": -45 + 8 * noise[::-1], "attenuated": levels[2] - 32}[fault]
    assert find_anomalous_carriages(levels) == [2]


@pytest.mark.parametrize("seed", range(5))
def test_one_reference_carriage_gives_no_anomaly(seed):
    flat_levels = -70 + 0.3 * np.random.default_rng(seed).normal(size=200)
    assert find_anomalous_carriages([simulate_levels(seed)[0], flat_levels]) == []


@pytest.mark.parametrize("seed", range(5))
def test_parked_train_has_no_anomaly(seed):
    assert find_anomalous_carriages(-60 + np.random.default_rng(seed).normal(size=(6, 200))) == []


def test_level_anomaly_degrades_carriage(harness):
    boxes = [harness.create_box(carriage=str(index)) for index in range(3)]
    for levels in simulate_levels(0, 100).T:
        harness.advance_time(10)
        harness.receive(
            *(box.create_status(level_dbfs=level) for box, level in zip(boxes, [-70, *levels[1:3]], strict=True))
        )
    assert harness.get_health() == ["degraded", "online", "online"]
    assert "microphone main no longer follows" in get_problems(harness)
