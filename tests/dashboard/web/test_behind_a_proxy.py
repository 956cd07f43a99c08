"""Logins and a handover, also through a real nginx that serves the page under a path prefix, with TLS."""

import contextlib
import subprocess
from urllib.parse import urljoin

import trustme
from playwright.sync_api import expect

from detector.dashboard.storage.state_directory import read_access_token
from tests.support.browser import PASSWORD, DashboardProcess, FakeBox, add_account
from tests.support.machine import allocate_port, is_listening, require_program, wait_until


@contextlib.contextmanager
def run_nginx(directory, target_url, port=None):
    port = port or allocate_port()
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "proxy.pem")
    temp_paths = "".join(
        f"{name}_temp_path {directory};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {directory}/nginx.pid; events {{}}
        http {{ access_log off; {temp_paths} server {{
            listen 127.0.0.1:{port} ssl; ssl_certificate proxy.pem; ssl_certificate_key proxy.pem;
            location /shout/ {{ proxy_pass {target_url}; }}
        }} }}""")
    with subprocess.Popen([require_program("nginx"), "-e", "stderr", "-c", directory / "nginx.conf"]) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield f"https://127.0.0.1:{port}/shout/"
        finally:
            process.kill()


def log_in(page, name, password=PASSWORD):
    page.locator("#login").get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(password)
    page.keyboard.press("Enter")


def test_handover_keeps_alarms_on_screen(enter_context, tmp_path, dashboard, send, open_page):
    add_account(tmp_path, "Ana")
    add_account(tmp_path, "Ben", "supervisor")
    send(FakeBox().create_shout(1, "end"))
    page = open_page(url=enter_context(run_nginx(tmp_path, dashboard.url)), ignore_https_errors=True)
    expect(page.locator("#headline")).to_have_text("✕ Not logged in")
    log_in(page, "Ana", "wrong password")
    expect(page.locator("#login-error")).to_contain_text("Wrong name or password")
    log_in(page, "ana")
    page.get_by_role("button", name="Take").click()
    expect(page.locator(".stage")).to_have_text("Taken by Ana")
    expect(page.locator("#fleet-link")).to_be_hidden()
    card = page.locator(".card").element_handle()

    page.locator("#user").click()
    page.locator("#log-out").click()
    expect(page.locator("#session-warning")).to_contain_text("Nobody is logged in")
    send(FakeBox("T2").create_shout(1, "end"))
    expect(page.locator("#headline")).to_have_text("▲ 1 alarm")
    first_card = page.locator(".card", has_text="Train T1")
    first_card.get_by_label("Note").fill("guard sent")
    first_card.get_by_role("button", name="Real").click()
    expect(first_card.locator(".message")).to_contain_text("nobody is logged in")
    log_in(page, "Ben")
    expect(page.locator("#fleet-link")).to_be_visible()
    first_card.get_by_role("button", name="Real").click()
    expect(first_card.locator(".message")).to_have_text("Ben: guard sent")
    assert card.evaluate("card => card.isConnected")

    page.locator("#user").click()
    page.locator("#close-screen").click()
    expect(page.locator(".card")).to_have_count(0)


def test_proxy_without_accounts_needs_the_access_token(enter_context, tmp_path, dashboard, send, open_page):
    send(FakeBox().create_shout(1, "end"))
    page = open_page(url=(url := enter_context(run_nginx(tmp_path, dashboard.url))), ignore_https_errors=True)
    expect(page.locator("#headline")).to_have_text("▲ 1 alarm")
    assert page.url == url
    page.context.clear_cookies()
    expect(page.locator("#headline")).to_have_text("✕ Not logged in")
    page.locator("#login").get_by_label("Name").fill("Ana")
    page.get_by_label("Access token").fill(read_access_token(dashboard.state_directory))
    page.keyboard.press("Enter")
    expect(page.locator("#headline")).to_have_text("▲ 1 alarm")


def test_link_from_api_opens_incident_on_phone(enter_context, tmp_path, broker, send, browser):
    port = allocate_port()
    add_account(tmp_path, "Ana")
    (tmp_path / "dashboard.yaml").write_text(f"dashboard: {{public_url: 'https://127.0.0.1:{port}/shout'}}")
    dashboard = enter_context(DashboardProcess(tmp_path, broker.url, "--config", tmp_path / "dashboard.yaml"))
    document_url = f"{enter_context(run_nginx(tmp_path, dashboard.url, port))}api/v1/openapi.json"
    send(FakeBox("T1").create_shout(1, "end"), FakeBox("T2").create_shout(1, "end"))
    options = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "ignore_https_errors": True}
    context = enter_context(browser.new_context(**options))

    def get_json(url):
        return context.request.get(url, headers=dashboard.headers).json()

    server_url = urljoin(document_url, get_json(document_url)["servers"][0]["url"])
    (incident,) = wait_until(lambda: get_json(f"{server_url}api/v1/incidents?train=T2")["incidents"])
    page = context.new_page()
    page.goto(incident["url"])
    log_in(page, "Ana")
    expect(page.locator("#incident-title")).to_contain_text(f"Incident {incident['id']} · Train T2")


def test_operator_changes_own_password(tmp_path, open_page):
    add_account(tmp_path, "Ana")
    page = open_page()
    log_in(page, "Ana")
    expect(page.locator("#user")).to_have_text("Ana")
    page.locator("#user").click()
    page.get_by_role("button", name="Change my password").click()
    page.get_by_label("Current password").fill(PASSWORD)
    page.get_by_label("New password", exact=True).fill("another long password")
    for repetition, expected_text in (("a typo", "differ"), ("another long password", "The password is changed")):
        page.get_by_label("Repeat").fill(repetition)
        page.keyboard.press("Enter")
        expect(page.locator("#login")).to_contain_text(expected_text)
    page.reload()
    expect(page.locator("#user")).to_have_text("Ana")
