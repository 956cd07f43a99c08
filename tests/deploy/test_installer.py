"""The checks of install.sh, with stub bundles. tests/test_installed.py installs real ones."""

import os
import platform
import shutil
import subprocess

import pytest

from tests.support.machine import PROJECT_ROOT
from tests.support.rollout import create_bundle

UNIT_PATHS = list((PROJECT_ROOT / "systemd").iterdir())
# The file `failing` lists units that fail to start. A release with the file `exits` has a new process at each call.
SYSTEMCTL_STUB = """
echo "$*" >>"$ROOT/calls"
if [ "$1" = show ] && [ -e "$ROOT/opt/shout-detector/current/exits" ]; then echo $$; else echo 100; fi
! grep -qsxe "$2" "$ROOT/failing"
"""


@pytest.fixture
def run_installer(tmp_path):
    """A function that upgrades a box with the extras network and tools, from a bundle that has no interpreter."""
    current_release = tmp_path / "root/opt/shout-detector/current"
    current_release.mkdir(parents=True)
    (current_release / "extras").write_text("network,tools\n")
    shutil.copy(PROJECT_ROOT / "deploy/install.sh", tmp_path)
    (tmp_path / "architecture").write_text(platform.machine())
    subprocess.run("sha256sum architecture >SHA256SUMS", shell=True, cwd=tmp_path, check=True)

    def run(bundle_extras, **environment):
        (tmp_path / "extras").write_text(f"{bundle_extras}\n")
        environment |= {"PATH": os.defpath, "ROOT": tmp_path / "root"}
        return subprocess.run(["sh", tmp_path / "install.sh"], env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("bundle_extras", "missing_extra"), [("", "network"), ("network", "tools")])
def test_installer_rejects_bundle_without_installed_extra(run_installer, bundle_extras, missing_extra):
    result = run_installer(bundle_extras)
    assert result.returncode == 2
    assert result.stderr.endswith(f"extra '{missing_extra}'; build it with EXTRAS=network,tools\n")


@pytest.mark.parametrize(("bundle_extras", "environment"), [("tools,demo,network", {}), ("", {"EXTRAS": ""})])
def test_installer_reaches_extraction_with_accepted_extras(run_installer, bundle_extras, environment):
    assert "python.tar.gz" in run_installer(bundle_extras, **environment).stderr


@pytest.fixture
def install_dashboard_on_box(tmp_path):
    """A function that installs the dashboard's bundle under `tmp_path`, where a box is installed."""
    bundle = create_bundle(tmp_path / "bundle", 1)
    environment = {"PATH": os.defpath, "ROOT": tmp_path}
    subprocess.run(["sh", bundle / "install.sh"], env=environment, check=True)
    command = ["sh", bundle / "dashboard/install.sh"]
    return lambda: subprocess.run(command, env=environment, capture_output=True, text=True)


def test_dashboard_installer_upgrades_unit_of_colocated_box(install_dashboard_on_box, tmp_path):
    unit_path = tmp_path / "etc/systemd/system/shout-detector.service"
    unit_path.write_text("[Unit]\n")
    assert install_dashboard_on_box().returncode == 0
    assert unit_path.read_text() == (tmp_path / "bundle/dashboard/shout-detector.service").read_text()


def test_dashboard_installer_checks_settings_of_colocated_box(install_dashboard_on_box, tmp_path):
    (tmp_path / "etc/shout-detector/config.yaml").write_text("input: rejected\n")
    release_name = os.readlink(tmp_path / "opt/shout-detector/current")
    assert install_dashboard_on_box().stderr.endswith("config.yaml, and install again\n")
    assert os.readlink(tmp_path / "opt/shout-detector/current") == release_name


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    return {version: create_bundle(tmp_path_factory.mktemp("bundle"), version) for version in (1, 2, 3)}


class Host:
    """A root directory with stubs of `systemctl` and `sleep`."""

    def __init__(self, root):
        self.root = root
        self.install_directory = root / "opt/shout-detector"
        (root / "run/systemd/system").mkdir(parents=True)
        (root / "bin").mkdir()
        for name, script in (("systemctl", SYSTEMCTL_STUB), ("sleep", "")):
            (root / "bin" / name).write_text(f"#!/bin/sh\n{script}")
            (root / "bin" / name).chmod(0o755)

    def run_installer(self, *command):
        return subprocess.run(command, env={"PATH": os.defpath, "ROOT": self.root}, capture_output=True, text=True)

    def install_bundle(self, bundle):
        """Install `bundle`, and return the resulting state."""
        assert self.run_installer("sh", bundle / "install.sh").returncode == 0
        return self.read_state()

    def roll_back(self):
        return self.run_installer(self.install_directory / "install.sh", "rollback")

    def read_state(self):
        units = {path.name: path.read_text() for path in (self.root / "etc/systemd/system").iterdir()}
        return os.readlink(self.install_directory / "current"), units

    def list_calls(self):
        return (self.root / "calls").read_text().splitlines()


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.mark.parametrize("is_legacy", [False, True])
@pytest.mark.parametrize(("subdirectory", "service"), [("", "shout-detector"), ("dashboard", "shout-dashboard")])
def test_rollback_restores_release_with_unit(host, bundles, subdirectory, service, is_legacy):
    state = host.install_bundle(bundles[1] / subdirectory)
    if is_legacy:
        for name in ("install.sh", "current/install.sh", *(f"current/{path.name}" for path in UNIT_PATHS)):
            (host.install_directory / name).unlink()
    assert host.install_bundle(bundles[2] / subdirectory)[1] != state[1]
    assert host.roll_back().returncode == 0
    assert host.read_state() == state
    assert host.list_calls()[-2:] == ["daemon-reload", f"restart {service}"]


def test_rollback_is_reverted_while_legacy_dashboard_exits(host, bundles):
    old_release, _ = host.install_bundle(bundles[1] / "dashboard")
    (host.install_directory / old_release / "shout-dashboard.service").write_text("[Service]\n")
    (host.install_directory / old_release / "exits").touch()
    state = host.install_bundle(bundles[2] / "dashboard")
    assert "so the newer one runs again; see 'journalctl -u shout-dashboard'" in host.roll_back().stderr
    assert (host.read_state(), host.list_calls()[-1]) == (state, "restart shout-dashboard")
    (host.install_directory / old_release / "exits").unlink()
    assert host.roll_back().returncode == 0
    assert host.read_state()[0] == old_release


def test_failed_rollback_keeps_dashboard_added_to_box(host, bundles):
    host.install_bundle(bundles[1])
    state = host.install_bundle(bundles[2] / "dashboard")
    (host.root / "failing").write_text("shout-detector\n")
    assert "neither release starts; see 'journalctl -u shout-detector'" in host.roll_back().stderr
    assert host.read_state() == state


def test_second_rollback_changes_nothing(host, bundles):
    state = host.install_bundle(bundles[1])
    host.install_bundle(bundles[2])
    host.roll_back()
    assert "there is no previous release" in host.roll_back().stderr
    assert host.read_state() == state


def test_upgrade_after_rollback_keeps_working_release(host, bundles):
    state = host.install_bundle(bundles[1])
    host.install_bundle(bundles[2])
    host.roll_back()
    host.install_bundle(bundles[3])
    assert len(list(host.install_directory.glob("release-*"))) == 2
    host.roll_back()
    assert host.read_state() == state


def test_rollback_with_rejected_settings_changes_nothing(host, bundles):
    host.install_bundle(bundles[1])
    state = host.install_bundle(bundles[2])
    (host.root / "etc/shout-detector/config.yaml").write_text("input: rejected\n")
    assert host.roll_back().returncode == 2
    assert host.read_state() == state


def test_rollback_removes_dashboard_added_to_box(host, bundles):
    state = host.install_bundle(bundles[1])
    host.install_bundle(bundles[2] / "dashboard")
    host.roll_back()
    assert host.read_state() == state
    assert "disable --now --quiet shout-dashboard" in host.list_calls()


def test_failed_start_fails_installer_after_all_restarts(host, bundles):
    host.install_bundle(bundles[1])
    (host.root / "failing").write_text("shout-dashboard\n")
    result = host.run_installer("sh", bundles[2] / "dashboard/install.sh")
    assert result.returncode == 2
    assert f"'journalctl -u shout-dashboard', or run 'sudo {host.install_directory}/install.sh roll" in result.stderr
    assert host.list_calls()[-1] == "try-restart shout-detector"
