"""Periods, clock changes and the handheld view in Chromium. The tests share one dashboard."""

import csv
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

import pytest
from playwright.sync_api import expect

from detector.dashboard.clock import DAY_S, HOUR_S
from tests.support.broker import Mosquitto
from tests.support.browser import PASSWORD, DashboardProcess, FakeBox, add_account, open_publisher
from tests.support.machine import wait_until

PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}


def find_last_clock_change():
    """Return the latest time, at least two days ago, at which clocks in Paris went back from 03:00 to 02:00."""
    month_end = datetime((datetime.now(UTC) - timedelta(days=2)).year, 10, 31, 1, tzinfo=UTC)
    changes = (end - timedelta(days=end.isoweekday() % 7) for end in (month_end, month_end.replace(month_end.year - 1)))
    return next(change for change in changes if change.timestamp() < time.time() - 2 * DAY_S)


CHANGE = find_last_clock_change()
CHANGE_S = CHANGE.timestamp()
CHANGE_DATE = CHANGE.date().isoformat()


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    """Incidents 1 to 5 of train T1 lie around the clock change, and 6 and 7 are one recent sound on train T2.

    Their times in Paris: 23:30 the day before, 02:30, from 02:59:50 across the change, 02:30 again, and 23:30.
    """
    directory = tmp_path_factory.mktemp("history")
    offsets_s = (-3.5 * HOUR_S, -HOUR_S / 2, -10, 10, HOUR_S / 2, 21.5 * HOUR_S)
    with ExitStack() as stack:
        broker = stack.enter_context(Mosquitto(directory))
        process = stack.enter_context(DashboardProcess(directory, broker.url))
        box = FakeBox()
        box.now_s = lambda: CHANGE_S + 1
        shouts = [box.create_shout(index, "end", ago_s=-offset_s) for index, offset_s in enumerate(offsets_s, 1)]
        recent = [FakeBox("T2", name).create_shout(1, "end", ago_s=60, next_stop="Nation") for name in "23"]
        stack.enter_context(open_publisher(broker.port))(*shouts, *recent)
        wait_until(lambda: len(process.get("/api/incidents")) == 7)
        process.close_incidents([1], "real", "police reference 4711")
        process.close_incidents([1], "false", "a game")
        add_account(directory, "Ana")
        yield process


def log_in(page):
    page.get_by_label("Name", exact=True).fill("Ana")
    page.get_by_label("Password", exact=True).fill(PASSWORD)
    page.keyboard.press("Enter")


@pytest.fixture(scope="module")
def shared_page(browser, dashboard):
    with browser.new_context(timezone_id="Europe/Paris", locale="en-GB", reduced_motion="reduce") as context:
        page = context.new_page()
        page.goto(dashboard.url)
        log_in(page)
        expect(page.locator("#user")).to_have_text("Ana")
        yield page
        assert not page.page_errors()


@pytest.fixture
def open_view(shared_page):
    def open_fragment(fragment):
        shared_page.evaluate("fragment => { location.hash = fragment }", fragment)
        return shared_page.locator(fragment.partition("?")[0])

    return open_fragment


def expect_incidents(page, *incident_ids):
    expect(page.locator("#events td:first-child")).to_have_text([f"Incident {number}" for number in incident_ids])


def download_export(view):
    with view.page.expect_download() as download:
        view.locator("#export").click()
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_date_without_time_selects_the_whole_day(open_view):
    view = open_view("#history?train=T1")
    for label in ("From, date", "To, date"):
        view.get_by_label(label).fill(CHANGE_DATE)
    expect_incidents(view, 5, 4, 3, 2)
    assert {row["incident"] for row in download_export(view)} == {"2", "3", "4", "5"}


def test_incomplete_date_is_reported(open_view):
    view = open_view("#history?kind=incident")
    view.get_by_label("From, date").press_sequentially("12")
    expect(view.get_by_role("status")).to_contain_text("From has an incomplete or impossible date")
    expect_incidents(view)


def test_repeated_time_offers_both_offsets(open_view):
    view = open_view("#history?train=t1")
    view.get_by_label("From, date").fill(CHANGE_DATE)
    view.get_by_label("From, time").fill("02:15")
    expect_incidents(view, 5, 4, 3, 2)
    view.get_by_label("From, UTC offset").select_option("UTC+1")
    expect_incidents(view, 5, 4)
    view.page.reload()
    expect(view.get_by_label("From, UTC offset")).to_have_value("UTC+1")


def test_repeated_times_have_their_offset(open_view):
    view = open_view(f"#history?from_s={CHANGE_S - HOUR_S}&to_s={CHANGE_S + HOUR_S}")
    expected_times = ["02:30:00 UTC+1", "02:59:50 UTC+2", "02:30:00 UTC+2"]
    expect(view.locator("#events .time")).to_contain_text(expected_times)


def test_record_across_clock_change_has_both_offsets(open_view):
    view = open_view("#incident?number=3")
    expect(view.locator("#incident-events td:first-child")).to_contain_text(["02:59:50 UTC+2", "02:00:10 UTC+1"])
    expect(view.locator("#incident-footnote")).to_contain_text("Europe/Paris (UTC+2 and UTC+1)")


def test_timeline_ticks_follow_the_clock_change(open_view):
    view = open_view(f"#carriage?train=T1&carriage=2&around_s={CHANGE_S}&span_s={5 * HOUR_S}")
    expect(view.locator("#timeline > text")).to_contain_text(["01:00:00", "02:00:00 UTC+2", "02:00:00 UTC+1", "03:00"])


def test_shift_link_lists_the_counted_incidents(open_view):
    view = open_view(f"#shift?from_s={CHANGE_S - 5}&to_s={CHANGE_S + DAY_S}")
    expect(view.locator("#shift-details dd").first).to_have_text("22 still open")
    view.get_by_role("link", name="Its incidents").click()
    expect_incidents(view.page, 5, 4)


def test_changed_verdict_note_is_searchable(open_view):
    view = open_view("#history?text=reference+4711")
    expect(view.locator("#events .note")).to_contain_text(["police reference 4711"])
    (row,) = download_export(view)
    assert row["note"] == "a game"
    assert "police reference 4711" in row["notes"]


def test_zoom_retains_the_anchor(open_view):
    anchor_s = round(time.time()) - 1200
    view = open_view(f"#carriage?train=T2&carriage=2&around_s={anchor_s}")
    for label in ("Zoom out", "Zoom out", "Zoom in", "Zoom in"):
        view.get_by_role("button", name=label).click()
    query = parse_qs(view.page.evaluate("location.hash"))
    assert (query["around_s"], query["span_s"]) == ([str(anchor_s)], ["900"])
    expect(view.locator(".marker")).to_have_count(0)
    view.get_by_role("button", name="Now").click()
    expect(view.locator(".marker")).to_have_count(1)


def test_guard_takes_linked_incident_on_phone(browser, dashboard):
    with browser.new_context(**PHONE) as context:
        page = context.new_page()
        page.goto(f"{dashboard.url}#incident?number=6")
        log_in(page)
        view = page.locator("#incident")
        for text in ("Train T2", "carriage 2", "Nation"):
            expect(view.get_by_text(text).first).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
        button = view.get_by_role("button", name="Take", exact=True).bounding_box()
        assert button["y"] > 0.75 * PHONE["viewport"]["height"]
        assert button["height"] >= 48
        page.touchscreen.tap(button["x"] + button["width"] / 2, button["y"] + button["height"] / 2)
        expect(view.locator(".stage")).to_have_text("Taken by Ana")
        assert dashboard.get("/api/incidents/7")["taken_by"] == "Ana"
        for label in ("Silence", "5 min"):
            view.get_by_role("button", name=label, exact=True).click()
        stage = view.locator(".stage")
        expect(stage).to_contain_text("Taken by Ana. Silenced until")
        assert stage.evaluate("element => element.scrollHeight - element.clientHeight") <= 1
