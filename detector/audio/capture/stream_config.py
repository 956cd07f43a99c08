"""Parses an RTSP URL, an RTP URL or an SDP file into the arguments for a capture process."""

import ipaddress
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, urlsplit

from msgspec import Meta

from detector.audio.capture.ipc import CameraConfig, RtpConfig
from detector.audio.capture.sdp import is_output_section, split_sections
from detector.audio.url_redaction import escape_camera_url, redact_input_name
from detector.errors import InputError
from detector.settings import parser
from detector.settings.microphones import MicrophoneSettings
from detector.table_reader import read_lines

MAX_SDP_SIZE_MIB = 1
FINGERPRINT_DIGIT_COUNT = 64
COMFORT_NOISE_TYPE = "13"
STATIC_PCM_TYPES = {10: ("L16", "44100", "2"), 11: ("L16", "44100", "1")}  # payload types that need no rtpmap
INVALID_URL_MESSAGE = (
    "not a stream that can be received; write rtsp://USER:PASSWORD@HOST/PATH or rtp://ADDRESS:PORT?FORMAT"
)
INVALID_SDP_MESSAGE = "not an SDP file with an audio stream; save it from the sender again"


@dataclass(frozen=True)
class RtpFormat:
    """The query of an RTP URL. Packets do not describe their format, so it must be declared in full."""

    encoding: Literal["l16", "l24"]
    rate_hz: Annotated[int, Meta(ge=8000, le=192_000)]
    channels: Annotated[int, Meta(ge=1, le=64)]
    payload_type: Annotated[int, Meta(ge=0, le=127)]
    sender: str | None = None


def parse_stream_address(address: str, settings: MicrophoneSettings) -> tuple[Literal["rtp", "rtsp"], dict[str, Any]]:
    name = redact_input_name(address)
    try:
        if re.match(r"\s*rtsps?://", address, re.IGNORECASE):
            return "rtsp", _build_camera_config(name, escape_camera_url(address), settings)._asdict()
        is_file = address.lower().endswith(".sdp") and name == address
        sdp = "".join(read_lines(Path(address), MAX_SDP_SIZE_MIB)) if is_file else _convert_url_to_sdp(address)
        return "rtp", _parse_sdp(sdp, name, settings.block_ms)._asdict()
    except (ValueError, InputError) as error:
        raise InputError(f"input {name}: {error}") from None


def _build_camera_config(name: str, url: str, settings: MicrophoneSettings) -> CameraConfig:
    try:
        _ = urlsplit(url).port
    except ValueError:  # its message would quote the URL
        raise ValueError(INVALID_URL_MESSAGE) from None
    if settings.ca_file:
        _validate_ca_file(settings.ca_file)
    if not url.startswith("rtsps:"):
        return CameraConfig(name, settings.block_ms, url, ca_file=None, fingerprints=[])
    ca_file = str(settings.ca_file) if settings.ca_file else ssl.get_default_verify_paths().cafile
    fingerprints = [re.sub(r"\W", "", text).lower()[-FINGERPRINT_DIGIT_COUNT:] for text in settings.cert_fingerprints]
    return CameraConfig(name, settings.block_ms, url, ca_file, fingerprints)


def _validate_ca_file(path: Path) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        cause = "no certificate in PEM format" if isinstance(error, ssl.SSLError) else error.strerror
        raise ValueError(f"microphone.ca_file {path}: {cause}; give the cameras' authority as a PEM file") from None


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    try:
        return ipaddress.ip_address(host)
    except ValueError:  # do not quote `host`, which may be part of a password
        raise ValueError("it needs IP addresses: this box's own or a multicast group, and any sender's") from None


def _convert_url_to_sdp(url: str) -> str:
    """Return the SDP text that is equivalent to the rtp:// `url`."""
    try:
        parts = urlsplit(url.strip())
        port = parts.port
    except ValueError:  # its message would quote the URL
        raise ValueError(INVALID_URL_MESSAGE) from None
    if parts.scheme != "rtp" or not port or "@" in parts.path + parts.query:
        raise ValueError(INVALID_URL_MESSAGE)
    stream = parser.parse_document(RtpFormat, dict(parse_qsl(parts.query)))
    address = _parse_ip_address(parts.hostname or "127.0.0.1")
    lines = [
        f"c=IN IP{address.version} {address}",
        f"m=audio {port} RTP/AVP {stream.payload_type}",
        f"a=rtpmap:{stream.payload_type} {stream.encoding.upper()}/{stream.rate_hz}/{stream.channels}",
    ]
    if stream.sender:
        lines.append(f"a=source-filter: incl IN IP{address.version} {address} {_parse_ip_address(stream.sender)}")
    return "\n".join(lines)


def _parse_sdp(sdp: str, name: str, block_ms: int) -> RtpConfig:
    """Return the configuration of the first enabled audio stream in `sdp`, preferably not a talkback track."""
    session, *sections = split_sections("\n".join(" ".join(line.split()) for line in sdp.splitlines()))
    audio_sections = [section for section in sections if re.match(r"m=audio +(?!0\b)\d", section)]
    media = min(audio_sections, key=is_output_section, default="")
    all_lines = f"{media}\n{session}"  # media-level lines override session-level lines
    media_line = re.match(r"m=audio +(\d{1,5})\S* +\S+((?: +\d{1,3})+)", media)
    connection = re.search(r"(?m)^c=IN +IP[46] +([^/\s]+)", all_lines)
    if not media_line or not connection or not 0 < int(media_line[1]) < 2**16:
        raise ValueError(INVALID_SDP_MESSAGE)
    if re.search(r"(?m)^(a=crypto|m=audio .*SAVP)", media):
        raise ValueError("encrypted RTP (SRTP) is not supported; set the sender to RTP/AVP")
    payload_type = _select_payload_type(media_line[2].split(), media)
    rtpmap = re.search(rf"(?m)^a=rtpmap: *{payload_type} +([\w.-]+)/(\d{{4,6}})(?:/([1-9]\d?))?", media)
    encoding, rate_hz, channels = rtpmap.groups("1") if rtpmap else STATIC_PCM_TYPES.get(payload_type, ("", "0", "1"))
    if rtpmap and not int(rate_hz):
        raise ValueError(INVALID_SDP_MESSAGE)
    senders = re.search(r"(?m)^a=source-filter: *incl +IN +\S+ +\S+ +(.+)", all_lines)
    return RtpConfig(
        name=name,
        block_ms=block_ms,
        address=str(_parse_ip_address(connection[1])),
        port=int(media_line[1]),
        allowed_senders=[str(_parse_ip_address(sender)) for sender in senders[1].split()] if senders else [],
        payload_type=payload_type,
        encoding=encoding.upper(),
        rate_hz=int(rate_hz),
        channels=int(channels),
        media_section=media,
    )


def _select_payload_type(payload_types: list[str], media_section: str) -> int:
    """Return the first of `payload_types` that carries audio, as opposed to key tones or comfort noise."""
    signalling_types = re.findall(r"(?mi)^a=rtpmap: *(\d+) +(?:telephone-event|CN)/", media_section)
    return int(min(payload_types, key={COMFORT_NOISE_TYPE, *signalling_types}.__contains__))
