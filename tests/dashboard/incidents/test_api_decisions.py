"""What a program's take or verdict covers, with and without a revision."""

import pytest

from detector.dashboard.errors import ConflictError
from detector.dashboard.incidents.log_entries import Closed, Taken
from tests.support.incidents import assert_card, continue_shout


def take_incident(harness, revision=None, incident_id=1, **fields):
    decision = Taken(at_s=harness.clock.get_unix_s(), author="recorder", **fields)
    return harness.services.incidents.apply_api_decision(incident_id, decision, revision)


def close_incident(harness, revision=None, **fields):
    decision = Closed(at_s=harness.clock.get_unix_s(), author="recorder", verdict="false", **fields)
    return harness.services.incidents.apply_api_decision(1, decision, revision)


def receive_later_alarm(harness, box):
    harness.advance_time(5)
    harness.receive(box.create_shout(2, "end"))


def test_verdict_without_revision_covers_whole_first_alarm(harness, box):
    harness.receive(box.create_shout())
    continue_shout(harness, box, 1, 9)
    assert close_incident(harness).stage == "closed"


def test_verdict_without_revision_rejects_long_continuation(harness, box):
    harness.receive(box.create_shout())
    continue_shout(harness, box, 1, 41)
    with pytest.raises(ConflictError, match="more shouting"):
        close_incident(harness)


@pytest.mark.parametrize("revision", [None, 1])
def test_verdict_never_covers_unseen_alarm(harness, box, alarm, revision):
    receive_later_alarm(harness, box)
    with pytest.raises(ConflictError, match="more shouting"):
        close_incident(harness, revision)
    assert_card(harness, stage="new", is_waiting=True, revision=2)


@pytest.mark.parametrize("revision", [None, 1])
def test_take_leaves_unseen_alarm_waiting(harness, box, alarm, revision):
    receive_later_alarm(harness, box)
    take_incident(harness, revision)
    assert_card(harness, stage="taken", is_waiting=True)


def test_take_with_current_revision_covers_later_alarm(harness, box, alarm):
    take_incident(harness)
    receive_later_alarm(harness, box)
    assert take_incident(harness).is_waiting
    assert not take_incident(harness, harness.get_card().revision).is_waiting


def test_verdict_without_revision_covers_own_take(harness, box, alarm):
    receive_later_alarm(harness, box)
    take_incident(harness, 2)
    assert close_incident(harness).stage == "closed"


@pytest.mark.parametrize("apply_decision", [take_incident, close_incident])
def test_own_take_does_not_outdate_seen_revision(harness, box, alarm, apply_decision):
    receive_later_alarm(harness, box)
    take_incident(harness)
    assert not apply_decision(harness, 2).is_waiting


def test_own_take_does_not_extend_seen_revision(harness, box, alarm):
    take_incident(harness, 1)
    receive_later_alarm(harness, box)
    with pytest.raises(ConflictError, match="more shouting"):
        close_incident(harness, 1)


def test_undo_by_operator_outdates_seen_revision(harness, alarm):
    take_incident(harness, 1)
    close_incident(harness, 1)
    harness.undo_decision()
    with pytest.raises(ConflictError, match="look again"):
        close_incident(harness, 1)


@pytest.mark.parametrize("apply_decision", [take_incident, close_incident])
def test_reopened_incident_needs_revision(harness, box, apply_decision):
    harness.receive(box.create_shout())
    harness.close_incident(verdict="false")
    continue_shout(harness, box, 1, 5)
    with pytest.raises(ConflictError, match="opened again"):
        apply_decision(harness)
    assert not apply_decision(harness, harness.get_card().revision).is_waiting


@pytest.mark.parametrize("apply_decision", [take_incident, close_incident])
def test_decision_in_force_appends_nothing(harness, alarm, apply_decision):
    incident = apply_decision(harness)
    assert apply_decision(harness, incident.revision, request_id="another") is incident


def test_retry_after_restart_does_not_revert_undo(harness, alarm):
    close_incident(harness, request_id="first")
    harness.undo_decision()
    harness.restart()
    assert close_incident(harness, request_id="first").stage == "new"


def test_take_without_revision_displaces_nobody(harness, alarm):
    harness.take_incident()
    with pytest.raises(ConflictError, match="Ana has taken it"):
        take_incident(harness)


def test_verdict_without_revision_replaces_no_verdict(harness, alarm):
    harness.close_incident()
    with pytest.raises(ConflictError, match="Ana has closed it as real"):
        close_incident(harness)


def test_future_revision_is_a_conflict(harness, alarm):
    with pytest.raises(ConflictError, match="no revision 2"):
        take_incident(harness, 2)


def test_decision_on_merged_incident_names_its_target(harness, box):
    harness.receive(*(box.create_shout(index, "end", ago_s=ago_s) for index, ago_s in enumerate((50, 0, 25))))
    with pytest.raises(ConflictError, match="part of incident 1"):
        take_incident(harness, incident_id=2)
