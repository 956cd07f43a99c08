import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr

import detector
from tests.support import audio
from tests.support.machine import CLI_PATH

# By name: the sample rate, the file name, the libsndfile subtype, and a transform of the samples.
RECORDING_FORMATS = {
    "8 kHz mu-law": (8000, "a.wav", "ULAW", lambda x: x),
    "8 bits": (11_025, "a.wav", "PCM_U8", lambda x: 4 * x),
    "96 kHz, 24 bits": (96_000, "a.wav", "PCM_24", lambda x: x),
    "float at the scale of integers": (48_000, "a.wav", "FLOAT", lambda x: x * 32_768),
    "FLAC": (44_100, "a.flac", None, lambda x: x),
    "Vorbis": (32_000, "a.ogg", None, lambda x: x),
    "Opus": (48_000, "a.ogg", "OPUS", lambda x: x),
    "MP3": (44_100, "A.MP3", None, lambda x: x),
    "a dead channel": (48_000, "a.wav", None, lambda x: np.column_stack([0 * x + 0.01, x])),
    "opposite polarity": (48_000, "a.wav", None, lambda x: np.column_stack([x, -x])),
    "one live channel of eight": (22_050, "a.wav", None, lambda x: np.outer(x, np.eye(8)[5])),
    "DC offset": (44_100, "a.wav", None, lambda x: x / 10 + 0.5),
    "low gain": (16_000, "a.wav", None, lambda x: x / 100),
    "very low gain in 24 bits": (16_000, "a.wav", "PCM_24", lambda x: x / 3000),
}


@pytest.fixture
def scream_path(write_wav, one_scream):
    return write_wav(one_scream)


@pytest.fixture
def truncated_path(write_wav):
    path = write_wav(audio.mix_at_times(audio.make_ride(30), audio.make_scream(), 2), "cut.flac")
    path.write_bytes(path.read_bytes()[:200_000])
    return path


@pytest.fixture
def scan_with_settings(run_cli, scream_path, tmp_path):
    def run_scan(detection_yaml, *flags):
        (tmp_path / "box.yaml").write_text(f"detection: {{{detection_yaml}}}")
        return run_cli("scan", *flags, "--config", tmp_path / "box.yaml", scream_path)

    return run_scan


@pytest.mark.parametrize("format_name", RECORDING_FORMATS)
def test_scream_is_detected_in_recording_format(run_cli, write_wav, one_scream, format_name):
    rate_hz, file_name, subtype, transform = RECORDING_FORMATS[format_name]
    path = write_wav(transform(soxr.resample(one_scream, 16_000, rate_hz)), file_name, rate_hz, subtype=subtype)
    (shout,) = run_cli("scan", "--json", path).shouts
    assert shout["alert_s"] == pytest.approx(audio.detect_alert_times_s(one_scream)[0], abs=0.13)


def test_json_alarm_has_alarm_time(scan_with_settings):
    (shout,) = scan_with_settings("alarm_evidence_s: 0.5", "--json").shouts
    assert shout["severity"] == "alarm"
    assert shout["alert_s"] < shout["alarm_s"] <= shout["end_s"]


def test_table_row_matches_json_alarm(scan_with_settings):
    (shout,) = scan_with_settings("alarm_evidence_s: 0.5", "--json").shouts
    lines = scan_with_settings("alarm_evidence_s: 0.5").out.splitlines()
    (row,) = (line.split() for line in lines if line.startswith("SHOUT"))
    assert row[4] == f"0:00:{shout['alarm_s']:05.2f}"
    assert row[5] == "alarm"
    assert row[7] == shout["sound"]


def test_json_notice_has_documented_fields(scan_with_settings, scream_path):
    result = scan_with_settings("alarm_evidence_s: 10", "--json")
    (shout,) = result.shouts
    assert result.status == 0
    assert shout["file"] == str(scream_path)
    assert shout["severity"] == "notice"
    assert "alarm_s" not in shout
    assert shout["sound"] in ("scream", "shout")
    assert isinstance(shout["amid"], list)
    assert 1.4 <= shout["start_s"] < shout["alert_s"] <= shout["end_s"] < 3
    assert 0 < shout["confidence"] <= 1


def test_json_shout_has_danger_score_of_api_events(run_cli, scream_path):
    (shout,) = run_cli("scan", "--json", scream_path).shouts
    live_detector = detector.Detector(16_000)
    live_events = live_detector.push(soundfile.read(scream_path)[0]) + live_detector.flush()
    assert 0 < shout["danger"] <= 1
    assert [result.danger for result in detector.scan(scream_path) if result.type == "shout"] == [shout["danger"]]
    assert [event.danger for event in live_events if event.type == "shout"][-1] == shout["danger"]


def test_json_shout_omits_danger_under_evidence_rule(scan_with_settings):
    (shout,) = scan_with_settings("alarm_evidence_s: 10", "--json").shouts
    assert "danger" not in shout


def test_phases_cover_entire_recording(run_cli, scream_path):
    phases = [line for line in run_cli("scan", "--json", scream_path).lines if line["type"] == "environment"]
    assert [0, *(phase["end_s"] for phase in phases)] == [*(phase["start_s"] for phase in phases), 4]


def test_scan_applies_detection_settings(scan_with_settings):
    result = scan_with_settings("level_floor_dbfs: -5", "--json")
    assert result.status == 0
    assert result.shouts == []


def test_scan_continues_after_reporting_unreadable_files(run_cli, write_wav, scream_path, tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    (tmp_path / "empty").mkdir()
    causes_by_path = {
        tmp_path / "missing.wav": "No such file",
        tmp_path / "text.wav": "not audio",
        tmp_path / "empty": "no recording",
        write_wav([], "none.wav"): "no audio",
        write_wav([0.0], "slow.wav", 100): "100 Hz",
    }
    result = run_cli("scan", "--json", *causes_by_path, scream_path)
    assert result.status == 2
    assert len(result.shouts) == 1
    for message, (path, cause) in zip(result.errors, causes_by_path.items(), strict=True):
        assert str(path) in message
        assert cause in message
        assert "; " in message


def test_unreadable_file_gets_only_short_error(run_cli, tmp_path):
    result = run_cli("scan", tmp_path / ("x" * 5000))
    assert result.status == 2
    assert result.out == ""
    assert len(result.errors[0]) < 700


@pytest.mark.parametrize("file_name", ["cut.wav", "cut.flac", "cut.ogg", "cut.mp3"])
def test_truncated_recording_is_scanned_up_to_truncation(run_cli, write_wav, file_name):
    path = write_wav(audio.mix_at_times(audio.make_ride(20), audio.make_scream(), 8.5), file_name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    assert len(run_cli("scan", "--json", path).shouts) == 1


def test_wav_with_unfinished_header_is_read_completely(run_cli, scream_path):
    data = scream_path.read_bytes()
    scream_path.write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert len(run_cli("scan", "--json", scream_path).shouts) == 1


def test_every_output_format_keeps_shouts_before_damage(run_cli, truncated_path, tmp_path):
    expected_output_by_flags = {
        (): "1 shout event in the part that could be read",
        ("--json",): '"shout"',
        ("--labels",): "\tshout\n",
        ("--plot", tmp_path / "a.png"): "SHOUT",
        ("--write-labels",): "cut.txt",
    }
    for flags, expected_output in expected_output_by_flags.items():
        result = run_cli("scan", truncated_path, *flags)
        assert result.status == 2, flags
        assert expected_output in result.out
        assert "damaged after" in result.errors[0]
    assert "\tshout\n" in truncated_path.with_suffix(".txt").read_text()


@pytest.mark.slow
def test_memory_does_not_grow_with_duration(run_cli, write_wav):
    peaks_bytes = []
    for duration_minutes in (1, 1, 15):
        path = write_wav(np.tile(audio.make_ride(20), 3 * duration_minutes))
        tracemalloc.start()
        assert run_cli("scan", "--json", path).status == 0
        peaks_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks_bytes[2] < peaks_bytes[1] + 500_000


def test_table_heading_counts_shouts(run_cli, scream_path):
    assert "1 shout event\n" in run_cli("scan", scream_path.parent).out


def test_labels_flag_prints_track_while_plotting(run_cli, write_wav, one_scream, tmp_path):
    path = write_wav(one_scream, "$a_$.wav")  # matplotlib must not parse the name as a formula
    output = run_cli("scan", "--labels", path, "--plot", tmp_path / "a.png").out
    labels = [line.split("\t") for line in output.splitlines()]
    assert [round(float(start_s)) for start_s, _, name in labels if name == "shout"] == [2]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_progress_bar_goes_only_to_terminal(write_wav):
    path = write_wav(np.tile(audio.make_ride(20), 90))
    shell_command = 'stty cols 80 rows 24; "$0" scan --json "$1" >"$1.json"'
    program = f"import pty, sys; pty.spawn(['sh', '-c', {shell_command!r}, *sys.argv[1:]])"
    command = [sys.executable, "-c", program, CLI_PATH, path]
    terminal_output = subprocess.run(command, input=b"", capture_output=True, timeout=120).stdout
    assert b"audio.wav:" in terminal_output
    assert b"%|" in terminal_output
    assert all(line.startswith("{") for line in path.with_suffix(".wav.json").read_text().splitlines())


def test_parallel_scan_matches_sequential_scans(run_cli, write_wav, truncated_path, tmp_path):
    scream = audio.make_scream()
    paths = [
        write_wav(audio.mix_at_times(audio.make_ride(40 - 10 * index, index), scream, 2 + index), f"{index}.wav")
        for index in range(3)
    ]
    paths[1:1] = [truncated_path, tmp_path / "missing.wav"]
    parallel_result = run_cli("scan", "--json", *paths)
    sequential_results = [run_cli("scan", "--json", path) for path in paths]
    assert parallel_result.status == 2
    assert len(parallel_result.shouts) == 4
    assert parallel_result.lines == [line for result in sequential_results for line in result.lines]
    assert parallel_result.errors == [error for result in sequential_results for error in result.errors]


@pytest.fixture
def write_labels_result(run_cli, write_wav, one_scream, tmp_path):
    """The result of --write-labels for a.wav, which has a speed log, and b.flac, which has a label track."""
    write_wav(one_scream, "a.wav")
    write_wav(one_scream, "b.flac").with_suffix(".txt").write_text("1.5\t2.5\tscream\n")
    (tmp_path / "a.csv").write_text("time_s,speed_kmh\n0,0\n4,0\n")
    return run_cli("scan", tmp_path, "--write-labels")


def test_write_labels_keeps_existing_track(write_labels_result, tmp_path):
    assert write_labels_result.out == f"{tmp_path / 'a.txt'}\n"
    assert (tmp_path / "b.txt").read_text() == "1.5\t2.5\tscream\n"


def test_write_labels_omits_phases_beside_speed_log(write_labels_result, tmp_path):
    _, *label_lines = (tmp_path / "a.txt").read_text().splitlines()
    assert [line.split("\t")[2] for line in label_lines] == ["shout"]


def test_printed_draft_is_rejected_as_ground_truth(run_cli, scream_path):
    scream_path.with_suffix(".txt").write_text(run_cli("scan", "--labels", scream_path).out)
    result = run_cli("evaluate", scream_path)
    assert result.status == 2
    assert "line 1 marks an unconfirmed draft" in result.errors[0]


@pytest.mark.parametrize("command", ["evaluate", "calibrate"])
def test_unconfirmed_draft_is_rejected_as_ground_truth(write_labels_result, run_cli, tmp_path, command):
    result = run_cli(command, tmp_path)
    assert result.status == 2
    assert result.out == ""
    assert "a.txt: line 1 marks an unconfirmed draft" in result.errors[0]


def test_evaluate_reads_confirmed_draft(write_labels_result, run_cli, tmp_path):
    _, *label_lines = (tmp_path / "a.txt").read_text().splitlines(keepends=True)
    (tmp_path / "a.txt").write_text("".join(label_lines))
    assert run_cli("evaluate", tmp_path, "--json").lines[0]["events"]["found"] == 2
