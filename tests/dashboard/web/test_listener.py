"""More idle, slow and invalid connections than the dashboard has file descriptors."""

import asyncio
import http.client
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from detector.dashboard.web import listener
from tests.support.broker import Mosquitto
from tests.support.browser import DashboardProcess
from tests.support.machine import CLI_PATH, allocate_port, require_program

FILE_LIMIT = 160
REQUEST_PREFIXES = {
    "idle": "",
    "partial_header": "GET /api/live HTTP/1.1\r\nHost: a\r\nX-",
    "partial_body": "POST /api/session HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{",
    "invalid": "no request\r\n\r\n",
    "long_polls": "GET /api/live HTTP/1.1\r\nHost: a\r\nAuthorization: TOKEN\r\n\r\n",
}


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    """A dashboard with FILE_LIMIT descriptors, which logs to the file `log` beside its state directory."""
    directory = tmp_path_factory.mktemp("limited")
    script = f'exec {require_program("prlimit")} --nofile={FILE_LIMIT} "$@" 2>"$0"'
    command = ["sh", "-c", script, directory / "log", CLI_PATH]
    with Mosquitto(directory) as broker, DashboardProcess(directory, broker.url, command=command) as process:
        yield process


def open_connections(stack, dashboard, request_name):
    content = REQUEST_PREFIXES[request_name].replace("TOKEN", dashboard.headers["Authorization"])
    for _ in range(2 * FILE_LIMIT):
        stack.enter_context(socket.create_connection(("127.0.0.1", dashboard.port))).sendall(content.encode())


def get_status(connection, dashboard, path):
    connection.request("GET", path, headers=dashboard.headers)
    with connection.getresponse() as response:
        response.read()
        return response.status


@pytest.mark.parametrize("request_name", REQUEST_PREFIXES)
def test_excess_connections_leave_the_page_working(dashboard, request_name):
    with ExitStack() as stack:
        open_connections(stack, dashboard, request_name)
        connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", dashboard.port, timeout=30)))
        assert [get_status(connection, dashboard, path) for path in ("/", "/api/live", "/api/events.csv")] == [200] * 3
    assert len((dashboard.state_directory.parent / "log").read_text().splitlines()) <= 3


def test_anonymous_connections_do_not_displace_an_operator(dashboard):
    with ExitStack() as stack:
        connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", dashboard.port, timeout=30)))
        assert get_status(connection, dashboard, "/api/live") == 200
        open_connections(stack, dashboard, "idle")
        assert dashboard.get("/api/live")  # accepted after all the others
        assert get_status(connection, dashboard, "/api/live") == 200


def test_idle_connection_is_closed_after_its_timeout(enter_context, monkeypatch):
    monkeypatch.setattr(listener, "ANONYMOUS_IDLE_TIMEOUT_S", -1)
    server = enter_context(listener.BoundedListener(socket.create_server(("127.0.0.1", allocate_port()))))
    client = enter_context(socket.create_connection(server.getsockname(), timeout=30))
    enter_context(server.accept()[0])
    with ThreadPoolExecutor() as pool:  # Playwright may have an event loop on this thread
        pool.submit(asyncio.run, server.close_idle()).result()
    assert client.recv(1) == b""
