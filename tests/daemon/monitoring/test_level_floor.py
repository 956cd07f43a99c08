"""`level_floor_dbfs` against the live input, in the daemon and in `doctor`."""

from types import SimpleNamespace

import pytest

from detector.daemon.doctor.local_checks import check_box
from detector.daemon.monitoring.level_floor import LevelFloorMonitor
from detector.protocol.reports import MicrophoneState, StatusFields
from detector.settings import parser
from detector.settings.loader import Settings
from tests.support import audio


@pytest.mark.parametrize(
    ("levels_dbfs", "fault_delay_s", "expected_codes"),
    [([-70, None], 0, ["level_floor_too_high"]), ([-70], 600, []), ([-45, -70], 0, []), ([None], 0, [])],
)
def test_monitor_reports_floor_far_above_all_levels(levels_dbfs, fault_delay_s, expected_codes):
    states = iter([MicrophoneState("main", level_dbfs, {})] for level_dbfs in levels_dbfs)
    rules = {"main": SimpleNamespace(level_floor_dbfs=-30)}
    monitor = LevelFloorMonitor(lambda: next(states), lambda: rules, fault_delay_s)
    for _ in levels_dbfs:
        monitor.add_status_fields(StatusFields())
    assert list(monitor.problems) == expected_codes


@pytest.fixture
def run_floor_check(tmp_path, write_wav):
    def run_check(samples, floor_dbfs):
        document = {"input": str(write_wav(samples)), "state_dir": tmp_path / "state"}
        settings = parser.parse_document(Settings, document | {"detection": {"level_floor_dbfs": floor_dbfs}})
        return next(result for result in check_box(settings, 5, send_test_alert=False) if result.subject == "floor")

    return run_check


@pytest.mark.parametrize(("floor_dbfs", "expected_status"), [(-60, "ok"), (-33, "warn"), (-20, "FAIL")])
def test_doctor_compares_floor_with_input(run_floor_check, floor_dbfs, expected_status):
    assert run_floor_check(audio.make_ride(0.6), floor_dbfs).status == expected_status


def test_doctor_fails_floor_that_mutes_a_scream(run_floor_check):
    result = run_floor_check(audio.mix_at_times(audio.make_ride(1.6), audio.make_scream(), 0.5), -16)
    assert result.status == "FAIL"
    assert "a shout was muted" in result.detail
