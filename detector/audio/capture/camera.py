"""Negotiates an RTSP session with a camera, in the capture process."""

import contextlib
import errno
import re
import socket
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import NamedTuple

from detector.audio.capture.ffmpeg_stream import (
    LOW_LATENCY_OPTIONS,
    UdpLossCounter,
    describe_error,
    import_pyav,
    start_decoder,
)
from detector.audio.capture.ipc import AudioSender, CameraConfig
from detector.audio.capture.retry_policy import CaptureError
from detector.audio.capture.rtp import REORDER_TIMEOUT_S

AUDIO_ONLY_TIMEOUT_S = 3.0
RESPONSE_TIMEOUT_S = 8.0
UNSUPPORTED_TRANSPORT = 461
UNKNOWN_METHOD = "a request"
BUSY_STATUSES = (453, HTTPStatus.SERVICE_UNAVAILABLE)
UNREACHABLE_ERRNOS = (errno.ECONNREFUSED, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ETIMEDOUT)


class SessionOptions(NamedTuple):
    uses_udp: bool = False
    hides_talkback: bool = False
    includes_video: bool = False


# What to try, in this order, while the camera rejects SETUP.
SETUP_VARIANTS = (
    SessionOptions(),
    SessionOptions(uses_udp=True),
    SessionOptions(hides_talkback=True),
    SessionOptions(includes_video=True),
    SessionOptions(uses_udp=True, hides_talkback=True),
)


class Rejection(NamedTuple):
    method: str
    status: int


def open_camera(config: CameraConfig) -> AudioSender:
    """Try the session options that the camera's responses suggest. Raises CaptureError, without any secret."""
    av = import_pyav()
    is_encrypted = config.url.startswith("rtsps:")  # audio over UDP would not be
    variants = [variant for variant in SETUP_VARIANTS if not (is_encrypted and variant.uses_udp)]
    session = variants.pop(0)
    while True:
        log_lines: list[str] = []
        try:
            return _open_session(config, session, log_lines)
        except (av.FFmpegError, StopIteration, OSError) as error:
            error_log = "".join(log_lines)
            rejection = _parse_rejection(error, error_log)
            if "certificate" in error_log and not rejection:
                raise _create_trust_error(config, error_log) from None
            is_silent = isinstance(error, TimeoutError | StopIteration | av.ExitError)
            is_busy = rejection and rejection.status in BUSY_STATUSES
            method = rejection.method if rejection and not _is_login_failure(rejection) else None
            if method == "SETUP" and is_busy and not session.hides_talkback:
                session = session._replace(hides_talkback=True)  # another client may be using only that track
            elif method in ("SETUP", UNKNOWN_METHOD) and not is_busy and variants:
                session = variants.pop(0)
            elif ((method == "PLAY" and not is_busy) or is_silent) and not session.includes_video:
                session = session._replace(includes_video=True)  # some cameras send audio only together with video
            else:
                is_outage = is_silent or _is_unreachable(error, error_log)
                raise _create_session_error(config, rejection, error, is_outage=is_outage) from None


def _is_unreachable(error: Exception, error_log: str) -> bool:
    is_unresolved = isinstance(error, socket.gaierror) or "Failed to resolve" in error_log
    return is_unresolved or getattr(error, "errno", None) in UNREACHABLE_ERRNOS


def _open_session(config: CameraConfig, session: SessionOptions, log_lines: list[str]) -> AudioSender:
    """Open one RTSP session, and append FFmpeg's error messages from its negotiation to `log_lines`."""
    timeout_s = RESPONSE_TIMEOUT_S if session.includes_video else AUDIO_ONLY_TIMEOUT_S
    is_relayed = bool(config.fingerprints) or session.hides_talkback
    url = _start_verified_relay(config) if is_relayed else config.url
    options = LOW_LATENCY_OPTIONS | {"rtsp_transport": "tcp", "tls_verify": "1"}
    options["allowed_media_types"] = "audio+video" if session.includes_video else "audio"
    options |= {"ca_file": config.ca_file} if config.ca_file else {}
    if session.uses_udp:
        reorder_timeout_us = round(REORDER_TIMEOUT_S * 1e6)
        options |= {"rtsp_transport": "udp", "reorder_queue_size": "-1", "max_delay": str(reorder_timeout_us)}
        options |= {} if is_relayed else {"rtsp_flags": "filter_src"}  # accept packets only from the camera
    deadline = time.monotonic() + timeout_s
    with contextlib.ExitStack() as on_failure:
        with _capture_error_log(log_lines):
            container = import_pyav().open(url, "r", "rtsp", options, timeout=(timeout_s, RESPONSE_TIMEOUT_S))
        on_failure.enter_context(container)
        if not container.streams.audio:
            message = f"{config.name} has no audio; switch its microphone on in the camera's settings"
            raise CaptureError(message, "rejection")
        if time.monotonic() >= deadline:  # FFmpeg raises nothing when its wait for the first packet times out
            raise TimeoutError
        loss_counter = UdpLossCounter() if session.uses_udp else None
        sender = start_decoder(config.name, container, config.block_ms, loss_counter)
        on_failure.pop_all()
    log_suffix = " over UDP" * session.uses_udp
    log_suffix += "; it sends audio only with its video, which is discarded" * session.includes_video
    sender.header = sender.header._replace(log_suffix=log_suffix)
    return sender


def _start_verified_relay(config: CameraConfig) -> str:
    """Connect to the camera, verify its certificate if it uses TLS, and return the relay's URL."""
    from detector.audio.capture import rtsp_relay  # imported on demand: ssl needs several megabytes

    connection = rtsp_relay.connect_to_camera(config, AUDIO_ONLY_TIMEOUT_S, verifies_authority=not config.fingerprints)
    if config.fingerprints and (fingerprint := rtsp_relay.get_fingerprint(connection)) not in config.fingerprints:
        connection.close()
        raise CaptureError(
            f"the certificate of {config.name} is not in microphone.cert_fingerprints; "
            f"if it is the camera's, add {fingerprint}",
            "rejection",
        )
    return rtsp_relay.start_relay(connection, config.url)


@contextlib.contextmanager
def _capture_error_log(log_lines: list[str]) -> Iterator[None]:
    """Append FFmpeg's errors to `log_lines`. Only they name a rejected request. They may contain secrets."""
    av_logging = import_pyav().logging
    av_logging.set_level(av_logging.ERROR)
    av_logging.set_skip_repeated(False)
    with av_logging.Capture() as records:
        try:
            yield
        finally:
            av_logging.set_level(None)
            log_lines += [message for _, _, message in records]


def _parse_rejection(error: Exception, error_log: str) -> Rejection | None:
    if match := re.search(r"method ([A-Z]+) failed: (\d{3})", error_log):
        return Rejection(match[1], int(match[2]))
    if isinstance(error, import_pyav().HTTPBadRequestError):  # FFmpeg logs only the statuses above 400
        return Rejection(UNKNOWN_METHOD, HTTPStatus.BAD_REQUEST)
    return Rejection("SETUP", UNSUPPORTED_TRANSPORT) if "Nonmatching transport" in error_log else None


def _is_login_failure(rejection: Rejection) -> bool:
    """A camera may also answer 403 to the SETUP of a talkback track, after a successful login."""
    is_forbidden = rejection.status == HTTPStatus.FORBIDDEN and rejection.method != "SETUP"
    return is_forbidden or rejection.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.TOO_MANY_REQUESTS)


def _create_trust_error(config: CameraConfig, error_log: str) -> CaptureError:
    from detector.audio.capture import rtsp_relay

    fingerprint = "its fingerprint"
    with (
        contextlib.suppress(OSError),
        rtsp_relay.connect_to_camera(config, AUDIO_ONLY_TIMEOUT_S, verifies_authority=False) as connection,
    ):
        fingerprint = rtsp_relay.get_fingerprint(connection)
    cause = "is for another host name" if "hostname" in error_log else "is not trusted, or has expired"
    return CaptureError(
        f"the certificate of {config.name} {cause}; set microphone.ca_file or, if it is the camera's, "
        f"add {fingerprint} to microphone.cert_fingerprints",
        "rejection",
    )


def _create_session_error(
    config: CameraConfig, rejection: Rejection | None, error: Exception, *, is_outage: bool
) -> CaptureError:
    if rejection is None:
        message = f"cannot receive {config.name}: {describe_error(error)}; check its address, login and network"
        return CaptureError(message, "outage" if is_outage else "rejection")
    if _is_login_failure(rejection):
        return CaptureError(
            f"{config.name} rejects the login (RTSP {rejection.status}); correct the user and the password, "
            "and check whether the camera has locked the account",
            "login",
        )
    remedies = {
        HTTPStatus.NOT_FOUND: "check the path in its address",
        UNSUPPORTED_TRANSPORT: "enable RTP over TCP (interleaved) in the camera's settings",
        **dict.fromkeys(BUSY_STATUSES, "it is busy or starting, so check how many clients it serves"),
    }
    remedy = remedies.get(rejection.status, "check its address and its RTSP settings")
    return CaptureError(f"{config.name} rejects {rejection.method} (RTSP {rejection.status}); {remedy}", "rejection")
