"""The messages on the `incident` topic, without a broker."""

import json
import random
from operator import itemgetter
from unittest.mock import Mock

import pytest

from detector.dashboard.clock import DAY_S
from detector.dashboard.incidents import state_channel, state_publisher
from detector.dashboard.incidents.log_entries import Noted
from detector.dashboard.incidents.state_publisher import RETAINED_TIMEOUT_S
from detector.dashboard.publish_queue import RETRY_DELAY_S
from detector.error_boundary import REPORT_DURATION_S
from detector.protocol.mqtt.in_flight import InFlightWindow
from tests.support.contract import validate_payload
from tests.support.dashboard import create_harness

TOPIC = "metro/T1/2/incident"


class StateBroker:
    """Acknowledges, retains and echoes the states that `harness` publishes."""

    def __init__(self, harness):
        self.harness = harness
        self.retained = {}
        self.denied_topics = set()

    def exchange_messages(self, *keys):
        """Return the values of `keys` in each accepted message, or else the whole payloads."""
        states, payloads = self.harness.services.incident_states, []
        while publications := states.list_due(10, ()):
            for publication in publications:
                topic, payload = publication.message.topic, publication.message.payload
                if topic not in self.denied_topics:
                    payloads.append(payload)
                    if publication.is_retained:
                        self.retained[topic] = payload
                    if not payload:
                        self.retained.pop(topic)
                    self.harness.receive_raw(topic, publication.message.encode_payload().encode())
                states.handle_puback(publication, "Not authorized" if topic in self.denied_topics else None)
        return list(map(itemgetter(*keys), payloads)) if keys else payloads

    def restart_session(self):
        self.harness.services.incident_states.start_session(requires_echo=False)
        for topic, payload in self.retained.items():
            self.harness.receive_raw(topic, json.dumps(payload).encode(), retain=True)
        self.harness.advance_time(RETAINED_TIMEOUT_S)


@pytest.fixture
def state_broker(harness, box):
    """A broker that holds the state of the open incident 1."""
    broker = StateBroker(harness)
    harness.receive(box.create_shout(1, sound="scream"))
    assert broker.exchange_messages("id", "stage", "shouting") == [(1, "new", "going_on")]
    return broker


def open_second_incident(harness, box, state_broker):
    harness.receive(box.create_shout(1, "end"))
    harness.advance_time(40)
    harness.receive(box.create_shout(2, "end"))
    assert state_broker.exchange_messages("id")[-1] == 2


def test_each_change_is_published_in_order(harness, box, state_broker):
    harness.take_incident()
    harness.receive(box.create_shout(1, "end"))
    harness.close_incident(verdict="false")
    harness.undo_decision()
    assert state_broker.exchange_messages("stage", "shouting", "verdict") == [
        ("taken", "going_on", None),
        ("taken", "ended", None),
        ("closed", "ended", "false"),
        ("taken", "ended", None),
    ]


def test_escalation_is_published(harness, state_broker):
    harness.advance_time(61)
    assert state_broker.exchange_messages("escalated")[-1] is True


def test_unchanged_state_is_not_published(harness, box, state_broker):
    harness.advance_time(2)
    harness.receive(box.create_shout(1, "update", duration_s=3, scores=(0.9, 0.8), sound="scream"))
    harness.receive(harness.create_box("T1", "3").create_shout(severity="notice"))
    harness.services.incidents.add_note(1, Noted(at_s=harness.clock.get_unix_s(), author="Ana", text="A note"))
    assert state_broker.exchange_messages() == []


@pytest.mark.parametrize("fields", [{"test": True}, {"quiet": True}, {"severity": "notice"}], ids=str)
def test_judged_event_without_alarm_is_not_published(harness, box, fields):
    harness.receive(box.create_shout(**fields))
    harness.receive_raw(
        "metro/T1/2/acknowledgement", json.dumps({"id": harness.find_events()[0].id, "verdict": "real"}).encode()
    )
    assert StateBroker(harness).exchange_messages() == []


def test_state_matches_asyncapi_document(harness, box, state_broker):
    validate_payload(TOPIC, state_broker.retained[TOPIC])
    harness.receive(box.create_shout(1, "end", next_stop="Harbour"))
    harness.close_incident()
    validate_payload(TOPIC, state_broker.exchange_messages()[-1])


def test_state_omits_personal_data(harness, state_broker):
    harness.take_incident(author="Operator 7")
    harness.close_incident(author="Operator 7", note="Passenger in a red coat")
    text = json.dumps(state_broker.exchange_messages())
    assert '"closed"' in text
    assert "Operator" not in text
    assert "Passenger" not in text


def test_reopened_incident_is_published_as_new(harness, box, state_broker):
    harness.close_incident(verdict="false")
    harness.advance_time(5)
    harness.receive(box.create_shout(2))
    assert state_broker.exchange_messages("id", "stage", "verdict") == [(1, "closed", "false"), (1, "new", None)]


@pytest.mark.parametrize(("closed_id", "open_id"), [(1, 2), (2, 1)])
def test_open_incident_follows_closed_one(harness, box, state_broker, closed_id, open_id):
    open_second_incident(harness, box, state_broker)
    harness.close_incident(closed_id)
    assert state_broker.exchange_messages("id", "stage") == [(closed_id, "closed"), (open_id, "new")]
    assert state_broker.retained[TOPIC]["id"] == open_id


def test_merged_incident_is_published_as_closed(harness, box, state_broker):
    open_second_incident(harness, box, state_broker)
    harness.receive(box.create_shout(3, "end", ago_s=20))
    assert (2, "closed", 1) in state_broker.exchange_messages("id", "stage", "merged_into")
    assert itemgetter("id", "stage")(state_broker.retained[TOPIC]) == (1, "new")


def test_unpublished_change_survives_crash(harness, box, state_broker):
    open_second_incident(harness, box, state_broker)
    harness.take_incident(1)
    harness.close_incident(1)
    harness.restart(is_crash=True)
    state_broker.restart_session()
    assert state_broker.exchange_messages("id", "stage") == [(1, "closed"), (2, "new")]


def test_changes_during_outage_are_all_published(harness, state_broker):
    harness.take_incident()
    harness.close_incident()
    state_broker.restart_session()
    assert state_broker.exchange_messages("stage")[:2] == ["taken", "closed"]


def test_uncommitted_take_is_retracted_after_crash(harness, state_broker):
    harness.database.flush()
    with harness.reject_writes():
        harness.take_incident()
    assert state_broker.exchange_messages("stage") == ["taken"]
    harness.restart(is_crash=True)
    state_broker.restart_session()
    assert state_broker.exchange_messages("stage") == ["new"]


@pytest.mark.parametrize(("is_lost", "expected"), [(True, ["closed"]), (False, [])])
def test_restart_publishes_only_state_that_broker_lost(harness, box, state_broker, is_lost, expected):
    harness.receive(box.create_shout(1, "end"))
    harness.close_incident()
    state_broker.exchange_messages()
    harness.restart(downtime_s=3600)
    if is_lost:
        state_broker.retained.clear()
    state_broker.restart_session()
    assert state_broker.exchange_messages("stage") == expected


def test_denied_topic_stays_reported_while_others_succeed(harness, state_broker):
    state_broker.denied_topics = {TOPIC}
    harness.take_incident()
    harness.receive(harness.create_box("T2").create_shout())
    assert state_broker.exchange_messages("train") == ["T2"]
    assert "refuses incident messages: Not authorized" in harness.get_snapshot().problems.publishing
    assert harness.get_metric("publish_denied") == 1


def test_denied_state_is_retried_until_accepted(harness, state_broker):
    state_broker.denied_topics = {TOPIC}
    harness.take_incident()
    harness.close_incident()
    state_broker.exchange_messages()
    state_broker.denied_topics = set()
    assert state_broker.exchange_messages() == []
    harness.advance_time(RETRY_DELAY_S)
    assert state_broker.exchange_messages("stage") == ["closed"]
    assert harness.get_snapshot().problems.publishing is None


@pytest.mark.parametrize("has_echo", [True, False])
def test_acknowledged_state_without_echo_counts_as_denied(harness, box, has_echo):
    states = harness.services.incident_states
    states.start_session(requires_echo=True)
    harness.receive(box.create_shout(1, "end"))
    (publication,) = states.list_due(10, ())
    states.handle_puback(publication, None)
    if has_echo:
        harness.receive(publication.message)
    harness.advance_time(RETRY_DELAY_S)
    assert len(states.list_due(10, ())) == (0 if has_echo else 1)
    assert (harness.get_snapshot().problems.publishing is None) == has_echo


def test_backlog_of_one_incident_is_bounded(harness, state_broker):
    for _ in range(state_publisher.MAX_PENDING_PER_INCIDENT):
        harness.take_incident()
        harness.undo_decision()
    harness.close_incident()
    stages = state_broker.exchange_messages("stage")
    assert (len(stages), stages[-1]) == (state_publisher.MAX_PENDING_PER_INCIDENT, "closed")


def test_take_overrides_state_from_standby(harness, state_broker):
    standby_state = state_broker.retained[TOPIC] | {"id": 7}
    harness.take_incident()
    state_broker.exchange_messages()
    harness.receive_raw(TOPIC, json.dumps(standby_state).encode())
    assert state_broker.exchange_messages("id", "stage") == [(1, "taken")]


def test_take_overrides_standby_state_received_before_puback(harness, state_broker):
    states, standby_state = harness.services.incident_states, state_broker.retained[TOPIC] | {"id": 7}
    harness.take_incident()
    (publication,) = states.list_due(10, ())
    harness.receive(publication.message)
    harness.receive_raw(TOPIC, json.dumps(standby_state).encode())
    states.handle_puback(publication, None)
    assert state_broker.exchange_messages("id", "stage") == [(1, "taken")]


@pytest.mark.parametrize("stage", ["taken", "closed"])
def test_standby_does_not_respond_to_correction(harness, state_broker, stage):
    harness.receive_raw(TOPIC, json.dumps(state_broker.retained[TOPIC] | {"id": 7, "stage": stage}).encode())
    harness.advance_time(RETRY_DELAY_S)
    assert state_broker.exchange_messages() == []


@pytest.fixture
def expired_broker(harness, box, state_broker):
    """A broker that holds the state of incident 1, which has just expired from the history."""
    harness.receive(box.create_shout(1, "end"))
    harness.close_incident()
    harness.advance_time(89 * DAY_S)
    assert state_broker.exchange_messages("stage")[-1] == "closed"
    harness.advance_time(2 * DAY_S)
    harness.advance_time(10)
    return state_broker


def test_expired_state_is_deleted_once(harness, expired_broker):
    assert expired_broker.exchange_messages() == [{}]
    harness.advance_time(10)
    assert (expired_broker.exchange_messages(), expired_broker.retained) == ([], {})


def test_deletion_survives_restart(harness, expired_broker):
    harness.restart(is_crash=True)
    expired_broker.restart_session()
    assert expired_broker.exchange_messages() == [{}]


def test_deletion_is_repeated_after_next_live_heartbeat(harness, box, expired_broker):
    expired_broker.exchange_messages()
    for is_retained, expected in ((True, []), (False, [{}]), (False, [])):
        harness.receive(box.create_status(), retain=is_retained)
        harness.advance_time(10)
        assert expired_broker.exchange_messages() == expected


def test_deletion_spares_newer_incident(harness, box, expired_broker):
    expired_broker.exchange_messages()
    harness.receive(box.create_shout(2), box.create_status())
    harness.advance_time(10)
    assert set(expired_broker.exchange_messages("id")) == {2}


def test_deletion_spares_open_incident_of_other_dashboard(harness, expired_broker):
    harness.receive_raw(TOPIC, json.dumps(expired_broker.retained[TOPIC] | {"id": 7, "stage": "new"}).encode())
    assert expired_broker.exchange_messages() == []


@pytest.mark.parametrize("payload", [b"", b"{", b'{"id": 1}', b"\xff", b'{"x":' + b"[" * 10_000], ids=range(5))
def test_foreign_payload_on_incident_topic_is_ignored(harness, payload):
    harness.receive_raw(TOPIC, payload)
    snapshot = harness.get_snapshot()
    assert (snapshot.skipped, snapshot.problems.internal) == (0, None)


@pytest.mark.parametrize("seed", range(5))
def test_retained_state_converges_after_random_faults(seed):
    generator = random.Random(seed)
    with create_harness() as harness:
        broker, box = StateBroker(harness), harness.create_box()
        for event_number in range(1, 25):
            harness.advance_time(generator.choice([1, 20, 45]))
            harness.receive(box.create_shout(event_number, "end", ago_s=generator.choice([0, 0, 25, 100])))
            for card in harness.get_cards():
                if card.stage != "closed" and generator.random() < 0.6:
                    generator.choice([harness.take_incident, harness.close_incident])(card.number)
            if generator.random() < 0.2:
                broker.retained = generator.choice([{}, broker.retained])
                harness.restart(is_crash=True)
                broker.restart_session()
            if generator.random() < 0.5:
                broker.exchange_messages()
                harness.database.flush()
                query = "SELECT number, stage FROM incidents ORDER BY stage != 'closed', at_s, number"
                expected = harness.database.query_rows(tuple[int, str], query)[-1]
                assert itemgetter("id", "stage")(broker.retained[TOPIC]) == expected


@pytest.fixture(params=[None, []], ids=["on_subscribe", "on_publish"])
def run_session(request, harness, box):
    """A function that runs a connection which the broker closes, and returns whether it used the topic."""

    def run():
        channel, connection = harness.services.incident_channel, Mock(denied_topics=request.param, max_in_flight=20)
        window = InFlightWindow(connection)
        channel.list_due(connection, window)
        harness.clock.true_time_s += RETAINED_TIMEOUT_S
        for publication in channel.list_due(connection, window) if request.param is not None else ():
            window.publish(publication, TOPIC, "")
        channel.end_session(connection, window)
        return connection.subscribe.called

    harness.receive(box.create_shout())
    return run


def test_repeated_disconnects_lengthen_suspension(harness, run_session):
    for _ in range(state_channel.MAX_CONNECTION_LOSSES + 10):
        harness.advance_time(state_channel.MAX_SUSPENSION_S)
        assert run_session()
    harness.advance_time(REPORT_DURATION_S + 1)
    assert not run_session()
    assert harness.get_metric("publish_denied") == 1


def test_broker_that_disconnects_suspends_incident_topic(harness, run_session):
    assert all(run_session() for _ in range(state_channel.MAX_CONNECTION_LOSSES))
    assert not run_session()
    assert "refuses incident messages" in harness.get_snapshot().problems.publishing
    harness.advance_time(state_channel.MIN_SUSPENSION_S)
    assert run_session()
