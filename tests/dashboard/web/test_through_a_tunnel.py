"""An incident on a train that enters a tunnel, over the shipped brokers, bridge and ACLs."""

import json
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.broker import TcpProxy
from tests.support.browser import DashboardProcess, FakeBox
from tests.support.machine import wait_until
from tests.support.network import BrokerNetwork


@pytest.fixture
def network(tmp_path):
    return BrokerNetwork(tmp_path)


@pytest.fixture
def shore(enter_context, network):
    return enter_context(network.create_shore_broker())


@pytest.fixture
def dashboard(enter_context, tmp_path, network, shore):
    (tmp_path / "dashboard.yaml").write_text(json.dumps({"mqtt": network.get_tls_files("control-room")}, default=str))
    return enter_context(DashboardProcess(tmp_path, shore.url, "--config", tmp_path / "dashboard.yaml"))


def test_incident_state_resynchronises_after_a_tunnel(enter_context, network, shore, dashboard, open_page):
    page, box = open_page(), FakeBox()
    radio_link = enter_context(TcpProxy(shore.port))
    train = enter_context(network.create_train_broker("T1", shore_port=radio_link.port))
    security = enter_context(network.create_subscriber(train, "T1/security"))

    def publish_from_box(message):
        with closing(network.connect(train, "T1/2")) as connection:
            connection.publish(message, retain=message.topic.endswith("status"))
            wait_until(lambda: connection.poll(0.1))

    publish_from_box(box.create_status(detection={"hold_s": 0.1}))  # shortens the timeout for lost contact
    wait_until(lambda: dashboard.get_metric('carriages{health="online"}'))
    publish_from_box(alarm := box.create_shout())
    expect(page.locator(".card .tags")).to_contain_text("Going on")
    radio_link.drops_traffic = True
    expect(page.locator(".card .tags")).to_contain_text("Contact lost, outcome unknown")
    publish_from_box(box.create_shout(state="end", duration_s=6))
    page.get_by_role("button", name="Real").click()
    page.locator(".card h3 a").click()
    assert not security.get_payloads("acknowledgement")

    radio_link.drops_traffic = False
    assert wait_until(lambda: security.get_payloads("acknowledgement"), timeout_s=60)[0]["verdict"] == "real"
    expect(page.locator("#incident-tags")).to_contain_text("Ended")
    verdict = {"type": "acknowledgement", "id": alarm.payload["id"], "verdict": "false", "note": "A game."}
    security.publish("metro/T1/2/acknowledgement", verdict)
    expect(page.locator("#incident-log tr").last).to_contain_text("false: A game.")
