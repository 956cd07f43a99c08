"""Brokers started from the files that `provision` generates, with only their ports and directories changed."""

import json
import shutil
import ssl

from detector.protocol.mqtt.connection import BrokerError, ConnectionFactory
from detector.provisioning.key_requests import KeyRequests
from detector.provisioning.provisioner import provision_fleet
from detector.settings.broker import BrokerAddress, MqttSettings
from tests.support.broker import Mosquitto, Subscriber
from tests.support.machine import allocate_port

LOOPBACK = "127.0.0.1"
TLS_KEYS = ("ca_file", "cert_file", "key_file")
CLIENT_FILE_NAMES = ("ca.pem", "client.pem", "client.key")
BRIDGE_FILE_NAMES = ("broker/certs/shore-ca.pem", "broker/certs/train.pem", "broker/certs/train.key")


class BrokerNetwork:
    """The shore, and the trains T1 and T2 with carriages 2 and 3. `fleet_keys` are added to the fleet file."""

    def __init__(self, directory, revoked=(), **fleet_keys):
        self.directory = directory
        self.output_directory = directory / "provisioned"
        trains = [
            {"name": name, "broker_host": LOOPBACK, "broker_listen": LOOPBACK, "carriages": [2, 3]}
            for name in ("T1", "T2")
        ]
        self.fleet = {"shore": {"host": LOOPBACK, "listen": LOOPBACK}, "trains": trains} | fleet_keys
        self.provision_files(revoked=revoked)

    def provision_files(self, **requests):
        (path := self.directory / "fleet.yaml").write_text(json.dumps(self.fleet))
        return provision_fleet(path, self.output_directory, KeyRequests(**requests))

    def create_shore_broker(self):
        return self._create_broker("shore", {})

    def create_train_broker(self, name="T1", shore_port=None, bridge_name=None):
        """Start the broker of train `name`, bridged if there is a `shore_port`. `bridge_name` overrides its topics."""
        replacements = {f"{LOOPBACK}:8884": f"{LOOPBACK}:{shore_port}", f"/{name}/": f"/{bridge_name or name}/"}
        return self._create_broker(f"trains/{name}/broker", replacements, is_bridged=bool(shore_port))

    def _create_broker(self, machine_directory, replacements, is_bridged=False):
        port = allocate_port()
        data_directory = self.directory / f"data-{port}"
        data_directory.mkdir()
        config = (self.output_directory / machine_directory / "mosquitto.conf").read_text()
        if not is_bridged:
            config = config.partition("\nconnection ")[0]
        local_replacements = {
            "/etc/mosquitto": self.output_directory / machine_directory,
            "/var/lib/mosquitto": data_directory,
            "listener 8883 ": f"listener {port} ",
            "listener 8884 ": f"listener {port} ",
        }
        for old, new in (replacements | local_replacements).items():
            config = config.replace(old, str(new))
        broker = Mosquitto(self.directory, config, port)
        broker.url = f"mqtts://{LOOPBACK}:{port}"
        return broker

    def delete_broker_data(self, broker):
        data_directory = self.directory / f"data-{broker.port}"
        shutil.rmtree(data_directory)
        data_directory.mkdir()

    def get_tls_files(self, identity):
        """Return the TLS settings of `identity`, such as `control-room` or `T1/2`. `T1` is that train's bridge."""
        if identity.startswith("control-room"):
            client = identity.partition(".")[2]
            directory = self.output_directory / (f"clients/shore/{client}" if client else "dashboard")
        elif not (directory := self.output_directory / "trains" / identity).exists():
            directory = self.output_directory / "clients" / identity
        return list_tls_files(directory, BRIDGE_FILE_NAMES if (directory / "broker").exists() else CLIENT_FILE_NAMES)

    def get_tls_environment(self, identity):
        return {f"SHOUT_DETECTOR_MQTT_{key.upper()}": str(path) for key, path in self.get_tls_files(identity).items()}

    def connect(self, broker, identity, **overrides):
        return connect_client(broker.url, self.get_tls_files(identity) | overrides)

    def create_subscriber(self, broker, identity):
        return create_tls_subscriber(broker.port, self.get_tls_files(identity))


def list_tls_files(directory, names=CLIENT_FILE_NAMES):
    return {key: directory / name for key, name in zip(TLS_KEYS, names, strict=True)}


def connect_client(url, tls_files):
    return ConnectionFactory(BrokerAddress(url), MqttSettings(**tls_files), "").connect()


def is_client_accepted(broker, tls_files):
    """Return whether `broker` accepts the certificate in `tls_files`. The client must trust the broker."""
    try:
        connect_client(f"mqtts://{LOOPBACK}:{broker.port}", tls_files).close()
    except BrokerError as error:
        if "not trusted" in str(error) or broker.process.poll() is not None:
            raise
        return False
    return True


def create_tls_subscriber(port, tls_files):
    context = ssl.create_default_context(cafile=tls_files["ca_file"])
    context.load_cert_chain(tls_files["cert_file"], tls_files["key_file"])
    return Subscriber(port, tls=context, is_bridged=True)
