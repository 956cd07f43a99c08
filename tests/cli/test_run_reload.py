"""`run --check` and a reload reject a file that would stop the next start."""

import shlex
import signal

import pytest

from tests.support import audio
from tests.support.daemon import Daemon
from tests.support.machine import PROJECT_ROOT

UNSTARTABLE_CONFIGS = [
    "detection: {treshold: 0.5}",
    "model: absent.onnx",
    "broker: mqtts://127.0.0.1\nmqtt: {ca_file: absent.pem}",
    "broker: mqtt://127.0.0.1\nmqtt: {username: box, password_file: absent}",
    "input: rtps://127.0.0.1/audio",
]


@pytest.mark.parametrize("config", UNSTARTABLE_CONFIGS)
def test_last_reload_command_of_unit_rejects_unstartable_file(run_cli, tmp_path, config):
    (tmp_path / "config.yaml").write_text(config)
    lines = (PROJECT_ROOT / "systemd" / "shout-detector.service").read_text().splitlines()
    _, *arguments, _ = shlex.split([line for line in lines if line.startswith("ExecReload=")][-1])
    result = run_cli(*arguments, tmp_path / "config.yaml")
    assert result.status == 2
    assert len(result.log.splitlines()) == 1


def test_reload_refuses_restart_only_key_that_cannot_start(enter_context, tmp_path, broker, subscriber, write_wav):
    config_path = tmp_path / "config.yaml"
    config_path.write_text("{}")
    arguments = ("--config", config_path, "--broker", broker.url, "--input", write_wav(audio.make_ride(60)))
    daemon = enter_context(Daemon(tmp_path, *arguments))
    subscriber.wait_for_message("status")
    config_path.write_text("mqtt: {username: box, password_file: absent}")
    daemon.process.send_signal(signal.SIGHUP)
    assert "password_file" in subscriber.wait_for_problem("reload_refused")
