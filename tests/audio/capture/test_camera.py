"""A camera's rejections and certificates, and the backoff that follows them."""

import socket
import ssl
from urllib.parse import urlsplit

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from detector.audio.capture.camera import open_camera
from detector.audio.capture.ipc import CameraConfig
from detector.audio.capture.retry_policy import CaptureError, RetryPolicy
from detector.audio.capture.rtsp_relay import SdpResponseFilter, connect_to_camera, start_relay
from detector.audio.capture.stream_config import parse_stream_address
from detector.errors import InputError
from detector.settings.microphones import MicrophoneSettings
from detector.settings.parser import parse_document
from tests.support.machine import allocate_port
from tests.support.streams import FakeCamera, compute_fingerprint


def get_open_error(scheme, port, **settings):
    url = f"{scheme}://box:hunter@127.0.0.1:{port}/"
    _, arguments = parse_stream_address(url, parse_document(MicrophoneSettings, settings))
    with pytest.raises(CaptureError) as raised:
        open_camera(CameraConfig(**arguments))
    assert "hunter" not in str(raised.value)
    return raised.value


@pytest.mark.parametrize(
    ("method", "status", "failure_type"),
    [
        ("DESCRIBE", 403, "login"),
        ("DESCRIBE", 429, "login"),
        ("DESCRIBE", 404, "rejection"),
        ("DESCRIBE", 500, "rejection"),
        ("PLAY", 503, "rejection"),
    ],
)
def test_rejection_ends_negotiation_after_one_session(enter_context, method, status, failure_type):
    camera = enter_context(FakeCamera(statuses={method: status}))
    error = get_open_error("rtsp", camera.rtsp_port)
    assert f"RTSP {status}" in str(error)
    assert error.failure_type == failure_type
    assert [name for name, _ in camera.requests].count("DESCRIBE") == 1


@pytest.mark.parametrize(("status", "session_count"), [(453, 2), (400, 5)])
def test_rejected_setup_is_reported_after_applicable_variants(enter_context, status, session_count):
    camera = enter_context(FakeCamera(statuses={"SETUP": status}))
    error = get_open_error("rtsp", camera.rtsp_port)
    assert f"RTSP {status}" in str(error)
    assert error.failure_type == "rejection"
    assert [name for name, _ in camera.requests].count("DESCRIBE") == session_count


def test_relay_port_stays_bound_after_its_client_disconnects(enter_context):
    relay_socket, camera_socket = map(enter_context, socket.socketpair())
    address = ("127.0.0.1", urlsplit(start_relay(relay_socket, "rtsps://camera.invalid/")).port)
    socket.create_connection(address).close()
    assert camera_socket.recv(1) == b""
    with pytest.raises(OSError, match="in use"):
        socket.create_server(address)


@pytest.mark.parametrize("settings", [{}, {"cert_fingerprints": "00" * 32}])
def test_refused_connection_is_an_outage(settings):
    assert get_open_error("rtsps", allocate_port(), **settings).failure_type == "outage"


@pytest.mark.parametrize(
    ("host", "trust", "cause"),
    [
        ("127.0.0.1", "system", "is not trusted"),
        ("127.0.0.1", "other fingerprint", "is not in microphone.cert_fingerprints"),
        ("camera.invalid", "authority", "is for another host name"),
    ],
)
def test_unverified_camera_receives_no_request(enter_context, tmp_path, host, trust, cause):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert(host)
    camera = enter_context(FakeCamera(certificate=certificate))
    settings = {} if trust == "system" else {"ca_file": tmp_path / "ca.pem"}
    settings |= {"cert_fingerprints": "00" * 32} if trust == "other fingerprint" else {}
    message = str(get_open_error("rtsps", camera.rtsp_port, **settings))
    assert cause in message
    assert compute_fingerprint(certificate).replace(":", "").lower() in message
    assert camera.requests == []


def test_relay_rejects_certificate_from_unknown_authority(enter_context):
    camera = enter_context(FakeCamera(certificate=trustme.CA().issue_cert("127.0.0.1")))
    config = CameraConfig("camera", 40, f"rtsps://127.0.0.1:{camera.rtsp_port}/", ca_file=None, fingerprints=[])
    with pytest.raises(ssl.SSLCertVerificationError):
        connect_to_camera(config, 30, verifies_authority=True)


def test_encrypted_session_never_falls_back_to_udp(enter_context):
    certificate = trustme.CA().issue_cert("127.0.0.1")
    camera = enter_context(FakeCamera(transport="udp", certificate=certificate))
    error = get_open_error("rtsps", camera.rtsp_port, cert_fingerprints=compute_fingerprint(certificate))
    assert "enable RTP over TCP" in str(error)


@pytest.mark.parametrize("text", ["ab" * 20, "ab" * 33, "xy" * 32, "true"])
def test_malformed_fingerprint_is_rejected(text):
    with pytest.raises(InputError, match="not a SHA-256 fingerprint"):
        parse_document(MicrophoneSettings, {"cert_fingerprints": text})


def test_login_backoff_grows_across_outages():
    policy = RetryPolicy()
    delays_s = [policy.record_failure(failure_type) for failure_type in ["login", "outage"] * 5]
    assert delays_s == [30, 1, 120, 1, 480, 1, 900, 1, 900, 1]


def test_backoff_restarts_after_success():
    policy = RetryPolicy()
    assert [policy.record_failure("rejection") for _ in range(2000)][-1] == 30
    policy.record_success()
    assert policy.record_failure("rejection") == 2


@given(st.integers(1, 300))
def test_response_filter_hides_only_the_talkback_track(chunk_bytes):
    sdp = FakeCamera.SDP.format(FakeCamera.TALKBACK_SECTION)
    data = f"RTSP/1.0 200 OK\r\n\r\nRTSP/1.0 200 OK\r\nContent-length: {len(sdp)}\r\n\r\n{sdp}$m=audio".encode()
    response_filter = SdpResponseFilter()
    chunks = [response_filter.push(data[index : index + chunk_bytes]) for index in range(0, len(data), chunk_bytes)]
    assert b"".join(chunks) == data.replace(b"m=audio", b"m=other", 1)
