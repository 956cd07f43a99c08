import re
import subprocess
import sys
import tracemalloc
import typing

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from detector import Detector, InputError, scan
from detector.api.events import to_json_object
from detector.api.facade import DetectionKeywords
from detector.settings.detection import DetectionSettings
from tests.support import audio
from tests.support.machine import PROJECT_ROOT


def detect_events(blocks, rate_hz=16_000, **detection):
    detector = Detector(rate_hz, **detection)
    return [event for block in blocks for event in detector.push(block)] + detector.flush()


def summarize_events(events):
    return [(event.type, event.state, event.at_s) for event in events]


def filter_shouts(events):
    return [event for event in events if event.type == "shout"]


def read_examples(page_path):
    return re.findall(r"```python\n(.*?)```", (PROJECT_ROOT / page_path).read_text(), re.DOTALL)


@pytest.fixture
def example_directory(write_wav, one_scream, monkeypatch):
    monkeypatch.chdir(write_wav(one_scream, "ride.wav").parent)


def test_readme_example_prints_scream(example_directory, capsys):
    exec(read_examples("README.md")[0], {})
    assert re.fullmatch(r"(notice|alarm): (scream|shout) at 1\.\d+ s\n", capsys.readouterr().out)


def test_manual_examples_run(example_directory, capsys):
    for example in read_examples("README.md")[1:] + read_examples("docs/python.md"):
        exec(example, {})
    assert "start " in capsys.readouterr().out


def test_package_import_does_not_load_numpy():
    program = "import sys, detector; assert 'numpy' not in sys.modules; assert 'Detector' in dir(detector)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_scan_results_have_fields_of_scan_json(run_cli, write_wav, one_scream, tmp_path):
    path = write_wav(one_scream)
    (tmp_path / "box.yaml").write_text("detection: {alarm_evidence_s: 0.5}")
    lines = run_cli("scan", "--json", "--config", tmp_path / "box.yaml", path).lines
    results = scan(str(path), alarm_evidence_s=0.5)
    assert [{key: getattr(result, key) for key in line} for result, line in zip(results, lines, strict=True)] == lines
    assert [line["severity"] for line in lines if "alarm_s" in line] == ["alarm"]


def test_scan_of_directory_matches_the_command(run_cli, write_wav, one_scream, tmp_path):
    (tmp_path / "rides/day").mkdir(parents=True)
    write_wav(one_scream, "rides/a.wav")
    write_wav(one_scream[8000:], "rides/day/b.flac")
    paths = [tmp_path / "rides", write_wav(one_scream, "c.wav")]
    (tmp_path / "box.yaml").write_text("detection: {alarm_evidence_s: 0.5}")
    lines = run_cli("scan", "--json", "--config", tmp_path / "box.yaml", *paths).lines
    assert list(map(to_json_object, scan(paths, config=tmp_path / "box.yaml"))) == lines
    assert len({line["file"] for line in lines}) == 3


def test_scan_continues_after_unreadable_file(write_wav, one_scream, tmp_path):
    (tmp_path / "a.wav").write_text("not audio")
    path = write_wav(one_scream, "b.wav")
    results = []
    with pytest.raises(InputError, match=r"a\.wav: not audio"):
        results.extend(scan(tmp_path))
    assert results == list(scan(path))


@pytest.mark.parametrize(("path", "cause"), [("", "is empty"), ([], "empty"), ("rtsp://box:hunter@cam/", "is a URL;")])
def test_scan_rejects_argument_that_names_no_file(path, cause):
    with pytest.raises(ValueError, match=cause):
        scan(path)


def test_push_reports_escalation_as_update(one_scream):
    start, update = filter_shouts(Detector(16_000, alarm_evidence_s=0.5).push(one_scream))
    assert start.state == "start"
    assert start.severity == "notice"
    assert start.alarm_s is None
    assert update.state == "update"
    assert update.severity == "alarm"
    assert update.alarm_s == update.at_s


def test_flush_ends_open_event_once(one_scream):
    detector = Detector(16_000, alarm_evidence_s=0.5)
    _, update = filter_shouts(detector.push(one_scream))
    (end,) = filter_shouts(detector.flush())
    assert end.state == "end"
    assert end.severity == "alarm"
    assert end.alarm_s == update.at_s
    assert detector.flush() == []


def test_event_times_continue_after_flush(one_scream):
    detector = Detector(16_000)
    first_start = filter_shouts(detector.push(one_scream))[0]
    detector.flush()
    second_start = filter_shouts(detector.push(np.column_stack([one_scream, one_scream])))[0]
    assert second_start.at_s == pytest.approx(4 + first_start.at_s)


@settings(max_examples=10)
@given(st.sampled_from([16_000, 44_100]), st.lists(st.integers(0, 64_000), max_size=20))
def test_events_are_independent_of_block_boundaries(one_scream, rate_hz, split_indices):
    samples = soxr.resample(one_scream, 16_000, rate_hz)
    events = detect_events(np.split(samples, sorted(split_indices)), rate_hz)
    assert summarize_events(events) == summarize_events(detect_events([samples], rate_hz))


SAMPLE_CONVERSIONS = {
    "float64": lambda samples: samples.astype(np.float64),
    "list": lambda samples: samples.tolist(),
    "int16": lambda samples: (samples * 32_768).astype(np.int16),
    "big-endian column": lambda samples: (samples * 32_768).astype(">i2")[:, None],
    "zero-padded 24 bits": lambda samples: ((samples * 2**23).astype(np.int32) & 0xFFFFFF) / 2**31,
    "transposed stereo": lambda samples: np.stack([samples, samples]).T,
}


@pytest.mark.parametrize("sample_format", SAMPLE_CONVERSIONS)
def test_sample_format_does_not_change_shout(one_scream, sample_format):
    expected = filter_shouts(detect_events([one_scream]))[-1]
    shout = filter_shouts(detect_events([SAMPLE_CONVERSIONS[sample_format](one_scream)]))[-1]
    assert shout.alert_s == pytest.approx(expected.alert_s, abs=0.11)
    assert shout.level_dbfs == pytest.approx(expected.level_dbfs, abs=0.11)


@pytest.mark.parametrize("sample_format", SAMPLE_CONVERSIONS)
def test_push_does_not_modify_samples(one_scream, sample_format):
    samples = SAMPLE_CONVERSIONS[sample_format](one_scream)
    original_samples = np.array(samples)
    detect_events([samples])
    np.testing.assert_array_equal(samples, original_samples)


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (np.zeros((2, 480)), "transpose"),
        (np.zeros((4, 2, 1)), "shape"),
        (np.zeros((4, 0)), "shape"),
        (0.5, "shape"),
        (np.zeros(4, np.int32), "int32"),
        (None, "object"),
        (b"\0\0", "frombuffer"),
        ([[0.0], [0.0, 0.0]], "different lengths"),
        (np.zeros((4, 2)), "call flush"),
    ],
)
def test_invalid_samples_raise_without_changing_state(one_scream, samples, cause):
    detector = Detector(16_000)
    events = detector.push(one_scream[:999])
    with pytest.raises(ValueError, match=cause):
        detector.push(samples)
    events += detector.push(one_scream[999:]) + detector.flush()
    assert summarize_events(events) == summarize_events(detect_events([one_scream]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"rate_hz": 48}, "rate_hz is 48"),
        ({"rate_hz": "48000"}, "give a number"),
        ({"threshold": 90}, "threshold: 90.* is out of range"),
        ({"treshold": 0.9}, "nearest valid one is 'threshold'"),
        ({"model": "missing.onnx"}, "No such file"),
        ({"model": 3}, "model is of type int"),
    ],
)
def test_invalid_argument_error_names_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        Detector(**{"rate_hz": 16_000} | arguments)


def test_every_detection_setting_is_typed_keyword():
    assert typing.get_type_hints(DetectionKeywords) == typing.get_type_hints(DetectionSettings)


def test_push_does_not_copy_entire_long_block():
    samples = np.tile((audio.make_ride(20) * 32_768).astype(np.int16), 30)
    detector = Detector(16_000)
    tracemalloc.start()
    detector.push(samples)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < samples.nbytes / 2


@pytest.mark.parametrize(
    "detection",
    [{}, {"threshold": 0.5}, {"vote_s": 0.04}, {"vote_s": 0.3}, {"hold_s": 0.5}, {"alarm_evidence_s": 1}],
)
@pytest.mark.parametrize("rate_hz", [16_000, 48_000])
def test_push_returns_shout_events_with_their_own_block(rate_hz, detection):
    ride = audio.make_ride(20)
    for seed, start_s in enumerate([1.01, 7.05, 9.5, 13.09], start=1):
        ride = audio.mix_at_times(ride, audio.make_scream(seed), start_s, snr_db=30)
    detector, delays_s = Detector(rate_hz, **detection), []
    for index, block in enumerate(np.split(np.repeat(ride, rate_hz // audio.RATE_HZ), 2000), start=1):
        delays_s += [index / 100 - event.at_s for event in detector.push(block) if event.type == "shout"]
    assert len(delays_s) >= 2
    assert delays_s == pytest.approx([0] * len(delays_s), abs=1e-6)


@pytest.mark.parametrize("channel_count", [1, 2])
def test_short_blocks_give_same_events_within_one_second(channel_count):
    ride = audio.mix_at_times(audio.make_ride(60), audio.make_scream(), 31.3, snr_db=30)
    samples = np.tile(ride[:, None], channel_count)
    detector, events = Detector(16_000), []
    for index, block in enumerate(np.split(samples, 6000), start=1):
        new_events = detector.push(block)
        assert all(index / 100 - event.at_s < 1 for event in new_events)
        events += new_events
    assert {event.type for event in events} == {"shout", "environment"}
    assert summarize_events(events + detector.flush()) == summarize_events(detect_events([samples]))


def test_flush_returns_deferred_phase_change():
    ride = audio.make_ride(20)
    change = detect_events([ride])[0]
    blocks = np.split(ride[: round(change.at_s * 100) * 160], round(change.at_s * 100))
    assert summarize_events(detect_events(blocks))[0] == ("environment", change.state, change.at_s)
