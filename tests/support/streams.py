"""RTP senders, a lossy network, a real RTSP server, and a fake camera with configurable quirks."""

import contextlib
import hashlib
import json
import random
import re
import socket
import ssl
import struct
import subprocess
import threading
import time

import trustme

from detector.threads import run_in_background
from tests.support.machine import allocate_port, is_listening, require_program, wait_until


@contextlib.contextmanager
def run_rtp_sender(path, port, codec, payload_type=97):
    source = ["-loglevel", "error", "-re", "-i", path, "-c:a", codec, "-payload_type", str(payload_type)]
    target = f"rtp://127.0.0.1:{port}?localaddr=127.0.0.1&pkt_size=400"
    with subprocess.Popen(
        [require_program("ffmpeg"), *source, "-f", "rtp", target], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def build_rtp_packet(sequence_number, payload, *, payload_type=97, timestamp=0, ssrc=1):
    return struct.pack(">BBHII", 0x80, payload_type, sequence_number % 2**16, timestamp % 2**32, ssrc) + payload


@contextlib.contextmanager
def send_packets(port, timed_packets, host="127.0.0.1"):
    """Send each (offset in seconds, packet) of `timed_packets` from the loopback address `host`."""

    def send_on_schedule(stop_event):
        started_at = time.monotonic()
        for offset_s, packet in timed_packets:
            if stop_event.wait(max(started_at + offset_s - time.monotonic(), 0)):
                return
            sender.sendto(packet, ("127.0.0.1", port))

    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.bind((host, 0))
        with run_in_background(send_on_schedule):
            yield


def compute_fingerprint(certificate):
    """Return the SHA-256 fingerprint of a trustme `certificate`, as OpenSSL prints it."""
    return (
        hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate.cert_chain_pems[0].bytes().decode()))
        .digest()
        .hex(":")
        .upper()
    )


class MediaServer(contextlib.AbstractContextManager):
    """MediaMTX on loopback, with TLS on a second port. Anyone may publish, and `box` may read."""

    def __init__(self, directory, password):
        self.port, self.tls_port, self.ca_file = allocate_port(), allocate_port(), directory / "cameras.pem"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
        self.fingerprint = compute_fingerprint(certificate)
        settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
            "rtspTransports": ["tcp"],
            "rtspEncryption": "optional",
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspsAddress": f"127.0.0.1:{self.tls_port}",
            "rtspServerKey": "server.pem",
            "rtspServerCert": "server.pem",
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": "box", "pass": password, "permissions": [{"action": "read"}]},
            ],
            "paths": {"all_others": None},
        }
        (directory / "mediamtx.yml").write_text(json.dumps(settings))
        self._log = directory / "mediamtx.log"
        with self._log.open("w") as log:
            # Older versions reject a Media over QUIC key in the file, so disable it through the environment.
            server = subprocess.Popen(
                [require_program("mediamtx"), "mediamtx.yml"], cwd=directory, stdout=log, env={"MTX_MOQ": "no"}
            )
        self._processes = [server]
        wait_until(lambda: is_listening(self.port) and is_listening(self.tls_port))

    @property
    def log(self):
        return self._log.read_text()

    def publish(self, path, *audio_options):
        """Publish the audio file `path` in a loop at /live, together with a video track."""
        command = [require_program("ffmpeg"), "-loglevel", "error", "-re", "-stream_loop", "-1", "-i", path]
        command += ["-re", "-f", "lavfi", "-i", "color=size=64x64:rate=10", "-c:v", "mpeg4", *audio_options]
        command += ["-f", "rtsp", "-rtsp_transport", "tcp", f"rtsp://127.0.0.1:{self.port}/live"]
        self._processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL))
        wait_until(lambda: re.search("is publishing|stream is available", self.log))

    def __exit__(self, *_):
        for process in reversed(self._processes):
            process.kill()
            process.wait()


class Relay(contextlib.AbstractContextManager):
    """Calls `forward_packet` with each datagram that arrives at `port`."""

    def __init__(self):
        self.port, self._is_open = allocate_port(), True
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        self.socket.bind(("127.0.0.1", self.port))
        self.socket.settimeout(0.1)
        self._thread = threading.Thread(target=self._receive_packets, daemon=True)
        self._thread.start()

    def _receive_packets(self):
        while self._is_open:
            with contextlib.suppress(OSError):
                self.forward_packet(self.socket.recv(2000))

    def __exit__(self, *_):
        self._is_open = False
        self._thread.join()
        self.socket.close()


class LossyRelay(Relay):
    """Drops `loss_probability` of the packets, and reorders others."""

    def __init__(self, target_port, loss_probability):
        self._target, self._loss_probability, self._delayed_packets = ("127.0.0.1", target_port), loss_probability, []
        self._random = random.Random(0)
        super().__init__()

    def forward_packet(self, packet):
        if self._random.random() >= self._loss_probability:
            self._delayed_packets.append(packet)
        while self._delayed_packets and self._random.random() > 0.2:
            self.socket.sendto(self._delayed_packets.pop(), self._target)


class FakeCamera(Relay):
    """Serves RTSP requests, and forwards the G.711 packets that arrive at `port`.

    `without_video` is its behaviour if only the audio track is set up: "play", "silent" or "refuse".
    `talkback` lists a `sendonly` track first, and is the status of its SETUP. `transport` is "tcp" or "udp".
    `statuses` maps a method to the status that rejects it. With a trustme `certificate`, it serves TLS.
    """

    SDP = "v=0\r\nm=video 0 RTP/AVP 26\r\na=control:video\r\n{}m=audio 0 RTP/AVP 0\r\na=control:audio\r\n"
    TALKBACK_SECTION = "m=audio 0 RTP/AVP 8\r\na=control:talkback\r\na=sendonly\r\n"

    def __init__(self, login="", without_video="play", talkback=None, transport="tcp", statuses=(), certificate=None):
        self._login, self._client, self.requests = login, None, []
        self._without_video, self._has_video = without_video, False
        self._talkback, self._transport, self._statuses = talkback, transport, dict(statuses)
        self._server = socket.create_server(("127.0.0.1", 0))
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificate.configure_cert(context)
            self._server = context.wrap_socket(self._server, server_side=True, do_handshake_on_connect=False)
        self.rtsp_port = self._server.getsockname()[1]
        threading.Thread(target=self._serve_clients, daemon=True).start()
        super().__init__()

    def forward_packet(self, packet):
        if (client := self._client) and self._transport == "tcp":
            client.sendall(struct.pack(">cBH", b"$", self._channel, len(packet)) + packet)
        elif client:
            self.socket.sendto(packet, ("127.0.0.1", self._channel))

    def disconnect_client(self):
        self._client.shutdown(socket.SHUT_RDWR)

    def _serve_clients(self):
        with contextlib.suppress(OSError):
            while True:
                with self._server.accept()[0] as client, contextlib.suppress(OSError):
                    while request := client.recv(4096).decode("latin-1"):
                        self._handle_request(client, request)
                self._client = None

    def _handle_request(self, client, request):
        if not (cseq := re.search(r"CSeq: \d+", request)):
            return
        self.requests.append(request.split()[:2])
        status, lines, body = "200 OK", [cseq[0], "Session: 1"], ""
        if self._login not in request:
            status, lines = "401 Unauthorized", [cseq[0], 'WWW-Authenticate: Basic realm="camera"']
        elif rejection_status := self._statuses.get(request.split()[0]):
            status = f"{rejection_status} Rejected"
        elif request.startswith("DESCRIBE"):
            body, self._has_video = self.SDP.format(self.TALKBACK_SECTION if self._talkback else ""), False
        elif request.startswith("PLAY") and self._without_video == "refuse" and not self._has_video:
            status = "455 Method Not Valid in This State"
        elif request.startswith("SETUP"):
            status = self._set_up_track(request, lines)
        client.sendall("\r\n".join([f"RTSP/1.0 {status}", *lines, f"Content-Length: {len(body)}", "", body]).encode())
        if request.startswith("PLAY") and status == "200 OK" and (self._has_video or self._without_video == "play"):
            self._client = client

    def _set_up_track(self, request, header_lines):
        """Add the transport to `header_lines`, and return the status."""
        channel = re.search(r"interleaved=(\d+)" if self._transport == "tcp" else r"client_port=(\d+)", request)
        if not channel:
            return "461 Unsupported Transport"
        server_ports = f";server_port={self.port}-{self.port}" * (self._transport == "udp")
        header_lines.append(re.search(r"Transport: [^\r]*", request)[0] + server_ports)
        self._has_video |= "/video" in request
        self._channel = int(channel[1])
        return f"{self._talkback} Talkback" if "/talkback" in request else "200 OK"

    def __exit__(self, *_):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        super().__exit__()
