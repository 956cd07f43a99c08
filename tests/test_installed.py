"""The product as users install it, outside the checkout: from a bundle, with a checkout's installer, and from git."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soxr

from tests.support import audio
from tests.support.browser import DashboardProcess
from tests.support.daemon import Daemon
from tests.support.machine import PROJECT_ROOT, require_program, wait_until
from tests.support.microphone import VirtualMicrophone

CURRENT_RELEASE = "opt/shout-detector/current"
BOX_CONFIG = "etc/shout-detector/config.yaml"
each_installation = pytest.mark.parametrize("installation", ["wheel", "git"], indirect=True)


def run_script(path, *arguments, check=True, **environment):
    """Run a deployment script with the system's programs only, and with the build tools of scripts/test."""
    search_path = [entry for entry in os.get_exec_path() if not entry.startswith(sys.prefix)]
    defaults = {"PATH": os.pathsep.join(search_path), "TOOLS_DIRECTORY": str(PROJECT_ROOT / ".venv-tools")}
    environment = os.environ | defaults | {name: str(value) for name, value in environment.items()}
    result = subprocess.run(["sh", path, *arguments], env=environment, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stderr
    return result


def run_command(prefix, *arguments, **options):
    command = [prefix / "bin/shout-detector", *map(str, arguments)]
    return subprocess.run(command, cwd=prefix, capture_output=True, text=True, **options)


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*.*") if "__pycache__" not in path.parts}


def list_releases(root):
    return {path.resolve() for path in (root / "opt/shout-detector").iterdir()}


def mix_real_scream(scream_count):
    """Mix a ride with a scream that the model scores high. These tests check the path, and not the recall."""
    ride = audio.load_real_clips("ride", "webrides")[0][: 14 * 16_000] * 0.1
    return audio.mix_at_times(ride, audio.load_real_clips("scream", "webscreams")[1], *[5] * scream_count, snr_db=10)


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    """A git repository with a copy of the working tree, so that a build leaves nothing in the checkout."""
    directory = tmp_path_factory.mktemp("source")
    for name in ("detector", "models", "deploy", "scripts", "systemd"):
        shutil.copytree(
            PROJECT_ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__", "node_modules")
        )
    for name in ("pyproject.toml", "README.md", ".gitignore", ".python-version"):
        shutil.copy(PROJECT_ROOT / name, directory)
    for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
        subprocess.run([require_program("git"), *arguments.split()], cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture(scope="module")
def bundle_directory(source_directory, tmp_path_factory):
    stale_build_output = source_directory / "build/lib/detector/stale_module.py"
    stale_build_output.parent.mkdir(parents=True)
    stale_build_output.touch()
    directory = tmp_path_factory.mktemp("bundle")
    run_script(source_directory / "deploy/bundle.sh", directory)
    return directory


@pytest.fixture(scope="module")
def box_root(bundle_directory, tmp_path_factory):
    """The root directory of a box that was installed from the bundle."""
    root = tmp_path_factory.mktemp("box")
    run_script(bundle_directory / "install.sh", ROOT=root)
    return root


@pytest.fixture(scope="module")
def dashboard_host(source_directory, tmp_path_factory):
    """A host whose dashboard, configured with a shared password, was installed from a checkout."""
    root = tmp_path_factory.mktemp("dashboard")
    config_path = root / "etc/shout-detector/dashboard.yaml"
    config_path.parent.mkdir(parents=True)
    config_path.write_text("dashboard: {password_file: password}\n")
    output = run_script(source_directory / "deploy/install.sh", ROOT=root, EXTRAS="dashboard").stdout
    return SimpleNamespace(prefix=root / CURRENT_RELEASE, config_path=config_path, installer_output=output)


@pytest.fixture(scope="module")
def git_prefix(source_directory, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
    requirement = f"shout-detector[dashboard] @ git+file://{source_directory}"
    subprocess.run([prefix / "bin/pip", "install", "--quiet", "--no-compile", requirement], check=True)
    return prefix


@pytest.fixture
def installation(request):
    """The virtual environments of the daemon and of the dashboard, and the remedy for a missing extra."""
    if request.param == "git":
        prefix = request.getfixturevalue("git_prefix")
        return SimpleNamespace(box=prefix, dashboard=prefix, remedy="pip install '.[demo]'")
    box, dashboard = request.getfixturevalue("box_root"), request.getfixturevalue("dashboard_host")
    return SimpleNamespace(box=box / CURRENT_RELEASE, dashboard=dashboard.prefix, remedy="EXTRAS=demo ")


@each_installation
def test_installation_omits_libraries_of_other_extras(installation):
    packages = {package.name for package in installation.box.glob("lib/*/site-packages/*")}
    assert "onnxruntime" in packages
    assert not packages & {"torch", "scipy", "matplotlib", "amqtt", "av"}


@each_installation
def test_installed_package_matches_source_tree(installation):
    (package,) = installation.box.glob("lib/*/site-packages/detector")
    assert list_files(package) >= list_files(PROJECT_ROOT / "detector") | {Path("py.typed"), Path("models/SOURCES.md")}
    assert not (package / "stale_module.py").exists()


@each_installation
@pytest.mark.parametrize(("command", "expected_count"), [("scan --json", 1), ("run --metrics off --input", 2)])
def test_installed_command_reports_scream(installation, write_wav, one_scream, command, expected_count):
    output = run_command(installation.box, *command.split(), write_wav(one_scream), check=True).stdout
    assert [json.loads(line)["type"] for line in output.splitlines()].count("shout") == expected_count


@each_installation
def test_installed_evaluate_finds_labelled_scream(installation, write_wav, one_scream):
    path = write_wav(one_scream)
    path.with_suffix(".txt").write_text("1.5\t2.5\tscream\n")
    assert json.loads(run_command(installation.box, "evaluate", "--json", path).stdout)["events"]["found"] == 1


@each_installation
def test_missing_extra_error_names_remedy(installation):
    result = run_command(installation.box, "demo")
    assert result.returncode == 2
    assert installation.remedy in result.stderr


@pytest.fixture
def dashboard(installation, enter_context, tmp_path, broker, write_wav):
    """The installed dashboard, connected through Mosquitto to the installed daemon, which plays a real scream."""
    dashboard = enter_context(
        DashboardProcess(tmp_path, broker.url, command=[installation.dashboard / "bin/shout-detector"])
    )
    environment = {"SHOUT_DETECTOR_REMOTE_CONTROL": "true", "SHOUT_DETECTOR_DETECTION_ALARM_EVIDENCE_S": "0.05"}
    samples = np.concatenate([mix_real_scream(1), np.tile(mix_real_scream(0), 10)])
    arguments = ("--input", write_wav(samples), "--broker", broker.url)
    enter_context(
        Daemon(tmp_path, *arguments, environment=environment, command=[installation.box / "bin/shout-detector"])
    )
    return dashboard


@each_installation
def test_real_scream_opens_incident_on_dashboard(dashboard):
    def list_incident_events():
        rows = csv.DictReader(dashboard.get_text("/api/events.csv").splitlines())
        return [row for row in rows if row["incident"]]

    event = wait_until(list_incident_events, timeout_s=60)[0]
    assert event["train"] == "T1"
    assert event["carriage"] == "2"
    assert event["severity"] == "alarm"


@each_installation
def test_fleet_set_changes_settings_of_box(installation, dashboard):
    def run_fleet(*arguments):
        return run_command(installation.dashboard, "fleet", *arguments, "--url", dashboard.url)

    wait_until(lambda: "T1" in run_fleet("list").stdout, timeout_s=60)
    result = run_fleet("set", "T1", "--detection", "hold_s=3", "--wait", 30)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "hold_s=3" in run_fleet("list").stdout


@pytest.mark.parametrize("scream_count", [1, 0])
def test_microphone_gives_one_event_per_real_scream(
    box_root, enter_context, tmp_path, broker, subscriber, write_wav, scream_count
):
    samples = soxr.resample(mix_real_scream(scream_count), 16_000, 48_000)
    microphone, command = enter_context(VirtualMicrophone()), [box_root / CURRENT_RELEASE / "bin/shout-detector"]
    arguments = ("--input", "pulse", "--broker", broker.url)
    daemon = enter_context(Daemon(tmp_path, *arguments, environment=microphone.environment, command=command))
    subscriber.wait_for_message("status")
    assert microphone.play(write_wav(samples, rate_hz=48_000)).wait(60) == 0
    assert subscriber.get_payloads("status", state="online")
    assert daemon.stop() == 0
    wait_until(lambda: subscriber.get_status_summary()[0] == "stopped")

    assert len({shout["id"] for shout in subscriber.get_payloads("shout")}) == scream_count
    assert len(subscriber.get_payloads("shout", state="start")) == scream_count
    assert len(subscriber.get_payloads("shout", state="end")) == scream_count


def evaluate_on_box(box_root, expression):
    code = f"import ssl, sys, zoneinfo; print({expression})"
    return subprocess.check_output([box_root / CURRENT_RELEASE / "bin/python", "-c", code], env={}, text=True).strip()


def test_release_runs_on_bundled_interpreter(box_root):
    assert Path(evaluate_on_box(box_root, "sys.base_prefix")) == (box_root / CURRENT_RELEASE / "python").resolve()


def test_bundled_interpreter_trusts_system_authorities(box_root):
    assert evaluate_on_box(box_root, "ssl.get_default_verify_paths().capath") == "/etc/ssl/certs"


def test_bundled_interpreter_finds_time_zones(box_root):
    assert evaluate_on_box(box_root, "zoneinfo.ZoneInfo('Europe/Paris')") == "Europe/Paris"


def test_bundle_holds_locked_versions(bundle_directory):
    lock = (PROJECT_ROOT / "scripts/locks/box.txt").read_text()
    pins = [wheel.name.split("-")[:2] for wheel in (bundle_directory / "wheels").iterdir()]
    unlocked = [name for name, version in pins if f"{name.lower().replace('_', '-')}=={version} " not in lock]
    assert unlocked == ["shout_detector"]


def test_installer_rejects_corrupted_bundle(bundle_directory, tmp_path):
    shutil.copytree(bundle_directory, tmp_path / "bundle")
    os.truncate(tmp_path / "bundle/python.tar.gz", 1_000_000)
    result = run_script(tmp_path / "bundle/install.sh", check=False, ROOT=tmp_path / "root")
    assert result.returncode == 2
    assert "corrupted; copy it again" in result.stderr
    assert not (tmp_path / "root").exists()


@pytest.fixture(scope="module")
def previous_release(box_root, bundle_directory):
    """The box's release before an upgrade, which this fixture runs with a configuration of the user's own."""
    (box_root / BOX_CONFIG).write_text("train: mine\n")
    release = (box_root / CURRENT_RELEASE).resolve()
    run_script(bundle_directory / "install.sh", ROOT=box_root)
    return release


@pytest.mark.usefixtures("previous_release")
def test_upgrade_keeps_settings(box_root):
    assert (box_root / BOX_CONFIG).read_text() == "train: mine\n"


def test_upgrade_keeps_previous_release_runnable(box_root, previous_release):
    previous_link = box_root / "opt/shout-detector/previous"
    assert (box_root / CURRENT_RELEASE).resolve() != previous_release
    assert previous_link.resolve() == previous_release
    run_command(previous_link, "--version", check=True)


def test_upgrade_with_invalid_settings_changes_nothing(box_root, bundle_directory, request):
    config_path, releases = box_root / BOX_CONFIG, list_releases(box_root)
    original_config = config_path.read_text()
    request.addfinalizer(lambda: config_path.write_text(original_config))
    config_path.write_text("input: rtps://127.0.0.1/camera\n")
    result = run_script(bundle_directory / "install.sh", check=False, ROOT=box_root)
    assert result.returncode == 2
    assert "write rtsp://" in result.stderr
    assert list_releases(box_root) == releases


def test_installer_explains_migration_from_shared_password(dashboard_host, tmp_path):
    assert f"accounts add NAME --config {dashboard_host.config_path}" in dashboard_host.installer_output
    arguments = ("accounts", "add", "A", "--config", dashboard_host.config_path, "--state-dir", tmp_path)
    run_command(dashboard_host.prefix, *arguments, input="a long password", check=True)


def test_installer_check_rejects_missing_secret_of_dashboard(dashboard_host, tmp_path):
    (tmp_path / "dashboard.yaml").write_text("dashboard: {notifications: [{name: guards, apprise_file: absent}]}\n")
    result = run_script(dashboard_host.prefix / "install.sh", "check", tmp_path, check=False, ROOT=tmp_path)
    assert result.returncode != 0
    assert result.stderr.endswith("absent: No such file or directory; give a readable file\n")
