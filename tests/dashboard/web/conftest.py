import pytest
from playwright.sync_api import expect

from tests.support.browser import launch_chromium

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def open_page(enter_context, browser, dashboard):
    """A page factory. The test fails if a page raises an error or sends a request to another origin."""
    errors, requested_urls, origins = [], [], [dashboard.url]

    def create_page(fragment="", context=None, url=dashboard.url, **options):
        origins.append(url)
        page = (context or enter_context(browser.new_context(**options))).new_page()
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(dashboard.get_login_link(url) + fragment)
        return page

    yield create_page
    assert not errors
    assert all(url.startswith(tuple(origins)) for url in requested_urls)
