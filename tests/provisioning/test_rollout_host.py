"""The steps that the playbook runs on one machine."""

import configparser
import shutil
import subprocess
from contextlib import closing

import pytest

from detector.protocol.codec import Message
from detector.protocol.mqtt.connection import ConnectionFactory
from detector.provisioning.ansible.rollout_host import rename_sessions
from detector.provisioning.ansible.rollout_host.service import Service
from detector.provisioning.ansible.rollout_host.steps import DONE, FAILED, FAILED_WITHOUT_BACKUP, NOT_DONE
from detector.settings.broker import BrokerAddress, MqttSettings
from tests.support.machine import PROJECT_ROOT, wait_until
from tests.support.network import list_tls_files
from tests.support.rollout import Fleet, create_bundle

pytestmark = pytest.mark.slow
MODEL_PATH = min((PROJECT_ROOT / "models").glob("*.onnx"))
NEW_DEFAULTS = {"detection": {"hold_s": 3}}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    return {version: create_bundle(tmp_path_factory.mktemp("bundle"), version) for version in (1, 2, 3)}


@pytest.fixture(scope="module")
def running_fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), ["T1"]) as fleet:
        fleet.shore, fleet.broker = map(fleet.create_machine, ("shore", "T1/broker"))
        assert fleet.shore.update()[0] == fleet.broker.update()[0] == DONE
        yield fleet


@pytest.fixture
def fleet(running_fleet):
    running_fleet.run_provision()
    return running_fleet


@pytest.fixture
def new_box(fleet, tmp_path):
    box = fleet.create_machine("T1/1", tmp_path / "root")
    yield box
    box.stop()


@pytest.fixture
def box(new_box, bundles):
    assert new_box.update(bundles[1]) == (DONE, "Updated, and healthy.")
    return new_box


def test_repeated_update_writes_no_file(box, bundles):
    def list_change_times():
        return {path: path.lstat().st_ctime_ns for path in box.root.rglob("*")}

    change_times = list_change_times()
    assert box.update(bundles[1]) == (DONE, "Files unchanged, and healthy.")
    assert list_change_times() == change_times


def test_models_go_to_models_directory(fleet, new_box, bundles):
    fleet.run_provision(models=[str(MODEL_PATH)])
    new_box.update(bundles[1])
    assert (new_box.root / "var/lib/shout-detector/models" / MODEL_PATH.name).read_bytes() == MODEL_PATH.read_bytes()


def test_update_restores_permissions_of_key(box):
    key_path = box.root / "etc/shout-detector/client.key"
    key_path.chmod(0o644)
    assert box.update()[0] == DONE
    assert key_path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("fault", ["crash", "microphone_stalled"])
def test_regression_restores_release_settings_models(fleet, box, bundles, fault):
    installation = box.read_installation()
    fleet.run_provision(defaults=NEW_DEFAULTS, models=[str(MODEL_PATH)])
    box.set_faults(f"2 {fault}")
    exit_status, message = box.update(bundles[2])
    assert exit_status == FAILED
    assert message.endswith("Rolled back; now healthy.")
    assert box.read_installation() == installation
    assert not (box.root / "opt/shout-detector/previous").is_symlink()


def test_rejected_settings_change_nothing(fleet, box, bundles):
    installation = box.read_installation()
    fleet.run_provision(defaults={"input": "rejected"})
    assert box.update(bundles[2]) == (FAILED, "The step prepare failed: input is rejected.")
    assert box.read_installation() == installation
    assert box.restart_count == 1


def test_already_unhealthy_box_is_done_only_after_repair(box, bundles):
    box.set_faults("* microphone_stalled")
    assert box.update(bundles[2])[0] == NOT_DONE
    assert box.update(bundles[2])[0] == NOT_DONE
    box.set_faults()
    assert box.update(bundles[2])[0] == DONE
    assert (box.version, box.restart_count) == (2, 2)


def test_second_dead_microphone_is_regression(box, bundles):
    box.set_faults("* microphone_stalled", "* down:front", "2 down:rear")
    assert box.update(bundles[2])[0] == FAILED
    assert box.version == 1


def test_problem_hidden_by_restart_is_not_done(box, bundles):
    box.set_faults("1 microphone_muffled")
    assert box.update(bundles[2])[0] == NOT_DONE
    assert box.update(bundles[2])[0] == NOT_DONE


def test_stopped_service_does_not_hide_regression(box, bundles):
    box.stop()
    box.set_faults("2 microphone_stalled")
    assert box.update(bundles[2])[0] == FAILED
    assert box.version == 1


def test_unhealthy_first_installation_is_retained(new_box, bundles):
    new_box.set_faults("* microphone_stalled")
    assert new_box.update(bundles[1])[0] == FAILED_WITHOUT_BACKUP
    assert new_box.version == 1


def test_health_check_without_metrics_uses_unit_status(fleet, box, bundles):
    fleet.run_provision(trains=[fleet.document["trains"][0] | {"settings": {"metrics": "off"}}])
    assert box.update()[0] == DONE
    box.set_faults("2 microphone_stalled")
    assert box.update(bundles[2])[0] == FAILED


def test_interrupted_update_keeps_verified_backup(fleet, box, bundles, monkeypatch):
    def cut_power(_):
        raise KeyboardInterrupt

    installation = box.read_installation()
    fleet.run_provision(defaults=NEW_DEFAULTS)
    box.set_faults("2 microphone_stalled", "3 microphone_stalled")
    with monkeypatch.context() as patch:
        patch.setattr(Service, "restart_unit", cut_power)
        with pytest.raises(KeyboardInterrupt):
            box.update(bundles[2])
    subprocess.run([box.root / "bin/systemctl", "restart", "shout-detector"], check=True)
    assert box.update(bundles[3])[1].endswith("Rolled back; now healthy.")
    assert box.read_installation() == installation


def test_incomplete_transfer_is_not_done(box, bundles):
    box.start_run(bundles[2])
    for path in (box.root / "var/lib/shout-rollout/box/cache").iterdir():
        path.write_text("truncated")
    assert box.run_step("prepare")[0] == NOT_DONE


def test_rollback_spares_activation_of_earlier_run(box, bundles):
    box.update(bundles[2])
    box.start_run(bundles[2])
    box.run_step("roll_back")
    assert box.version == 2


def test_rollback_keeps_release_that_converted_data(box, bundles):
    box.update(bundles[2])
    installation = box.read_installation()
    box.set_faults("1 crash")
    assert box.run_step("roll_back")[1].endswith("the old one no longer starts; now healthy.")
    assert box.version == 2
    assert box.read_installation() == installation
    assert 'VERSION = "1"' in (box.root / "opt/shout-detector/previous/bin/shout-detector").read_text()


def test_box_rejects_bundle_of_dashboard(box, bundles):
    assert "the bundle is not for a box" in box.update(bundles[2] / "dashboard")[1]


def test_box_rejects_machine_of_dashboard(new_box, bundles):
    (record_path := new_box.root / "var/lib/shout-rollout/dashboard/activation.json").parent.mkdir(parents=True)
    record_path.write_text("{}")
    assert "this machine has the role dashboard" in new_box.update(bundles[1])[1]
    assert not (new_box.root / "etc").exists()


def test_old_release_needs_bundle(fleet, box):
    (box.root / "opt/shout-detector/current/install.sh").unlink()
    fleet.run_provision(defaults=NEW_DEFAULTS)
    assert "add -e bundle=DIRECTORY" in box.update()[1]


@pytest.mark.parametrize("target", ["T1/1", "T1"])
def test_rollback_keeps_revocation_in_force(fleet, box, target):
    fleet.run_provision(revoke=[target], renew=[target])
    box.start_run()
    plan = box.run_step("prepare")[1]
    assert fleet.shore.update()[0] == fleet.broker.update()[0] == box.run_step("activate", plan)[0] == DONE
    assert fleet.broker.run_step("roll_back")[1] == "Rolled back with the other machines; now healthy."
    assert box.run_step("roll_back")[1].endswith("the old one no longer connects; now healthy.")


def test_broker_update_disconnects_revoked_box(fleet, box, request):
    box.start_run()
    plan = box.run_step("prepare")[1]
    request.addfinalizer(lambda: fleet.run_provision(renew=["T1/1"]))
    fleet.run_provision(revoke=["T1/1"])
    assert "T1/1" not in fleet.inventory["all"]["hosts"]
    assert fleet.broker.update()[0] == DONE
    assert "unhealthy: broker_unreachable" in box.run_step("activate", plan)[1]


def test_broker_unit_restarts_without_start_limit(fleet):
    for machine in (fleet.shore, fleet.broker):
        drop_in = configparser.ConfigParser()
        drop_in.read((machine.root / "etc/systemd/system/mosquitto.service.d").glob("*.conf"))
        assert (drop_in["Unit"]["StartLimitIntervalSec"], drop_in["Service"]["Restart"]) == ("0", "always")


def test_broker_with_invalid_configuration_rolls_back(fleet):
    installation = fleet.broker.read_installation()
    config_path = fleet.output_directory / "trains/T1/broker/mosquitto.conf"
    shutil.copy(__file__, config_path)
    assert fleet.broker.update()[1].endswith("Rolled back; now healthy.")
    assert fleet.broker.read_installation() == installation


@pytest.mark.parametrize(
    ("options", "expected_cause"),
    [({"user": "no-such-user"}, "the user no-such-user does not exist"), ({"config_dir": "."}, "is relative")],
)
def test_unusable_mosquitto_options_change_nothing(fleet, options, expected_cause):
    installation = fleet.broker.read_installation()
    fleet.run_provision(mosquitto=options)
    exit_status, message = fleet.broker.update()
    assert exit_status == FAILED
    assert expected_cause in message
    assert fleet.broker.read_installation() == installation


def open_connection(fleet, directory, client_id, on_message=None):
    """Connect to the train's broker with the certificate in `directory`. With `on_message`, the session persists."""
    address = BrokerAddress(f"mqtts://127.0.0.1:{fleet.document['trains'][0]['broker_port']}")
    settings = MqttSettings(**list_tls_files(fleet.output_directory / directory))
    factory = ConnectionFactory(address, settings, client_id, is_persistent=bool(on_message))
    return closing(factory.connect(on_message=on_message) if on_message else factory.connect())


def queue_alert(fleet):
    with open_connection(fleet, "trains/T1/1", "box") as connection:
        connection.publish(Message("metro/T1/1/shout", {}))
        wait_until(lambda: connection.poll(0.1))


def count_queued_alerts(fleet):
    received = []
    with open_connection(fleet, "clients/T1/security", "reader", received.append) as connection:
        connection.subscribe({"metro/+/+/shout": 1})  # the SUBACK follows the queued messages
    return len(received)


@pytest.fixture
def legacy_broker(fleet):
    """The train's broker without `use_username_as_clientid`, as in release 0.2.0, and without sessions."""
    broker = fleet.broker
    assert broker.update()[0] == DONE
    broker.stop()
    (broker.root / "var/lib/mosquitto/mosquitto.db").unlink()
    config_path = broker.root / "etc/mosquitto/mosquitto.conf"
    config_path.write_text(config_path.read_text().replace("use_username_as_clientid true\n", ""))
    subprocess.run([broker.root / "bin/systemctl", "restart", "mosquitto"], check=True)
    yield broker
    assert broker.update()[0] == DONE


@pytest.mark.parametrize("is_rolled_back", [False, True])
def test_legacy_broker_keeps_queued_alerts(fleet, legacy_broker, is_rolled_back):
    count_queued_alerts(fleet)
    queue_alert(fleet)
    assert legacy_broker.update()[0] == DONE
    queue_alert(fleet)
    if is_rolled_back:
        assert legacy_broker.run_step("roll_back")[1].endswith("now healthy.")
    assert count_queued_alerts(fleet) == 2


def test_unreadable_sessions_roll_broker_back(legacy_broker, monkeypatch):
    installation = legacy_broker.read_installation()
    with monkeypatch.context() as patch:
        patch.setattr(rename_sessions, "FILE_HEADER", b"another format")
        exit_status, message = legacy_broker.update()
    assert exit_status == FAILED
    assert message.endswith("Rolled back; now healthy.")
    assert legacy_broker.read_installation() == installation
