"""Runs the commands of docs/new-line.md verbatim."""

import os
import re
import subprocess

import pytest

from detector.model import Model
from detector.settings.loader import load_settings
from tests.support import audio
from tests.support.machine import CLI_PATH, PROJECT_ROOT


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("walk-through")
    script = "".join(re.findall(r"```sh\n(.*?)```", (PROJECT_ROOT / "docs" / "new-line.md").read_text(), re.DOTALL))
    environment = os.environ | {"PATH": f"{os.path.dirname(CLI_PATH)}:{os.environ['PATH']}"}
    result = subprocess.run(["sh", "-ec", script], cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return directory


@pytest.mark.slow
def test_report_is_self_contained(output_directory):
    report = (output_directory / "report.html").read_text()
    assert report.count("data:image/svg") == 3
    assert "false detection" in report
    assert "http" not in report


@pytest.mark.slow
def test_report_recommends_a_threshold(output_directory):
    report = (output_directory / "report.html").read_text()
    assert re.search(r"Choose threshold 0\.\d+\. It finds .* median delay", report)


@pytest.mark.slow
def test_calibrated_settings_load(output_directory):
    assert load_settings(output_directory / "calibrated.yaml", {}, {}).detection.threshold > 0


@pytest.mark.slow
def test_fine_tuned_model_version_names_its_base(output_directory):
    base_version = audio.load_shipped_model().description.version
    assert Model(output_directory / "line.onnx").description.version == f"{base_version}+line"


@pytest.mark.slow
def test_fine_tuned_model_detects_a_scream(output_directory, run_cli, write_wav, one_scream):
    assert len(run_cli("scan", "--json", "--model", output_directory / "line.onnx", write_wav(one_scream)).shouts) == 1


def test_report_escapes_file_names(run_cli, write_wav, one_scream, tmp_path):
    path = write_wav(one_scream, "<img src=x>.wav")
    path.with_suffix(".txt").touch()
    result = run_cli("evaluate", path, "--json", "--html", tmp_path / "report.html")
    assert result.lines[0]["events"]["false_alarms"] == 1
    assert "&lt;img src=x&gt;.wav" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("alarm_evidence_s", "false_alarm_count"), [(10, 0), (0.01, 1)])
def test_false_alarms_exclude_notices(run_cli, write_wav, one_scream, tmp_path, alarm_evidence_s, false_alarm_count):
    path = write_wav(one_scream)
    path.with_suffix(".txt").touch()
    (tmp_path / "box.yaml").write_text(f"detection: {{alarm_evidence_s: {alarm_evidence_s}}}")
    output = run_cli("evaluate", path, "--config", tmp_path / "box.yaml").out
    assert re.search(rf"false alerts +1 in .*\nof these, false alarms +{false_alarm_count}\n", output)
    alert_rate, alarm_rate = map(float, re.findall(r"(?m)^false al\w+ an hour +([\d.]+)", output))
    assert alarm_rate == alert_rate * false_alarm_count
