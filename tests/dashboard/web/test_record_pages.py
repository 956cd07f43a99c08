"""The history, an incident's page, the timeline and the Fleet page in Chromium."""

import csv
import re

import pytest
from playwright.sync_api import expect

from detector.protocol.messages import Rejection
from tests.support.browser import FakeBox
from tests.support.machine import wait_until


def test_markup_in_messages_is_escaped_in_every_output(send, open_page):
    page, name, note = open_page(timezone_id="Asia/Kolkata"), "<b onclick=x>&amp;", '=1+1,"Élan" <img src=x> 100%'
    send(
        FakeBox(name).create_status("degraded", {"microphone_silent": "<img src=x>"}),
        FakeBox(name).create_shout(next_stop="<img src=x>"),
    )
    send(FakeBox("T2").create_shout(severity="notice"))
    expect(page.locator("#faults")).to_contain_text("⊘ Deaf<img src=x>")
    page.get_by_label("Note").fill(note)
    page.get_by_role("button", name="False alarm").click()
    expect(page.locator("#notices")).to_contain_text(note)
    page.get_by_role("link", name="History", exact=True).click()
    page.get_by_label("Show").select_option("All events")
    expect(page.locator("#events tr")).to_have_count(2)
    page.get_by_placeholder("Note, name or number").fill("éLAN")
    expect(page.locator("#events .note")).to_have_text([note])
    assert not page.locator("img, [onclick]").count()
    with page.expect_download() as download:
        page.locator("#export").click()
    with open(download.value.path(), encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    assert row["train"] == name
    assert row["verdict"] == "false"
    assert row["note"] == f"'{note}"
    assert row["local_time"].endswith("+05:30")


def test_search_state_survives_navigation(send, dashboard, open_page):
    box = FakeBox("T1")
    send(*(box.create_shout(index, "end", ago_s=100 * index) for index in range(1, 131)), FakeBox("T2").create_shout())
    wait_until(lambda: dashboard.get_metric("open_alarms") == 131)
    page = open_page("#history")
    page.locator("#search").get_by_label("Train").fill("t1")
    page.reload()
    expect(page.locator("#events tr")).to_have_count(100)
    expect(page.locator("#events")).not_to_contain_text("T2")
    page.locator("#older-events").click()
    page.get_by_role("link", name="Incident 125").click()
    expect(page.locator("#incident-title")).to_contain_text("Train T1")
    page.go_back()
    expect(page.get_by_role("link", name="Incident 125")).to_be_in_viewport()
    expect(page.locator("#events tr")).to_have_count(130)


@pytest.fixture
def history_page(send, dashboard, open_page):
    """The history of all events, which is one notice."""
    send(FakeBox().create_shout(1, "end", "notice"))
    wait_until(lambda: dashboard.get("/api/events"))
    page = open_page("#history?kind=")
    expect(page.locator("#events tr")).to_have_count(1)
    return page


def test_retried_verdict_on_a_notice_creates_one_incident(history_page):
    dialog = history_page.locator("#verdict-dialog")
    history_page.route("**/close", lambda route: (route.fetch(), route.abort()), times=1)
    history_page.get_by_role("button", name="Judge").click()
    expect(dialog.get_by_role("button", name="False alert")).to_be_visible()
    dialog.get_by_role("button", name="Real").click()
    expect(dialog).to_contain_text("No reply")
    dialog.get_by_role("button", name="Real").click()
    expect(history_page.locator("#events tr")).to_contain_text(re.compile("^Incident 1.*✓ Real by Local operator"))


def test_failed_search_clears_the_rows(history_page):
    page = history_page
    page.route("**/api/events?*", lambda route: route.abort())
    page.locator("#search").get_by_label("Train").fill("T1")
    expect(page.locator("#history-state")).to_contain_text("Cannot search")
    expect(page.locator("#events tr")).to_have_count(0)


@pytest.fixture
def incident_page(send, dashboard, open_page):
    send(
        FakeBox().create_shout(1, "end", duration_s=118, sound="scream"),
        FakeBox(carriage="3").create_shout(1, "end", "notice"),
        FakeBox().create_status(),
    )
    wait_until(lambda: dashboard.get_metric('carriages{health="online"}'))
    page = open_page("#incident?number=1")
    expect(page.locator("#incident .details")).to_contain_text("1 min 58 s")
    expect(page.locator("#incident-events tr")).to_have_count(2)
    return page


def test_stale_incident_page_cannot_overwrite_a_verdict(dashboard, incident_page):
    page, record = incident_page, incident_page.locator("#incident")
    stale_incident = dashboard.get("/api/incidents/1")
    page.route("**/api/incidents/1?*", lambda route: route.fulfill(json=stale_incident))
    dashboard.close_incidents([1], "real", "guard sent")
    record.get_by_label("Note").fill("a game")
    record.get_by_role("button", name="False alarm").click()
    expect(record.locator(".message")).to_contain_text("meanwhile Local operator has closed it as real")
    page.unroute_all()
    for label in ("Change", "False alarm"):
        record.get_by_role("button", name=label).click()
    expected_entries = ["The alarm reached the control room.", "Closed as real: guard sent", "Closed as false: a game"]
    expect(page.locator("#incident-log .note")).to_have_text(expected_entries)
    page.get_by_role("link", name="Shift").click()
    expect(page.locator("#shift-details")).to_contain_text("Incidents10 still openReal0False1")


def test_print_layout_has_no_buttons(incident_page):
    incident_page.emulate_media(media="print")
    expect(incident_page.get_by_role("button")).to_have_count(0)


def test_timeline_controls_move_the_window(incident_page):
    page = incident_page
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator("#timeline .marker")).to_have_count(1)
    for label, marker_count in (
        ("Earlier", None),
        ("Earlier", None),
        ("Earlier", 0),
        ("Zoom out", None),
        ("Zoom out", 1),
    ):
        page.get_by_role("button", name=label).click()
        if marker_count is not None:
            expect(page.locator("#timeline .marker")).to_have_count(marker_count)


def test_suggestion_dialog_sends_the_suggested_threshold(send, dashboard, subscriber, open_page):
    box = FakeBox()
    send(box.create_status(remote_control=True))
    for index, danger in enumerate((0.6, 0.6, 0.7, 0.95), 1):
        send(box.create_shout(index, "end", ago_s=1000 - 100 * index, danger=danger))
    wait_until(lambda: dashboard.get_metric("open_alarms") == 4)
    dashboard.close_incidents([1, 2, 3], "false")
    dashboard.close_incidents([4], "real")
    dialog = open_page("#fleet?suggest=T1/2").locator("#fleet-dialog")
    expect(dialog).to_contain_text("What 0.701 would have dropped")
    dialog.get_by_role("button", name="Send").click()
    assert subscriber.wait_for_message("desired")["detection"] == {"alarm_threshold": 0.701}


def test_fleet_change_is_tracked_until_reverted(send, subscriber, open_page):
    page, boxes = open_page("#fleet"), [FakeBox("T1", "1"), FakeBox("T1", "2"), FakeBox("T2", "1")]
    send(*(box.create_status(remote_control=True, detection={"threshold": 0.9}) for box in boxes))
    page.get_by_label("Roster").set_input_files(
        {"name": "a.csv", "mimeType": "text/csv", "buffer": b"Train;Carriage\nT9;1"}
    )
    expect(page.locator("#boxes tr")).to_have_count(4)
    expect(page.locator("#boxes tr").last).to_contain_text("Missing")
    page.locator("#find-box").fill("t1")
    expect(page.locator("#boxes tr")).to_have_count(2)
    page.get_by_label("Select all").check()
    page.get_by_role("button", name="Change", exact=True).click()
    page.get_by_label("threshold", exact=True).fill("95")
    page.keyboard.press("Enter")
    expect(page.locator("#fleet-dialog")).to_contain_text("out of range")
    page.get_by_label("threshold", exact=True).fill("0.95")
    page.keyboard.press("Enter")
    expect(page.locator("#fleet-log tr").first).to_contain_text("Local operatorT1/1, T1/2: threshold 0.952 pending")

    revision = subscriber.wait_for_message("desired", detection={"threshold": 0.95})["revision"]
    rejection = Rejection(revision=revision, reason="above its bound")
    send(
        boxes[0].create_status(remote_control=True, revision=revision),
        boxes[1].create_status(remote_control=True, refused=rejection),
    )
    expect(page.locator("#fleet-log tr").first).to_contain_text("1 applied1 refused")
    expect(page.locator("#boxes tr").last).to_contain_text("above its bound")
    page.route("**/api/fleet/inventory*", lambda route: route.abort())
    page.get_by_label("Anything wrong").check()
    expect(page.locator("#fleet-state")).to_contain_text("Cannot list the boxes")
    with page.expect_response("**/api/fleet/inventory?find=t1+attention"):  # neither box is on the roster
        page.unroute_all()
    expect(page.locator("#fleet-state")).to_be_empty()
    expect(page.locator("#selection")).to_have_text("2 of 2 carriages selected")
    page.locator("#fleet-log").get_by_role("button", name="Details").click()
    expect(page.locator("#fleet-dialog tbody tr")).to_have_text(["T1 · 2refusedabove its bound", "T1 · 1applied"])
    page.locator("#fleet-dialog").get_by_role("button", name="Close").click()
    page.locator("#fleet-log").get_by_role("button", name="Go back").click()
    page.locator("#fleet-dialog").get_by_role("button", name="Go back").click()
    wait_until(lambda: [payload for payload in subscriber.get_payloads("T1/1/desired") if "detection" not in payload])
