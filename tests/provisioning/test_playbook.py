"""The playbook that `provision` writes, run by Ansible over local connections."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml

from detector.provisioning.ansible.rollout_host.steps import DONE
from tests.support.rollout import BOX_TIMEOUT_S, BROKER_TIMEOUT_S, STABLE_DURATION_S, Fleet, create_bundle

pytestmark = pytest.mark.slow


def run_playbook(fleet, bundle, *arguments, offline_hosts=()):
    """Return the exit status, the output, and the hosts that the final report lists."""
    variables = {
        "all": {"vars": {"ansible_connection": "local", "health_timeout_s": BROKER_TIMEOUT_S}},
        "boxes": {"vars": {"health_timeout_s": BOX_TIMEOUT_S}},
        "offline": {
            "hosts": dict.fromkeys(offline_hosts),
            "vars": {"ansible_connection": "ssh", "ansible_ssh_executable": "/bin/false"},
        },
    }
    (fleet.directory / "local.yaml").write_text(yaml.safe_dump(variables))
    command = [sys.executable, "-m", "ansible", "playbook", "-i", "output/inventory.yaml", "-i", "local.yaml"]
    command += ["output/rollout.yaml", "-e", f"bundle={bundle} test_root=machines trains_per_batch=1"]
    command += ["-e", f"stable_duration_s={STABLE_DURATION_S} ansible_python_interpreter={sys.executable}"]
    home = str(fleet.directory / "ansible")
    environment = os.environ | {"ANSIBLE_HOME": home, "ANSIBLE_REMOTE_TMP": home, "LC_ALL": "C.UTF-8"}
    environment |= {"ANSIBLE_NO_TARGET_SYSLOG": "true", "PYTHONDONTWRITEBYTECODE": ""}  # each task imports plugins
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run([*command, *arguments], cwd=fleet.directory, env=environment, **options)
    print(result.stdout)
    counts = re.findall(r"(?m)^(\S+) +: ok=\d+ +changed=(\d+) +unreachable=\d+ +failed=(\d+)", result.stdout)
    return SimpleNamespace(
        exit_status=result.returncode,
        output=result.stdout,
        changed_hosts={host for host, changed_count, _ in counts if changed_count != "0"},
        done_hosts={host for host, _, failed_count in counts if failed_count == "0"},
    )


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    """An upgrade that T1 misses because it is off, that fails on T3 and never reaches T4, and then a rerun."""
    with Fleet(tmp_path_factory.mktemp("fleet"), ["T1", "T2", "T3", "T4"]) as fleet:
        names = ("shore", "dashboard", "T1/broker", "T1/1", "T2/broker", "T2/1", "T3/broker", "T3/1")
        machines = {name: fleet.create_machine(name) for name in names}
        old_bundle, new_bundle = (create_bundle(fleet.directory / f"bundle-{version}", version) for version in (1, 2))
        for machine in machines.values():
            assert machine.update(old_bundle)[0] == DONE
        installations = {name: machine.read_installation() for name, machine in machines.items()}
        restart_counts = {name: machine.restart_count for name, machine in machines.items()}
        fleet.document["trains"][2]["clients"] = ["recorder"]
        fleet.run_provision(renew=["T2/1"])
        machines["T3/1"].set_faults("2 microphone_stalled")
        for name in machines.keys() - {"T2/1"}:  # Ansible takes about a second to copy a file
            machines[name].start_run(new_bundle)

        limit = "--limit=dashboard,boxes,T3/*"
        upgrade = run_playbook(fleet, new_bundle.name, limit, "-vvv", "--diff", offline_hosts=["T1/1"])
        upgrade.modified_hosts = {name for name in names if machines[name].read_installation() != installations[name]}
        rerun = run_playbook(fleet, new_bundle.name, "--limit=T1/1,T2/1")
        restart_counts = {name: machines[name].restart_count - restart_counts[name] for name in names}
        yield SimpleNamespace(
            fleet=fleet, machines=machines, upgrade=upgrade, rerun=rerun, restart_counts=restart_counts
        )


def test_report_lists_only_healthy_updated_hosts_as_done(scenario):
    assert scenario.upgrade.done_hosts == {"dashboard", "T2/1"}
    assert scenario.upgrade.exit_status != 0


def test_upgrade_installs_release_with_key(scenario):
    box, source = scenario.machines["T2/1"], scenario.fleet.output_directory / "trains/T2/1"
    assert box.version == scenario.machines["dashboard"].version == 2
    assert (box.root / "etc/shout-detector/client.key").read_text() == (source / "client.key").read_text()


def test_failure_rolls_back_whole_train(scenario):
    assert scenario.upgrade.modified_hosts == {"dashboard", "T2/1"}
    assert scenario.restart_counts["T3/broker"] == scenario.restart_counts["T3/1"] == 2


def test_failed_box_rolls_back_once(scenario):
    assert '`journalctl -u shout-detector`. Rolled back; now healthy. "' in scenario.upgrade.output


def test_failure_leaves_later_train_untouched(scenario):
    assert "T4/1" not in scenario.upgrade.changed_hosts
    assert not [path for path in (scenario.fleet.directory / "machines/T4").rglob("*") if path.is_file()]


def test_rerun_catches_up_only_missed_train(scenario):
    assert scenario.rerun.exit_status == 0
    assert scenario.rerun.changed_hosts == {"T1/1"}
    assert scenario.machines["T1/1"].version == 2
    assert scenario.restart_counts["T2/1"] == 1


def test_missing_bundle_stops_before_any_step(scenario):
    result = run_playbook(scenario.fleet, "missing", "--limit=T4/*")
    assert result.exit_status != 0
    assert "missing/SHA256SUMS" in result.output
    assert not (scenario.fleet.directory / "machines/T4/broker").exists()


def test_verbose_diff_shows_no_key(scenario):
    key_text = (scenario.fleet.output_directory / "trains/T2/1/client.key").read_text()
    assert "client.key" in scenario.upgrade.output
    assert key_text.splitlines()[2] not in scenario.upgrade.output


def test_box_receives_only_files_of_its_own(scenario):
    def read_keys(directory):
        contents = (path.read_bytes() for path in directory.rglob("*") if path.is_file())
        return {content for content in contents if b"PRIVATE KEY" in content}

    source = scenario.fleet.output_directory
    assert read_keys(scenario.machines["T2/1"].root) & read_keys(source) == read_keys(source / "trains/T2/1")
