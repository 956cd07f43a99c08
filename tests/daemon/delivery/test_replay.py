"""The journal, and requests to replay its messages."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.daemon.delivery import journal
from detector.daemon.delivery.outbox_codec import BoxAddress
from detector.daemon.delivery.replay import ReplayHandler
from detector.daemon.rate_limit import RateLimiter
from detector.protocol.field_types import MAX_SAFE_INTEGER
from detector.protocol.message_factory import MessageFactory
from detector.protocol.messages import MAX_REPLAY_MESSAGES, REPLAY_BURST
from detector.protocol.reports import AlertContext, ShoutReport, StatusFields
from tests.support.contract import validate_payload
from tests.support.dashboard import DashboardHarness
from tests.support.documents import JSON_VALUES
from tests.support.machine import wait_until
from tests.support.outbox import open_outbox


class Boot:
    """One run of a daemon's outbox and replay handler."""

    def __init__(self, directory, train="T1", **outbox_options):
        address = BoxAddress(f"metro/{train}/2", train, "2")
        self.factory = MessageFactory(*address, "1")
        self.id = self.factory.boot
        self.outbox = open_outbox(directory, address=address, **outbox_options)
        self.responses = []
        self.has_duplicate = False
        self.handler = ReplayHandler(self.outbox, self.factory, self.responses.append, lambda: self.has_duplicate)
        wait_until(lambda: self.outbox.has_attempted_load)

    def add_alerts(self, count):
        for event_number in range(count):
            report = ShoutReport(event_number, "start", "alarm", 0.9, -20, "main", 0, 0)
            self.outbox.add_alert(self.factory.create_shout(report, 0, AlertContext()), 0)

    def deliver_all(self):
        transmissions = self.outbox.get_transmissions(100, 10_000)
        for transmission in transmissions:
            self.outbox.mark_delivered(transmission.key)
        return [json.loads(transmission.payload) for transmission in transmissions]

    def send_request(self, payload, retain=False):
        """Return the response's unrecoverable intervals, or None if there is no response."""
        self.responses.clear()
        self.handler.handle_request(SimpleNamespace(payload=payload, retain=retain))
        for response in self.responses:
            validate_payload(response.topic, json.loads(response.encode_payload()))
        return list(self.responses[0].payload["gone"]) if self.responses else None

    def request_replay(self, boot_id, *intervals, retain=False):
        return self.send_request(json.dumps({"boot": boot_id, "ranges": intervals}).encode(), retain)

    def get_spans(self):
        return [(span.boot, span.first, span.last) for span in self.outbox.journal_spans]


def run_boot(directory, alert_count, **options):
    """Return a stopped boot, and the `alert_count` payloads that it delivered."""
    boot = Boot(directory, **options)
    boot.add_alerts(alert_count)
    payloads = boot.deliver_all()
    boot.outbox.close(10)
    return boot, payloads


def get_journal_numbers(shouts):
    return [shout["number"] for shout in shouts]


def test_replay_after_restart_resends_unchanged_messages(tmp_path):
    first_boot, originals = run_boot(tmp_path, 5)
    boot = Boot(tmp_path)
    boot.add_alerts(1)
    assert boot.request_replay(first_boot.id, (2, 3), (5, 99)) == []
    new_shout, *replayed = boot.deliver_all()
    assert new_shout["boot"] == boot.id
    assert new_shout["replayed"] is False
    assert replayed == [originals[index] | {"replayed": True} for index in (1, 2, 4)]
    assert boot.deliver_all() == []
    assert len(boot.outbox) == 0


def test_spans_include_earlier_boots(tmp_path):
    first_boot, _ = run_boot(tmp_path, 5)
    boot = Boot(tmp_path)
    boot.add_alerts(1)
    assert boot.get_spans() == [(first_boot.id, 1, 5), (boot.id, 1, 1)]


def test_spans_list_only_latest_nonempty_boots(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_BOOT_COUNT", 2)
    boots = [run_boot(tmp_path, alert_count)[0] for alert_count in (1, 2, 0, 3, 0)]
    assert boots[-1].get_spans() == [(boots[1].id, 1, 2), (boots[3].id, 1, 3)]


def test_corrected_letter_case_readdresses_stored_alerts(tmp_path):
    misnamed_boot = Boot(tmp_path, train="t1")
    misnamed_boot.add_alerts(1)
    misnamed_boot.deliver_all()
    misnamed_boot.add_alerts(1)
    misnamed_boot.outbox.close(10)
    boot = Boot(tmp_path)
    assert boot.request_replay(misnamed_boot.id, (1, 2)) == []
    transmissions = boot.outbox.get_transmissions(100, 10)
    assert [(item.topic, json.loads(item.payload)["train"]) for item in transmissions] == [
        ("metro/T1/2/shout", "T1")
    ] * 2


def test_alerts_of_another_train_are_unrecoverable(tmp_path):
    moved_boot, _ = run_boot(tmp_path, 2, train="T9")
    boot = Boot(tmp_path)
    assert boot.request_replay(moved_boot.id, (1, 2)) == [(1, 2)]
    assert boot.deliver_all() == []


def exchange_messages(boot, harness):
    """Pass a heartbeat, the requests and their responses between `boot` and the dashboard. Return the request count."""
    fields = StatusFields(journal=boot.outbox.journal_spans, earlier_boots=boot.outbox.unlisted_boot_count)
    harness.receive(boot.factory.create_status(harness.clock.true_time_s, "online", {}, fields=fields))
    harness.clock.true_time_s += 2
    harness.services.tasks.update_state()
    requests = harness.pop_published()
    for request in requests:
        boot.send_request(request.encode_payload().encode())
        harness.receive(*boot.responses)
        for payload in boot.deliver_all():
            harness.receive_raw("metro/T1/2/shout", json.dumps(payload).encode())
    return len(requests)


@pytest.mark.parametrize(("boot_count", "capacity", "expected_lost"), [(40, 5000, 0), (140, 30, 110)])
def test_alarms_of_unlisted_boots_are_recovered_or_counted(
    enter_context, tmp_path, boot_count, capacity, expected_lost
):
    """After the first alarm, a hop loses everything for `boot_count` boots of one alarm each."""
    harness = enter_context(DashboardHarness(tmp_path / "dashboard"))
    boot = Boot(tmp_path, journal_capacity=capacity)
    boot.handler._rate_limiter = SimpleNamespace(try_acquire=lambda: True)
    for index in range(1 + boot_count):
        boot.factory = MessageFactory("metro/T1/2", "T1", "2", "1")
        boot.add_alerts(1)
        boot.deliver_all()
        while index == 0 and not harness.get_cards():
            exchange_messages(boot, harness)
    exchange_messages(boot, harness)
    harness.restart()
    for _ in range(boot_count + 10):
        exchange_messages(boot, harness)
    snapshot = harness.get_snapshot()
    assert (snapshot.alerts_missing, snapshot.alerts_lost) == (0, expected_lost)
    assert len(harness.export_events()) == 1 + boot_count - expected_lost
    assert exchange_messages(boot, harness) == 0


def test_only_dropped_or_evicted_numbers_are_unrecoverable(tmp_path):
    boot = Boot(tmp_path, capacity=4, journal_capacity=3)
    boot.add_alerts(4)
    boot.deliver_all()
    boot.add_alerts(6)
    assert boot.get_spans() == [(boot.id, 2, 10)]
    assert boot.request_replay(boot.id, (0, MAX_SAFE_INTEGER)) == [(1, 1), (5, 6)]
    assert get_journal_numbers(boot.deliver_all()) == [7, 8, 9, 10, 2, 3, 4]


def test_unknown_boot_is_unrecoverable(tmp_path):
    assert Boot(tmp_path).request_replay("unknown", (1, MAX_SAFE_INTEGER)) == [(1, MAX_SAFE_INTEGER)]


def test_duplicate_box_ignores_unknown_boot(tmp_path):
    boot = Boot(tmp_path)
    boot.has_duplicate = True
    assert boot.request_replay("unknown", (1, 2)) is None


def test_retained_request_is_ignored(tmp_path):
    boot, _ = run_boot(tmp_path, 1)
    assert boot.request_replay(boot.id, (1, 1), retain=True) is None
    assert boot.deliver_all() == []


def test_request_rate_is_limited(tmp_path):
    boot, _ = run_boot(tmp_path, 1)
    boot.handler._rate_limiter = RateLimiter(1, REPLAY_BURST, clock=lambda: 0)
    assert [boot.request_replay(boot.id, (1, 1)) for _ in range(REPLAY_BURST + 1)] == [[]] * REPLAY_BURST + [None]


def test_replay_size_is_limited(tmp_path):
    boot, _ = run_boot(tmp_path, 300)
    for _ in range(2):
        assert boot.request_replay(boot.id, (1, 300)) == []
    assert get_journal_numbers(boot.deliver_all()) == list(range(1, MAX_REPLAY_MESSAGES + 1))


def test_rate_limiter_refills_up_to_burst():
    times = iter([0, 0, 0, 0.5, 1, 100, 100, 100])
    limiter = RateLimiter(1, 2, lambda: next(times))
    assert [limiter.try_acquire() for _ in range(7)] == [True, True, False, True, True, True, False]


@pytest.fixture(scope="module")
def unlimited_boot(tmp_path_factory):
    boot, _ = run_boot(tmp_path_factory.mktemp("box"), 20)
    boot.handler._rate_limiter = SimpleNamespace(try_acquire=lambda: True)
    return boot


@given(st.data())
def test_arbitrary_request_replays_only_journal_entries(unlimited_boot, data):
    numbers = st.integers(-2, 25) | st.integers() | st.just(MAX_SAFE_INTEGER)
    intervals = st.lists(st.tuples(numbers, numbers))
    requests = st.fixed_dictionaries(
        {"boot": st.just(unlimited_boot.id) | JSON_VALUES, "ranges": intervals | JSON_VALUES}
    )
    documents = (requests | JSON_VALUES).map(lambda document: json.dumps(document).encode())
    oversized = st.sampled_from([b"[" * 30_000, b'{"x":' * 6000, b" " * 10**6])
    unlimited_boot.send_request(data.draw(documents | st.binary() | oversized))
    assert set(get_journal_numbers(unlimited_boot.deliver_all())) <= set(range(1, 21))
