"""What repeated runs of `provision` write, and what they leave alone."""

import itertools
import os
import random
import shutil
import time
from datetime import UTC, datetime

import pytest
import yaml
from cryptography import x509

from detector.cli import main
from detector.daemon.monitoring.certificate_expiry import CertificateExpiryMonitor
from detector.dashboard.fleet.credential_expiry import CredentialExpiryMonitor
from detector.errors import InputError
from detector.provisioning import output_directory as output_module
from detector.provisioning.issuer import DAY_S
from detector.provisioning.pki import read_expiry_s
from detector.settings.loader import load_settings
from tests.support.dashboard import FakeClock
from tests.support.fleet_files import MINIMAL_FLEET, SECOND_TRAIN, read_files

TWO_TRAINS = MINIMAL_FLEET + SECOND_TRAIN


@pytest.fixture
def find_changed_files(provision, output_directory):
    """Provision once. The returned function does so again, and returns the machines' files that were touched."""
    provision()
    original_files = read_files(output_directory)

    def provision_again(*arguments, **options):
        provision(*arguments, **options)
        files = read_files(output_directory)
        paths = {path for path in files | original_files if files.get(path) != original_files.get(path)}
        return {path for path in paths if "/" in path and not path.startswith("authorities/")}

    return provision_again


def test_command_reports_each_change(tmp_path, output_directory, capsys):
    arguments = ["provision", str(tmp_path / "fleet.yaml"), "--output", str(output_directory)]
    for carriage, flags in ((3, []), (3, []), (4, ["--revoke", "T01/3"])):
        (tmp_path / "fleet.yaml").write_text(MINIMAL_FLEET.replace("2, 3", f"2, {carriage}"))
        assert main([*arguments, *flags]) == 0
    assert {
        "created the directories of 6 machines",
        "nothing changed",
        "removed trains/T01/3",
        "created trains/T01/4",
        "updated trains/T01/broker: certs/revoked.crl",
    } <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    "options", [{}, {"now_s": time.time() + 700 * DAY_S}, {"revoked": ["T01"], "is_dry_run": True}]
)
def test_second_run_touches_no_file(provision, output_directory, options):
    provision()
    files = read_files(output_directory)
    provision(**options)
    assert read_files(output_directory) == files


def test_changed_host_reissues_only_its_certificate(find_changed_files):
    text = TWO_TRAINS.replace("10.0.0.1, carriages: [1]", "broker.t02, carriages: [1]")
    assert find_changed_files(text) == {"trains/T02/broker/certs/broker.pem", "trains/T02/1/config.yaml"}


def test_changed_setting_rewrites_only_its_train(find_changed_files):
    assert find_changed_files(TWO_TRAINS.replace("[1]", "[1], settings: {input: USB}")) == {"trains/T02/1/config.yaml"}


def test_renewal_replaces_only_that_key(find_changed_files):
    assert find_changed_files(renewed=["T01/2"]) == {"trains/T01/2/client.pem", "trains/T01/2/client.key"}


def test_carriage_rotation_leaves_other_machines_alone(find_changed_files):
    expected_paths = {"trains/T01/2/client.pem", "trains/T01/2/client.key", "trains/T01/broker/certs/revoked.crl"}
    assert find_changed_files(revoked=["T01/2"], renewed=["T01/2"]) == expected_paths


def test_train_revocation_leaves_other_trains_alone(find_changed_files):
    paths = find_changed_files(revoked=["T01"]) - {"dashboard/expiries.csv"}  # its dates change at midnight
    assert {path for path in paths if "/T01/" not in path} == {"shore/certs/revoked.crl"}


def list_rollout_directories(output_directory):
    hosts = yaml.safe_load((output_directory / "inventory.yaml").read_text())["all"]["hosts"]
    return {variables["source_directory"] for variables in hosts.values()}


@pytest.mark.parametrize(
    ("target", "directory"), [("T01/2", "trains/T01/2"), ("T01", "trains/T01"), ("dashboard", "dashboard")]
)
def test_revoked_machine_gets_nothing_until_renewed(provision, output_directory, target, directory):
    provision()
    paths, directories = set(read_files(output_directory)), list_rollout_directories(output_directory)
    provision(revoked=[target])
    provision(now_s=time.time() + 800 * DAY_S)
    assert not (output_directory / directory).exists()
    assert list_rollout_directories(output_directory) == {name for name in directories if directory not in name}
    provision(renewed=[target])
    assert (set(read_files(output_directory)), list_rollout_directories(output_directory)) == (paths, directories)


def test_revoked_carriage_stays_on_roster(provision, output_directory):
    provision(revoked=["T01/2"])
    assert "T01,2" in (output_directory / "dashboard/roster.csv").read_text().splitlines()


def test_train_renewal_skips_its_revoked_carriage(provision, output_directory):
    provision(revoked=["T01/2"])
    provision(renewed=["T01"])
    assert sorted(path.name for path in (output_directory / "trains/T01").iterdir()) == ["1", "3", "broker"]


def test_carriage_of_revoked_train_cannot_be_renewed(provision):
    provision(revoked=["T01"])
    with pytest.raises(InputError, match=r"add --renew T01$"):
        provision(renewed=["T01/2"])


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        (MINIMAL_FLEET, "T02"),
        (TWO_TRAINS.replace("T01", "TO1"), "T01"),
        (TWO_TRAINS.replace("1, 2, 3", "01, 2"), "T01/1, T01/3"),
    ],
)
def test_unconfirmed_removal_changes_nothing(provision, output_directory, text, expected_names):
    provision()
    files = read_files(output_directory)
    with pytest.raises(InputError, match=f"exist for {expected_names}, which .*--revoke"):
        provision(text)
    assert read_files(output_directory) == files


def test_removed_train_leaves_only_foreign_files(provision, output_directory):
    provision()
    (output_directory / "trains/T02/1/notes.txt").touch()
    provision(MINIMAL_FLEET, revoked=["T02"])
    assert [path for path in read_files(output_directory) if "T02" in path] == ["trains/T02/1/notes.txt"]


@pytest.mark.parametrize("target", ["T03", "T01/4", "t01", "T01/broker", "shore"])
def test_invalid_revocation_target_is_rejected(provision, output_directory, target):
    with pytest.raises(InputError, match=target):
        provision(revoked=[target])
    assert not output_directory.exists()


def test_output_is_private_under_any_umask(provision, output_directory):
    previous_umask = os.umask(0)
    try:
        provision()
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o077 for path in (output_directory, *output_directory.rglob("*"))} == {0}


def test_run_restores_private_permissions(provision, output_directory):
    provision()
    paths = [path for path in output_directory.rglob("*") if path.is_file()]
    for path in paths:
        path.chmod(0o644)
    provision()
    assert {path.stat().st_mode & 0o077 for path in paths} == {0}


def test_each_key_reaches_one_directory(provision, output_directory):
    provision()
    files = {path: content for path, (content, _) in read_files(output_directory).items()}
    for key_path in (path for path in files if path.endswith(".key")):
        key_line = files[key_path].splitlines()[2]
        assert [path for path, content in files.items() if key_line in content] == [key_path]
    assert [path for path in files if path.endswith(".json")] == ["authorities/ledger.json"]


@pytest.mark.parametrize("write_count", [0, 3, 20])
def test_next_run_completes_interrupted_revocation(provision, output_directory, monkeypatch, write_count):
    provision()
    stolen_key = (output_directory / "trains/T01/2/client.key").read_bytes()
    counter, write_atomically = itertools.count(), output_module.write_atomically

    def write_until_interrupted(*arguments, **options):
        if next(counter) == write_count:
            raise KeyboardInterrupt
        write_atomically(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(output_module, "write_atomically", write_until_interrupted)
        provision(MINIMAL_FLEET, revoked=["T01", "T02"], renewed=["T01"])
    provision(MINIMAL_FLEET)
    assert provision(MINIMAL_FLEET) == []
    assert (output_directory / "trains/T01/2/client.key").read_bytes() != stolen_key
    assert len(x509.load_pem_x509_crl((output_directory / "shore/certs/revoked.crl").read_bytes())) == 2


def test_lost_files_are_restored_with_same_keys(provision, output_directory):
    provision()
    contents = {path: content for path, (content, _) in read_files(output_directory).items()}
    shutil.rmtree(output_directory / "trains")
    (output_directory / "authorities/T01.pem").write_bytes(b"")
    provision()
    assert {path: content for path, (content, _) in read_files(output_directory).items()} == contents


@pytest.mark.parametrize("damage", ["truncated", "newer format", "deleted", "directory deleted"])
def test_damaged_ledger_stops_run(provision, output_directory, damage):
    provision()
    path = output_directory / "authorities/ledger.json"
    content = path.read_bytes()
    damaged_contents = {"truncated": content[:100], "newer format": content.replace(b'"format": 1', b'"format": 2')}
    path.write_bytes(damaged_contents[damage]) if damage in damaged_contents else path.unlink()
    if damage == "directory deleted":
        shutil.rmtree(path.parent)
    files = read_files(output_directory)
    with pytest.raises(InputError, match=r"ledger\.json.*backup"):
        provision()
    assert read_files(output_directory) == files


def test_concurrent_run_is_rejected(provision, output_directory):
    with output_module.lock_directory(output_directory), pytest.raises(InputError, match="another run"):
        provision()


def test_box_reads_train_from_its_certificate(provision, output_directory):
    provision()
    assert (
        CertificateExpiryMonitor(load_settings(output_directory / "trains/T02/1/config.yaml", {}).mqtt).train == "T02"
    )


def test_everything_is_valid_on_unset_clock(provision, output_directory):
    provision()
    start_times = [
        x509.load_pem_x509_crl(path.read_bytes()).last_update_utc for path in output_directory.rglob("*.crl")
    ]
    certificates = (x509.load_pem_x509_certificate(path.read_bytes()) for path in output_directory.rglob("*.pem"))
    start_times += [certificate.not_valid_before_utc for certificate in certificates]
    assert max(start_times) < datetime(1970, 1, 1, 0, 0, 10, tzinfo=UTC)


def test_revocation_list_lasts_as_long_as_authority(provision, output_directory):
    provision()
    directory = output_directory / "trains/T01/broker/certs"
    authority = x509.load_pem_x509_certificate((directory / "ca.pem").read_bytes())
    revocation_list = x509.load_pem_x509_crl((directory / "revoked.crl").read_bytes())
    assert revocation_list.next_update_utc == authority.not_valid_after_utc


def test_broker_certificate_expires_before_hidden_credentials(provision, output_directory):
    directory, rng = output_directory / "trains/T01/broker/certs", random.Random(1)
    for elapsed_days in range(0, 1200, 60):
        text = MINIMAL_FLEET.replace("10.0.0.1", rng.choice(["a", "b"]))
        text += f"lifetimes: {{revocation_list_days: {rng.choice([200, 2000, 2000, 2000])}}}"
        provision(text, renewed=rng.choice([[], [], ["T01/broker"]]), now_s=time.time() + elapsed_days * DAY_S)
        broker_expiry_s, bridge_expiry_s = (
            read_expiry_s((directory / name).read_bytes()) for name in ("broker.pem", "train.pem")
        )
        revocation_list = x509.load_pem_x509_crl((directory / "revoked.crl").read_bytes())
        assert broker_expiry_s <= min(bridge_expiry_s, revocation_list.next_update_utc.timestamp())


@pytest.mark.parametrize(
    ("lifetimes", "elapsed_days", "expected_kind"),
    [("{revocation_list_days: 365}", 280, "revocation list"), ("{}", 740, "certificate"), ("{}", 7250, "certificate")],
)
def test_run_clears_dashboard_expiry_warning(provision, output_directory, lifetimes, elapsed_days, expected_kind):
    text, clock = f"{MINIMAL_FLEET}lifetimes: {lifetimes}", FakeClock(time.time() + elapsed_days * DAY_S)
    provision(text)
    assert (
        f"the {expected_kind} of" in CredentialExpiryMonitor(output_directory / "dashboard/expiries.csv", clock).problem
    )
    provision(text, now_s=clock.get_unix_s())
    assert CredentialExpiryMonitor(output_directory / "dashboard/expiries.csv", clock).problem is None
