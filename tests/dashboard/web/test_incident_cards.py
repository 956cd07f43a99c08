"""The incidents' cards in Chromium: grouping, order, silence, drafts and retries."""

import re

from playwright.sync_api import expect

from tests.support.browser import FakeBox
from tests.support.incidents import create_acknowledgement

DAY_S = 86_400
CLIPPED_TEXT_SCRIPT = """elements => elements
    .filter((element) => element.scrollWidth > element.clientWidth).map((element) => element.textContent)"""
# Returns the tag of what a click on the note field would hit, at the moment at which its card has moved.
HIT_TEST_SCRIPT = """() => new MutationObserver(() => {
    const { x, y } = document.querySelector(".card input").getBoundingClientRect();
    window.hitTag = document.elementFromPoint(x + 9, y + 9).tagName;
}).observe(document.getElementById("alarms"), { childList: true })"""


def click_button(parent, label):
    parent.get_by_role("button", name=label, exact=True).first.click()


def test_one_card_handles_scream_in_two_carriages(send, dashboard, open_page):
    page = open_page(viewport={"width": 360, "height": 800})
    levels_dbfs = {"2": -30, "13": -12}
    boxes = {FakeBox("MP14-CC-0042", carriage): level_dbfs for carriage, level_dbfs in levels_dbfs.items()}
    send(*(box.create_shout(1, "end", duration_s=9, ago_s=2 * DAY_S, level_dbfs=level) for box, level in boxes.items()))
    titles = [f"Train MP14-CC-0042 · carriage {carriage}" for carriage in ("13", "2")]
    expect(page.locator(".card h3 a")).to_have_text(titles)
    expect(page.locator("#headline")).to_have_text("△ 1 late alarm")
    assert page.locator(".card h3, .details > :first-child *").evaluate_all(CLIPPED_TEXT_SCRIPT) == []
    click_button(page, "Real")
    expect(page.locator("#notices li")).to_have_count(2)
    assert [row["verdict"] for row in dashboard.get("/api/incidents")] == ["real", "real"]


def test_undated_card_shows_minimum_age(send, open_page):
    send(FakeBox().create_shout(1, "end", clock_synced=False, late=True, queued_s=7200))
    page = open_page(viewport={"width": 360, "height": 800})
    expect(page.locator(".card .details > :first-child")).to_have_text(re.compile(r"≤ [\d:]{8}≥ 2 h ago$"))
    expect(page.locator(".card .tags")).to_contain_text("may be much older")
    assert page.locator(".details > :first-child *").evaluate_all(CLIPPED_TEXT_SCRIPT) == []


def test_deselected_related_incident_stays_open(send, dashboard, open_page):
    send(*(FakeBox(carriage=carriage).create_shout(1, "end") for carriage in "18"))
    record = open_page("#incident?number=1").locator("#incident")
    record.get_by_label("Handle it with this one").uncheck()
    click_button(record, "False alarm")
    expect(record.locator(".stage")).to_contain_text("Closed as false")
    assert {row["carriage"]: row["verdict"] for row in dashboard.get("/api/incidents")} == {"1": "false", "8": None}


def test_taken_incident_announces_alarms_unless_silenced(send, open_page):
    page, box = open_page(), FakeBox()
    headline = page.locator("#headline")
    send(box.create_shout(1, "end"))
    click_button(page, "Take")
    expect(headline).to_have_text("1 incident in hand")
    send(box.create_shout(2, "end"))
    expect(headline).to_have_text("▲ 1 alarm")
    click_button(page, "Seen")
    expect(headline).to_have_text("1 incident in hand")
    click_button(page, "Silence")
    click_button(page, "5 min")
    expect(page.locator(".stage")).to_contain_text("Silenced until")
    send(shout := box.create_shout(3, "end"))
    expect(page.locator(".card .details")).to_contain_text("3 outbursts")
    expect(headline).to_have_text("1 incident in hand")
    click_button(page, "End silence")
    expect(headline).to_have_text("▲ 1 alarm")
    send(create_acknowledgement(shout, verdict="real", note="police called"))
    page.locator(".card h3 a").click()
    expected_steps = ["Saw the further alarm.", "Silenced until", "Ended the silence.", "real: police called"]
    expect(page.locator("#incident-log .note")).to_contain_text(expected_steps)


def test_supervisor_closes_flood_around_own_incident(send, open_page):
    page = open_page()
    send(FakeBox("T0").create_shout(1, "end"))
    click_button(page, "Take")
    page.mouse.move(0, 0)
    send(*(FakeBox(f"T{index}").create_shout(1, "end") for index in range(1, 9)))
    expect(page.locator(".card")).to_have_count(9)
    expect(page.locator(".card h3").first).to_contain_text("T0")
    click_button(page, "Close many…")
    expect(page.locator("#bulk-dialog h3")).to_have_text("Close 8 of 9 incidents")
    click_button(page.locator("#bulk-dialog"), "False alarm")
    expect(page.locator("#headline")).to_have_text("1 incident in hand")


def test_note_field_of_moved_card_ignores_clicks(send, open_page):
    page = open_page()
    send(FakeBox("T1").create_shout(1, "end"))
    expect(page.locator(".card")).to_have_count(1)
    page.evaluate(HIT_TEST_SCRIPT)
    send(FakeBox("T2").create_shout())
    expect(page.locator(".card")).to_have_count(2)
    assert page.evaluate("hitTag") != "INPUT"


def log_in(page, name):
    page.locator("#user").click()
    page.locator("#login").get_by_label("Name").fill(name)
    page.keyboard.press("Enter")
    expect(page.locator("#user")).to_have_text(name)


def test_draft_stays_with_its_author_across_reload(send, open_page):
    page = open_page()
    note_field = page.locator(".card").get_by_label("Note")
    send(FakeBox().create_shout(1, "end"))
    expect(note_field).to_be_visible()
    log_in(page, "Ana")
    note_field.fill("half a thought")
    page.reload()
    expect(note_field).to_have_value("half a thought")
    log_in(page, "Ben")
    expect(note_field).to_have_value("")


def test_note_retried_after_lost_reply_is_stored_once(send, dashboard, open_page):
    send(FakeBox().create_shout(1, "end"))
    page = open_page("#incident?number=1")
    record = page.locator("#incident")
    record.get_by_label("Note").fill("guard sent")
    stale_incident = dashboard.get("/api/incidents/1")
    page.route("**/api/incidents/1?*", lambda route: route.fulfill(json=stale_incident))
    with page.expect_event("requestfailed"):  # a long poll that is still in flight would confirm the note
        page.route("**/api/live?*", lambda route: route.abort())
    page.route("**/note", lambda route: (route.fetch(), route.abort()), times=1)
    click_button(record, "Add note")
    expect(record.locator(".message")).to_contain_text("No reply")
    click_button(record, "Add note")
    expect(record.get_by_label("Note")).to_have_value("")
    assert dashboard.get("/api/incidents/1")["notes"] == "Local operator: guard sent"
