"""A decision covers only what its author had been shown, and the record loses none of it."""

from operator import itemgetter

import pytest

from detector.dashboard.clock import DAY_S
from detector.dashboard.errors import ConflictError, RequestError
from detector.dashboard.history.search import SearchFilter
from detector.dashboard.incidents import tracker
from detector.dashboard.incidents.log_entries import Closed, Noted, Unshelved
from detector.dashboard.incidents.verdict_publisher import REOPENING_NOTE
from detector.protocol.field_types import format_timestamp
from tests.support.incidents import assert_card, continue_shout, get_record, receive_acknowledgement, shelve_incident


def create_verdict(harness, **fields):
    return Closed(at_s=harness.clock.get_unix_s(), author="Ana", verdict="false", **fields)


def list_step_kinds(harness):
    return [getattr(step, "kind", None) or type(step).__name__ for step in get_record(harness).steps]


@pytest.mark.parametrize(("duration_s", "expected_stage"), [(4.9, "closed"), (5, "new"), (8, "new")])
def test_verdict_covers_only_the_unreported_tail(harness, box, duration_s, expected_stage):
    harness.receive(box.create_shout(duration_s=3))
    harness.close_incident(verdict="false")
    harness.advance_time(duration_s - 3)
    harness.receive(box.create_shout(state="end", duration_s=duration_s))
    assert_card(harness, stage=expected_stage, is_waiting=expected_stage == "new")


@pytest.mark.parametrize("action", ["take_incident", "close_incident"])
def test_decision_omits_alarm_that_overtook_it(harness, box, alarm, action):
    revision = harness.get_card().revision
    harness.receive(box.create_shout(2))
    getattr(harness, action)(revision=revision)
    assert_card(harness, is_waiting=True, verdict=None)
    assert not harness.pop_published()


def test_reopening_withdraws_published_verdict(harness, box, alarm):
    harness.close_incident(verdict="false")
    harness.pop_published()
    harness.receive(box.create_shout(2))
    published = [itemgetter("id", "verdict", "note")(message.payload) for message in harness.pop_published()]
    assert published == [(alarm.payload["id"], "withdrawn", REOPENING_NOTE)]


def test_new_alarm_in_taken_incident_waits_until_seen(harness, box, alarm):
    harness.take_incident()
    harness.receive(box.create_shout(2, "end"))
    assert_card(harness, stage="taken", is_waiting=True, alert_count=2)
    harness.advance_time(61)
    assert harness.get_metric("escalated_alarms") == 1
    harness.take_incident()
    assert_card(harness, is_waiting=False, is_escalated=False)
    assert list_step_kinds(harness) == ["opened", "Taken", "repeated", "Escalated", "seen"]


@pytest.mark.parametrize("action", ["take_incident", "close_incident", "acknowledge"])
@pytest.mark.parametrize(("duration_s", "is_waiting"), [(30, False), (32, True)])
def test_take_or_real_verdict_covers_half_a_minute(harness, box, action, duration_s, is_waiting):
    harness.receive(shout := box.create_shout(duration_s=2))
    if action == "acknowledge":
        receive_acknowledgement(harness, shout, verdict="real")
    else:
        getattr(harness, action)()
    continue_shout(harness, box, 2, duration_s)
    assert_card(harness, is_waiting=is_waiting)


def test_shelving_suppresses_alarms_until_it_expires(harness, box, alarm):
    shelve_incident(harness, 300)
    harness.receive(box.create_shout(2, "end"))
    harness.restart(downtime_s=200)
    assert_card(harness, is_waiting=False, is_escalated=False, alert_count=1)
    harness.advance_time(100)
    assert_card(harness, is_waiting=True, shelved_until_s=None, alert_count=2)
    assert list_step_kinds(harness) == ["opened", "Shelved", "Unshelved"]


def test_shelving_expires_despite_clock_step(harness, alarm):
    shelve_incident(harness, 300)
    harness.clock.offset_s = -DAY_S
    harness.advance_time(300)
    assert_card(harness, is_waiting=True)


def test_operator_can_end_shelving(harness, alarm):
    shelve_incident(harness, 300)
    assert harness.apply_decision(1, Unshelved).is_waiting


@pytest.mark.parametrize("is_early", [False, True])
def test_train_verdict_closes_incident_in_either_order(harness, box, is_early):
    shout = box.create_shout(state="end")
    if not is_early:
        harness.receive(shout)
    receive_acknowledgement(harness, shout, verdict="real", operator="guard 7")
    harness.receive(shout)
    assert_card(harness, verdict="real", operator="guard 7, through the train's security system", notes="")
    assert not harness.pop_published()


@pytest.mark.parametrize("identity", [{}, {"boot": "a", "seq": 1}])
@pytest.mark.parametrize("is_duplicate", [False, True])
def test_train_verdict_does_not_cover_later_alarm(harness, box, alarm, identity, is_duplicate):
    harness.close_incident(verdict="false")
    if is_duplicate:
        receive_acknowledgement(harness, alarm, verdict="false", **identity)
    harness.receive(second := box.create_shout(2, "end"))
    receive_acknowledgement(harness, alarm, verdict="false", **identity)
    assert_card(harness, stage="new")
    receive_acknowledgement(harness, second, verdict="real")
    assert_card(harness, verdict="real")


@pytest.mark.parametrize("kind", ["duplicate", "time", "duration_s"])
def test_train_verdict_does_not_cover_later_shouting(harness, box, kind):
    harness.receive(shout := box.create_shout(duration_s=2))
    limits = {"time": {"time": format_timestamp(harness.clock.get_unix_s())}, "duration_s": {"duration_s": 2}}
    if kind == "duplicate":
        receive_acknowledgement(harness, shout, verdict="false")
    continue_shout(harness, box, 2, 8)
    receive_acknowledgement(harness, shout, verdict="false", **limits.get(kind, {}))
    assert_card(harness, stage="new")


@pytest.mark.parametrize(
    ("index", "verdict", "expected_stage"), [(1, "real", "closed"), (1, "false", "new"), (0, "real", "new")]
)
def test_only_real_train_verdict_covers_earlier_alarms(harness, box, alarm, index, verdict, expected_stage):
    harness.advance_time(5)
    harness.receive(second := box.create_shout(2, "end"))
    receive_acknowledgement(harness, [alarm, second][index], verdict=verdict)
    assert_card(harness, stage=expected_stage)


def test_train_verdict_closes_alarm_despite_fast_box_clock(harness, box):
    harness.receive(shout := box.create_shout(state="end", duration_s=3, ago_s=-10))
    receive_acknowledgement(harness, shout, verdict="false")
    assert_card(harness, stage="closed")


def test_train_verdict_on_notice_does_not_cover_its_alarm(harness, box):
    harness.receive(notice := box.create_shout(severity="notice"))
    receive_acknowledgement(harness, notice, verdict="false")
    harness.advance_time(1)
    harness.receive(box.create_shout(state="update", duration_s=2))
    assert_card(harness, stage="new")


def test_train_can_withdraw_its_verdict(harness, alarm):
    receive_acknowledgement(harness, alarm, verdict="real")
    receive_acknowledgement(harness, alarm, verdict="withdrawn")
    assert_card(harness, stage="new")


def test_operator_can_undo_train_verdict(harness, alarm):
    receive_acknowledgement(harness, alarm, verdict="false")
    harness.undo_decision()
    receive_acknowledgement(harness, alarm, verdict="false")
    assert_card(harness, stage="new")


def test_conflicting_train_verdict_becomes_one_note(harness, alarm):
    harness.close_incident()
    for _ in range(2):
        receive_acknowledgement(harness, alarm, verdict="false", note="a game", boot="a", seq=1)
    assert_card(harness, verdict="real", notes="the train's security system: Judges it false. a game")


@pytest.mark.parametrize("change", ["replace", "undo", "reopen"])
def test_note_outlives_its_verdict(harness, box, alarm, change):
    harness.close_incident(note="police ref 4711")
    if change == "replace":
        harness.close_incident(verdict="false", author="Ben")
    elif change == "undo":
        harness.undo_decision()
    else:
        harness.receive(box.create_shout(2))
    assert harness.get_card().last_note.text == "Judged it real. police ref 4711"
    row = harness.export_events(text="4711")[0]
    assert (row["note"], row["notes"]) == ("", "Ana: Judged it real. police ref 4711")


def test_retried_actions_are_stored_once(harness, alarm):
    for _ in range(2):
        harness.services.incidents.add_note(1, Noted(at_s=0, author="Ana", text="guard sent", request_id="a"))
        harness.close_incident(revision=1, request_id="b")
        harness.restart()
    assert list_step_kinds(harness) == ["opened", "Noted", "Closed"]


@pytest.fixture
def unjudged_notice(harness, box):
    """A notice whose verdict has been sent twice, and then undone."""
    harness.receive(box.create_shout(state="end", severity="notice"))
    for _ in range(2):
        harness.services.incidents.close_event(1, create_verdict(harness, request_id="a"))
    harness.undo_decision()


def test_unjudged_notice_is_purged(harness, unjudged_notice):
    harness.advance_time(91 * DAY_S)
    assert harness.history.find_incidents(SearchFilter()) == []


def test_unjudged_notice_can_be_judged_again(harness, unjudged_notice):
    assert harness.services.incidents.close_event(1, create_verdict(harness)).verdict


@pytest.fixture
def related_revisions(harness, alarm):
    """The revisions of incident 1, of incident 2 in another carriage, and of incident 3 on another train."""
    harness.receive(*(harness.create_box(train, "3").create_shout(state="end") for train in ("T1", "T2")))
    return {card.number: card.revision for card in harness.get_cards()}


def close_related(harness, revisions, related_id):
    related = {related_id: revisions[related_id]}
    harness.services.incidents.apply_decision(1, create_verdict(harness), revisions[1], related)


def test_one_decision_closes_related_incidents(harness, related_revisions):
    close_related(harness, related_revisions, 2)
    assert sorted(message.payload["carriage"] for message in harness.pop_published()) == ["2", "3"]


def test_conflict_in_related_incident_rejects_whole_decision(harness, related_revisions):
    harness.take_incident(2, author="Ben")
    with pytest.raises(ConflictError, match="Ben has taken it"):
        close_related(harness, related_revisions, 2)
    assert harness.get_snapshot().open_alarms == 3


def test_related_incident_on_another_train_is_rejected(harness, related_revisions):
    with pytest.raises(RequestError, match="another train"):
        close_related(harness, related_revisions, 3)


def test_bulk_close_skips_incidents_that_have_changed(harness, box, related_revisions):
    harness.receive(box.create_shout(2))
    harness.take_incident(2)
    verdict = create_verdict(harness, request_id="a")
    for _ in range(2):
        assert sorted(harness.services.incidents.close_incidents(related_revisions | {9: 1}, verdict)) == [1, 2, 9]
    assert {card.number: card.stage for card in harness.get_cards()} == {1: "new", 2: "taken", 3: "closed"}


def test_flood_hides_neither_taken_nor_escalated_incident(harness, alarm, monkeypatch):
    monkeypatch.setattr(tracker, "MAX_VISIBLE_BY_CATEGORY", dict.fromkeys(tracker.MAX_VISIBLE_BY_CATEGORY, 2))
    harness.advance_time(61)
    harness.receive(*(harness.create_box(f"T{index}").create_shout() for index in range(2, 7)))
    harness.take_incident(2)
    assert [card.number for card in harness.get_cards()] == [1, 3, 4, 2]
