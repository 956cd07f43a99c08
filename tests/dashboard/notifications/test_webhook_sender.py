import base64
import select
import socket
import ssl

import pytest
import trustme
from standardwebhooks import Webhook

from detector.dashboard.notifications import webhook_sender
from detector.dashboard.notifications.notification import DeliveryError, Notification
from detector.dashboard.notifications.webhook_sender import WebhookSender
from detector.errors import InputError
from tests.support.notifications import (
    KEY,
    PAGE_URL,
    SECRET,
    Receiver,
    deliver_due,
    respond_endlessly,
    respond_never,
    respond_with,
)

TEST = Notification(key="1", event="test", at_s=0)


def send_webhook(url, notification=TEST, keys=(KEY,), ca_file=None):
    WebhookSender(url, keys, ca_file, PAGE_URL).send_notifications([notification])


def test_incident_passes_reference_verifier(harness, webhook, receiver):
    harness.receive(harness.create_box('Zürich "1"', "3").create_shout(sound="scream"))
    deliver_due(harness)
    send_webhook(receiver.url, *webhook.batches[0])
    (request,) = receiver.requests
    payload = Webhook(SECRET).verify(request.body, request.headers)
    assert (payload["type"], payload["timestamp"][-5:]) == ("incident.opened", ".000Z")
    expected = {"id": 1, "train": 'Zürich "1"', "carriage": "3", "stage": "new", "shouting": "going_on"}
    expected |= {"sound": "scream", "verdict": None, "url": f"{PAGE_URL}#incident?number=1"}
    assert payload["data"].items() >= expected.items()


def test_each_key_signs_request(receiver):
    keys = [KEY, KEY[::-1]]
    send_webhook(receiver.url, keys=keys)
    (request,) = receiver.requests
    assert [Webhook(key).verify(request.body, request.headers)["type"] for key in keys] == ["test", "test"]


def test_only_retry_keeps_id(receiver):
    for notification in (TEST, TEST, Notification(key="2", event="test", at_s=0)):
        send_webhook(receiver.url, notification)
    first, retry, other = (request.headers["webhook-id"] for request in receiver.requests)
    assert first == retry != other


def test_path_keeps_query(receiver):
    send_webhook(f"{receiver.url}/é x?token=a%2Fb&c=1")
    assert receiver.requests[0].path == "/hook/%C3%A9%20x?token=a%2Fb&c=1"


@pytest.mark.parametrize("status", [302, 307, 404, 500])
def test_other_status_fails_without_second_request(receiver, status):
    receiver.respond = respond_with(status, f"Location: {receiver.url}/other")
    with pytest.raises(DeliveryError, match=f"^HTTP {status}$"):
        send_webhook(receiver.url)
    assert len(receiver.requests) == 1


@pytest.fixture
def proxy(enter_context, monkeypatch):
    """The environment's proxy, which refuses each request. Every host name resolves to loopback."""
    resolve_host = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *arguments: resolve_host("127.0.0.1", *arguments))
    proxy = enter_context(Receiver(respond_with(407)))
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://room:p%40ss@127.0.0.1:{proxy.port}")
    monkeypatch.setenv("no_proxy", "other.example,.internal.example")
    return proxy


@pytest.fixture
def tls_receiver(enter_context, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1", "video.example", "video.internal.example").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return enter_context(Receiver(tls_context=context))


def relay_to(port):
    """Return a `Receiver.respond` that accepts a CONNECT request, and relays its bytes to `port` on loopback."""

    def relay_bytes(stream, _):
        client = socket.fromfd(stream.fileno(), socket.AF_INET, socket.SOCK_STREAM)
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (source := select.select([client, server], [], [])[0][0]).recv(65536):
                (server if source is client else client).sendall(data)

    return relay_bytes


def test_https_goes_through_proxy(proxy, tls_receiver, tmp_path):
    proxy.respond = relay_to(tls_receiver.port)
    send_webhook(f"https://video.example:{tls_receiver.port}/hook", ca_file=tmp_path / "ca.pem")
    (tunnel,), (request,) = proxy.requests, tls_receiver.requests
    assert tunnel.path == request.headers["Host"] == f"video.example:{tls_receiver.port}"
    assert tunnel.headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'room:p@ss').decode()}"
    assert "Proxy-Authorization" not in request.headers


@pytest.mark.parametrize("host", ["127.0.0.1", "video.internal.example"])
def test_loopback_or_exempt_host_bypasses_proxy(proxy, tls_receiver, tmp_path, host):
    send_webhook(f"https://{host}:{tls_receiver.port}/", ca_file=tmp_path / "ca.pem")
    assert (len(proxy.requests), len(tls_receiver.requests)) == (0, 1)


def test_plain_http_bypasses_proxy(proxy, receiver):
    send_webhook(receiver.url)
    assert (len(proxy.requests), len(receiver.requests)) == (0, 1)


def test_refusal_names_proxy(proxy, receiver):
    with pytest.raises(DeliveryError, match=r"^HTTP 407 from the proxy$"):
        send_webhook(f"https://video.example:{receiver.port}/")


def test_slow_proxy_fails_at_deadline(proxy, receiver, monkeypatch):
    monkeypatch.setattr(webhook_sender, "REQUEST_TIMEOUT_S", 0.2)
    proxy.respond = respond_endlessly(b"HTTP/1.1 200 OK\r\nX: ", b"x")
    with pytest.raises(DeliveryError, match=r"^no response within 0\.2 s$"):
        send_webhook(f"https://video.example:{receiver.port}/")


@pytest.mark.parametrize("address", ["socks5://room:hidden@127.0.0.1", "http://room:hidden"])
def test_invalid_proxy_is_refused_unquoted(proxy, monkeypatch, address):
    monkeypatch.setenv("https_proxy", address)
    with pytest.raises(InputError, match=r"^https_proxy .*; write http://HOST:PORT$"):
        WebhookSender("https://video.example/", [KEY], None, PAGE_URL)


@pytest.mark.parametrize(
    "respond",
    [
        respond_never,
        respond_endlessly(b"HTTP/1.1 200 OK\r\nX: ", b"x"),
        respond_endlessly(b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
    ],
)
def test_slow_response_fails_at_deadline(receiver, monkeypatch, respond):
    monkeypatch.setattr(webhook_sender, "REQUEST_TIMEOUT_S", 0.2)
    receiver.respond = respond
    with pytest.raises(DeliveryError, match=r"^no response within 0\.2 s$"):
        send_webhook(receiver.url)


def test_endless_body_is_not_read(receiver):
    receiver.respond = respond_endlessly(b"HTTP/1.1 200 OK\r\n\r\n", b"x" * 65536)
    send_webhook(receiver.url)
    assert len(receiver.requests) == 1


def test_invalid_response_is_not_quoted(receiver):
    receiver.respond = lambda stream, _: stream.write(b"secret\r\n")
    with pytest.raises(DeliveryError, match=r"^the response is not valid HTTP$"):
        send_webhook(receiver.url)


def test_https_needs_trusted_authority(tls_receiver, tmp_path):
    url = tls_receiver.url.replace("http:", "https:")
    with pytest.raises(DeliveryError, match="its certificate is not trusted"):
        send_webhook(url)
    send_webhook(url, ca_file=tmp_path / "ca.pem")
    assert len(tls_receiver.requests) == 1
