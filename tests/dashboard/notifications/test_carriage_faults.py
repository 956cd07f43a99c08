import pytest

from tests.support.notifications import PAGE_URL, deliver_due

DEAFNESS = {"microphone_silent": "main delivers only zeros; check its cable"}


class Train:
    def __init__(self, harness):
        self.harness = harness
        self.boxes = [harness.create_box("T1", carriage) for carriage in "12"]
        self.run_boxes(10, "online", "online")

    def run_boxes(self, duration_s, *states):
        """Send each box's heartbeats in its state of `states`. A box whose state is None sends nothing."""
        for _ in range(duration_s // 10):
            for box, state in zip(self.boxes, states, strict=True):
                if state:
                    self.harness.receive(box.create_status(*(("degraded", DEAFNESS) if state == "deaf" else (state,))))
            deliver_due(self.harness, 10, 10)


@pytest.fixture
def train(harness):
    return Train(harness)


@pytest.mark.parametrize(("state", "health"), [("deaf", "deaf"), (None, "silent"), ("lost", "lost")])
def test_lasting_fault_pages_once(train, pager, state, health):
    train.run_boxes(110, "online", state)
    assert pager.pages == []
    train.run_boxes(300, "online", state)
    ((title, body),) = pager.pages
    assert title == "Carriage not listening: train T1, carriage 2"
    assert body.startswith(f"Train T1, carriage 2 has been {health} since ")
    assert body.endswith(f"{PAGE_URL}#carriage?train=T1&carriage=2")


def test_tunnels_page_nobody(train, webhook):
    for _ in range(8):
        train.run_boxes(10, "online", None)
        train.run_boxes(130, None, None)
        train.run_boxes(10, "online", None)
        train.run_boxes(10, "online", "online")
    assert webhook.attempts == []


def test_fault_between_frequent_tunnels_pages_once(train, webhook):
    for _ in range(5):
        train.run_boxes(60, "online", "deaf")
        train.run_boxes(60, None, None)
    assert webhook.events == [("carriage_fault", "T1/2")]


def test_restart_does_not_repeat_fault(harness, train, webhook):
    train.run_boxes(150, "online", "deaf")
    harness.restart(is_crash=True)
    train.run_boxes(150, "online", "deaf")
    assert len(webhook.events) == 1


def test_downtime_pages_nobody(harness, train, webhook):
    harness.restart(3600)
    train.run_boxes(10, "online", None)
    train.run_boxes(150, "online", "online")
    assert webhook.attempts == []


def test_broker_outage_pages_nobody(harness, train, webhook):
    harness.broker_problem = "connection refused"
    train.run_boxes(600, None, None)
    harness.broker_problem = None
    train.run_boxes(10, "online", None)
    train.run_boxes(150, "online", "online")
    assert webhook.attempts == []


@pytest.mark.parametrize(("recovery_s", "expected_count"), [(60, 1), (620, 2)])
def test_fault_pages_again_only_after_long_recovery(train, webhook, recovery_s, expected_count):
    train.run_boxes(150, "online", "deaf")
    train.run_boxes(recovery_s, "online", "online")
    train.run_boxes(150, "online", "deaf")
    assert len(webhook.events) == expected_count


def test_retired_carriage_pages_nobody(harness, train, webhook):
    harness.fleet.retire_carriages(["T1/2"], "Ana")
    train.run_boxes(200, "online", None)
    assert webhook.attempts == []
