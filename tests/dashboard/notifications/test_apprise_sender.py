import email
import email.policy
import re
from contextlib import closing
from types import SimpleNamespace

import pytest
from aiosmtpd.controller import Controller
from apprise.plugins.telegram import NotifyTelegram
from apprise.plugins.twilio import NotifyTwilio

from detector.dashboard.notifications import apprise_sender, channels
from detector.dashboard.notifications.apprise_markup import MIN_LENGTH_LIMIT, notify_service
from detector.dashboard.notifications.apprise_sender import AppriseClient, AppriseSender
from detector.dashboard.notifications.notification import DeliveryError
from detector.errors import InputError
from detector.settings.dashboard import DashboardSettings
from detector.settings.notifications import NotificationTarget
from tests.support.machine import allocate_port
from tests.support.notifications import (
    PAGE_URL,
    Receiver,
    deliver_due,
    raise_alarms,
    respond_endlessly,
    respond_never,
    respond_with,
)

MARKUP = "<b>[A](x)</b> & Zürich"


@pytest.fixture(scope="module")
def proxy():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def client(proxy):
    """Its server has started with `proxy` in the environment, which no request to loopback may use."""
    with closing(AppriseClient()) as client:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
            patch.setenv("no_proxy", "")
            client.run_request(set(), url="json://127.0.0.1/")
        yield client


@pytest.fixture
def send_page(client, harness, pager):
    harness.receive(harness.create_box("T01", "3").create_shout(next_stop=MARKUP))
    deliver_due(harness)
    return lambda url: AppriseSender(client, url, PAGE_URL).send_notifications(pager.batches[0])


@pytest.fixture
def mailbox():
    messages, rejected_addresses = [], set()

    async def store_message(_server, _session, envelope):
        if not rejected_addresses.isdisjoint(envelope.rcpt_tos):
            return "451 Try again"
        messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    controller = Controller(SimpleNamespace(handle_DATA=store_message), "127.0.0.1", allocate_port(), ready_timeout=30)
    controller.start()
    url = f"mailto://127.0.0.1:{controller.port}?from=room@example.org&to=guard@example.org"
    yield SimpleNamespace(url=url, messages=messages, rejected_addresses=rejected_addresses)
    controller.stop()


@pytest.fixture
def open_urls(client, enter_context, tmp_path, monkeypatch):
    """Open the channels of a file with the given content, on the shared server."""
    monkeypatch.setattr(channels, "AppriseClient", lambda: SimpleNamespace(run_request=client.run_request, close=list))

    def open_content(content):
        (tmp_path / "guards.txt").write_bytes(content)
        target = NotificationTarget("guards", apprise_file=tmp_path / "guards.txt")
        return enter_context(channels.open_channels(DashboardSettings(notifications=(target,))))

    return open_content


def test_page_arrives_by_mail(send_page, mailbox, pager):
    send_page(mailbox.url)
    (message,) = mailbox.messages
    assert (message["To"], message["Subject"]) == ("guard@example.org", "Alarm: train T01, carriage 3")
    assert message.get_body(["plain"]).get_content().splitlines() == pager.pages[0].body.splitlines()


@pytest.mark.usefixtures("send_page")
def test_retry_skips_recipients_that_have_accepted(client, mailbox, pager):
    sender = AppriseSender(client, f"{mailbox.url},night@example.org", PAGE_URL)
    mailbox.rejected_addresses.add("night@example.org")
    for _ in range(2):
        with pytest.raises(DeliveryError):
            sender.send_notifications(pager.batches[0])
    mailbox.rejected_addresses.clear()
    sender.send_notifications(pager.batches[0])
    assert [message["To"] for message in mailbox.messages] == ["guard@example.org", "night@example.org"]


def test_markup_stays_text_in_html_mail(send_page, mailbox):
    send_page(f"{mailbox.url}&format=html")
    content = mailbox.messages[0].get_body(["html"]).get_content()
    assert "&lt;b&gt;[A](x)&lt;/b&gt;" in content
    assert "<b>" not in content
    assert f'<a href="{PAGE_URL}#incident?number=1">' in content


@pytest.mark.parametrize(("format_name", "expected"), [("text", MARKUP), ("markdown", r"\<b\>\[A\]\(x\)\</b\>")])
def test_markup_stays_text_over_http(send_page, receiver, format_name, expected):
    send_page(f"json://127.0.0.1:{receiver.port}/?format={format_name}")
    assert expected in receiver.payloads[0]["message"]


@pytest.mark.parametrize(("url", "field"), [("json://{}/?format=markdown", "message"), ("mmost://{}/token", "text")])
def test_markdown_has_only_link_to_incident(send_page, receiver, url, field):
    send_page(url.format(f"127.0.0.1:{receiver.port}"))
    assert re.findall(r"\]\((.*?)\)", receiver.payloads[0][field]) == [f"{PAGE_URL}#incident?number=1"]


def test_markup_stays_text_in_telegram():
    service, bodies = NotifyTelegram(bot_token="1:token", targets=["1"]), []
    service.send = lambda body, **_: bodies.append(body)
    notify_service(service, "Alarm", 'Next stop: <a href="https://other.example">A</a>', "info")
    assert bodies[0].endswith('Next stop: &lt;a href="https://other.example"&gt;A&lt;/a&gt;')


@pytest.mark.parametrize(("overflow", "link_count"), [("upstream", 4), ("split", 11)])
def test_summary_fits_length_limit(harness, pager, overflow, link_count):
    raise_alarms(harness, 12, late=True)
    deliver_due(harness, 3)
    service, bodies = NotifyTwilio("AC1", "token", "+15550100000", ["+15550100001"], overflow=overflow), []
    service.send = lambda body, **_: bodies.append(body)
    notify_service(service, *pager.pages[0], "failure")
    assert "12 late alarms" in bodies[0]
    assert "".join(bodies).count(PAGE_URL) == link_count
    assert max(map(len, bodies)) <= MIN_LENGTH_LIMIT


@pytest.mark.parametrize("status", [307, 500])
def test_other_status_fails_without_second_request(send_page, receiver, status):
    receiver.respond = respond_with(status, f"Location: {receiver.url}")
    with pytest.raises(DeliveryError, match=f"^HTTP {status}$"):
        send_page(f"json://127.0.0.1:{receiver.port}/?redirect=yes")
    assert len(receiver.requests) == 1


def test_only_remote_service_uses_proxy(send_page, proxy, receiver):
    send_page(f"json://127.0.0.1:{receiver.port}/")
    send_page("json://pager.invalid/page")
    assert [request.path for request in proxy.requests] == ["http://pager.invalid/page"]


def test_endless_body_is_truncated(send_page, receiver):
    receiver.respond = respond_endlessly(b"HTTP/1.1 200 OK\r\n\r\n", b"x" * 2**20, 0)
    send_page(f"json://127.0.0.1:{receiver.port}/")
    assert len(receiver.requests) == 1


@pytest.mark.parametrize("respond", [respond_never, respond_endlessly(b"HTTP/1.1 200 OK\r\nX: ", b"x")])
def test_slow_response_fails_at_deadline(send_page, receiver, monkeypatch, respond):
    monkeypatch.setattr(apprise_sender, "PAGE_TIMEOUT_S", 0.3)
    receiver.respond = respond
    with pytest.raises(DeliveryError, match=r"^no response within 0\.3 s$"):
        send_page(f"json://127.0.0.1:{receiver.port}/")


def test_failure_reveals_no_url(send_page, capfd):
    with pytest.raises(DeliveryError, match=r"^the service is unreachable, or has rejected the page$"):
        send_page(f"json://user:secret@127.0.0.1:{allocate_port()}/secret")
    assert capfd.readouterr() == ("", "")


def test_each_url_of_windows_file_is_channel(open_urls):
    content = "\ufeffjson://127.0.0.1/a \r\n\r\n# night shift\r\njson://127.0.0.1/b"
    assert [channel.name for channel in open_urls(content.encode())] == ["guards", "guards (URL 2)"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nosuch://secret@127.0.0.1/", "Apprise does not accept this URL"),
        ("tgram://secret", "Apprise does not accept this URL"),
        ("include http://127.0.0.1/secret", "not a single URL"),
        ("json://127.0.0.1/secret, json://127.0.0.1/b", "not a single URL"),
    ],
)
def test_invalid_url_error_gives_only_line_number(open_urls, line, cause):
    with pytest.raises(InputError, match=f"guards.txt, line 2: {cause}; ") as error:
        open_urls(f"# guards\n{line}\n".encode())
    assert "secret" not in str(error.value)


@pytest.mark.slow
def test_killed_server_is_restarted(client, send_page, receiver):
    process, _ = client._server
    process.kill()
    process.wait()
    send_page(f"json://127.0.0.1:{receiver.port}/")
    assert len(receiver.requests) == 1
