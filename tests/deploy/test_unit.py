import subprocess

import pytest

from tests.support.machine import CLI_PATH, PROJECT_ROOT, require_program

pytestmark = pytest.mark.parametrize("unit", sorted((PROJECT_ROOT / "systemd").iterdir()), ids=lambda unit: unit.stem)


def run_systemd_analyze(*arguments):
    return subprocess.run([require_program("systemd-analyze"), *arguments], capture_output=True, text=True)


def test_unit_passes_systemd_verify(tmp_path, unit):
    unit_copy = tmp_path / unit.name
    unit_copy.write_text(unit.read_text().replace("/opt/shout-detector/current/bin/shout-detector", CLI_PATH))
    result = run_systemd_analyze("verify", "--recursive-errors=no", unit_copy)
    assert result.stdout + result.stderr == ""
    assert result.returncode == 0


def test_unit_exposure_is_within_limit(unit):
    result = run_systemd_analyze("security", "--offline=true", "--threshold=25", unit)
    assert result.returncode == 0, result.stdout


def test_unit_waits_for_readiness(unit):
    assert "Type=notify" in unit.read_text().splitlines()
