"""Drives Debian's Firefox over WebDriver BiDi, since Playwright supports only its own Firefox build."""

import contextlib
import itertools
import json
import os
import subprocess

from websockets.sync.client import connect

from tests.support.machine import allocate_port, is_listening, require_program, wait_until

ENTER = "\ue007"


class FirefoxPage:
    def __init__(self, socket):
        self._socket = socket
        self._command_ids = itertools.count()
        self.errors = []
        self._send_command("session.new", capabilities={})
        self._send_command("session.subscribe", events=["log.entryAdded"])
        self._context = self._send_command("browsingContext.create", type="tab")["context"]

    def _send_command(self, method, **parameters):
        """Return the result of `method`, and collect the JavaScript errors that arrive before it."""
        command_id = next(self._command_ids)
        self._socket.send(json.dumps({"id": command_id, "method": method, "params": parameters}))
        while (message := json.loads(self._socket.recv(60))).get("id") != command_id:
            if message["params"]["type"] == "javascript":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def open_url(self, url):
        self._send_command("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate_script(self, script):
        target = {"context": self._context}
        return self._send_command("script.evaluate", expression=script, target=target, awaitPromise=False)["result"]

    def wait_for_text(self, selector, text):
        script = f"document.querySelector({selector!r})?.textContent"
        wait_until(lambda: text in self.evaluate_script(script).get("value", ""))

    def click_element(self, selector):
        script = f"document.querySelector('.click-guard') ? null : document.querySelector({selector!r})"
        element_id = wait_until(lambda: self.evaluate_script(script).get("sharedId"))
        move = {
            "type": "pointerMove",
            "x": 0,
            "y": 0,
            "origin": {"type": "element", "element": {"sharedId": element_id}},
        }
        self._perform_actions(
            "pointer", [move, *({"type": name, "button": 0} for name in ("pointerDown", "pointerUp"))]
        )

    def send_keys(self, text):
        self._perform_actions("key", [{"type": name, "value": key} for key in text for name in ("keyDown", "keyUp")])

    def _perform_actions(self, source_type, actions):
        sources = [{"type": source_type, "id": source_type, "actions": actions}]
        self._send_command("input.performActions", context=self._context, actions=sources)


@contextlib.contextmanager
def launch_firefox(directory):
    port = allocate_port()
    profile = directory / "firefox"
    profile.mkdir()
    command = [require_program("firefox-esr"), "--headless", "--profile", profile, "--remote-debugging-port", str(port)]
    environment = os.environ | {"HOME": str(profile)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_listening(port), timeout_s=60)
            with connect(f"ws://127.0.0.1:{port}/session", max_size=None, proxy=None) as socket:
                yield FirefoxPage(socket)
        finally:
            process.terminate()
