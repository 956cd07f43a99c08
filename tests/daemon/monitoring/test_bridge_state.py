from types import SimpleNamespace

import pytest

from detector.daemon.monitoring.bridge_state import MAX_OUTAGE_S, BridgeMonitor


def report_states(monitor, *, retain=True, **payloads_by_train):
    for train, payload in payloads_by_train.items():
        monitor.handle_message(SimpleNamespace(topic=f"metro/{train}/bridge", payload=payload, retain=retain))


@pytest.mark.parametrize(
    ("prefix", "states", "expected_codes"),
    [
        ("metro/T1/2", {}, []),
        ("metro/T1/2", {"T1": b"0"}, []),
        ("metro/T1/2", {"T1": b"1", "T2": b"0"}, []),
        ("metro/T1/2", {"T2": b"1", "T3": b"1"}, []),
        ("metro/T1/2", {"T2": b"1", "T3": b"0", "T4": b"0"}, []),
        ("metro/T1/2", {"T2": b""}, []),
        ("line/T1/2", {"T2": b"1"}, []),
        ("metro/t1/2", {"T1": b"0"}, ["bridge_mismatch"]),
        ("metro/t1/2", {"T1": b"1", "T2": b"1"}, ["bridge_mismatch"]),
        ("metro/T1/2", {"T1": b"0", "T2": b"1"}, ["bridge_mismatch"]),
    ],
)
def test_mismatch_follows_from_retained_states(prefix, states, expected_codes):
    monitor = BridgeMonitor(prefix, lambda: None)
    report_states(monitor, **states)
    assert list(monitor.problems) == expected_codes


def test_stale_state_causes_no_mismatch_in_tunnel():
    monitor = BridgeMonitor("metro/T1/2", lambda: "T1")
    report_states(monitor, T1=b"1", T2=b"1")  # the broker's database was cloned from T2
    report_states(monitor, retain=False, T1=b"0")
    assert monitor.problems == {}


@pytest.mark.parametrize(
    ("certified_train", "states", "expected_codes"),
    [("T1", {"T1": b"1"}, []), ("T01", {}, []), ("T01", {"T1": b"1"}, ["bridge_mismatch"])],
)
def test_bridged_train_must_match_certificates(certified_train, states, expected_codes):
    monitor = BridgeMonitor("metro/T1/2", lambda: certified_train)
    report_states(monitor, **states)
    assert list(monitor.problems) == expected_codes


def test_long_outage_is_reported_until_bridge_connects():
    clock = SimpleNamespace(now=0)
    monitor = BridgeMonitor("metro/T1/2", lambda: None, lambda: clock.now)
    report_states(monitor, T1=b"0")
    clock.now = MAX_OUTAGE_S + 1
    report_states(monitor, T1=b"0")
    assert list(monitor.problems) == ["bridge_down"]
    report_states(monitor, T1=b"1")
    assert monitor.problems == {}
