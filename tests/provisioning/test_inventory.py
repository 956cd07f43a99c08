from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from detector.provisioning.addresses import SshAddress
from detector.provisioning.inventory import create_rollout_files
from detector.provisioning.machines import Machine
from detector.settings.loader import Settings
from tests.support.fleet_files import MINIMAL_FLEET

SHORE = Machine("shore", "shore", "/etc/mosquitto", SshAddress("shore.example.org", "admin", 2222), broker_port=8884)
BOX = Machine(
    "box", "trains/T1/1", "/etc/shout-detector", SshAddress("box"), "T1", "1", Settings(state_dir=Path("/state"))
)


def load_hosts(*machines):
    return yaml.safe_load(create_rollout_files([SHORE, *machines])["inventory.yaml"])["all"]["hosts"]


@pytest.fixture
def provision_hosts(provision, output_directory):
    def load_provisioned_hosts(text):
        provision(text)
        return yaml.safe_load((output_directory / "inventory.yaml").read_text())["all"]["hosts"]

    return load_provisioned_hosts


def test_dashboard_defaults_to_address_of_shore(provision_hosts):
    host = provision_hosts(MINIMAL_FLEET.replace(".org}", ".org, ssh: 'admin@room:2222'}"))["dashboard"]
    assert (host["ansible_user"], host["ansible_host"], host["ansible_port"]) == ("admin", "room", 2222)


def test_numeric_names_stay_text(provision_hosts):
    hosts = provision_hosts(MINIMAL_FLEET.replace("T01", "1e3").replace("1, 2, 3", "01"))
    assert hosts["1e3/01"]["ansible_host"] == "1e3-01"


@pytest.mark.parametrize(
    ("keys", "name", "expected_host"),
    [
        ("ssh: {broker: '{train}-1'}", "T01/broker", "T01-1"),
        ("dashboard: {ssh: T01-broker}", "dashboard", "T01-broker"),
        ("ssh: {broker: 'shore.example.org:2201'}", "T01/broker", "shore.example.org"),
    ],
)
def test_compatible_roles_may_share_host(provision_hosts, keys, name, expected_host):
    assert provision_hosts(MINIMAL_FLEET + keys)[name]["ansible_host"] == expected_host


def test_jinja_expression_is_tagged_unsafe():
    box = replace(BOX, settings=Settings(models_dir=Path("/{{ 6 * 7 }}")))
    assert b'models_directory: !unsafe "/{{ 6 * 7 }}"' in create_rollout_files([SHORE, box])["inventory.yaml"]


@pytest.mark.parametrize(("address", "expected_host"), [("0.0.0.0:9000", "127.0.0.1"), ("[::]:9000", "::1")])
def test_wildcard_metrics_address_becomes_loopback(address, expected_host):
    host = load_hosts(replace(BOX, settings=Settings(metrics=address)))["T1/1"]
    assert host["machine"]["metrics_host"] == expected_host
