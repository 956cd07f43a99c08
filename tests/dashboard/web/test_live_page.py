"""The live page in Chromium, on the real dashboard and Mosquitto."""

import signal
import sqlite3
import time
from contextlib import closing

import pytest
from playwright.sync_api import expect

from detector.offline.simulation.scenario import simulate_scenario
from detector.protocol.field_types import Time
from tests.support.browser import FakeBox
from tests.support.daemon import Daemon
from tests.support.machine import wait_until

TONE_COUNTER_SCRIPT = (
    "window.tones = 0; OscillatorNode.prototype.start = OscillatorNode.prototype.stop = () => tones++; 0"
)


def click_button(page, label):
    page.get_by_role("button", name=label, exact=True).first.click()


def test_incident_flows_from_audio_to_published_verdict(
    enter_context, tmp_path, broker, subscriber, open_page, write_wav
):
    page, other_page = open_page(), open_page(viewport={"width": 390, "height": 800}, has_touch=True)
    quarrel = simulate_scenario(3, 90, first_shout_s=2, starts_with_quarrel=True).audio
    rule = {"SHOUT_DETECTOR_DETECTION_ALARM_EVIDENCE_S": "1"}
    daemon = enter_context(Daemon(tmp_path, "--input", write_wav(quarrel), "--broker", broker.url, environment=rule))
    expect(page.locator("#headline")).to_have_text("▲ 1 alarm")
    expect(other_page.locator(".card")).to_contain_text("Train T1 · carriage 2")
    assert other_page.evaluate("document.documentElement.scrollWidth") <= 390

    click_button(page, "Take")
    expect(other_page.locator(".stage")).to_have_text("Taken by Local operator")
    page.locator(".card").get_by_label("Note").focus()
    page.keyboard.type("Guard sent", delay=100)  # slow enough for live updates to arrive meanwhile
    daemon.process.kill()
    expect(page.locator(".card .tags")).to_contain_text("Lost")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(other_page.locator("#notices")).to_contain_text("✓ Real: Guard sent")
    published = subscriber.wait_for_message("acknowledgement", verdict="real", note="Guard sent")
    assert published["id"] == subscriber.wait_for_message("shout", severity="alarm")["id"]

    expect(page.locator("#headline")).to_contain_text("1 train out of contact")
    page.locator(".car").click()
    for selector in (".band.lost", ".band.online", ".marker.alarm"):
        expect(page.locator(f"#timeline {selector}").first).to_be_attached()


def test_dashboard_restart_loses_no_state(dashboard, send, open_page):
    page, box = open_page(), FakeBox()
    send(box.create_status(), box.create_shout(1, "end"))
    click_button(page, "False alarm")
    expect(page.locator("#headline")).to_have_text("✓ All calm")
    dashboard.kill()
    expect(page.locator("#headline")).to_contain_text("No connection to the server")
    send(FakeBox("T7").create_shout(1))
    dashboard.start()
    expect(page.locator(".card[data-stage=new] h3")).to_have_text(["Train T7 · carriage 2"])
    page.get_by_role("link", name="False alarms").click()
    expect(page.locator("#ranking td")).to_have_text(["Train T1 · carriage 2", "1", "", "0", "1", "Suggest a setting"])


@pytest.fixture
def expired_credentials(tmp_path, monkeypatch):
    (path := tmp_path / "expiries.csv").write_text("name,kind,expires\nshore,revocation_list,2020-01-01\n")
    monkeypatch.setenv("SHOUT_DETECTOR_DASHBOARD_EXPIRY_FILE", str(path))


def test_expiry_warning_is_hidden_during_alarm(expired_credentials, send, open_page):
    page, box = open_page(), FakeBox()
    send(box.create_status())
    expect(page.locator("#subline")).to_contain_text("revocation list of shore is valid only until 2020-01-01")
    send(box.create_shout(1))
    expect(page.locator("#subline")).to_have_text("Train T1 · carriage 2")


@pytest.fixture
def idle_page(send, open_page):
    page = open_page()
    send(FakeBox().create_status())
    expect(page.locator("#headline")).to_have_text("✓ All calm")
    return page


def test_banner_reports_a_frozen_server(dashboard, idle_page):
    dashboard.process.send_signal(signal.SIGSTOP)
    expect(idle_page.locator("#headline")).to_contain_text("No connection to the server")
    dashboard.process.send_signal(signal.SIGCONT)
    expect(idle_page.locator("#banner")).not_to_contain_text("No connection")


def test_banner_reports_server_faults_by_priority(tmp_path, broker, send, idle_page):
    headline = idle_page.locator("#headline")
    with closing(sqlite3.connect(tmp_path / "dashboard" / "dashboard.sqlite")) as database:
        database.execute("CREATE TRIGGER full BEFORE INSERT ON events BEGIN SELECT raise(ABORT, 'disk full'); END")
    send(FakeBox().create_shout(1, "end"))
    expect(idle_page.locator("#banner")).to_contain_text(
        "▲ 1 alarmTrain T1 · carriage 2 — the history may not be saved"
    )
    click_button(idle_page, "Real")
    expect(headline).to_contain_text("disk needs attention")
    broker.kill()
    expect(headline).to_contain_text("lost the broker")


def test_concurrent_verdict_leaves_hovered_draft_card_in_position(send, dashboard, open_page):
    page, other_page = open_page(), open_page()
    send(FakeBox("T1").create_shout(1, "end"))
    page.get_by_label("Note").fill("draft note")
    hovered_button = page.get_by_role("button", name="False alarm").element_handle()
    hovered_button.hover()
    bounding_box = hovered_button.bounding_box()

    send(FakeBox("T2").create_shout(1, "end"))
    expect(page.locator(".card h3")).to_have_text(["Train T1 · carriage 2", "Train T2 · carriage 2"])
    other_card = other_page.locator(".card", has_text="Train T1")
    other_card.get_by_label("Note").fill("guard sent")
    other_card.get_by_role("button", name="Real").click()
    expect(page.locator(".stage").first).to_contain_text("Closed as real")
    assert hovered_button.bounding_box() == bounding_box
    page.mouse.down()
    page.mouse.up()
    expect(page.get_by_label("Note").first).to_have_value("draft note")
    click_button(page, "Add note")
    expect(other_card.locator(".message")).to_have_text("Local operator: draft note")
    assert [(row["verdict"], row["note"]) for row in dashboard.get("/api/incidents")] == [
        (None, ""),
        ("real", "guard sent"),
    ]

    click_button(page, "Undo")
    expect(other_page.locator("#headline")).to_have_text("▲ 2 alarms")


def test_verdict_is_saved_with_eight_tabs_open(enter_context, browser, send, open_page):
    context = enter_context(browser.new_context())
    pages = [open_page(context=context) for _ in range(8)]
    send(FakeBox().create_shout())
    click_button(pages[-1], "Real")
    for page in pages:
        expect(page.locator("#notices")).to_contain_text("✓ Real")


@pytest.fixture
def unmuted_page(open_page):
    page = open_page()
    page.evaluate(TONE_COUNTER_SCRIPT)
    page.locator("h1").click()
    expect(page.locator("#sound")).to_have_text("Sound on")
    expect(page.locator("#mute-warning")).to_be_hidden()
    return page


def test_each_new_alarm_sounds_immediately(send, unmuted_page):
    page, box = unmuted_page, FakeBox("T2")
    send(box.create_shout(severity="notice"), FakeBox("T1").create_shout())
    expect(page.locator(".card")).to_have_count(1)
    tone_count = page.evaluate("tones")
    send(box.create_shout(state="update"))  # the older notice becomes an alarm
    expect(page.locator(".card")).to_have_count(2)
    assert page.evaluate("tones") > tone_count > 0


def test_muted_page_shows_a_warning(unmuted_page):
    click_button(unmuted_page, "Sound on")
    expect(unmuted_page.locator("#mute-warning")).to_be_in_viewport()


def test_large_fleet_lists_faults_of_running_trains_first(send, open_page):
    page = open_page(viewport={"width": 1366, "height": 768})
    boxes = {
        (train, carriage): FakeBox(f"T{train:02}", str(carriage)) for train in range(30) for carriage in range(1, 7)
    }
    send(*(boxes[0, carriage].create_status() for carriage in range(1, 7)), boxes[0, 1].create_phase("compressor"))
    expect(page.locator("#trains .car")).to_have_count(6)
    assert len(set(page.locator(".car").evaluate_all("tiles => tiles.map((tile) => tile.offsetTop)"))) == 1

    send(*(box.create_status("online" if train < 12 else "lost") for (train, _), box in boxes.items()))
    send(boxes[7, 3].create_status("degraded", {"microphone_silent": "every sample is zero"}))
    expect(page.locator("#headline")).to_have_text("△ 1 carriage to check")
    expect(page.locator("#faults li").first).to_contain_text("T07 · 3⊘ Deafevery sample is zero")
    expect(page.locator("#trains .train").first).to_contain_text("T07")
    expect(page.locator("#offline-group summary")).to_have_text("18 trains off or out of reach")
    page.locator("#all-faults summary").click()
    expect(page.locator("#extra-faults li")).to_have_count(11)
    page.mouse.move(0, 0)
    page.get_by_label("Find a train").fill("ţ29")
    expect(page.locator(".train:visible")).to_have_count(1)
    page.get_by_label("Find a train").fill("x")
    expect(page.locator("#no-trains")).to_have_text("No train has such a name.")


def test_quiet_carriage_is_listed_without_a_card(send, open_page):
    page, box = open_page(), FakeBox()
    send(box.create_status(quiet_until=Time(time.time() + 600)), box.create_shout(quiet=True))
    expect(page.locator("#quiet")).to_contain_text("T1 · 2☾ Quietraises no alarms until")
    expect(page.locator("#notices")).to_contain_text("☾ Quiet")
    expect(page.locator(".card")).to_have_count(0)


def test_lost_alerts_are_shown_until_acknowledged(send, dashboard, subscriber, open_page):
    page, box = open_page(), FakeBox()
    send(box.create_status(), box.create_shout(severity="notice", number=4))
    assert subscriber.wait_for_message("replay")["ranges"] == [[1, 3]]
    send(box.message_factory.create_replay_result(time.time(), box.message_factory.boot, 0, [(1, 3)]))
    expect(page.locator("#headline")).to_have_text("△ 3 alerts lost")
    click_button(page, "Seen")
    expect(page.locator("#losses-section")).to_be_hidden()
    wait_until(lambda: dashboard.get_metric("alerts_lost_total") == 3)
    expect(page.locator(".card")).to_have_count(0)
