import subprocess
import sys

import pytest

from detector.offline.labels import load_labelled_recordings
from tests.support.machine import CLI_PATH


def run_process(arguments, **options):
    return subprocess.run([CLI_PATH, *arguments.split()], capture_output=True, text=True, timeout=120, **options)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "COMMAND"),
        ("scan", "FILE"),
        ("scan a.wav --model missing.onnx", "missing.onnx: No such file"),
        ("run --input missing.wav", "missing.wav: No such file"),
        ("run --input http://127.0.0.1/a", "write rtsp://"),
        ("run --input rtp://127.0.0.1:5004", "encoding is missing"),
        ("run --input a --input a", "two have the same name or source"),
        ("run --check --input rtp://127.0.0.1:5004", "encoding is missing"),
        ("run --check --model missing.onnx", "missing.onnx: No such file"),
        ("bench --input USB", "--play"),
        ("bench --dashboard 127.0.0.1:1", "needs a broker"),
        ("dashboard --listen 0.0.0.0:8080", "needs authentication"),
        ("run --config missing.yaml", "missing.yaml: No such file"),
        ("run --carriage a+b", "cannot be part of a topic"),
        ("demo --duration nan", "out of range"),
        ("simulate a.mp4", ".wav or .flac"),
        ("train --output a.onnx", "--corpus"),
        ("train --output a.onnx --corpus nowhere", "clips.csv: No such file"),
    ],
)
def test_bad_usage_exits_with_one_line_error(arguments, cause, tmp_path):
    result = run_process(arguments, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert result.stdout == ""
    assert cause in line
    assert "; " in line


@pytest.mark.parametrize("arguments", ["{}", "run {}", "run --inptu={}", "scan {}", "bench --count {}"])
def test_usage_error_redacts_misplaced_url(run_cli, arguments):
    result = run_cli(*(word.format("rtsp://admin:top s3cret\\@127.0.0.1/a") for word in arguments.split()))
    assert result.status == 2
    assert "s3cret" not in result.log


def test_run_check_has_no_side_effects(run_cli, tmp_path):
    result = run_cli("run", "--check", "--input", "absent", "--state-dir", tmp_path / "state")
    assert result.status == 0
    assert result.out == ""
    assert not (tmp_path / "state").exists()


def test_help_does_not_import_numpy():
    command = [sys.executable, "-X", "importtime", CLI_PATH, "--help"]
    import_log = subprocess.run(command, capture_output=True, text=True).stderr
    assert "detector.cli.train" in import_log
    assert "numpy" not in import_log


@pytest.fixture
def environment_without_portaudio(tmp_path):
    (tmp_path / "sounddevice.py").write_text("raise OSError('PortAudio library not found')")
    return {"PYTHONPATH": str(tmp_path), "PATH": ""}


@pytest.mark.slow
def test_demo_shows_simulated_alarm_without_portaudio(environment_without_portaudio):
    result = run_process("demo --duration 9", env=environment_without_portaudio)
    assert result.stderr == ""
    assert result.returncode == 0
    assert "simulated" in result.stdout
    assert [line.split('"')[3] for line in result.stdout.splitlines() if "/shout " in line][:1] == ["start"]
    assert '"alarm"' in result.stdout
    assert "Page to the guards: Alarm: train T0" in result.stdout
    assert '"stopped"' in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["devices", "run --metrics off"])
def test_missing_portaudio_error_names_package(environment_without_portaudio, arguments):
    result = run_process(arguments, env=environment_without_portaudio)
    assert result.returncode == 2
    assert "libportaudio2" in result.stderr


def simulate_ride(run_cli, path, seed=1):
    assert run_cli("simulate", path, "--duration", 30, "--seed", seed).status == 0
    return path.read_bytes()


def test_simulate_output_depends_only_on_seed(run_cli, tmp_path):
    audio_bytes = simulate_ride(run_cli, tmp_path / "a.flac")
    assert simulate_ride(run_cli, tmp_path / "b.flac") == audio_bytes
    assert simulate_ride(run_cli, tmp_path / "c.flac", seed=2) != audio_bytes


def test_simulate_writes_label_track(run_cli, tmp_path):
    simulate_ride(run_cli, tmp_path / "a.flac")
    (recording,) = load_labelled_recordings([tmp_path / "a.flac"])
    assert {label.name for label in recording.labels} >= {"standby", "speech", "scream"}


def test_simulate_does_not_overwrite_file(run_cli, tmp_path):
    (tmp_path / "a.flac").write_bytes(b"existing")
    assert run_cli("simulate", tmp_path / "a.flac").status == 2
    assert (tmp_path / "a.flac").read_bytes() == b"existing"
