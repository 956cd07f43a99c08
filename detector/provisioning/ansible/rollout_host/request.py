"""The parameters that the playbook passes to each step."""

import subprocess
from dataclasses import dataclass
from pathlib import Path


class StepError(Exception):
    """The step failed. The message names the cause."""


@dataclass(frozen=True)
class Request:
    role: str
    install_directory: str
    run_id: str
    root: str  # a directory in place of `/`, or empty
    health_timeout_s: float
    stable_duration_s: float
    settings: str  # the output of sha256sum
    bundle: str  # likewise, or empty to keep the release
    listen_port: int | None = None
    upstream_port: int | None = None  # of the broker that this service connects to
    models_directory: str | None = None
    fault_delay_s: float = 0
    metrics_host: str | None = None
    metrics_port: int | None = None

    @property
    def is_broker(self) -> bool:
        return self.role in ("shore", "broker")

    def get_path(self, absolute_path: str) -> Path:
        return Path(f"{self.root}/{absolute_path.lstrip('/')}")


def run_command(request: Request, *arguments: str | Path) -> str:
    """Return the command's standard output, or raise StepError with the end of its error output."""
    environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "ROOT": request.root}
    result = subprocess.run(arguments, env=environment, cwd="/", capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise StepError(" ".join(result.stderr.splitlines()[-2:]) or f"{arguments[0]} exited with {result.returncode}")
    return result.stdout.strip()
