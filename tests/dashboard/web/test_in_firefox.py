"""A smoke test of the login, the incident controls and every view in Firefox."""

from tests.support.browser import PASSWORD, FakeBox, add_account
from tests.support.firefox import ENTER, launch_firefox


def test_operator_workflow_runs_in_firefox(enter_context, tmp_path, dashboard, send):
    add_account(tmp_path, "Ana", "supervisor")
    page, box = enter_context(launch_firefox(tmp_path)), FakeBox()
    page.open_url(dashboard.url)
    page.wait_for_text("#headline", "Not logged in")
    for field, text in (("name", "Ana"), ("password", PASSWORD + ENTER)):
        page.click_element(f"#login [name={field}]")
        page.send_keys(text)
    send(box.create_status(), box.create_shout(state="end", scores=(0.1, 0.9)))
    page.wait_for_text("#headline", "1 alarm")
    page.click_element(".card .take")
    page.wait_for_text(".stage", "Taken by Ana")
    page.click_element(".card input")
    page.send_keys("guard sent")
    page.click_element(".card input + button")
    page.wait_for_text(".stage", "Closed as real by Ana")
    send(box.create_status())
    for fragment, selector, text in (
        ("history", "#events", "Real by Ana"),
        ("incident?number=1", "#incident-log", "Closed as real: guard sent"),
        ("carriage?train=T1&carriage=2", "#timeline", "▲"),
        ("shift", "#shift-operators", "Ana"),
        ("fleet", "#boxes", "T1 · 2"),
    ):
        page.evaluate_script(f"location.hash = {fragment!r}")
        page.wait_for_text(selector, text)
    assert not page.errors
