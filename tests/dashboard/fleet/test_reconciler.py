"""Changes of settings, between the dashboard and a box's real ConfigManager."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest

from detector.daemon.remote_control import effective_config, model_registry, quiet_period
from detector.daemon.remote_control.config_manager import ConfigManager
from detector.dashboard.errors import ConflictError
from detector.dashboard.history import fleet_log
from detector.error_boundary import ErrorBoundary
from detector.protocol.desired_state import SHIPPED_MODEL_NAME
from detector.protocol.field_types import MAX_SAFE_INTEGER
from detector.protocol.message_factory import MessageFactory
from detector.protocol.reports import MicrophoneState, StatusFields
from detector.settings import parser
from detector.settings.loader import Settings
from tests.support import models
from tests.support.model_check import cache_model_check

DAY_S = 86_400
MAX_ROUND_TRIPS = 30
MICROPHONES = [MicrophoneState(name, -40, {}) for name in ("front", "door")]


class ConnectedBox:
    """The box of T1/1. It exchanges messages with `harness` only in `exchange_messages`."""

    def __init__(self, harness, state_directory, model_path=None, **document):
        self._harness = harness
        self._factory = MessageFactory("metro/T1/1", "T1", "1", "1", box=state_directory.name)
        self.clock_error_s = 0
        self.retained_payload = b""
        self.models_directory = state_directory / "models"
        self.models_directory.mkdir(parents=True)
        if model_path:
            shutil.copy(model_path, self.models_directory / "line.onnx")
        microphones = [{"name": "front", "channel": 1}, {"name": "door", "channel": 2}]
        document = {"train": "T1", "remote_control": True, "microphones": microphones} | document
        self.manager = ConfigManager(
            parser.parse_document(Settings, document | {"state_dir": state_directory}), ErrorBoundary()
        )

    def get_unix_s(self):
        return self._harness.clock.true_time_s + self.clock_error_s

    @property
    def config(self):
        return self.manager.effective_config

    @property
    def is_quiet(self):
        return self.manager.store.quiet_until_s is not None

    def apply_payload(self, payload):
        self.retained_payload = payload
        self.manager.apply_desired_state(payload, lambda _: None)

    def send_status(self):
        fields = StatusFields(model_hashes=model_registry.compute_model_hashes(self.manager.settings))
        fields = self.manager.add_status_fields(fields)
        self._harness.receive(self._factory.create_status(self.get_unix_s(), "online", {}, MICROPHONES, fields))

    def exchange_messages(self):
        for _ in range(MAX_ROUND_TRIPS):
            self.send_status()
            if not (messages := self._harness.pop_published()):
                return
            self.apply_payload(messages[-1].encode_payload().encode())
        pytest.fail("the dashboard does not stop sending documents")


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    return [models.save_model_variant(directory / f"{version}.onnx", version=version) for version in ("a", "b")]


@pytest.fixture
def create_box(harness, tmp_path, monkeypatch, enter_context):
    enter_context(cache_model_check())

    def create_connected_box(name, model_path=None, **document):
        box = ConnectedBox(harness, tmp_path / name, model_path, **document)
        monkeypatch.setattr(
            quiet_period, "time", SimpleNamespace(time=box.get_unix_s, monotonic=harness.clock.get_monotonic_s)
        )
        return box

    return create_connected_box


@pytest.fixture
def box(create_box, model_paths):
    box = create_box("first", model_paths[0])
    box.exchange_messages()
    return box


def change_settings(harness, microphone="", **settings):
    return harness.fleet.change_settings(["T1"], settings, microphone, "Sam")


def request_quiet(harness, duration_s):
    return harness.fleet.set_quiet_period(["T1"], duration_s / 3600, "Sam")


def get_state(harness, change_id):
    harness.services.tasks.save_history()
    return fleet_log.read_entry(harness.history, change_id).targets[0].state


@pytest.mark.parametrize("refused_index", range(3))
def test_refused_change_spares_other_pending_changes(harness, box, refused_index):
    request_quiet(harness, 8 * 3600)
    box.exchange_messages()
    operations = [lambda: request_quiet(harness, 0), lambda: change_settings(harness, hold_s=5)]
    operations.insert(refused_index, lambda: change_settings(harness, model="absent.onnx"))
    change_ids = [operation() for operation in operations]
    box.exchange_messages()
    assert not box.is_quiet
    assert box.config.rule.hold_s == 5
    assert get_state(harness, change_ids.pop(refused_index)) == "refused"
    assert [get_state(harness, change_id) for change_id in change_ids] == ["applied", "applied"]


@pytest.mark.parametrize("seed", range(5))
def test_box_converges_to_the_valid_changes(harness, box, seed):
    rng = random.Random(seed)
    expected = {}
    change_ids = {True: [], False: []}
    for _ in range(8):
        key, is_valid = rng.choice(["hold_s", "alarm_evidence_s"]), rng.random() < 0.6
        value = rng.uniform(1, 3) if is_valid else 0.01 if key == "alarm_evidence_s" else 30
        change_ids[is_valid].append(change_settings(harness, **{key: value}))
        expected |= {key: value} if is_valid else {}
        if rng.random() < 0.3:  # the box gets a document, and its answer is lost
            box.apply_payload(harness.pop_published()[-1].encode_payload().encode())
        elif rng.random() < 0.3:
            box.exchange_messages()
    box.exchange_messages()
    assert box.config.overrides.detection == expected
    assert {get_state(harness, change_id) for change_id in change_ids[True]} <= {"applied", "superseded"}
    assert {get_state(harness, change_id) for change_id in change_ids[False]} <= {"refused", "superseded"}


def test_refused_change_never_applies_itself(harness, box, model_paths):
    change_id = change_settings(harness, model="late.onnx")
    box.exchange_messages()
    shutil.copy(model_paths[1], box.models_directory / "late.onnx")
    box.apply_payload(box.retained_payload)
    box.exchange_messages()
    assert box.config.identity.name == SHIPPED_MODEL_NAME
    assert get_state(harness, change_id) == "refused"


@pytest.mark.parametrize(("model_index", "reason"), [(None, "not installed"), (1, "has the hash")])
def test_replacement_without_the_model_gets_other_settings(harness, box, create_box, model_paths, model_index, reason):
    change_settings(harness, model="line.onnx", hold_s=5)
    box.exchange_messages()
    new_box = create_box("second", model_index and model_paths[model_index])
    harness.advance_time(16)
    new_box.exchange_messages()
    (row,) = harness.find_inventory("attention")
    assert row.change_state == "refused"
    assert reason in row.change_reason
    change_id = change_settings(harness, vote_s=0.2)
    new_box.exchange_messages()
    assert get_state(harness, change_id) == "applied"
    assert new_box.config.overrides.detection == {"hold_s": 5, "vote_s": 0.2}


def test_stored_settings_that_fail_the_check_are_reduced(harness, box, monkeypatch):
    settings = {"hold_s": 5, "release": 0.99, "alarm_evidence_s": 8}
    with monkeypatch.context() as older_release:
        older_release.setattr(effective_config, "check_rule", lambda *_: None)
        change_settings(harness, **settings)
        box.exchange_messages()
    assert box.config.overrides.detection == settings
    box.manager = ConfigManager(box.manager.settings, ErrorBoundary())
    box.exchange_messages()
    assert box.config.overrides.detection == {"hold_s": 5, "release": 0.99}
    assert "fail the built-in check" in harness.find_inventory("attention")[0].change_reason


def test_deleted_model_does_not_block_a_change(harness, box):
    change_settings(harness, model="line.onnx")
    box.exchange_messages()
    (box.models_directory / "line.onnx").unlink()
    change_id = change_settings(harness, hold_s=5)
    box.exchange_messages()
    assert get_state(harness, change_id) == "applied"
    assert "an earlier setting was refused" in harness.find_inventory()[0].remarks


@pytest.mark.parametrize("revision", [MAX_SAFE_INTEGER - 1, MAX_SAFE_INTEGER])
def test_changes_apply_after_the_highest_revision(harness, box, revision):
    box.apply_payload(json.dumps({"revision": revision}).encode())
    box.exchange_messages()
    for hold_s in (5, 6, 7):
        change_id = change_settings(harness, hold_s=hold_s)
        box.exchange_messages()
        assert box.config.rule.hold_s == hold_s
        assert get_state(harness, change_id) == "applied"


def test_box_wide_value_replaces_microphone_value(harness, box):
    change_settings(harness, "door", hold_s=2)
    change_id = change_settings(harness, hold_s=5)
    box.exchange_messages()
    assert box.config.rules["door"].hold_s == 5
    harness.fleet.revert_change(change_id, "Sam")
    box.exchange_messages()
    assert box.config.rules["door"].hold_s == 2


def test_latest_change_selects_the_alarm_rule(harness, box):
    change_settings(harness, alarm_threshold=0.6)
    change_settings(harness, alarm_evidence_s=2)
    box.exchange_messages()
    assert box.config.rule.alarm_threshold is None


def test_revert_over_a_later_change_needs_force(harness, box):
    change_id = change_settings(harness, hold_s=5)
    later_id = change_settings(harness, hold_s=6)
    with pytest.raises(ConflictError, match=f"hold_s in T1/1 was changed again by change {later_id}"):
        harness.fleet.revert_change(change_id, "Sam")
    harness.fleet.revert_change(change_id, "Sam", is_forced=True)
    box.exchange_messages()
    assert box.config.overrides.detection == {}


def test_reverts_in_reverse_order_need_no_force(harness, box):
    for change_id in reversed([change_settings(harness, hold_s=hold_s) for hold_s in (5, 6)]):
        harness.fleet.revert_change(change_id, "Sam")
    box.exchange_messages()
    assert box.config.overrides.detection == {}


@pytest.mark.parametrize("is_box_online", [True, False])
def test_restored_backup_revives_no_withdrawn_value(harness, box, is_box_online):
    change_settings(harness, hold_s=5)
    box.exchange_messages()
    backup = harness.database.connection.execute("SELECT content FROM documents WHERE kind = 'wanted'").fetchone()
    change_settings(harness, hold_s=None, vote_s=0.2)
    box.exchange_messages()
    harness.database.write("UPDATE documents SET content = ? WHERE kind = 'wanted'", tuple(backup))
    harness.restart(downtime_s=60)
    if is_box_online:
        box.exchange_messages()
    change_settings(harness, release=0.2)
    for message in harness.pop_published():
        box.apply_payload(message.encode_payload().encode())
    box.exchange_messages()
    assert box.config.overrides.detection == {"vote_s": 0.2, "release": 0.2}


@pytest.mark.parametrize("clock_error_s", [-DAY_S, 0, DAY_S])
@pytest.mark.parametrize("is_error_known", [True, False])
def test_quiet_lasts_as_requested_with_any_clock(harness, box, clock_error_s, is_error_known):
    box.clock_error_s = clock_error_s
    if is_error_known:
        box.exchange_messages()
    change_id = request_quiet(harness, 7)
    box.exchange_messages()
    assert get_state(harness, change_id) == "applied"
    assert harness.find_inventory()[0].quiet_until == pytest.approx(harness.clock.get_unix_s() + 7, abs=0.01)
    harness.advance_time(6.5)
    assert box.is_quiet
    harness.advance_time(1)
    assert not box.is_quiet
    assert harness.find_inventory()[0].quiet_until is None


def test_delayed_quiet_period_is_ended_on_time(harness, box, monkeypatch):
    monkeypatch.setattr(quiet_period.linux, "is_clock_synced", lambda: False)
    request_quiet(harness, 600)
    harness.advance_time(500)
    box.clock_error_s = -DAY_S  # hides the document's age from the box
    box.apply_payload(harness.pop_published()[0].encode_payload().encode())
    harness.advance_time(101)
    assert box.is_quiet
    box.exchange_messages()
    assert not box.is_quiet


def test_shortened_quiet_period_is_not_applied(harness, create_box):
    box = create_box("limited", remote_limits={"quiet_hours": 1})
    box.exchange_messages()
    change_id = request_quiet(harness, 8 * 3600)
    box.exchange_messages()
    assert get_state(harness, change_id) == "refused"
    assert harness.find_inventory()[0].quiet_until == pytest.approx(harness.clock.get_unix_s() + 3600, abs=1)
