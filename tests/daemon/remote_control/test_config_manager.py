"""Desired-state documents and reloads, without a broker or audio."""

import hashlib
import json
import time

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.daemon.monitoring import linux
from detector.daemon.remote_control import model_registry, quiet_period
from detector.daemon.remote_control.config_manager import ConfigManager
from detector.error_boundary import ErrorBoundary
from detector.protocol.desired_state import SHIPPED_MODEL_NAME
from detector.protocol.field_types import MAX_SAFE_INTEGER, format_timestamp
from detector.protocol.reports import StatusFields
from detector.settings import parser
from detector.settings.detection import DetectionSettings
from detector.settings.loader import Settings
from detector.settings.remote_control import RemoteLimits
from tests.support import models
from tests.support.alerts import MESSAGE_FACTORY
from tests.support.contract import validate_payload
from tests.support.documents import JSON_VALUES
from tests.support.model_check import cache_model_check

HOUR_S = 3600
DAY_S = 24 * HOUR_S
NO_ALARM_SETTINGS = {"threshold": 0.99, "release": 0.99, "vote_s": 0.5, "alarm_evidence_s": 8}


@pytest.fixture(scope="module", autouse=True)
def cached_model_check():
    with cache_model_check():
        yield


class FakeBox:
    """A ConfigManager whose activated configuration is recorded in `active_config`."""

    def __init__(self, state_directory, **overrides):
        microphones = [{"name": "front", "channel": 1}, {"name": "rear", "channel": 2}]
        self._config_file = {"train": "T1", "remote_control": True, "state_dir": state_directory}
        self.restart(**{"detection": {"hold_s": 3}, "microphones": microphones} | overrides)

    def restart(self, **overrides):
        self._config_file |= overrides
        self.manager = ConfigManager(parser.parse_document(Settings, self._config_file), ErrorBoundary())
        self.active_config = self.manager.effective_config

    def reload_settings(self, **overrides):
        document = self._config_file | overrides
        self.manager.reload_settings(lambda: parser.parse_document(Settings, document), self._activate_config)

    def _activate_config(self, config):
        self.active_config = config

    def apply_payload(self, payload, is_retained=False):
        self.manager.apply_desired_state(payload, self._activate_config, is_retained=is_retained)

    def apply_document(self, revision, is_retained=False, **keys):
        document = {"schema": 1, "type": "desired", "revision": revision, **keys}
        self.apply_payload(json.dumps(document).encode(), is_retained)
        return self.status

    @property
    def status(self):
        assert self.active_config is self.manager.effective_config
        fields = self.manager.add_status_fields(StatusFields())
        message = MESSAGE_FACTORY.create_status(0, "online", self.manager.problems, (), fields)
        status = json.loads(message.encode_payload())
        validate_payload(message.topic, status)
        return status


class FakeClock:
    unix_s = 1.8e9
    monotonic_s = 1000.0

    def advance(self, duration_s, wall_clock_rate=1):
        self.unix_s += duration_s * wall_clock_rate
        self.monotonic_s += duration_s


@pytest.fixture
def box(tmp_path):
    return FakeBox(tmp_path)


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(time, "time", lambda: clock.unix_s)
    monkeypatch.setattr(time, "monotonic", lambda: clock.monotonic_s)
    return clock


def format_future_time():
    return format_timestamp(time.time() + 600)


def test_document_overrides_local_settings(box):
    local = box.status["detection"]
    status = box.apply_document(7, detection={"threshold": 0.75})
    assert status["revision"] == 7
    assert status["detection"] == local | {"threshold": 0.75}


def test_microphone_section_overrides_box_wide_section(box):
    box.apply_document(7, detection={"threshold": 0.75}, microphones={"rear": {"threshold": 0.65, "hold_s": 2}})
    rules = box.active_config.rules.values()
    assert [rule.threshold for rule in rules] == [0.75, 0.65]
    assert [rule.hold_s for rule in rules] == [3, 2]
    assert list(box.manager.add_status_fields(StatusFields()).microphone_detection) == ["rear"]


def test_omitted_key_reverts_to_local_setting(box):
    local = box.status["detection"]
    box.apply_document(7, detection={"threshold": 0.75})
    assert box.apply_document(8)["detection"] == local


def test_topmost_layer_selects_the_alarm_rule(tmp_path):
    box = FakeBox(tmp_path, detection={"alarm_threshold": 0.7})
    box.apply_document(1, detection={"alarm_evidence_s": 3}, microphones={"rear": {"alarm_threshold": 0.8}})
    assert [rule.alarm_threshold for rule in box.active_config.rules.values()] == [None, 0.8]


def test_alarm_threshold_requires_a_danger_score(box, tmp_path):
    models.save_model_variant(tmp_path / "models" / "old.onnx", rule={"alarm_threshold": None})
    status = box.apply_document(1, model="old.onnx", detection={"alarm_threshold": 0.8})
    assert "no danger score" in status["refused"]["reason"]


@pytest.mark.parametrize(("revision", "threshold"), [(7, 0.6), (6, 0.6), (5, 90)])
def test_outdated_revision_is_ignored_after_restart(box, revision, threshold):
    applied = box.apply_document(7, detection={"threshold": 0.75})
    box.restart()
    status = box.apply_document(revision, detection={"threshold": threshold})
    assert status["revision"] == 7
    assert status["detection"] == applied["detection"]
    assert status["problems"] == []


@pytest.mark.parametrize(("overrides", "next_revision"), [({"remote_control": False}, 0), ({"carriage": "9"}, 1)])
def test_stored_document_is_dropped_when_inapplicable(box, overrides, next_revision):
    box.apply_document(7, detection={"threshold": 0.75}, quiet_until=format_future_time())
    box.restart(**overrides)
    assert box.status["revision"] == 0
    assert box.status["quiet_until"] is None
    assert box.apply_document(1)["revision"] == next_revision


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"detection": {"threshold": 90}}, "detection.threshold: 90.0 is out of range"),
        ({"detection": {"threshold": 0.99999}}, "detection.threshold: 0.99999 is outside this box's limits; use 0.1"),
        ({"detection": {"level_floor_dbfs": 0}}, "outside this box's limits"),
        ({"microphones": {"rear": {"vote_s": 2}}}, "microphones.rear.vote_s: 2 is outside"),
        ({"microphones": {"roof": {}}}, "this box has no 'roof'; it has front, rear"),
        ({"detection": {"treshold": 0.5}}, "the nearest valid one is 'detection.threshold'"),
        ({"detection": []}, "detection: this is a section"),
        ({"broker": "elsewhere"}, "unknown key 'broker'"),
        ({"schema": 2}, "schema: '2' is not valid"),
        ({"quiet_until": "2027-01-05T04:30:00"}, "quiet_until: not a time with a zone"),
        ({"quiet_until": "0001-01-01T00:00:00+23:00"}, "quiet_until: this time is out of range"),
        ({"model": "../models/a.onnx"}, "not a model's name"),
        ({"model": "/etc/a.onnx"}, "not a model's name"),
        ({"model": "absent.onnx"}, "absent.onnx is not installed"),
        ({"model": SHIPPED_MODEL_NAME, "model_sha256": "000000"}, "has the hash"),
        ({"detection": NO_ALARM_SETTINGS}, "detection: these settings fail the built-in check"),
        ({"microphones": {"rear": NO_ALARM_SETTINGS}}, "microphones.rear: these settings fail the built-in check"),
    ],
)
def test_invalid_document_is_rejected_without_side_effects(box, tmp_path, keys, reason):
    box.apply_document(1, detection={"threshold": 0.75})
    previous_config = box.active_config
    stored_bytes = (tmp_path / "desired.json").read_bytes()
    status = box.apply_document(2, **{"detection": {"hold_s": 5}, "quiet_until": format_future_time()} | keys)
    assert box.active_config is previous_config
    assert (tmp_path / "desired.json").read_bytes() == stored_bytes
    assert status["quiet_until"] is None
    assert status["refused"]["revision"] == 2
    assert reason in status["refused"]["reason"]
    assert [problem["code"] for problem in status["problems"]] == ["desired_refused"]


def test_valid_document_clears_a_rejection(box):
    assert box.apply_document(2, detection={"threshold": 90})["refused"]
    status = box.apply_document(3)
    assert status["refused"] is None
    assert status["problems"] == []


@pytest.mark.parametrize(
    ("detection", "code"),
    [({"alarm_evidence_s": 10}, "settings_insensitive"), ({"level_floor_dbfs": 0}, "settings_deaf")],
)
def test_local_settings_that_fail_the_check_are_reported(box, detection, code):
    box.reload_settings(detection=detection)
    assert list(box.manager.problems) == [code]
    box.restart(detection=detection)
    assert list(box.manager.problems) == [code]


def test_failing_local_settings_do_not_block_remote_control(tmp_path):
    box = FakeBox(tmp_path, detection={"level_floor_dbfs": 0})
    assert box.apply_document(1, quiet_until=format_future_time())["revision"] == 1
    assert box.apply_document(2, detection={"level_floor_dbfs": -60})["problems"] == []


def test_failing_local_model_is_reported(tmp_path, invalid_models_directory):
    assert list(FakeBox(tmp_path, model=invalid_models_directory / "insensitive.onnx").manager.problems) == [
        "model_deaf"
    ]


def test_failing_local_model_is_reported_under_remote_settings(box, invalid_models_directory):
    box.apply_document(1, detection={"hold_s": 5})
    box.restart(model=invalid_models_directory / "insensitive.onnx")
    assert box.status["revision"] == 1
    assert list(box.manager.problems) == ["model_deaf"]


def test_any_revision_can_follow_the_highest(box):
    box.apply_document(MAX_SAFE_INTEGER, detection={"threshold": 0.75})
    box.restart()
    assert box.apply_document(5, detection={"threshold": 0.6})["detection"]["threshold"] == 0.6


def test_status_reports_the_overrides_in_force(box):
    overrides = {"detection": {"hold_s": 5}, "microphones": {"rear": {"threshold": 0.7}}, "model": SHIPPED_MODEL_NAME}
    assert box.apply_document(1, **overrides)["overrides"] == overrides


def test_shipped_model_is_selectable_over_a_local_one(tmp_path):
    box = FakeBox(tmp_path, model=models.save_model_variant(tmp_path / "own.onnx", version="own"))
    hashes = model_registry.compute_model_hashes(box.manager.settings)
    for revision, name in enumerate((SHIPPED_MODEL_NAME, "own.onnx"), 1):
        status = box.apply_document(revision, model=name, model_sha256=hashes[name])
        assert status["model"] == {"name": name, "sha256": hashes[name]}


def test_models_with_one_version_are_distinguished_by_hash(box, tmp_path):
    for revision, vote_s in enumerate((0.2, 0.28), 1):
        path = models.save_model_variant(tmp_path / "models" / "line.onnx", version="1+line", rule={"vote_s": vote_s})
        status = box.apply_document(revision, model="line.onnx")
        assert status["model"] == {"name": "line.onnx", "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
        assert status["versions"]["model"] == "1+line"
        assert status["detection"]["vote_s"] == vote_s
    assert box.apply_document(3)["model"]["name"] == "shout-detector.onnx"


@pytest.fixture(scope="module")
def invalid_models_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("state") / "models"
    models.save_model_variant(directory / "insensitive.onnx", models.SHOUT_AND_SPEECH_SWAPPED)
    models.save_model_variant(directory / "oversensitive.onnx", models.SHOUT_AND_BACKGROUND_SWAPPED)
    models.save_model_variant(directory / "incompatible.onnx", features={"hop_samples": 200})
    models.save_model_variant(directory / "slow.onnx", version="slow")
    (directory / "truncated.onnx").write_bytes((directory / "slow.onnx").read_bytes()[:5000])
    (directory / "link.onnx").symlink_to(
        models.save_model_variant(directory.parent / "outside.onnx", version="outside")
    )
    return directory


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("insensitive", "does not detect the screams"),
        ("oversensitive", "classifies the ride noise as a shout"),
        ("incompatible", "another sample rate or step"),
        ("slow", "too slow"),
        ("truncated", "not a whole ONNX file"),
        ("link", "not installed"),
    ],
)
def test_invalid_model_is_rejected(tmp_path, invalid_models_directory, monkeypatch, name, reason):
    monkeypatch.setattr(model_registry, "MAX_CPU_LOAD", 0)
    status = FakeBox(tmp_path, models_dir=invalid_models_directory).apply_document(1, model=f"{name}.onnx")
    assert reason in status["refused"]["reason"]
    assert status["model"]["name"] == "shout-detector.onnx"


def test_model_with_fixed_batch_size_is_rejected(box, tmp_path):
    path = models.save_model_variant(tmp_path / "models" / "mono.onnx")
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, path)
    assert "a batch of 2 microphones" in box.apply_document(1, model="mono.onnx")["refused"]["reason"]


def test_link_to_another_directory_is_not_listed(invalid_models_directory):
    assert "link.onnx" not in model_registry.list_installed_models(invalid_models_directory)


def test_stored_document_is_retried_after_its_model_returns(box, tmp_path):
    path = models.save_model_variant(tmp_path / "models" / "line.onnx", version="line")
    box.apply_document(4, model="line.onnx")
    path.rename(tmp_path / "moved")
    box.restart()
    assert box.status["revision"] == 0
    assert box.status["refused"]["revision"] == 4
    assert box.apply_document(3)["revision"] == 0
    (tmp_path / "moved").rename(path)
    assert box.apply_document(4, model="line.onnx")["versions"]["model"] == "line"


def test_exception_while_applying_rejects_the_document(box, monkeypatch, caplog):
    monkeypatch.setattr(model_registry, "compute_identity", lambda _: 1 / 0)
    assert box.apply_document(1)["refused"]["revision"] == 1
    assert "ZeroDivisionError" in caplog.text


def test_exception_while_reloading_keeps_old_settings(box, monkeypatch, caplog):
    monkeypatch.setattr(model_registry, "compute_identity", lambda _: 1 / 0)
    box.reload_settings(detection={"hold_s": 6})
    assert box.status["detection"]["hold_s"] == 3
    assert list(box.manager.problems) == ["reload_refused"]
    assert "in reload: ZeroDivisionError" in caplog.text


def test_failed_activation_on_reload_restores_old_settings(box, monkeypatch):
    def activate_and_raise(config):
        box.active_config = config
        if config.rule.hold_s == 6:
            raise RuntimeError

    monkeypatch.setattr(box, "_activate_config", activate_and_raise)
    box.reload_settings(detection={"hold_s": 6})
    assert box.active_config.rule.hold_s == 3
    assert list(box.manager.problems) == ["reload_refused"]


def test_corrupt_state_file_does_not_prevent_start(box, tmp_path):
    box.apply_document(4)
    (tmp_path / "desired.json").write_bytes(b"\xff{")
    box.restart()
    assert box.status["revision"] == 0
    assert box.apply_document(4)["revision"] == 4


def test_quiet_period_keeps_its_end_across_restart(box, clock):
    quiet_until = format_timestamp(clock.unix_s + 60)
    box.apply_document(1, quiet_until=quiet_until)
    clock.advance(30)
    box.restart()
    assert box.status["quiet_until"] == quiet_until
    clock.advance(31)
    assert box.status["quiet_until"] is None


def request_quiet(box, sent_s, duration_s, **options):
    box.apply_document(1, time=format_timestamp(sent_s), quiet_until=format_timestamp(sent_s + duration_s), **options)


def reboot_box(box, monkeypatch):
    boot_id = f"{quiet_period.read_kernel_boot_id()}+"
    monkeypatch.setattr(quiet_period, "read_kernel_boot_id", lambda: boot_id)
    box.restart()


@pytest.mark.parametrize("clock_error_s", [-DAY_S, 0, DAY_S])
@pytest.mark.parametrize("interruption", ["none", "restart", "reboot", "step forwards", "step backwards, restart"])
def test_quiet_period_lasts_as_requested(box, clock, monkeypatch, clock_error_s, interruption):
    monkeypatch.setattr(linux, "is_clock_synced", lambda: False)
    request_quiet(box, clock.unix_s - clock_error_s, 7)
    clock.advance(3)
    clock.unix_s += DAY_S * (("forwards" in interruption) - ("backwards" in interruption))
    if "restart" in interruption:
        box.restart()
    elif interruption == "reboot":
        reboot_box(box, monkeypatch)
    clock.advance(3.5)
    assert box.status["quiet_until"] == format_timestamp(clock.unix_s + 0.5)
    clock.advance(1)
    assert box.status["quiet_until"] is None


@pytest.mark.parametrize(("is_retained", "is_synced"), [(True, False), (False, True)])
def test_expired_document_grants_no_quiet_period(box, clock, monkeypatch, is_retained, is_synced):
    monkeypatch.setattr(linux, "is_clock_synced", lambda: is_synced)
    request_quiet(box, clock.unix_s - DAY_S, 60, is_retained=is_retained)
    assert box.status["revision"] == 1
    assert box.status["quiet_until"] is None


@pytest.mark.parametrize("is_retained", [True, False])
@pytest.mark.parametrize("is_synced", [True, False])
def test_delayed_document_grants_only_the_remainder(box, clock, monkeypatch, is_retained, is_synced):
    monkeypatch.setattr(linux, "is_clock_synced", lambda: is_synced)
    request_quiet(box, clock.unix_s - 50, 60, is_retained=is_retained)
    assert box.status["quiet_until"] == format_timestamp(clock.unix_s + 10)


@pytest.mark.parametrize("restart_order", ["none", "before the step", "after the step"])
def test_clock_step_after_reboot_ends_expired_quiet_period(box, clock, monkeypatch, restart_order):
    """A box without a real-time clock boots with the time of its shutdown."""
    request_quiet(box, clock.unix_s, HOUR_S)
    clock.advance(60)
    reboot_box(box, monkeypatch)
    if restart_order == "before the step":
        box.restart()
    assert box.status["quiet_until"]
    clock.unix_s += 4 * HOUR_S
    if restart_order == "after the step":
        box.restart()
    assert box.status["quiet_until"] is None


def test_older_dashboard_revision_gives_the_sending_time(box, clock):
    sent_s = clock.unix_s + DAY_S
    status = box.apply_document(int(sent_s) + 1, quiet_until=format_timestamp(sent_s + 7))
    assert status["quiet_until"] == format_timestamp(clock.unix_s + 7)


@pytest.mark.parametrize("wall_clock_rate", [1, 0, -1])
@pytest.mark.parametrize("interruption", ["none", "restart", "reboot", "reload", "new revision"])
def test_quiet_period_ends_within_12_hours(box, clock, monkeypatch, wall_clock_rate, interruption):
    box.apply_document(1, quiet_until="2099-01-01T00:00:00Z")
    assert box.status["quiet_until"] == format_timestamp(clock.unix_s + 12 * HOUR_S)
    for minutes in range(30, 12 * 60 + 1, 30):
        clock.advance(30 * 60, wall_clock_rate)
        box.manager.store.checkpoint_quiet_period()
        match interruption if minutes % 180 == 30 else None:
            case "restart":
                box.restart()
            case "reboot":
                reboot_box(box, monkeypatch)
            case "reload":
                box.reload_settings()
            case "new revision":
                box.apply_document(minutes, quiet_until="2099-01-01T00:00:00Z")
        if wall_clock_rate == 1 and minutes <= 11 * 60:
            assert box.status["quiet_until"]
    assert box.status["quiet_until"] is None
    box.restart()
    assert box.status["quiet_until"] is None


def test_unwritable_state_directory_rejects_only_quiet_periods(tmp_path):
    (tmp_path / "file").touch()
    box = FakeBox(tmp_path / "file")
    assert "cannot be stored" in box.apply_document(1, quiet_until=format_future_time())["refused"]["reason"]
    assert box.apply_document(2, detection={"threshold": 0.75})["revision"] == 2


def test_zero_quiet_hours_rejects_a_quiet_period(tmp_path):
    box = FakeBox(tmp_path, remote_limits={"quiet_hours": 0})
    assert "may not be quiet" in box.apply_document(1, quiet_until=format_future_time())["refused"]["reason"]


def test_reload_applies_the_file_beneath_the_document(box):
    box.apply_document(1, detection={"threshold": 0.75})
    box.reload_settings(detection={"threshold": 0.6, "hold_s": 5})
    assert box.status["detection"]["threshold"] == 0.75
    assert box.status["detection"]["hold_s"] == 5


@pytest.mark.parametrize("overrides", [{"detection": {"hold_s": -4}}, {"model": "absent.onnx"}])
def test_reload_of_invalid_file_changes_nothing(box, overrides):
    applied = box.apply_document(1, detection={"threshold": 0.75})["detection"]
    box.reload_settings(**overrides)
    assert box.status["detection"] == applied
    assert list(box.manager.problems) == ["reload_refused"]


def test_reload_reports_keys_that_need_a_restart(box):
    box.reload_settings(input="other", detection={"hold_s": 6})
    assert box.status["detection"]["hold_s"] == 6
    assert "cannot change input;" in box.manager.problems["restart_needed"]


@pytest.mark.parametrize("overrides", [{"remote_control": False}, {"remote_limits": {"threshold": [0.8, 0.9]}}])
def test_reload_can_revoke_the_document(box, overrides):
    local = box.status["detection"]
    box.apply_document(1, detection={"threshold": 0.75}, quiet_until=format_future_time())
    box.reload_settings(**overrides)
    assert box.status["revision"] == 0
    assert box.status["detection"] == local
    assert box.status["quiet_until"] is None


@pytest.fixture(scope="module")
def fuzzed_box(tmp_path_factory):
    return FakeBox(tmp_path_factory.mktemp("box"))


DETECTION_SECTIONS = st.dictionaries(
    st.sampled_from(list(vars(DetectionSettings()))), st.floats(0, 1) | JSON_VALUES, max_size=2
)
DOCUMENT_KEYS = {
    "detection": DETECTION_SECTIONS | JSON_VALUES,
    "microphones": st.fixed_dictionaries({"rear": DETECTION_SECTIONS}) | JSON_VALUES,
}
DOCUMENT_KEYS |= {"model": JSON_VALUES, "quiet_until": st.floats(-6e10, 2.5e11).map(format_timestamp) | JSON_VALUES}


@pytest.mark.slow
@settings(max_examples=300)
@given(st.data())
def test_arbitrary_payload_keeps_box_within_limits(fuzzed_box, data):
    local_rule = fuzzed_box.manager.settings.detection.apply_to_rule(fuzzed_box.active_config.model.description.rule)
    keys = data.draw(st.fixed_dictionaries({}, optional=DOCUMENT_KEYS))
    revision = data.draw(st.sampled_from([None, None, None, -1, 2**53, 1.5, True, "x"]))
    document = json.dumps({"revision": revision or fuzzed_box.active_config.revision + 1} | keys).encode()
    fuzzed_box.apply_payload(
        data.draw(st.sampled_from([document] * 8 + [document[:-3], b"\xff", b'{"a":' * 6000, b" " * 10**6]))
    )
    assert len(json.dumps(fuzzed_box.status)) < 10_000
    assert "failed to apply" not in json.dumps(fuzzed_box.status)
    for rule in fuzzed_box.active_config.rules.values():
        for key, value in vars(rule).items():
            minimum, maximum = getattr(RemoteLimits(), key)
            assert value in (None, getattr(local_rule, key)) or minimum <= value <= maximum
