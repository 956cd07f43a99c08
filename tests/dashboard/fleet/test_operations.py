"""Changes of settings, the roster, retirement and replacement, and the inventory."""

import pytest

from detector.dashboard.errors import NotFoundError, RequestError, StorageError
from detector.dashboard.fleet.operations import FleetOperations
from detector.dashboard.fleet.roster import parse_roster
from detector.dashboard.history import fleet_log
from detector.protocol.desired_state import parse_desired_state
from detector.protocol.field_types import Time
from detector.protocol.messages import Rejection, SelfTestResult


def create_heartbeat(box, **fields):
    return box.create_status(remote_control=True, **fields)


def change_settings(harness, *targets, microphone="", **settings):
    return harness.fleet.change_settings(targets, settings, microphone, "Sam")


def get_change_states(harness, change_id):
    harness.services.tasks.save_history()
    return {target.carriage: target.state for target in fleet_log.read_entry(harness.history, change_id).targets}


def pop_desired_states(harness):
    return [parse_desired_state(message.encode_payload().encode()) for message in harness.pop_published()]


def find_names(harness, query):
    return [row.name for row in harness.find_inventory(query)]


@pytest.fixture
def boxes(harness):
    """The three boxes of T1. T2 has one more."""
    train = [harness.create_box("T1", str(number), box=f"box{number}") for number in (1, 2, 3)]
    harness.receive(*map(create_heartbeat, [*train, harness.create_box("T2", "1", box="other")]))
    return train


@pytest.fixture
def desired_state(harness, boxes):
    """The document of change 1, which T1/1 has applied and T1/2 has rejected, after a restart."""
    change_settings(harness, "T1", threshold=0.95, model="line-2.onnx")
    document = pop_desired_states(harness)[0]
    harness.receive(create_heartbeat(boxes[0], revision=document.revision))
    harness.receive(create_heartbeat(boxes[1], refused=Rejection(revision=document.revision, reason="no model")))
    harness.restart()
    return document


def test_change_is_published_to_each_target(harness, boxes):
    change_settings(harness, "t1", Threshold="0.95", model="line-2.onnx")
    documents = pop_desired_states(harness)
    assert [document.detection.threshold for document in documents] == [0.95] * 3
    assert [document.model for document in documents] == ["line-2.onnx"] * 3


def test_log_entry_records_each_box_response(harness, desired_state):
    assert get_change_states(harness, 1) == {"1": "applied", "2": "refused", "3": "pending"}
    entry = fleet_log.read_entry(harness.history, 1)
    assert entry.targets[0].reason == "no model"
    assert entry.author == "Sam"


def test_pending_change_is_published_again(harness, boxes, desired_state):
    harness.receive(create_heartbeat(boxes[2]))
    assert pop_desired_states(harness) == [desired_state]


@pytest.mark.parametrize(
    "fields", [{"detection": {"threshold": 0.9}}, {"model": {"name": "line-2.onnx", "sha256": "b" * 64}}]
)
def test_other_reported_value_is_not_applied(harness, boxes, fields):
    change_id = change_settings(harness, "T1/1", threshold=0.95, model="line-2.onnx@aaaaaa")
    harness.receive(create_heartbeat(boxes[0], revision=pop_desired_states(harness)[0].revision, **fields))
    assert get_change_states(harness, change_id) == {"1": "refused"}


def test_ambiguous_model_name_is_rejected(harness, boxes):
    for box, digit in zip(boxes, "aab", strict=True):
        harness.receive(create_heartbeat(box, model_hashes={"line.onnx": digit * 64}))
    with pytest.raises(RequestError, match=r"choose line\.onnx@a{12} or line\.onnx@b{12}"):
        change_settings(harness, "T1", model="line.onnx")


def test_older_box_gets_no_unknown_key(harness, boxes):
    change_settings(harness, "T1/1", model="shout-detector.onnx@aaaaaa")
    assert harness.pop_published()[0].payload.keys() == {"revision", "schema", "type"}


def test_invalid_reported_override_blocks_no_change(harness, boxes):
    harness.receive(create_heartbeat(boxes[0], revision=5, overrides={"detection": {"hold_s": -1}, "model": "../x"}))
    change_settings(harness, "*", threshold=0.95)
    assert len(harness.pop_published()) == 4


def test_next_change_omits_rejected_values(harness, desired_state):
    harness.fleet.set_quiet_period(["T1/2"], 2, "Sam")
    (document,) = pop_desired_states(harness)
    assert document.model is None
    assert document.quiet_until == harness.clock.get_unix_s() + 7200
    assert document.revision > desired_state.revision


def test_revert_preserves_later_changes(harness, boxes):
    change_settings(harness, "T1/1", threshold=0.9)
    change_id = change_settings(harness, "T1/1", "T1/2", threshold=0.99)
    change_settings(harness, "T1/1", microphone="door", hold_s=5)
    harness.fleet.revert_change(change_id, "Sam")
    first, second = pop_desired_states(harness)
    assert first.detection.threshold == 0.9
    assert first.microphones["door"].hold_s == 5
    assert second.detection.threshold is None
    assert get_change_states(harness, change_id) == {"1": "superseded", "2": "superseded"}


def test_box_without_remote_control_rejects_immediately(harness):
    harness.receive(harness.create_box().create_status())
    assert get_change_states(harness, change_settings(harness, "*", threshold=0.95)) == {"2": "refused"}


@pytest.mark.parametrize(
    ("operation", "arguments", "expected_error"),
    [
        (FleetOperations.change_settings, (["T1"], {"threshold": 90}, ""), "out of range"),
        (FleetOperations.change_settings, (["T1"], {"treshold": 0.9}, ""), "'detection.threshold'"),
        (FleetOperations.change_settings, (["T1"], {"threshold": "0,9"}, ""), "write a number"),
        (FleetOperations.change_settings, (["T1"], {"model": "../x.onnx"}, ""), "'../x.onnx' is not a model"),
        (FleetOperations.change_settings, (["T1"], {"threshold": 0.9}, "a/b"), "cannot be part"),
        (FleetOperations.change_settings, (["T1"], {"quiet_until_s": 1e12}, ""), "not a setting"),
        (FleetOperations.change_settings, (["T1", "T9"], {"threshold": 0.9}, ""), "'T9' is no train"),
        (FleetOperations.change_settings, (["T1"], {}, ""), "nothing to change"),
        (FleetOperations.set_quiet_period, (["T1"], 13), "0 to 12"),
        (FleetOperations.revert_change, (7,), "not a change"),
    ],
)
def test_invalid_operation_has_no_effect(harness, boxes, operation, arguments, expected_error):
    with pytest.raises(RequestError, match=expected_error):
        operation(harness.fleet, *arguments, "Sam")
    harness.services.tasks.save_history()
    assert harness.pop_published() == []
    assert fleet_log.list_entries(harness.history, 99) == []


def test_operation_is_rejected_if_log_is_unwritable(harness, boxes):
    with harness.reject_writes(), pytest.raises(StorageError):
        harness.fleet.set_quiet_period(["T1"], 1, "Sam")
    assert not harness.pop_published()


def test_uncommitted_operation_is_reported_as_applied(harness, boxes):
    harness.services.tasks.save_history()
    with harness.reject_writes(), pytest.raises(StorageError, match="has taken effect"):
        harness.fleet.set_quiet_period(["T1"], 1, "Sam")
    assert len(harness.pop_published()) == 3


@pytest.fixture
def retired_boxes(harness, boxes):
    harness.fleet.retire_carriages(["T1"], "Sam")
    harness.restart()
    return boxes


def test_retired_box_status_is_ignored(harness, retired_boxes):
    harness.receive(create_heartbeat(retired_boxes[0]), retired_boxes[1].create_status("lost"), retain=True)
    harness.receive(create_heartbeat(retired_boxes[2]))
    assert len(harness.get_health()) == 1


def test_retired_box_alarm_is_shown(harness, retired_boxes):
    harness.receive(retired_boxes[2].create_shout())
    assert len(harness.get_cards()) == 1


def test_retired_carriage_is_no_valid_target(harness, retired_boxes):
    with pytest.raises(NotFoundError):
        harness.fleet.set_quiet_period(["T1/1"], 1, "Sam")


def test_restored_carriage_comes_online(harness, retired_boxes):
    harness.fleet.restore_carriages(["T1/3"], "Sam")
    harness.receive(create_heartbeat(retired_boxes[2]))
    assert harness.get_health() == ["online", "online"]


def test_restore_skips_carriages_in_service(harness, boxes):
    harness.fleet.retire_carriages(["T1/1"], "Sam")
    harness.fleet.replace_boxes(["T1/2"], "Sam")
    harness.fleet.restore_carriages(["T1/1", "T1/2", "T1/3"], "Sam")
    harness.receive(*map(create_heartbeat, boxes[:2]))
    assert harness.get_health() == ["online"] * 4


def test_replace_after_the_swap_keeps_the_new_box(harness, boxes):
    harness.receive(create_heartbeat(harness.create_box("T1", "1", box="new")))
    harness.fleet.replace_boxes(["T1"], "Sam")
    assert harness.get_health() == ["online", "missing", "missing", "online"]


@pytest.mark.parametrize("is_announced", [True, False])
def test_repeated_replace_keeps_the_new_box(harness, boxes, is_announced):
    if is_announced:
        harness.fleet.replace_boxes(["T1/1"], "Sam")
    harness.receive(create_heartbeat(harness.create_box("T1", "1", box="new")))
    for author in ("Sam", "Ana"):
        harness.fleet.replace_boxes(["T1/1"], author)
    assert harness.get_health()[0] == "online"


def test_repeated_replace_withdraws_an_unreachable_new_box(harness, boxes):
    harness.receive(create_heartbeat(harness.create_box("T1", "1", box="new")))
    harness.advance_time(600)
    for expected_health in ("silent", "missing"):
        harness.fleet.replace_boxes(["T1/1"], "Sam")
        assert harness.get_health()[0] == expected_health


def test_replaced_box_status_is_ignored(harness, boxes):
    harness.fleet.replace_boxes(["T1/1"], "Sam")
    harness.receive(create_heartbeat(boxes[0]))
    assert harness.get_health()[0] == "missing"


def test_replacement_box_receives_settings(harness, desired_state):
    harness.fleet.replace_boxes(["T1/1"], "Sam")
    harness.receive(create_heartbeat(harness.create_box("T1", "1", box="new")))
    assert harness.get_health()[0] == "online"
    assert pop_desired_states(harness) == [desired_state]
    assert get_change_states(harness, 1)["1"] == "pending"


@pytest.mark.parametrize(
    "content",
    [
        b"train,carriage\nT1,1\nT7,1\n",
        b"train,carriage\nT1,01\nT7,1.0\nTotal,2\n",
        "Fleet 2027\r\n\r\nCarriage;Train;Depot\r\n1;t1;x\r\n;;\r\n1;T7;y".encode("utf-16"),
    ],
)
def test_roster_marks_unseen_carriage_missing(harness, boxes, content):
    harness.fleet.set_roster(parse_roster(content), "Sam")
    harness.restart()
    assert find_names(harness, "MISSING") == ["T7/1"]
    assert find_names(harness, "not roster t1") == ["T1/2", "T1/3"]


def test_new_roster_removes_unseen_carriage(harness, boxes):
    harness.fleet.set_roster([("T1", "1"), ("T7", "1")], "Sam")
    harness.fleet.set_roster([("T1", "1")], "Sam")
    assert find_names(harness, "missing") == []


def test_roster_error_names_its_line():
    with pytest.raises(RequestError, match="line 3: 'T/2'"):
        parse_roster(b"train,carriage\nT1,1\nT/2,1\n")


def test_self_test_request_is_published(harness, boxes):
    harness.fleet.request_self_test(["T1/1"], "Sam")
    assert [message.topic for message in harness.pop_published()] == ["metro/T1/1/self_test"]


def test_self_test_passes_only_after_its_alert_arrives(harness, boxes):
    shout = boxes[0].create_shout(test=True)
    result = SelfTestResult(
        id="",
        time=Time(harness.clock.get_unix_s()),
        passed=True,
        model="passed",
        microphone="skipped",
        event=shout.payload["id"],
    )
    harness.receive(create_heartbeat(boxes[0], self_test=result))
    assert "not arrived" in harness.find_inventory()[0].self_test
    harness.receive(shout)
    assert harness.find_inventory()[0].self_test == "passed"


def create_passed_result(harness, request_id):
    now_s = Time(harness.clock.get_unix_s())
    return SelfTestResult(id=request_id, time=now_s, passed=True, model="passed", microphone="skipped")


def test_unanswered_self_test_hides_earlier_result(harness, boxes):
    earlier_result = create_passed_result(harness, "earlier")
    harness.fleet.request_self_test(["T1/1"], "Sam")
    harness.receive(create_heartbeat(boxes[0], self_test=earlier_result))
    assert harness.find_inventory()[0].self_test == "waiting for an answer"
    harness.advance_time(31)
    assert harness.find_inventory()[0].self_test == "no answer"
    request_id = harness.pop_published()[0].payload["id"]
    harness.receive(create_heartbeat(boxes[0], self_test=create_passed_result(harness, request_id)))
    assert harness.find_inventory()[0].self_test == "passed"


def test_deaf_box_self_test_is_not_passed(harness, boxes):
    result = create_passed_result(harness, "")
    harness.receive(boxes[0].create_status("degraded", {"microphone_silent": "zeros"}, self_test=result))
    assert harness.find_inventory()[0].self_test == "failed: the box is deaf"


def test_attention_keyword_finds_anything_wrong(harness, boxes):
    harness.receive(create_heartbeat(boxes[0], state="degraded", problems={"outbox_unwritable": "full"}))
    change_settings(harness, "T1/2", "T2", threshold=0.95)
    assert find_names(harness, "attention") == ["T1/1", "T1/2", "T2/1"]
    assert find_names(harness, "t2 attention") == ["T2/1"]


@pytest.mark.parametrize(
    ("query", "expected_names"),
    [("2.0", ["A/1"]), ("line-1", ["B/1"]), ("line-1.onnx", ["B/1"]), ("line", ["B/1", "C/1"]), ("hold_s=4", ["C/1"])],
)
def test_inventory_query_matches_complete_numbers(harness, query, expected_names):
    for train, version, name, hold_s in (
        ("A", "2.0", "a", 4.5),
        ("B", "2.0+b", "line-1", 40),
        ("C", "12.0", "line-10", 4),
    ):
        fields = {"versions": {"software": "0.2.0", "model": version}, "detection": {"hold_s": hold_s}}
        harness.receive(
            harness.create_box(train, "1").create_status(model={"name": f"{name}.onnx", "sha256": ""}, **fields)
        )
    assert find_names(harness, query) == expected_names


def test_reported_quiet_period_is_shown(harness, boxes):
    until_s = Time(harness.clock.get_unix_s() + 60)
    harness.receive(create_heartbeat(boxes[0], quiet_until=until_s))
    assert harness.get_snapshot().carriages[0].quiet_until_s == until_s


@pytest.mark.parametrize(("query", "expected_count"), [("t1", 1), ("line t1", 1), ("T", 3), ("deaf", 0), ("t100de", 1)])
def test_inventory_query_avoids_accidental_matches(harness, query, expected_count):
    harness.receive(
        *(harness.create_box(train, "1", box=f"{train}0deaf0").create_status() for train in ("T1", "T10", "Line T1"))
    )
    assert len(harness.find_inventory(query)) == expected_count
