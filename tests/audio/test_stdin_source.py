"""Raw PCM on standard input, and the check of its declared rate."""

import itertools
import json
import os
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from detector.audio.pcm import RateMonitor
from detector.audio.stdin_source import StdinSource
from detector.settings.microphones import MicrophoneSettings
from tests.support.machine import CLI_PATH, require_program


@pytest.mark.parametrize("sample_format", ["s16le", "s24le", "s32le", "f32le"])
def test_pcm_split_within_frames_decodes_correctly(write_wav, sample_format):
    samples = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    path = write_wav(samples, subtype="FLOAT")
    data = subprocess.check_output(
        [require_program("ffmpeg"), "-loglevel", "error", "-i", path, "-f", sample_format, "-"]
    )
    reader, writer = os.pipe()
    source = StdinSource(reader, MicrophoneSettings(channels=2, sample_format=sample_format))
    blocks = []
    for offset in range(0, len(data), 7):
        os.write(writer, data[offset : offset + 7])
        blocks += filter(None, [source.read(1)])
    np.testing.assert_allclose(np.concatenate([block.samples for block in blocks]), samples, atol=1e-4)


ENCODERS = {
    "zero-padded": lambda words: (words & 0xFFFFFF).tobytes(),
    "sign-extended": lambda words: words.tobytes(),
    "left-justified": lambda words: (words << 8).tobytes(),
    "tagged": lambda words: (words & 0xFFFFFF | 0x40 << 24).tobytes(),
    "packed": lambda words: words.reshape(-1, 1).view(np.uint8)[:, :3].tobytes(),
}


@pytest.mark.parametrize("channel_count", [1, 2])
@pytest.mark.parametrize(
    ("encoding", "sample_format"),
    [
        *itertools.product(["zero-padded", "packed"], ["s24le", "s24_le", "s24_3le", "s32le"]),
        *itertools.product(["sign-extended"], ["s24le", "s24_le"]),
        ("left-justified", "s24le"),
        ("tagged", "s24_le"),
    ],
)
def test_24_bit_layout_is_decoded_exactly(one_scream, encoding, sample_format, channel_count):
    words = (np.outer(np.pad(one_scream, (999, 0)), [1, -0.5][:channel_count]) * 2**23).astype("<i4")
    data = ENCODERS[encoding](words)
    reader, writer = os.pipe()
    source = StdinSource(reader, MicrophoneSettings(channels=channel_count, sample_format=sample_format))
    blocks = []
    for offset in range(0, len(data), 1001):
        os.write(writer, data[offset : offset + 1001])
        blocks += filter(None, [source.read(1)])
    samples = np.concatenate([block.samples for block in blocks])
    np.testing.assert_array_equal(samples[-63_000:], words[-63_000:] / 2**23)


@pytest.mark.parametrize("interval_s", [0.1, 2, 5])
@pytest.mark.parametrize(("rate_ratio", "is_reported"), [(1, False), (3, True), (0.5, True), (300, False)])
def test_rate_monitor_distinguishes_wrong_rate_from_a_stall(interval_s, rate_ratio, is_reported):
    monitor = RateMonitor()
    error_messages = []
    for now in np.arange(0, 60, interval_s):
        if not 20 < now < 26:
            for index in range(3):
                monitor.push(interval_s * rate_ratio / 3, now + index / 1000)
            error_messages.append(monitor.error_message)
    assert bool(error_messages[-1]) == is_reported
    assert any(error_messages) == is_reported


@pytest.mark.parametrize("received_s", [0.06, 0.1], ids=["unconcealed", "concealed"])
def test_rate_monitor_tolerates_heavy_packet_loss(received_s):
    monitor = RateMonitor()
    for now in np.arange(0, 20, 0.1):
        monitor.push(received_s, now, lost_s=0.04)
    assert monitor.error_message is None


def test_block_carries_the_wrong_rate_message(monkeypatch):
    reader, writer = os.pipe()
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("detector.audio.stdin_source.time", clock)
    source = StdinSource(reader, MicrophoneSettings())
    for clock.now in np.arange(0, 10, 0.1):
        assert source.read(0) is None
        os.write(writer, bytes(9600))
        block = source.read(0)
    assert block.wrong_format == "audio comes at 3.0 times real time"


def run_with_stdin(data):
    command = [CLI_PATH, "run", "--input", "-", "--metrics", "off"]
    return subprocess.run(command, input=data, capture_output=True, timeout=60)


def test_run_reads_stdin_until_eof(one_scream):
    result = run_with_stdin((one_scream * 2**15).astype("<i2").tobytes())
    messages = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.returncode == 0
    assert [message["state"] for message in messages if message["type"] == "shout"] == ["start", "end"]


def test_run_rejects_wav_header_on_stdin(write_wav, one_scream):
    result = run_with_stdin(write_wav(one_scream).read_bytes())
    assert result.returncode == 2
    assert b"raw PCM" in result.stderr.splitlines()[-1]


def test_run_rejects_empty_stdin():
    result = run_with_stdin(b"")
    assert result.returncode == 2
    assert b"no audio" in result.stderr.splitlines()[-1]
