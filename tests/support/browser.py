"""Debian's Chromium, the dashboard as a subprocess, and fake boxes that publish without audio."""

import contextlib
import functools
import json
import socket
import subprocess
import time
import urllib.request

from paho.mqtt import client as mqtt
from playwright.sync_api import sync_playwright

from detector.dashboard.accounts.access_token import format_login_link
from detector.dashboard.accounts.store import MARKER_FILE_NAME, Account, edit_accounts, get_account_key
from detector.dashboard.storage.state_directory import read_access_token
from detector.protocol.codec import Message, to_json_object
from detector.protocol.message_factory import MessageFactory
from detector.protocol.reports import AlertContext, MicrophoneState, ShoutReport
from tests.support.machine import CLI_PATH, allocate_port, http_get, require_program, wait_until

PASSWORD = "a long password"


@contextlib.contextmanager
def launch_chromium(*flags):
    """Yield Chromium's headless shell, which opens a page for a quarter of the full browser's CPU time."""
    executable_path = require_program("chromium-headless-shell")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=["--disable-gpu", *flags])


def add_account(directory, name, role="operator"):
    """Add an account to the DashboardProcess that runs in `directory`, and return its token."""
    with edit_accounts(directory / "dashboard") as accounts:
        account = accounts[get_account_key(name)] = Account(name, role)
        if role != "metrics":
            account.set_password(PASSWORD)
        return account.renew_token()


class DashboardProcess(contextlib.AbstractContextManager):
    def __init__(self, directory, broker_url, *arguments, command=(CLI_PATH,)):
        self.port = allocate_port()
        self.url = f"http://127.0.0.1:{self.port}/"
        self.state_directory = directory / "dashboard"
        options = ["--broker", broker_url, "--listen", str(self.port), "--state-dir", self.state_directory]
        self._command = [*command, "dashboard", *options, *arguments]
        self.start()

    @property
    def headers(self):
        """A supervisor's credential: the access token or, once there are accounts, the token of one more account."""
        has_accounts = (self.state_directory / MARKER_FILE_NAME).exists()
        token = self._account_token if has_accounts else read_access_token(self.state_directory)
        return {"Authorization": f"Bearer {token}"}

    @functools.cached_property
    def _account_token(self):
        with edit_accounts(self.state_directory) as accounts:
            return accounts.setdefault("test client", Account("test client", "supervisor")).renew_token()

    def get_login_link(self, url=None):
        """Return the link that logs a browser in at `url`. With accounts, it leads to the login form."""
        return format_login_link(url or self.url, self.state_directory)

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(lambda: self.get_metric("broker_connected"))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def get_metric(self, name):
        lines = self.get_text("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"shout_fleet_{name}"))

    def get_text(self, path):
        return http_get(self.port, path, self.headers)[1]

    def get(self, path):
        return json.loads(self.get_text(path))

    def post(self, path, **fields):
        request = urllib.request.Request(
            self.url + path, json.dumps(fields).encode(), {"Content-Type": "application/json"} | self.headers
        )
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def close_incidents(self, incident_ids, verdict, note=""):
        for incident_id in incident_ids:
            revision = self.get(f"/api/incidents/{incident_id}")["revision"]
            self.post(f"api/incidents/{incident_id}/close", revision=revision, verdict=verdict, note=note)

    def __exit__(self, *_):
        self.kill()


def _override_fields(message, fields):
    return Message(message.topic, message.payload | to_json_object(fields))


class FakeBox:
    """Creates the messages of a daemon. `fields` override fields of the payload."""

    def __init__(self, train="T1", carriage="2", **options):
        self.message_factory = MessageFactory(f"metro/{train}/{carriage}", train, carriage, "1", **options)
        self.now_s = time.time

    def create_shout(
        self, event_number=1, state="start", severity="alarm", duration_s=1.0, ago_s=0, confidence=0.9, **fields
    ):
        scores = {key: fields.pop(key) for key in ("sound", "amid", "danger", "scores") if key in fields}
        report = ShoutReport(event_number, state, severity, confidence, -20.0, "main", duration_s, duration_s, **scores)
        alert = self.message_factory.create_shout(
            report, self.now_s() - ago_s, AlertContext(environment="cruise", clock_synced=True)
        )
        return _override_fields(alert.message, {"number": None} | fields)

    def create_status(self, state="online", problems=None, level_dbfs=-40.0, ago_s=0, **fields):
        faults = {code: detail for code, detail in (problems or {}).items() if code.startswith("microphone")}
        microphones = [MicrophoneState("main", None if faults else level_dbfs, faults)]
        return _override_fields(
            self.message_factory.create_status(self.now_s() - ago_s, state, problems or {}, microphones), fields
        )

    def create_phase(self, state):
        return self.message_factory.create_environment(self.now_s(), state, 0.9, "acoustic")


@contextlib.contextmanager
def open_publisher(port):
    """Yield a function that publishes messages, and returns after the broker's acknowledgement."""
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5)
    client.on_socket_open = lambda _client, _data, sock: sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.connect("127.0.0.1", port)
    client.loop_start()

    def publish_messages(*messages):
        for message in messages:
            is_state = message.payload["type"] in ("status", "environment")
            message_info = client.publish(message.topic, message.encode_payload(), qos=1, retain=is_state)
        message_info.wait_for_publish(30)

    try:
        yield publish_messages
    finally:
        client.disconnect()
        client.loop_stop()
