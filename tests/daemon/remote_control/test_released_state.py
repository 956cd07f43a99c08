"""The state files in tests/released/remote-settings-1, which release 0.2.0 wrote at SAVED_UNIX_S."""

import shutil
import time

import pytest

from detector.daemon import box_id
from detector.daemon.remote_control.config_manager import ConfigManager
from detector.error_boundary import ErrorBoundary
from detector.protocol.reports import StatusFields
from detector.settings import parser
from detector.settings.loader import Settings
from tests.support import models
from tests.support.machine import PROJECT_ROOT

SAVED_UNIX_S = 1.8e9


@pytest.fixture
def state_directory(tmp_path):
    return shutil.copytree(PROJECT_ROOT / "tests" / "released" / "remote-settings-1", tmp_path / "state")


def test_released_desired_state_loads_completely(state_directory, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: SAVED_UNIX_S + 60)
    monkeypatch.setattr(time, "monotonic", lambda: 1000.0)
    models.save_model_variant(state_directory / "models" / "line-2.onnx", version="line-2")
    document = {"train": "T1", "carriage": "2", "remote_control": True, "state_dir": state_directory}
    document["microphones"] = [{"name": "front", "channel": 1}, {"name": "rear", "channel": 2}]
    errors = ErrorBoundary()
    fields = ConfigManager(parser.parse_document(Settings, document), errors).add_status_fields(StatusFields())

    box_wide = {"threshold": 0.75, "release": 0.3, "vote_s": 0.2, "hold_s": 4, "level_floor_dbfs": -70}
    rear = box_wide | {"threshold": 0.65, "alarm_evidence_s": 3, "alarm_threshold": None}
    assert fields.revision == 7
    assert fields.refused is None
    assert fields.detection.items() >= (box_wide | {"alarm_threshold": 0.8}).items()
    assert fields.microphone_detection == {"rear": rear}
    assert fields.model.name == "line-2.onnx"
    assert fields.quiet_until == SAVED_UNIX_S + 3600
    assert errors.error_counts == {}


def test_released_seed_gives_the_same_box_id(state_directory, monkeypatch):
    monkeypatch.setattr(box_id, "BOARD_SERIAL_PATH", state_directory / "absent")
    assert box_id.get_box_id(state_directory) == "978ca738575e3443"
