"""The files in deploy/prometheus, deploy/alertmanager and deploy/grafana, against the real programs."""

import json
import re
import shutil
import subprocess
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

from tests.support import audio
from tests.support.browser import DashboardProcess, FakeBox, add_account, open_publisher
from tests.support.daemon import Scenario
from tests.support.machine import PROJECT_ROOT, allocate_port, http_get, require_program, wait_until
from tests.support.notifications import Receiver, write_config

PROMETHEUS_DIRECTORY = PROJECT_ROOT / "deploy" / "prometheus"
ALERTMANAGER_CONFIG_PATH = PROJECT_ROOT / "deploy" / "alertmanager" / "alertmanager.yml"
TRAIN = 'T9 "{{ $value }}" <b>\\n é'  # must stay text in a label and in a template


@pytest.mark.parametrize("arguments", ["check config prometheus.yml", "test rules rules.test.yml"])
def test_prometheus_files_pass_promtool(arguments):
    subprocess.run([require_program("promtool"), *arguments.split()], cwd=PROMETHEUS_DIRECTORY, check=True)


def start_server(scenario, program, config, *flags):
    """Start Prometheus or Alertmanager on loopback with the text `config`, and return its port."""
    port = allocate_port()
    (scenario.directory / f"{program}.yml").write_text(config)
    command = [require_program(program), f"--config.file={program}.yml", f"--web.listen-address=127.0.0.1:{port}"]
    process = subprocess.Popen([*command, *flags], cwd=scenario.directory, stderr=subprocess.DEVNULL)
    scenario.enter_context(process)
    scenario.callback(process.kill)
    return port


@pytest.fixture(scope="module")
def monitoring(tmp_path_factory):
    """A box and a dashboard behind the shipped files. One carriage has two incidents that nobody takes."""
    with Scenario(directory := tmp_path_factory.mktemp("monitoring")) as scenario:
        receiver = scenario.enter_context(Receiver())
        config = ALERTMANAGER_CONFIG_PATH.read_text().replace(":5001", f":{receiver.port}")
        flags = ("--cluster.listen-address=", "--storage.path=alerts")
        alertmanager_port = start_server(scenario, "prometheus-alertmanager", config, *flags)
        config_path = write_config(directory, {"recorder": receiver.url}, escalate_after_s=1)
        dashboard = scenario.enter_context(DashboardProcess(directory, scenario.broker.url, "--config", config_path))
        daemon = scenario.start_daemon("--input", scenario.write_wav(audio.make_ride(60)))
        send, box = scenario.enter_context(open_publisher(scenario.broker.port)), FakeBox(TRAIN)
        send(box.create_status("lost"), box.create_shout(1, "end", ago_s=100))

        shutil.copy(PROMETHEUS_DIRECTORY / "rules.yml", directory)
        (directory / "shout-token").write_text(add_account(directory, "prometheus", "metrics"))
        config = (PROMETHEUS_DIRECTORY / "prometheus.yml").read_text().replace("15s", "1s")
        config = config.replace("# authorization", "authorization").replace("/etc/prometheus/", "")
        for old, new in ((8080, dashboard.port), (9464, daemon.port), (9093, alertmanager_port)):
            config = config.replace(f":{old}", f":{new}")
        flags = ("--storage.tsdb.path=data", "--rules.alert.resend-delay=1s")
        prometheus_port = start_server(scenario, "prometheus", config, *flags)

        def list_pages():
            return [json.loads(request.body) for request in receiver.requests if request.path == "/guards"]

        wait_until(list_pages, timeout_s=60)
        send(box.create_shout(2, "end"))
        wait_until(lambda: len(list_pages()) > 1, timeout_s=60)
        yield SimpleNamespace(dashboard=dashboard, prometheus_port=prometheus_port, pages=list_pages())


def test_dashboard_metrics_pass_promtool(monitoring):
    metrics = monitoring.dashboard.get_text("/metrics")
    assert "shout_fleet_carriage_health{" in metrics
    subprocess.run([require_program("promtool"), "check", "metrics"], input=metrics, text=True, check=True)


def test_every_shipped_query_returns_data(monitoring):
    panels = json.loads((PROJECT_ROOT / "deploy" / "grafana" / "fleet.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries += re.findall(r"shout_\w+", (PROMETHEUS_DIRECTORY / "rules.yml").read_text())

    def has_data(query):
        status, body = http_get(monitoring.prometheus_port, f"/api/v1/query?{urlencode({'query': query})}")
        return status == 200 and json.loads(body)["data"]["result"]

    wait_until(lambda: all(map(has_data, queries)), timeout_s=60)


def test_each_unattended_incident_gets_its_own_page(monitoring):
    labels = [[alert["labels"] for alert in page["alerts"]] for page in monitoring.pages]
    assert [(item["train"], item["carriage"], item["incident"]) for (item,) in labels] == [
        (TRAIN, "2", "1"),
        (TRAIN, "2", "2"),
    ]


def test_page_quotes_train_name_as_text(monitoring):
    summary = monitoring.pages[0]["commonAnnotations"]["summary"]
    assert summary == f"Train {TRAIN}, carriage 2: nobody has taken incident 1 in time"
