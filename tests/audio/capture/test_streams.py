"""RTP and RTSP inputs on loopback."""

import base64
import itertools
import os
import re
import sys
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr
import trustme
from hypothesis import given
from hypothesis import strategies as st

from detector.audio.capture import process_source
from detector.audio.capture.stream_config import parse_stream_address
from detector.audio.source import Block
from detector.audio.source_factory import open_source, validate_stream_addresses
from detector.bench.resource_usage import list_process_tree
from detector.errors import InputError
from detector.settings.loader import Settings
from detector.settings.microphones import MicrophoneSettings
from tests.support import audio
from tests.support.daemon import Daemon, Scenario
from tests.support.machine import allocate_port, wait_until
from tests.support.streams import (
    FakeCamera,
    LossyRelay,
    MediaServer,
    build_rtp_packet,
    compute_fingerprint,
    run_rtp_sender,
    send_packets,
)

URL_FRAGMENTS = [*":/?&=@[]#% 1", "5004", "::1", "127.0.0.1"]
URL_FRAGMENTS += ["encoding=L16", "rate_hz=8000", "channels=1", "payload_type=9"]


def make_repeated_screams(rate_hz):
    """Return a ride with a scream every six seconds, so that one follows whenever the receiver joins."""
    ride = audio.mix_at_times(audio.make_ride(60), audio.make_scream(), *range(2, 58, 6))
    return soxr.resample(ride, 16_000, rate_hz)


@pytest.fixture
def open_stream(enter_context):
    return lambda url, **settings: enter_context(
        closing(open_source(url, Settings(input=url, microphone=MicrophoneSettings(**settings))))
    )


def read_blocks(source, duration_s):
    blocks = []
    deadline = time.monotonic() + 30
    while sum(block.duration_s for block in blocks) < duration_s:
        assert time.monotonic() < deadline, source.problem
        blocks += filter(None, [source.read(0.1)])
    return blocks


def wait_for_problem(source):
    return wait_until(lambda: source.read(0.1) or source.problem)


def format_l16_url(port, extra_query=""):
    return f"rtp://127.0.0.1:{port}?encoding=L16&rate_hz=8000&channels=1&payload_type=97{extra_query}"


def generate_constant_packets(value, interval_s=0.02, **fields):
    """Yield timed L16 packets of 20 ms in which every sample is `value`."""
    payload = np.full(160, value, ">i2").tobytes()
    return ((number * interval_s, build_rtp_packet(number, payload, **fields)) for number in itertools.count())


def generate_g711_packets(burst_length=1, jitter_ticks=0, lost_indices=()):
    """Yield timed packets of 20 ms. Each holds one value, which differs from that of its neighbours."""
    rng = np.random.default_rng(0)
    for number in itertools.count():
        burst_start = number // burst_length * burst_length
        timestamp = burst_start * 160 + int(rng.integers(-jitter_ticks, jitter_ticks + 1))
        if number % 50 not in lost_indices:
            payload = bytes([number % 100]) * 160
            yield burst_start * 0.02, build_rtp_packet(number, payload, payload_type=0, timestamp=timestamp)


def get_sample_values(blocks):
    return set((np.concatenate([block.samples for block in blocks])[:, 0] * 2**15).tolist())


def get_requested_tracks(camera):
    return [url.rpartition("/")[2] for method, url in camera.requests if method == "SETUP"]


@given(st.lists(st.sampled_from(URL_FRAGMENTS)))
def test_arbitrary_rtp_url_yields_single_line_result(fragments):
    try:
        result = parse_stream_address("rtp://" + "".join(fragments), MicrophoneSettings())[1]["name"]
    except InputError as error:
        result = str(error)
    assert len(result.splitlines()) == 1


@pytest.mark.parametrize(
    ("media_lines", "encoding"),
    [
        ("m=audio 5004 RTP/AVP 10\na=sendonly", "utf-8"),
        ("m=audio 5002 RTP/AVP 0\na=sendonly\nm=audio 5004 RTP/AVP 10\na=recvonly", "utf-8"),
        ("m=audio 5002 RTP/AVP 0\na=inactive\nm=audio 5004 RTP/AVP 10", "utf-8"),
        ("m=audio 0 RTP/AVP 0\nm=audio 5004 RTP/AVP 10\na=sendonly", "utf-8"),
        ("m=audio 5004 RTP/AVP 101 13 10\na=rtpmap:101 telephone-event/8000", "utf-8"),
        ("m=audio\t5004 RTP/AVP 10\r\n", "utf-16"),
    ],
)
def test_sdp_file_yields_the_microphone_stream(tmp_path, media_lines, encoding):
    (tmp_path / "a.sdp").write_text(f"v=0\nc=IN IP4 127.0.0.1\n{media_lines}\n", encoding)
    _, arguments = parse_stream_address(str(tmp_path / "a.sdp"), MicrophoneSettings())
    assert (arguments["port"], arguments["payload_type"]) == (5004, 10)


@pytest.mark.parametrize(
    ("name", "ca_file", "cause"),
    [
        ("missing.wav", None, "No such file"),
        ("rtsp://127.0.0.1:99999/", None, "write rtsp://"),
        ("rtsps://127.0.0.1/", Path(__file__), "no certificate in PEM format"),
    ],
)
def test_validation_rejects_input_that_cannot_be_opened(name, ca_file, cause):
    with pytest.raises(InputError, match=cause):
        validate_stream_addresses(Settings(input=name, microphone=MicrophoneSettings(ca_file=ca_file)))


def test_invalid_sdp_file_is_rejected(tmp_path):
    (tmp_path / "a.sdp").write_text("hello")
    with pytest.raises(InputError, match="not an SDP"):
        open_source(str(tmp_path / "a.sdp"), Settings())


@pytest.mark.parametrize("media", ["RTP/SAVP 10", "RTP/AVP 10\na=crypto:1 AES_CM_128_HMAC_SHA1_80 inline:key"])
def test_sdp_file_with_srtp_is_rejected(tmp_path, media):
    (tmp_path / "a.sdp").write_text(f"v=0\nc=IN IP4 127.0.0.1\nm=audio {allocate_port()} {media}\n")
    with pytest.raises(InputError, match="SRTP"):
        parse_stream_address(str(tmp_path / "a.sdp"), MicrophoneSettings())


@pytest.mark.parametrize(
    "address",
    [
        "admin:hunter@127.0.0.1/stream",
        "admin:hunter@127.0.0.1/a.wav",
        "rtsp:/admin:hunter@127.0.0.1/a.sdp",
        "rstp://admin:hunter@127.0.0.1/",
        "rtsp://admin:hunter",
        "rtp://admin:hunter/x@127.0.0.1:5004",
    ],
)
def test_malformed_address_error_omits_the_password(address):
    with pytest.raises(InputError, match="write rtsp://") as raised:
        open_source(address, Settings(input=address))
    assert "hunter" not in str(raised.value)


def test_reordered_l24_stream_is_bit_exact(enter_context, open_stream, write_wav):
    port = allocate_port()
    ramp = np.arange(96_000)[:, None] * [1, -1] / 2**23
    source = open_stream(f"rtp://127.0.0.1:{port}?encoding=L24&rate_hz=48000&channels=2&payload_type=97")
    wait_until(lambda: f"0100007F:{port:04X}" in Path("/proc/net/udp").read_text())
    relay = enter_context(LossyRelay(port, 0))
    enter_context(run_rtp_sender(write_wav(ramp, rate_hz=48_000, subtype="PCM_24"), relay.port, "pcm_s24be"))
    received = np.concatenate([block.samples for block in read_blocks(source, 1)])[4800:] * 2**23
    # A packet that is delayed beyond the reorder timeout counts as lost.
    assert np.mean(received == (received[0, 0] + np.arange(len(received)))[:, None] * [1, -1]) > 0.98


def test_lossy_sdp_stream_resumes_after_sender_restart(enter_context, tmp_path, broker, subscriber, write_wav):
    port = allocate_port()
    path = write_wav(make_repeated_screams(48_000), rate_hz=48_000)
    sdp = f"v=0\r\ns=Carriage\r\nc=IN IP4 127.0.0.1\r\nm=audio {port} RTP/AVP 96\r\na=rtpmap:96 L16/48000/1\r\n"
    (tmp_path / "mic.sdp").write_text(sdp, encoding="utf-8-sig")
    daemon = enter_context(Daemon(tmp_path, "--input", "mic.sdp", "--broker", broker.url))
    relay = enter_context(LossyRelay(port, 0.03))
    with run_rtp_sender(path, relay.port, "pcm_s16be", 96):
        subscriber.wait_for_message("shout", state="start")
        assert daemon.read_metric("audio_gaps_total") == 0
    wait_until(lambda: subscriber.get_status_summary() == ["degraded", "microphone_stalled"])
    enter_context(run_rtp_sender(path, relay.port, "pcm_s16be", 96))
    wait_until(lambda: len(subscriber.get_payloads("shout", state="start")) >= 2)
    wait_until(lambda: subscriber.get_status_summary() == ["online"])


def test_second_rtp_sender_is_reported_without_mixing(enter_context, open_stream):
    port = allocate_port()
    source = open_stream(format_l16_url(port))
    enter_context(send_packets(port, generate_constant_packets(1)))
    read_blocks(source, 0.1)
    enter_context(send_packets(port, generate_constant_packets(2), "127.0.0.2"))
    assert get_sample_values(read_blocks(source, 1)) == {1}
    assert "127.0.0.2" in wait_until(lambda: read_blocks(source, 0.1)[-1].second_sender)


@pytest.mark.slow
def test_rtp_accepts_only_the_configured_sender(enter_context, open_stream):
    port = allocate_port()
    source = open_stream(format_l16_url(port, "&sender=127.0.0.2"))
    enter_context(send_packets(port, generate_constant_packets(1)))
    assert "only from 127.0.0.1" in wait_for_problem(source)
    enter_context(send_packets(port, generate_constant_packets(2), "127.0.0.2"))
    blocks = read_blocks(source, 0.5)
    assert get_sample_values(blocks) == {2}
    assert blocks[-1].second_sender is None


@pytest.mark.slow
def test_wrong_payload_type_is_reported(enter_context, open_stream):
    port = allocate_port()
    enter_context(send_packets(port, generate_constant_packets(1, payload_type=0)))
    assert "payload type 0, not 97" in wait_for_problem(open_stream(format_l16_url(port)))


@pytest.mark.slow
def test_wrong_rtp_rate_is_reported(enter_context, open_stream):
    port = allocate_port()
    source = open_stream(format_l16_url(port))
    enter_context(send_packets(port, generate_constant_packets(1, interval_s=0.01)))
    assert "times real time" in wait_until(lambda: read_blocks(source, 0.1)[-1].wrong_format)


@pytest.mark.slow
def test_encoded_rtp_stream_counts_its_losses(enter_context, open_stream, tmp_path, caplog):
    caplog.set_level("INFO")
    port = allocate_port()
    (tmp_path / "a.sdp").write_text(f"v=0\nm=video 9 RTP/AVP 26\nm=audio {port} RTP/AVP 0\nc=IN IP4 127.0.0.1\n")
    source = open_stream(str(tmp_path / "a.sdp"))
    packets = generate_g711_packets(lost_indices=range(12))
    enter_context(send_packets(port, ((offset_s / 8, packet) for offset_s, packet in packets)))
    blocks = read_blocks(source, 12)
    assert sum(block.follows_gap for block in blocks) > 4
    assert sum(block.lost_s for block in blocks) == pytest.approx(12 * 12 / 38, rel=0.3)
    assert caplog.text.count("listening to") == 1


def read_child_memory_map(existing_pids):
    (child,) = set(list_process_tree(os.getpid())) - existing_pids
    return Path(f"/proc/{child}/maps").read_text()


def test_rtp_capture_process_does_not_load_numpy(enter_context, open_stream):
    existing_pids = set(list_process_tree(os.getpid()))
    port = allocate_port()
    enter_context(send_packets(port, generate_constant_packets(1)))
    read_blocks(open_stream(format_l16_url(port)), 0.1)
    assert "numpy" not in read_child_memory_map(existing_pids)


def test_camera_capture_process_does_not_load_numpy(enter_context, open_stream):
    existing_pids = set(list_process_tree(os.getpid()))
    camera = enter_context(FakeCamera())
    enter_context(send_packets(camera.port, generate_g711_packets()))
    read_blocks(open_stream(f"rtsp://127.0.0.1:{camera.rtsp_port}/"), 0.1)
    memory_map = read_child_memory_map(existing_pids)
    assert "libavcodec" in memory_map
    assert "numpy" not in memory_map


@pytest.fixture(scope="module")
def camera_run(tmp_path_factory):
    """A daemon that detects a scream from a password-protected camera, which then drops the connection once."""
    with Scenario(tmp_path_factory.mktemp("camera")) as scenario:
        subscriber = scenario.subscriber
        camera = scenario.enter_context(FakeCamera(base64.b64encode(b"box:s3cret").decode()))
        path = scenario.write_wav(make_repeated_screams(8000), rate_hz=8000)
        scenario.enter_context(run_rtp_sender(path, camera.port, "pcm_mulaw", 0))
        daemon = scenario.start_daemon(f"--input=rtsp://box:s3cret@127.0.0.1:{camera.rtsp_port}/live?token=s3cret")
        subscriber.wait_for_message("shout", state="start")
        command_lines = [Path(f"/proc/{pid}/cmdline").read_bytes() for pid in list_process_tree(daemon.process.pid)]
        camera.disconnect_client()
        wait_until(lambda: daemon.read_metric("audio_gaps_total") and subscriber.get_status_summary() == ["online"])
        output = daemon.log + str(subscriber.get_payloads("status"))
        return SimpleNamespace(command_lines=command_lines, tracks=get_requested_tracks(camera), output=output)


def test_camera_reconnection_requests_only_the_audio_track(camera_run):
    assert camera_run.tracks == ["audio"] * 2


def test_camera_password_is_absent_from_command_lines(camera_run):
    assert not any(b"s3cret" in command_line for command_line in camera_run.command_lines)


def test_camera_password_is_absent_from_daemon_output(camera_run):
    assert "s3cret" not in camera_run.output


def test_camera_login_failure_is_not_retried_quickly(enter_context, open_stream):
    camera = enter_context(FakeCamera("right"))
    source = open_stream(f"rtsp://box:wr0ng@127.0.0.1:{camera.rtsp_port}/")
    problem = wait_for_problem(source)
    assert re.search(r"rejects the login \(RTSP 401\).*retrying after 30 s", problem)
    assert "wr0ng" not in problem
    assert len(camera.requests) == 2  # the challenge, and one login


@pytest.mark.parametrize(
    "quirks",
    [
        *({"talkback": status} for status in (200, 400, 503)),
        {"transport": "udp"},
        {"transport": "udp", "talkback": 403},
    ],
    ids=str,
)
def test_camera_session_is_negotiated(enter_context, open_stream, quirks):
    camera = enter_context(FakeCamera(**quirks))
    enter_context(send_packets(camera.port, generate_g711_packets()))
    source = open_stream(f"rtsp://127.0.0.1:{camera.rtsp_port}/")
    assert isinstance(wait_for_problem(source), Block)


def test_packet_loss_from_udp_camera_is_measured(enter_context, open_stream):
    camera = enter_context(FakeCamera(transport="udp"))
    enter_context(send_packets(camera.port, generate_g711_packets(jitter_ticks=40, lost_indices=range(10, 20))))
    blocks = read_blocks(open_stream(f"rtsp://127.0.0.1:{camera.rtsp_port}/"), 1.2)
    losses_s = [block.lost_s for block in blocks if block.lost_s]
    assert losses_s
    assert losses_s == pytest.approx([0.2] * len(losses_s), abs=0.02)


def test_rejected_talkback_track_is_skipped_over_tls(enter_context, open_stream, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    camera = enter_context(FakeCamera(talkback=551, certificate=authority.issue_cert("127.0.0.1")))
    enter_context(send_packets(camera.port, generate_g711_packets()))
    source = open_stream(f"rtsps://127.0.0.1:{camera.rtsp_port}/", ca_file=tmp_path / "ca.pem")
    assert isinstance(wait_for_problem(source), Block)


def test_pinned_certificate_is_accepted_after_its_expiry(enter_context, open_stream):
    certificate = trustme.CA().issue_cert("camera.invalid", not_after=datetime(2001, 1, 1))
    camera = enter_context(FakeCamera(certificate=certificate))
    enter_context(send_packets(camera.port, generate_g711_packets()))
    fingerprints = ("00" * 32, f"sha256 Fingerprint={compute_fingerprint(certificate)}")
    source = open_stream(f"rtsps://127.0.0.1:{camera.rtsp_port}/", cert_fingerprints=fingerprints)
    assert isinstance(wait_for_problem(source), Block)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("timing", "without_video"),
    [({"jitter_ticks": 3000}, "play"), ({"burst_length": 16}, "play"), ({}, "silent"), ({}, "refuse")],
)
def test_camera_with_quirks_delivers_every_sample_once(enter_context, open_stream, timing, without_video):
    camera = enter_context(FakeCamera(without_video=without_video))
    enter_context(send_packets(camera.port, generate_g711_packets(**timing)))
    blocks = read_blocks(open_stream(f"rtsp://127.0.0.1:{camera.rtsp_port}/"), 1.5)
    packets = np.concatenate([block.samples for block in blocks]).reshape(-1, 160)
    assert not any(block.follows_gap for block in blocks[1:])
    assert np.ptp(packets, axis=1).max() == 0
    assert np.sum(np.diff(packets[:, 0]) <= 0) <= 1
    assert get_requested_tracks(camera) == (["audio"] if without_video == "play" else ["audio", "video", "audio"])


@pytest.fixture(scope="module")
def media_server(tmp_path_factory):
    """A real RTSP server with special characters in its password. It streams two tones as partly corrupted AAC."""
    directory = tmp_path_factory.mktemp("media-server")
    tones = 0.3 * np.sin(2 * np.pi * np.arange(48_000)[:, None] * [500, 1000] / 48_000)
    soundfile.write(directory / "tones.wav", tones, 48_000)
    with MediaServer(directory, "s3#cr@t") as server:
        server.publish(directory / "tones.wav", "-c:a", "aac", "-bsf:a", "noise=amount='2*not(mod(n+1,25))'")
        yield server


def format_tls_url(server):
    return f"rtsps://box:s3#cr@t@127.0.0.1:{server.tls_port}/live"


@pytest.mark.parametrize("is_pinned", [False, True])
def test_corrupted_aac_over_tls_decodes_without_gaps(media_server, open_stream, is_pinned):
    audio_only_session = "1 track (MPEG-4 Audio)"
    previous_session_count = media_server.log.count(audio_only_session)
    trust = {"cert_fingerprints": (media_server.fingerprint,)} if is_pinned else {"ca_file": media_server.ca_file}
    source = open_stream(format_tls_url(media_server), **trust)
    blocks = read_blocks(source, 2)
    assert not any(block.follows_gap for block in blocks[1:])
    frames = np.concatenate([block.samples for block in blocks])[:96_000].reshape(20, 4800, 2)
    assert np.median(np.abs(np.fft.rfft(frames, axis=1)).argmax(axis=1), axis=0).tolist() == [50, 100]
    assert media_server.log.count(audio_only_session) == previous_session_count + 1


def test_untrusted_camera_certificate_is_reported(media_server, open_stream, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    assert "certificate" in wait_for_problem(open_stream(format_tls_url(media_server), ca_file=tmp_path / "other.pem"))


@pytest.mark.parametrize("statement", ["raise KeyError(config.url)", "__import__('ctypes').string_at(0)"])
def test_capture_crash_logs_one_redacted_traceback(open_stream, monkeypatch, caplog, statement):
    program = f"from detector.audio.capture import camera, worker\ndef crash_on_open(config): {statement}\n"
    program += "camera.open_camera = crash_on_open\nworker.main()"
    monkeypatch.setattr(process_source, "CAPTURE_COMMAND", [sys.executable, "-c", program])
    source = open_stream("rtsp://box:hunter@127.0.0.1/")
    for _ in range(2):
        assert "crashed" in wait_for_problem(source)
        source.problem = None
    assert caplog.text.count("in crash_on_open") == 1
    assert "hunter" not in caplog.text


def test_closing_a_healthy_source_reports_no_problem(enter_context, open_stream):
    port = allocate_port()
    enter_context(send_packets(port, generate_constant_packets(1)))
    source = open_stream(format_l16_url(port))
    read_blocks(source, 0.1)
    source.close()
    wait_until(lambda: not source._supervisor.is_alive())
    assert source.problem is None
