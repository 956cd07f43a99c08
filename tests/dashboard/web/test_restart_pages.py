"""The page after a restart on stored state."""

import sqlite3
from contextlib import closing

from playwright.sync_api import expect

from tests.support.browser import FakeBox


def test_quiet_from_fleet_page_survives_restart(dashboard, send, subscriber, open_page):
    box = FakeBox()
    send(box.create_status(remote_control=True))
    page = open_page("#fleet")
    expect(page.locator("#boxes tr")).to_have_count(1)
    page.get_by_label("Select all").check()
    page.get_by_role("button", name="Quiet", exact=True).click()
    page.keyboard.press("Enter")
    assert subscriber.wait_for_message("T1/2/desired")["quiet_until"]
    dashboard.kill()
    dashboard.start()
    send(box.create_status(remote_control=True), box.create_shout())
    expect(page.locator("#headline")).to_contain_text("1 alarm")
    expect(page.locator("#fleet-log tr").first).to_contain_text("quiet for")


def test_corrupt_stored_row_is_shown_in_banner(tmp_path, dashboard, send, open_page):
    dashboard.kill()
    with closing(sqlite3.connect(tmp_path / "dashboard" / "dashboard.sqlite")) as connection, connection:
        connection.execute("INSERT INTO documents VALUES ('carriage', 'T9/1', '{')")
    dashboard.start()
    page = open_page()
    expect(page.locator("#headline")).to_contain_text("internal error")
    send(FakeBox().create_shout())
    expect(page.locator("#headline")).to_contain_text("1 alarm")
    expect(page.locator("#subline")).to_contain_text("stored_row")
