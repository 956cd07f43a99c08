"""The fleet file's validation, and the settings that result from it."""

import shutil

import pytest
import yaml

from detector.cli import main
from detector.errors import InputError
from detector.model import get_shipped_path
from detector.settings.loader import load_settings
from tests.support.fleet_files import MINIMAL_FLEET


def add_train(fields):
    """Return the minimal fleet, with `fields` in line 8 for a second train."""
    keys = {"name": "T02", "broker_host": "10.0.0.1", "carriages": "[1]"}
    keys.pop(fields.partition(":")[0], None)
    first, second, *others = (f"{key}: {value}" for key, value in keys.items())
    return f"{MINIMAL_FLEET}  - {first}\n    {second}\n" + "".join(f"    {line}\n" for line in (fields, *others))


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ("name: T01", "duplicates 'T01' in line 5"),
        ("name: t01", "duplicates 'T01' in line 5"),
        ("carriages: [1, 01]", "duplicates '1'"),
        ("clients: [1]", "duplicates '1'"),
        *((f"name: {name}", "reserved") for name in ("shore", "Control-Room", "control-room.standby", "total")),
        *((f"carriages: [{name}]", "reserved") for name in ("broker", "security", "local.T02")),
        *(
            (f"carriages: [{name}]", "not a valid name")
            for name in (
                "..",
                "a/b",
                "+",
                "'#'",
                "a b",
                r'"a\nuser b"',
                r'"a\n"',
                "''",
                "~",
                "1.0",
                "1..3",
                "é",
                "'%u'",
            )
        ),
        (f"name: {'T' * 40}", "not a valid name"),
        ("carriages: 3", "list their names"),
        ("carriages: [1-3]", "list their names"),
        ("settings: {dashboard: {retention_days: 7}}", "top level"),
        ("carriages: []", "empty"),
        ("carriages: [[1]]", "single value"),
        *((f"broker_host: {host}", "not a host name") for host in ("h:8883", "10.0.0.256", "a,b", r'"a\nb"')),
        ("broker_port: 0", "out of range"),
        ("broker_hots: a", "nearest valid one is 'trains.broker_host'"),
        ("broker_ssh: -oProxyCommand=x", "not an SSH address"),
        ("carriages: [{name: 1, ssh: a}, {name: 2, ssh: pi@A}]", "SSH address of T02/1"),
        ("broker_ssh: root@Shore.example.org.:22", "SSH address of shore in line 2.*only one broker"),
        ("broker_ssh: t01-broker", "SSH address of T01/broker in line 5"),
        ("broker_host: shore.example.org", "address of shore.*only one broker"),
        ("carriages: [{name: 1, ssh: shore.example.org}]", "SSH address of dashboard in line 2.*own machine"),
        ("carriages: [{name: 1, ssh: T01-2}]", "SSH address of T01/2 in line 5"),
        ("carriages: [{name: 1, ssh: localhost}, {name: 2, ssh: '[0::1]'}]", "SSH address of T02/1"),
        ("settings: {detection: {threshold: 7}}", "detection.threshold: 7.0 is out of range"),
        ("settings: {treshold: 0.5}", "unknown key"),
        ("settings: {mqtt: 5}", "this is a section"),
        ("settings: {metrics: nowhere}", "not an address"),
        ("settings: {input: 'rtp://0.0.0.0'}", "not a stream"),
        ("settings: {microphones: [{name: a}, {name: a}]}", "same name"),
        ("settings: {carriage: 9}", "provision sets this key"),
        ("settings: {mqtt: {key_file: /a}}", "provision sets this key"),
        ("settings: {broker: 'mqtts://10.0.0.2'}", "only for 10.0.0.1"),
        ("settings: {broker: 'mqtt://10.0.0.1'}", "not encrypted"),
        ("settings: {mqtt: {prefix: 'a/{train}/{carriage}'}}", "one prefix"),
        ("settings: {vehicle: {speed_topic: '%u/speed'}}", "cannot express"),
        ("settings: {model: absent.onnx}", "is not a file"),
        ("settings: {model: fleet.yaml}", "model"),
        ("carriages: [{name: 1, settings: {microphones: [{name: a, channel: 0}]}}]", "out of range"),
    ],
)
def test_invalid_train_is_rejected_with_its_line(provision, output_directory, fields, expected_message):
    with pytest.raises(InputError, match=f"fleet.yaml: line 8: .*{expected_message}"):
        provision(add_train(fields))
    assert not output_directory.exists()


@pytest.mark.parametrize(
    ("old", "new", "expected_line"),
    [
        ("format: 1", "format: 2", 1),
        ("{host: shore.example.org}", "{}", 2),
        ("true}", "maybe}", 3),
        ("{remote_control: true}", "{mqtt: {prefix: 'a/{carriage}'}}", 3),
        ("{remote_control: true}", "\n  microphones:\n  - name: a\n  - name: b\n    channel: x", 7),
        ("trains:", "dashboard:\n  listen: 8081\n  retention_days: 0\ntrains:", 6),
        ("trains:", "dashboard:\n  listen: 8081\n  mqtt: {protocol: 4}\ntrains:", 6),
        ("trains:", "dashboard:\n  listen: 0.0.0.0:8081\ntrains:", 5),
        ("trains:", "ssh: {box: '{train}'}\ntrains:", 4),
        ("trains:", "dashboard: {ssh: T01-1}\ntrains:", 6),
        ("shore.example.org}", "[shore.example.org, 10.1.0.1]}\nssh: {broker: 10.1.0.1}", 3),
        ("shore.example.org}", "10.0.0.1, port: 8883}\nmosquitto: {config_dir: .}", 6),
        ("[1, 2, 3]}", "[1-2, 3]}\n  - {name: T01-1, broker_host: 10.0.0.1, carriages: [2]}", 6),
        ("trains:", 'mosquitto: {user: "a\\nallow_anonymous true"}\ntrains:', 4),
        ("trains:", "models: [absent.onnx]\ntrains:", 4),
    ],
)
def test_invalid_section_is_rejected_with_its_line(provision, old, new, expected_line):
    with pytest.raises(InputError, match=f"line {expected_line}: "):
        provision(MINIMAL_FLEET.replace(old, new))


@pytest.mark.parametrize("name", ["01", "1.10", "no", "1e3", "null", "0x1F", "1_000", "2027-01-08"])
def test_name_keeps_its_text(provision, output_directory, name):
    provision(MINIMAL_FLEET.replace("T01", name).replace("1, 2, 3", name))
    path = output_directory / "trains" / name / name / "config.yaml"
    assert load_settings(path, {}, {}).topic_prefix == f"metro/{name}/{name}"
    assert yaml.safe_load(path.read_text())["carriage"] == name


def test_specific_settings_override_defaults_by_key(provision, output_directory):
    settings = "settings: {detection: {hold_s: 3, vote_s: 0.2}, mqtt: {onvif: yes}}"
    text = add_train(settings).replace("[1]", "[{name: 1, settings: {detection: {vote_s: 0.3}, mqtt: }}]")
    provision(text.replace("remote_control: true", "detection: {threshold: 0.8, hold_s: 2}"))
    settings = load_settings(output_directory / "trains/T02/1/config.yaml", {}, {})
    detection = settings.detection
    assert (detection.threshold, detection.hold_s, detection.vote_s, settings.mqtt.onvif) == (0.8, 3, 0.3, True)


def test_box_settings_pass_check_after_copy(provision, output_directory, tmp_path, monkeypatch):
    (tmp_path / "files").mkdir()
    shutil.copy(get_shipped_path("shout-detector.onnx"), tmp_path / "files/line.onnx")
    provision(MINIMAL_FLEET.replace("remote_control: true", "model: files/line.onnx") + "models: [files/line.onnx]")
    shutil.rmtree(tmp_path / "files")
    monkeypatch.chdir("/")
    assert main(["run", "--check", "--config", str(output_directory / "trains/T01/2/config.yaml")]) == 0
    shutil.copytree(output_directory / "trains/T01/2", tmp_path / "box")
    shutil.rmtree(output_directory)
    assert main(["run", "--check", "--config", str(tmp_path / "box/config.yaml")]) == 0
    assert (tmp_path / "box/models/line.onnx").read_bytes() == (tmp_path / "box/line.onnx").read_bytes()


def test_dashboard_gets_its_settings_with_their_files(provision, output_directory, tmp_path):
    (tmp_path / "web.pem").write_text("certificate")
    provision(MINIMAL_FLEET + "dashboard: {retention_days: 7, cert_file: web.pem, key_file: /etc/web.key, ssh: room}")
    options = load_settings(output_directory / "dashboard/dashboard.yaml", {}, {}).dashboard
    assert (options.retention_days, str(options.key_file)) == (7, "/etc/web.key")
    assert options.cert_file == output_directory / "dashboard/web.pem"
    assert options.cert_file.read_text() == "certificate"
    assert options.roster_file.read_text() == "train,carriage\nT01,1\nT01,2\nT01,3\n"


NOTIFICATIONS = """\
dashboard:
  notifications:
    - {name: recorder, webhook: "https://video.example/hooks/shout", secret_file: secrets/recorder.secret}
    - {name: remote, webhook: "https://video.example/hooks/other", secret_file: /etc/only-on-dashboard}
"""


@pytest.fixture
def secret_path(tmp_path):
    (path := tmp_path / "secrets/recorder.secret").parent.mkdir()
    path.write_text(f"whsec_{'A' * 32}")
    return path


def test_notification_secret_reaches_only_dashboard(provision, output_directory, secret_path):
    provision(MINIMAL_FLEET + NOTIFICATIONS)
    target = load_settings(output_directory / "dashboard/dashboard.yaml", {}, {}).dashboard.notifications[0]
    assert list(output_directory.rglob("*.secret")) == [target.secret_file]
    assert target.secret_file.read_text() == secret_path.read_text()


@pytest.mark.parametrize(("old", "new"), [("https", "http"), ("secrets/recorder.secret", "whsec_pasted")])
def test_invalid_notification_is_rejected_with_its_line(provision, secret_path, old, new):
    with pytest.raises(InputError, match=r"line 8: (?!.*whsec_pasted)"):
        provision(MINIMAL_FLEET + NOTIFICATIONS.replace(old, new))


def test_attachment_cannot_replace_generated_file(provision, tmp_path):
    (tmp_path / "ca.pem").write_text("the cameras' authority")
    with pytest.raises(InputError, match=r"line 8: .*another file named 'ca\.pem'"):
        provision(add_train("settings: {microphone: {ca_file: ca.pem}}"))
