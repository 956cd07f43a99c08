"""Relays one RTSP connection over loopback, for what FFmpeg cannot do: pin a certificate, and skip a talkback track."""

import contextlib
import hashlib
import re
import select
import socket
import ssl
import threading
from urllib.parse import urlsplit

from detector.audio.capture.ipc import CameraConfig
from detector.audio.capture.sdp import hide_talkback_tracks

LOOPBACK = "127.0.0.1"
DEFAULT_PORTS = {"rtsp": 554, "rtsps": 322}
READ_BYTES = 1 << 16  # more than a TLS record, so that no decrypted data remains hidden from `select`
MAX_RESPONSE_BYTES = 1 << 16


def connect_to_camera(config: CameraConfig, timeout_s: float, *, verifies_authority: bool) -> socket.socket:
    """Connect to `config.url`. Without `verifies_authority`, check the fingerprint before sending anything over TLS."""
    parts = urlsplit(config.url)
    connection = socket.create_connection((parts.hostname, parts.port or DEFAULT_PORTS[parts.scheme]), timeout_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    if parts.scheme == "rtsp":
        return connection
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verifies_authority:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif config.ca_file:
        context.load_verify_locations(config.ca_file)
    else:
        context.load_default_certs()
    context.set_ciphers("DEFAULT")  # older cameras have no forward secrecy
    return context.wrap_socket(connection, server_hostname=parts.hostname)


def get_fingerprint(connection: socket.socket) -> str:
    """Return the SHA-256 of the peer's certificate in hexadecimal, or "" if `connection` has none."""
    certificate = connection.getpeercert(binary_form=True) if isinstance(connection, ssl.SSLSocket) else None
    return hashlib.sha256(certificate).hexdigest() if certificate else ""


def start_relay(camera: socket.socket, url: str) -> str:
    """Relay the next local connection to `camera`, which the relay then owns. Return `url` with the relay's address.

    The relay adds no credentials, so another local client gains only what a direct connection would give it.
    """
    listener = socket.create_server((LOOPBACK, 0))
    listener.settimeout(camera.gettimeout())
    parts = urlsplit(url)
    user_info, at_sign, _ = parts.netloc.rpartition("@")
    path = url.removeprefix(f"{parts.scheme}://{parts.netloc}")
    relay_url = f"rtsp://{user_info}{at_sign}{LOOPBACK}:{listener.getsockname()[1]}{path}"
    threading.Thread(target=_serve_client, args=(listener, camera), daemon=True).start()
    return relay_url


def _serve_client(listener: socket.socket, camera: socket.socket) -> None:
    with camera, contextlib.suppress(OSError):  # FFmpeg reports the closed connection
        try:
            client = listener.accept()[0]
        finally:
            # Keep the port until the process exits. Another user could otherwise bind it, and receive FFmpeg's login.
            listener.detach()
        with client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            _copy_data(client, camera)


def _copy_data(client: socket.socket, camera: socket.socket) -> None:
    """Copy in both directions until either side closes its connection."""
    timeout_s = camera.gettimeout()
    camera.setblocking(False)  # a readable TLS socket may hold only a session ticket, or part of a record
    response_filter = SdpResponseFilter()
    while True:
        for source in select.select([client, camera], [], [])[0]:
            try:
                data = source.recv(READ_BYTES)
            except ssl.SSLWantReadError, BlockingIOError:
                continue
            if not data:
                return
            if source is camera:
                client.sendall(response_filter.push(data))
            else:
                camera.settimeout(timeout_s)
                camera.sendall(data)
                camera.setblocking(False)


class SdpResponseFilter:
    """Applies `hide_talkback_tracks` to a camera's session description, and passes everything after it through."""

    def __init__(self) -> None:
        self._buffer = b""
        self._is_done = False

    def push(self, data: bytes) -> bytes:
        """Add `data` from the camera, and return the bytes that are ready for the client."""
        self._buffer += data
        output = b""
        while not self._is_done and (header_end := re.search(rb"\r?\n\r?\n", self._buffer)):
            header = self._buffer[: header_end.end()]
            content_length = re.search(rb"(?im)^Content-Length: *(\d{1,9})", header)
            end_index = len(header) + (int(content_length[1]) if content_length else 0)
            if len(self._buffer) < end_index:
                break
            body = self._buffer[len(header) : end_index].decode("latin-1")
            output += header + hide_talkback_tracks(body).encode("latin-1")
            self._buffer = self._buffer[end_index:]
            self._is_done = "\nm=" in body
        if self._is_done or len(self._buffer) > MAX_RESPONSE_BYTES:
            output += self._buffer
            self._buffer = b""
            self._is_done = True
        return output
