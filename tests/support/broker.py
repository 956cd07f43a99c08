"""Debian's Mosquitto, a subscriber, and a TCP proxy that simulates network failures."""

import contextlib
import getpass
import json
import select
import signal
import socket
import struct
import subprocess
import threading
import time
from pathlib import Path

from paho.mqtt import client as mqtt

from tests.support.contract import validate_payload
from tests.support.machine import allocate_port, require_program, skip_test, wait_until


class Mosquitto(contextlib.AbstractContextManager):
    def __init__(self, directory, settings="allow_anonymous true", port=None):
        self.port = port or allocate_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        listener = "" if "listener" in settings else f"listener {self.port} 127.0.0.1\nset_tcp_nodelay true\n"
        self.config_path = directory / f"mosquitto-{self.port}.conf"
        self.config_path.write_text(f"user {getpass.getuser()}\n{listener}{settings}\n")
        self.start()

    def start(self):
        with self.config_path.with_suffix(".log").open("a") as log:
            command = [require_program("mosquitto"), "-c", self.config_path]
            self.process = subprocess.Popen(command, cwd=self.config_path.parent, stderr=log)
        wait_until(lambda: self._is_serving() or self.process.poll() is not None)
        assert self.process.poll() is None, self.config_path.with_suffix(".log").read_text()

    def _is_serving(self):
        """Return whether the main loop runs. Mosquitto 2.0.11 listens before that, and can lose a SIGTERM meanwhile."""
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=30) as connection:
                connection.shutdown(socket.SHUT_WR)
                connection.recv(1)  # blocks until the main loop has read the end of the stream
        except OSError:
            return False
        return True

    def kill(self):
        self.process.kill()
        self.process.wait()

    def suspend(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def __exit__(self, *_):
        self.kill()


def start_strict_mosquitto(directory, topic_filter):
    """Start Mosquitto with the dynamic security plugin, which reports a denied subscription, unlike an ACL file."""
    plugin = next(Path("/usr/lib").glob("*/mosquitto_dynamic_security.so"), None)
    if plugin is None:
        skip_test("Mosquitto has no plugins")
    rules = {
        "defaultACLAccess": {"publishClientSend": True, "publishClientReceive": True, "subscribe": False},
        "roles": [{"rolename": "all", "acls": [{"acltype": "subscribePattern", "topic": topic_filter, "allow": True}]}],
        "groups": [{"groupname": "all", "roles": [{"rolename": "all"}]}],
        "anonymousGroup": "all",
    }
    rules_path = directory / "rules.json"
    rules_path.write_text(json.dumps(rules))
    return Mosquitto(directory, f"allow_anonymous true\nplugin {plugin}\nplugin_opt_config_file {rules_path}")


class Subscriber(contextlib.AbstractContextManager):
    """Subscribes to metro/#, and validates all received messages against the AsyncAPI document on exit."""

    def __init__(self, port, login=None, tls=None, is_bridged=False):
        self._is_bridged = is_bridged
        self.received = []
        self.subscribed = threading.Event()
        self.client = client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5)
        options = mqtt.SubscribeOptions(qos=1, retainAsPublished=True, noLocal=True)
        client.on_connect = lambda *_: client.subscribe("metro/#", options=options)
        client.on_subscribe = lambda *_: self.subscribed.set()
        client.on_disconnect = lambda *_: self.subscribed.clear()
        client.on_message = lambda _client, _data, message: self.received.append(message)
        client.reconnect_delay_set(0.05, 0.05)
        if login:
            client.username_pw_set(*login)
        if tls:
            client.tls_set_context(tls)
        client.connect("127.0.0.1", port)
        client.loop_start()
        wait_until(self.subscribed.is_set)

    def get_payloads(self, topic_suffix, **fields):
        payloads = (json.loads(message.payload) for message in self.received[:] if message.topic.endswith(topic_suffix))
        return [payload for payload in payloads if not fields or fields.items() <= payload.items()]

    def wait_for_message(self, topic_suffix, **fields):
        return wait_until(lambda: self.get_payloads(topic_suffix, **fields))[0]

    def publish(self, topic, document, retain=False):
        payload = document if isinstance(document, bytes) else json.dumps(document)
        self.client.publish(topic, payload, qos=1, retain=retain).wait_for_publish(30)

    def get_status_summary(self):
        """Return the latest state, followed by its problem codes."""
        statuses = self.get_payloads("status")
        return [statuses[-1]["state"], *(problem["code"] for problem in statuses[-1]["problems"])] if statuses else []

    def wait_for_problem(self, code):
        """Wait for a status with the problem `code`, and return its detail."""

        def find_details():
            problems = (problem for status in self.get_payloads("status") for problem in status["problems"])
            return [problem["detail"] for problem in problems if problem["code"] == code]

        return wait_until(find_details)[0]

    def __exit__(self, *_):
        self.client.disconnect()
        self.client.loop_stop()
        for message in self.received:
            if not message.topic.endswith("/bridge"):
                validate_payload(message.topic, json.loads(message.payload))
                is_queued = message.topic.endswith(("/shout", "/acknowledgement"))
                assert message.qos == 1 or (self._is_bridged and not is_queued)
                is_state = message.topic.endswith(("/status", "/environment", "/desired"))
                assert message.retain == is_state or message.topic.endswith("/incident")  # only the current one


def _reset_connection(sock):
    """Close `sock` with an RST. A FIN during a bridge's TLS handshake can hang Mosquitto 2.0.11."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


class TcpProxy(contextlib.AbstractContextManager):
    """Forwards to `target_port`. `drops_traffic` makes connections permanently half-open, as in a tunnel."""

    def __init__(self, target_port, address=("127.0.0.1", 0)):
        self._target_port, self._is_open, self.drops_traffic = target_port, True, False
        self._server = socket.create_server(address)
        self.port = self._server.getsockname()[1]
        self.url = f"mqtt://{address[0]}:{self.port}"
        self.connection_count = 0
        self.delay_s = 0  # for each chunk of data, in each direction
        self.rejects_connections = False  # resets every connection, like a modem that has detected a loss of signal
        self._peers = {}  # None for a half-open connection
        self._thread = threading.Thread(target=self._run_proxy, daemon=True)
        self._thread.start()

    def _run_proxy(self):
        while self._is_open:
            ready = select.select([self._server, *self._peers], [], [], 0.02)[0]
            if self.drops_traffic:
                self._peers = dict.fromkeys(self._peers)
            while self.rejects_connections and self._peers:
                _reset_connection(self._peers.popitem()[0])
            for sock in ready:
                if sock is self._server:
                    self._accept_client()
                elif sock in self._peers:
                    self._forward_data(sock)

    def _accept_client(self):
        client_socket, target_socket = self._server.accept()[0], None
        self.connection_count += 1
        try:
            if not (self.drops_traffic or self.rejects_connections):
                target_socket = socket.create_connection(("127.0.0.1", self._target_port), 1)
                self._peers[target_socket] = client_socket
            self._peers[client_socket] = target_socket
        except OSError:
            _reset_connection(client_socket)

    def _forward_data(self, sock):
        peer = self._peers[sock]
        with contextlib.suppress(OSError):
            if data := sock.recv(1 << 16):
                if peer:
                    time.sleep(self.delay_s)
                    peer.sendall(data)
                return
        for closed_socket in filter(None, (sock, peer)):
            del self._peers[closed_socket]
            closed_socket.close()

    def __exit__(self, *_):
        self._is_open = False
        self._thread.join()
        for sock in (self._server, *self._peers):
            sock.close()
