"""Controls the machine's systemd unit, and checks its health."""

import contextlib
import http.client
import json
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from .request import Request, StepError, run_command

POLL_INTERVAL_S = 1.0
NOT_RUNNING = "not_running"
WRONG_RELEASE = "wrong_release"
DISCONNECTED = "broker_unreachable"
IGNORED_PROBLEM_PATTERN = re.compile(r".*_expiring|bridge_down|outbox_overflow")  # the box hears and is connected
TCP_ESTABLISHED, TCP_LISTEN = "01", "0A"


class Service:
    def __init__(self, request: Request) -> None:
        self._request = request
        self.name = {"box": "shout-detector", "dashboard": "shout-dashboard"}.get(request.role, "mosquitto")
        self.release_link = request.get_path("/opt/shout-detector/current")

    @property
    def release(self) -> str | None:
        return None if self._request.is_broker or not self.release_link.exists() else os.readlink(self.release_link)

    def run_systemctl(self, *arguments: str) -> str:
        return run_command(self._request, self._request.get_path("/bin/systemctl"), *arguments)

    def restart_unit(self) -> None:
        """Restart the unit, even if it has reached its start limit. The health check reports a failure."""
        for arguments in (["daemon-reload"], ["reset-failed", self.name], ["restart", self.name]):
            with contextlib.suppress(StepError):
                self.run_systemctl(*arguments)

    def read_property(self, name: str) -> str:
        return self.run_systemctl("show", "--value", f"--property={name}", self.name)

    def wait_for_health(self, timeout_s: float, stable_duration_s: float) -> set[str]:
        """Return no problems once one process has had none for `stable_duration_s`, or those after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        process_id = self.read_property("MainPID")
        healthy_since = None
        previous_connections: set[str] = set()
        while True:
            try:
                problems, connections = self._sample_health(process_id)
            except (FileNotFoundError, ProcessLookupError):
                return {NOT_RUNNING}
            if previous_connections and not previous_connections & connections:
                problems.add(DISCONNECTED)  # a rejected client has a new connection in each sample
            previous_connections = connections
            now = time.monotonic()
            if problems:
                healthy_since = None
            elif healthy_since is None:
                healthy_since = now
            elif now - healthy_since >= stable_duration_s:
                return set()
            if problems and now >= deadline:
                return problems
            time.sleep(min(POLL_INTERVAL_S, stable_duration_s))

    def _sample_health(self, process_id: str) -> tuple[set[str], set[str]]:
        """Return the problems, and the upstream connections. Raise an OSError if the process has ended."""
        request = self._request
        process_directory = Path("/proc", process_id)
        if not (command_line := (process_directory / "cmdline").read_bytes()):
            raise ProcessLookupError
        problems = {WRONG_RELEASE} if self.release and f"/{self.release}/".encode() not in command_line else set()
        if request.role == "box":
            with contextlib.suppress(OSError, ValueError, KeyError, http.client.HTTPException):
                return problems | self._fetch_problems(), set()
            # `metrics` is off, or has another address in the settings that are still in force.
            status = self.read_property("StatusText").split()
            problems |= remove_ignored_problems(status[1:]) if status else {"starting"}
        sockets = list_sockets(process_directory)
        connections = {
            inode for state, port, inode in sockets if (state, port) == (TCP_ESTABLISHED, request.upstream_port)
        }
        if request.upstream_port and not connections:
            problems.add(DISCONNECTED)
        if request.listen_port and (TCP_LISTEN, request.listen_port) not in {socket[:2] for socket in sockets}:
            problems.add("not_listening")
        return problems, connections

    def _fetch_problems(self) -> set[str]:
        codes = list(json.loads(self._fetch_page("/health"))["problems"])
        # A problem's code does not say how many microphones have it.
        states = re.findall(
            r'^shout_detector_microphone_up\{microphone=(".*")\} (.)', self._fetch_page("/metrics"), re.M
        )
        dead_microphones = {f"microphone {name} down" for name, is_up in states if is_up == "0" and len(states) > 1}
        return remove_ignored_problems(codes) | dead_microphones

    def _fetch_page(self, path: str) -> str:
        if not (self._request.metrics_host and self._request.metrics_port):
            raise ConnectionError
        connection = http.client.HTTPConnection(self._request.metrics_host, self._request.metrics_port, timeout=5)
        with contextlib.closing(connection):
            connection.request("GET", path)
            return connection.getresponse().read().decode()


def remove_ignored_problems(codes: Iterable[str]) -> set[str]:
    return {code for code in codes if not IGNORED_PROBLEM_PATTERN.fullmatch(code)}


def list_sockets(process_directory: Path) -> list[tuple[str, int, str]]:
    """Return the state, the port (local if listening, otherwise remote) and the inode of a process's TCP sockets."""
    targets = set()
    for descriptor in (process_directory / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.add(os.readlink(descriptor))
    tables = filter(Path.exists, (process_directory / "net/tcp", process_directory / "net/tcp6"))
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [
        (row[3], int(row[1 if row[3] == TCP_LISTEN else 2][-4:], 16), row[9])
        for row in rows
        if f"socket:[{row[9]}]" in targets
    ]
