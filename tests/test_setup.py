"""The lock files, and the set-up that scripts/demo and scripts/test share."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.machine import PROJECT_ROOT, require_program, wait_until

LOCK_PATHS = sorted((PROJECT_ROOT / "scripts/locks").iterdir())
SHELL_SCRIPTS = [".ci/run", "scripts/demo", "scripts/environment.sh", "scripts/lock", "scripts/test"]
SHELL_SCRIPTS += [f"deploy/{path.name}" for path in (PROJECT_ROOT / "deploy").glob("*.sh")]
CHECK_DIRECTORIES = dict.fromkeys(("ruff", "mypy", "lint-imports", "pytest"), ".venv/bin")
CHECK_DIRECTORIES["eslint"] = "scripts/node_modules/.bin"
STUB_PYPROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "stub"
version = "1"
optional-dependencies = { demo = ["packaging"] }
scripts = { shout-detector = "stub:main" }
[tool.setuptools]
py-modules = ["stub"]
"""


def read_pins(lock_name):
    return dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", (PROJECT_ROOT / f"scripts/locks/{lock_name}.txt").read_text()))


@pytest.mark.parametrize(("lock_name", "extra"), [("box", "demo"), ("development", "test")])
def test_lock_satisfies_pyproject(lock_name, extra):
    project, pins = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"], read_pins(lock_name)
    extras = project["optional-dependencies"]
    requirements = list(map(Requirement, project["dependencies"] + extras[extra]))
    for requirement in requirements:
        if requirement.name == project["name"]:
            requirements += [Requirement(line) for name in requirement.extras for line in extras[name]]
        else:
            version = pins.get(canonicalize_name(requirement.name))
            assert version, f"{requirement} is not locked; run scripts/lock --keep"
            assert version in requirement.specifier


def test_box_lock_pins_tested_versions():
    assert read_pins("box").items() <= read_pins("development").items()


@pytest.mark.parametrize("path", LOCK_PATHS, ids=lambda path: path.name)
def test_every_pin_has_hash(path):
    pins = re.findall(r"(?m)^\w.*\n.*", path.read_text())
    assert pins
    assert [pin for pin in pins if "--hash=sha256:" not in pin] == []


@pytest.mark.parametrize("path", [*LOCK_PATHS, PROJECT_ROOT / "scripts/package-lock.json"], ids=lambda path: path.name)
def test_lock_has_no_download_address(path):
    assert not re.search(r'"resolved"|--(extra-)?index|--find-links| @ ', path.read_text())


def test_shell_scripts_pass_shellcheck():
    subprocess.run([require_program("shellcheck"), "--external-sources", *SHELL_SCRIPTS], cwd=PROJECT_ROOT, check=True)


@pytest.fixture
def stub_project(tmp_path):
    """The real scripts and locks around a package whose command prints its Python version."""
    shutil.copytree(PROJECT_ROOT / "scripts", tmp_path / "scripts", ignore=shutil.ignore_patterns("node_modules"))
    shutil.copy(PROJECT_ROOT / ".python-version", tmp_path)
    (tmp_path / "pyproject.toml").write_text(STUB_PYPROJECT)
    (tmp_path / "stub.py").write_text("import sys\ndef main(): print(*sys.version_info[:2], sep='.')\n")
    return tmp_path


def run_demo(project_directory, **environment):
    environment = os.environ | {"TOOLS_DIRECTORY": str(project_directory.parent / "tools")} | environment
    return subprocess.run([project_directory / "scripts/demo"], env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_demo_rebuilds_venv_of_another_python(stub_project):
    stale_packages = stub_project / ".venv/lib/python3.11/site-packages"
    stale_packages.mkdir(parents=True)
    (stub_project / ".venv/bin").mkdir()
    (stub_project / ".venv/bin/python").symlink_to(sys.executable)  # as after an upgrade of the system's python3
    result = run_demo(stub_project)
    assert result.stdout == (PROJECT_ROOT / ".python-version").read_text(), result.stderr
    assert not stale_packages.exists()


@pytest.mark.slow
def test_demo_names_unavailable_python_in_one_line(stub_project):
    run_demo(stub_project).check_returncode()  # installs the build tools, whose output is not under test
    (stub_project / ".python-version").write_text("3.99\n")
    result = run_demo(stub_project, PATH=os.defpath, UV_PYTHON_DOWNLOADS="never")
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].endswith("install python3.99 or micromamba")


def write_shell_script(path, commands):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{commands}\n")
    path.chmod(0o755)


def test_only_newly_installed_servers_are_disabled(tmp_path):
    stubs = {
        "dpkg-query": '[ "$4" != nginx ] || echo install ok installed',
        "apt-get": "",
        "sudo": 'exec "$@"',
        "systemctl": 'echo "$@"',
    }
    for name, command in stubs.items():
        write_shell_script(tmp_path / name, command)
    command = ["sh", "-c", ". scripts/environment.sh; install_debian_packages ffmpeg nginx prometheus"]
    output = subprocess.check_output(command, cwd=PROJECT_ROOT, env={"PATH": f"{tmp_path}:{os.defpath}"}, text=True)
    assert output == "disable --now --quiet prometheus\n"


def write_check_stubs(project_directory, commands_by_check):
    """Make scripts/test install nothing, and replace each check with a stub that runs its `commands_by_check`."""
    set_up_steps = ("venv_module", "debian_packages", "mediamtx", "project", "eslint")
    stub_functions = "".join(f"install_{step}() {{ :; }}\n" for step in set_up_steps)
    (project_directory / "scripts/environment.sh").write_text(stub_functions)
    (project_directory / "tests/__pycache__").mkdir(parents=True)
    for name, directory in CHECK_DIRECTORIES.items():
        commands = f"echo {name} output\n{commands_by_check.get(name, '')}"
        write_shell_script(project_directory / directory / name, commands)


def run_stubbed_checks(project_directory, failing_check):
    write_check_stubs(project_directory, {failing_check: "exit 1"})
    return subprocess.run([project_directory / "scripts/test"], capture_output=True, text=True)


def test_script_succeeds_when_every_check_passes(stub_project):
    assert run_stubbed_checks(stub_project, None).returncode == 0


@pytest.mark.parametrize("check", CHECK_DIRECTORIES)
def test_script_fails_with_output_of_failed_check(stub_project, check):
    result = run_stubbed_checks(stub_project, check)
    assert result.returncode == 1
    assert f"{check} output" in result.stdout


@pytest.mark.parametrize(
    ("send_signal", "signal_number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)], ids=["kill", "Ctrl-C"]
)
def test_signal_to_script_ends_running_checks(stub_project, send_signal, signal_number):
    pid_paths = {name: stub_project / f"{name}.pid" for name in ("mypy", "pytest")}
    write_check_stubs(stub_project, {name: f"echo $$ >{name}.pid; exec sleep 60" for name in pid_paths})
    command = ["env", "--default-signal", stub_project / "scripts/test"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        wait_until(lambda: all(path.exists() and path.read_text() for path in pid_paths.values()))
        send_signal(process.pid, signal_number)
        assert process.wait(30) == 128 + signal_number
    assert not any(os.path.exists(f"/proc/{int(path.read_text())}") for path in pid_paths.values())
