"""Machines under temporary roots. install.sh, `provision` and Mosquitto are real, and the rest are stubs."""

import contextlib
import gzip
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path

import yaml

from detector.provisioning.ansible.rollout_host.command import run_step
from detector.provisioning.key_requests import KeyRequests
from detector.provisioning.provisioner import provision_fleet
from tests.support.machine import PROJECT_ROOT, allocate_port, require_program

STUBS_DIRECTORY = Path(__file__).parent
BOX_TIMEOUT_S = 0.2  # a stub box is healthy as soon as it has started, or never
BROKER_TIMEOUT_S = 30
STABLE_DURATION_S = 0.1


def list_checksums(directory):
    paths = sorted(f"./{path.relative_to(directory)}" for path in directory.rglob("*") if path.is_file())
    return subprocess.check_output(["sha256sum", *paths], cwd=directory, text=True)


def create_bundle(directory, version, extras=""):
    (directory / "wheels").mkdir(parents=True)
    source = (STUBS_DIRECTORY / "stub_service.py").read_text().replace('VERSION = "0"', f'VERSION = "{version}"')
    (directory / "wheels/shout_detector-1.whl").write_text(f"#!{sys.executable} -IS\n{source}")
    with gzip.GzipFile(directory / "python.tar.gz", "w", mtime=0) as file, tarfile.open(None, "w", file) as archive:
        archive.add(STUBS_DIRECTORY / "python3", "python/bin/python3")
    shutil.copy(PROJECT_ROOT / "deploy/install.sh", directory)
    for unit_path in (PROJECT_ROOT / "systemd").iterdir():
        (directory / unit_path.name).write_text(f"# {version}\n{unit_path.read_text()}")
    for name in ("config.yaml", "dashboard.yaml"):
        shutil.copy(PROJECT_ROOT / "deploy" / name, directory)
    (directory / "extras").write_text(f"{extras}\n")
    (directory / "architecture").write_text(platform.machine())
    (directory / "SHA256SUMS").write_text(list_checksums(directory))
    if not extras:
        create_bundle(directory / "dashboard", version, "dashboard")
    return directory


class Machine:
    """Runs the steps of rollout_host in this process, with the request that the playbook would make."""

    def __init__(self, fleet, name, root):
        self._fleet, self._name, self.root = fleet, name, root
        (root / "bin").mkdir(parents=True)
        shutil.copy(STUBS_DIRECTORY / "systemctl", root / "bin")

    def start_run(self, bundle=None):
        """Copy the missing files, of `bundle` too."""
        variables = self._fleet.inventory["all"]["hosts"][self._name]
        role = variables["machine"]["role"]
        source_directory = self._fleet.output_directory / variables["source_directory"]
        bundle = bundle and {"box": bundle, "dashboard": bundle / "dashboard"}.get(role)
        self._request = {
            "machine": variables["machine"],
            "run_id": str(uuid.uuid4()),
            "root": str(self.root),
            "health_timeout_s": BOX_TIMEOUT_S if role == "box" else BROKER_TIMEOUT_S,
            "stable_duration_s": STABLE_DURATION_S,
            "settings": list_checksums(source_directory).strip(),
            "bundle": (bundle / "SHA256SUMS").read_text().strip() if bundle else "",
        }
        for line in self.run_step("inspect")[1].splitlines():
            checksum, name = line.split("  ")
            source = (source_directory if line in self._request["settings"] else bundle) / name
            shutil.copy(source, self.root / "var/lib/shout-rollout" / role / "cache" / checksum)

    def run_step(self, step, plan=""):
        return run_step(step, json.dumps(self._request), plan)

    def update(self, bundle=None):
        self.start_run(bundle)
        exit_status, output = self.run_step("prepare")
        return (exit_status, output) if exit_status else self.run_step("activate", output)

    def set_faults(self, *lines):
        (self.root / "faults").write_text("\n".join(lines))

    def stop(self):
        subprocess.run([self.root / "bin/systemctl", "stop"], check=True)

    @property
    def restart_count(self):
        return len((self.root / "restarts").read_text().splitlines())

    @property
    def version(self):
        source = (self.root / "opt/shout-detector/current/bin/shout-detector").read_text()
        return int(source.partition('VERSION = "')[2].partition('"')[0])

    def read_installation(self):
        """Return the current release's name, and the content and the mode of each setting, unit and model."""
        paths = [path for name in ("etc", "var/lib/shout-detector") for path in (self.root / name).rglob("*")]
        files = {path: (path.read_bytes(), path.stat().st_mode) for path in paths if path.is_file()}
        return os.path.realpath(self.root / "opt/shout-detector/current"), files


class Fleet(contextlib.ExitStack):
    """A shore, a dashboard, and a train with one carriage for each of `train_names`."""

    def __init__(self, directory, train_names):
        super().__init__()
        require_program("mosquitto")
        self.directory = directory
        self.output_directory = directory / "output"
        self.document = {
            "shore": {"host": "127.0.0.1", "listen": "127.0.0.1", "port": allocate_port()},
            "trains": [
                {"name": name, "carriages": [1], "settings": {"metrics": f"127.0.0.1:{allocate_port()}"}}
                | {"broker_host": "127.0.0.1", "broker_listen": "127.0.0.1", "broker_port": allocate_port()}
                for name in train_names
            ],
        }
        self.run_provision()

    def run_provision(self, *, renew=(), revoke=(), **keys):
        """Run `provision`, with these further `keys` in the fleet file."""
        (self.directory / "fleet.yaml").write_text(yaml.safe_dump(self.document | keys))
        provision_fleet(self.directory / "fleet.yaml", self.output_directory, KeyRequests(renew, revoke))
        self.inventory = yaml.load((self.output_directory / "inventory.yaml").read_text(), yaml.CSafeLoader)

    def create_machine(self, name, root=None):
        machine = Machine(self, name, root or self.directory / "machines" / name)
        self.callback(machine.stop)
        return machine
