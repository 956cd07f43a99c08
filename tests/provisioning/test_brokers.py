"""Whom Mosquitto accepts with the generated files."""

import getpass
import shutil
import subprocess
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import soundfile

from detector.errors import InputError
from detector.protocol.codec import Message
from detector.provisioning.issuer import DAY_S
from tests.support import audio
from tests.support.daemon import Daemon
from tests.support.fleet_files import MINIMAL_FLEET, create_legacy_authority, create_legacy_client
from tests.support.machine import allocate_port, is_listening, require_program, wait_until
from tests.support.network import LOOPBACK, BrokerNetwork, is_client_accepted


@pytest.fixture
def network(tmp_path):
    return BrokerNetwork(tmp_path)


def copy_tls_files(network, identity, name):
    """Return the TLS settings of a copy of the current files of `identity`."""
    (directory := network.directory / name).mkdir()
    return {key: shutil.copy(path, directory) for key, path in network.get_tls_files(identity).items()}


def test_renewed_box_connects_with_either_certificate(enter_context, network):
    earlier_files = copy_tls_files(network, "T1/2", "earlier")
    network.provision_files(renewed=["T1"])
    broker = enter_context(network.create_train_broker())
    assert is_client_accepted(broker, earlier_files)
    assert is_client_accepted(broker, network.get_tls_files("T1/2"))


def test_revocation_covers_superseded_certificates(enter_context, network):
    superseded_files = copy_tls_files(network, "T1/2", "superseded")
    network.provision_files(renewed=["T1/2"])
    network.provision_files(revoked=["T1/2"])
    assert not is_client_accepted(enter_context(network.create_train_broker()), superseded_files)


def test_removed_carriage_stays_revoked_when_added_again(enter_context, network):
    removed_files = copy_tls_files(network, "T1/3", "removed")
    for carriages, requests in (([2], {"revoked": ["T1/3"]}), ([2, 3], {"renewed": ["T1/3"]})):
        network.fleet["trains"][0]["carriages"] = carriages
        network.provision_files(**requests)
        assert not is_client_accepted(enter_context(network.create_train_broker()), removed_files)


def test_shore_refuses_removed_train(enter_context, network):
    removed_files = copy_tls_files(network, "T2", "removed")
    network.fleet["trains"].pop()
    network.provision_files(revoked=["T2"])
    broker = enter_context(network.create_shore_broker())
    assert not is_client_accepted(broker, removed_files)
    assert is_client_accepted(broker, network.get_tls_files("T1"))


def test_broker_starts_in_its_generated_directory(enter_context, tmp_path):
    port, options = allocate_port(), {"config_dir": ".", "data_dir": ".", "user": getpass.getuser()}
    network = BrokerNetwork(tmp_path, mosquitto=options, shore={"host": LOOPBACK, "listen": LOOPBACK, "port": port})
    command = [require_program("mosquitto"), "-c", "mosquitto.conf"]
    process = enter_context(subprocess.Popen(command, cwd=network.output_directory / "shore"))
    try:
        wait_until(lambda: is_listening(port) or process.poll() is not None)
        assert is_client_accepted(SimpleNamespace(port=port, process=process), network.get_tls_files("control-room"))
    finally:
        process.kill()


def test_box_reports_expiring_broker_credentials(enter_context, tmp_path):
    network = BrokerNetwork(tmp_path, lifetimes={"revocation_list_days": 20})
    broker = enter_context(network.create_train_broker())
    security = enter_context(network.create_subscriber(broker, "T1/security"))
    soundfile.write(tmp_path / "ride.wav", audio.make_ride(60), 16_000)
    with Daemon(
        tmp_path, "--input", "ride.wav", "--broker", broker.url, environment=network.get_tls_environment("T1/2")
    ):
        assert "train's broker is valid only until" in security.wait_for_problem("certificate_expiring")


@pytest.mark.parametrize(
    ("identity", "topic", "is_allowed"),
    [
        ("T1/2", "city/line-1/T1/2/shout", True),
        ("T1/2", "metro/T1/2/shout", False),
        ("T1/vehicle", "tcms/speed", True),
        ("T1/recorder", "city/line-1/T1/2/acknowledgement", False),
    ],
)
def test_acl_follows_configured_topics(enter_context, tmp_path, identity, topic, is_allowed):
    defaults = {"mqtt": {"prefix": "city/line-1/{train}/{carriage}"}, "vehicle": {"speed_topic": "tcms/speed"}}
    network = BrokerNetwork(tmp_path, defaults=defaults)
    network.fleet["trains"][0]["clients"] = ["recorder"]
    network.provision_files()
    with closing(network.connect(enter_context(network.create_train_broker()), identity)) as connection:
        connection.publish(Message(topic, {}))
        assert wait_until(lambda: connection.poll(0.1))[0][1].is_failure != is_allowed


@pytest.fixture(scope="module")
def takeover(tmp_path_factory):
    """Brokers on the script's authorities. T1/3 and T2 are replaced, T3 is withdrawn, and T1/9 is unknown."""
    directory = tmp_path_factory.mktemp("takeover")
    output_directory = directory / "provisioned"
    for name in ("shore", "T1", "T3"):
        create_legacy_authority(output_directory, name)
    clients = {
        f"{authority}/{name}": create_legacy_client(output_directory, authority, name, directory / authority / name)
        for authority, names in (("shore", ("control-room", "T1", "T2", "T3")), ("T1", ("2", "3", "9", "security")))
        for name in names
    }
    network = BrokerNetwork(directory, revoked=["T3"])
    network.provision_files(revoked=["T1/3", "T2"])
    network.provision_files(renewed=["T1/3", "T2"])
    clients |= {"T1/new 3": network.get_tls_files("T1/3"), "shore/new T2": network.get_tls_files("T2")}
    with network.create_shore_broker() as shore, network.create_train_broker() as train:
        yield SimpleNamespace(network=network, clients=clients, brokers={"shore": shore, "T1": train})


@pytest.mark.parametrize(
    "client", ["shore/control-room", "shore/T1", "shore/new T2", "T1/2", "T1/security", "T1/new 3"]
)
def test_imported_authority_accepts_listed_client(takeover, client):
    assert is_client_accepted(takeover.brokers[client.partition("/")[0]], takeover.clients[client])


@pytest.mark.parametrize("client", ["shore/T2", "shore/T3", "T1/3", "T1/9"])
def test_imported_authority_refuses_unrecorded_certificate(takeover, client):
    assert not is_client_accepted(takeover.brokers[client.partition("/")[0]], takeover.clients[client])


def test_imported_authority_is_stable_across_runs(takeover):
    assert takeover.network.provision_files() == []


@pytest.mark.parametrize(
    ("client_directory", "expected_names"),
    [("T01/3", "T02"), ("T01/9", "T01/9, T02"), ("control-room.recorder", "T02, shore/recorder")],
)
def test_takeover_rejects_omitted_name(provision, output_directory, client_directory, expected_names):
    for name in ("shore", "T01", "T02"):
        create_legacy_authority(output_directory, name)
    create_legacy_client(output_directory, "T01", "client", output_directory / client_directory)
    with pytest.raises(InputError, match=f"exist for {expected_names}, which"):
        provision(MINIMAL_FLEET)


def test_extended_authority_is_not_imported_again(provision, output_directory):
    create_legacy_authority(output_directory, "shore")
    now_s = time.time() + 7250 * DAY_S
    assert "shore: extended its authority" in provision(now_s=now_s)
    assert provision(now_s=now_s) == []


def test_authority_with_wrong_key_is_rejected(provision, output_directory):
    for name in ("shore", "T01"):
        create_legacy_authority(output_directory, name)
    shutil.copy(output_directory / "authorities/shore.key", output_directory / "authorities/T01.key")
    with pytest.raises(InputError, match=r"T01\.key"):
        provision(MINIMAL_FLEET)


def test_authority_copied_after_first_run_is_rejected(provision, output_directory):
    provision()
    create_legacy_authority(output_directory, "T01")
    with pytest.raises(InputError, match="another authority already"):
        provision()
