"""Receives and reorders the RTP packets of one sender, in the capture process.

FFmpeg would mix the packets of all senders, so it gets only those selected here, and only if they need a decoder.
"""

import ipaddress
import itertools
import math
import socket
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from detector.audio.capture.ipc import AudioSender, PacketBatcher, RtpConfig, StreamHeader
from detector.errors import InputError

HEADER = struct.Struct(">BBHII")
VERSION = 2
RTCP_TYPES = range(72, 77)  # RTCP packet types, as read from the payload type field
SEQUENCE_MODULUS = 1 << 16
TIMESTAMP_MODULUS = 1 << 32
MAX_DATAGRAM_BYTES = 1 << 16
RECEIVE_BUFFER_BYTES = 1 << 20
IP_ADD_SOURCE_MEMBERSHIP = 39  # Linux's value

REORDER_TIMEOUT_S = 0.04
MAX_PENDING_PACKETS = 500
MAX_SEQUENCE_JUMP = 3000  # a larger jump means that the sender has restarted
SENDER_TIMEOUT_S = 1.5
SECOND_SENDER_REPORT_DURATION_S = 10.0
FIRST_PACKET_TIMEOUT_S = 2.0
MAX_CONCEALED_LOSS_S = 0.1
PCM_FORMATS = {"L16": "s16be", "L24": "s24be"}


class Packet(NamedTuple):
    payload_type: int
    sequence_number: int
    timestamp: int
    ssrc: int
    payload: bytes
    datagram: bytes


class OrderedPacket(NamedTuple):
    packet: Packet
    missing_count: int | None  # packets lost immediately before it; None at the start of a stream
    second_sender: str


def parse_packet(datagram: bytes) -> Packet | None:
    """Return None unless `datagram` is an RTP packet with a payload."""
    if len(datagram) < HEADER.size:
        return None
    flags, marker_and_type, sequence_number, timestamp, ssrc = HEADER.unpack_from(datagram)
    payload_type = marker_and_type & 0x7F
    if flags >> 6 != VERSION or payload_type in RTCP_TYPES:
        return None
    offset = HEADER.size + 4 * (flags & 0x0F)  # skip the CSRC list
    if flags & 0x10:  # skip the header extension
        offset += 4 + 4 * int.from_bytes(datagram[offset + 2 : offset + 4])
    padding = datagram[-1] if flags & 0x20 else 0
    payload = datagram[offset : max(len(datagram) - padding, 0)]
    return Packet(payload_type, sequence_number, timestamp, ssrc, payload, datagram) if payload else None


class ReorderBuffer:
    """Orders the packets of the first sender, and ignores other senders until it is silent for SENDER_TIMEOUT_S."""

    def __init__(self) -> None:
        self._sender = ("", 0)
        self._received_at = -math.inf
        self._next_sequence_number = 0
        self._pending: dict[int, Packet] = {}
        self._pending_since = 0.0
        self._second_sender = ""
        self._second_sender_at = -math.inf

    def push(self, packet: Packet, host: str, now: float) -> list[OrderedPacket]:
        """Add `packet` from `host`, and return the packets that are now ready, in order."""
        sender = (host, packet.ssrc)
        has_timed_out = now - self._received_at > SENDER_TIMEOUT_S
        if sender != self._sender and not has_timed_out:
            self._second_sender = host
            self._second_sender_at = now
            return []
        if sender != self._sender:
            self._sender = sender
            self._second_sender_at = -math.inf
            return self._start_stream(packet, now)
        distance = (packet.sequence_number - self._next_sequence_number) % SEQUENCE_MODULUS
        if distance > MAX_SEQUENCE_JUMP:
            is_late = SEQUENCE_MODULUS - distance < MAX_PENDING_PACKETS and not has_timed_out
            return [] if is_late else self._start_stream(packet, now)
        self._received_at = now
        if not self._pending:
            self._pending_since = now
        self._pending[packet.sequence_number] = packet
        return self._pop_ready_packets(now)

    def _start_stream(self, packet: Packet, now: float) -> list[OrderedPacket]:
        self._received_at = now
        self._pending.clear()
        self._next_sequence_number = (packet.sequence_number + 1) % SEQUENCE_MODULUS
        return [OrderedPacket(packet, None, "")]

    def _pop_ready_packets(self, now: float) -> list[OrderedPacket]:
        second_sender = self._second_sender if now - self._second_sender_at < SECOND_SENDER_REPORT_DURATION_S else ""
        ready = []
        while self._pending:
            expected = self._next_sequence_number
            missing_count = 0
            if expected not in self._pending:
                if now - self._pending_since < REORDER_TIMEOUT_S and len(self._pending) < MAX_PENDING_PACKETS:
                    break
                missing_count = min((number - expected) % SEQUENCE_MODULUS for number in self._pending)
            packet = self._pending.pop((expected + missing_count) % SEQUENCE_MODULUS)
            self._next_sequence_number = (packet.sequence_number + 1) % SEQUENCE_MODULUS
            self._pending_since = now
            ready.append(OrderedPacket(packet, missing_count, second_sender))
        return ready


def receive_packets(config: RtpConfig) -> Iterator[OrderedPacket]:
    """Wait for the stream's first valid packet, and return an endless iterator that starts with it."""
    try:
        receiver = _bind_socket(config.address, config.port, config.allowed_senders)
    except OSError as error:
        raise InputError(
            f"cannot receive {config.name}: {error.strerror}; give a free port on an address of this box"
        ) from None
    packets = _read_packets(receiver, config)
    return itertools.chain([next(packets)], packets)


def open_pcm_stream(config: RtpConfig, packets: Iterator[OrderedPacket]) -> AudioSender:
    sender = AudioSender(StreamHeader(config.name, config.rate_hz, config.channels, PCM_FORMATS[config.encoding]))
    threading.Thread(target=forward_pcm, args=(packets, sender, config.block_ms), daemon=True).start()
    return sender


def forward_pcm(packets: Iterable[OrderedPacket], sender: AudioSender, block_ms: int) -> None:
    """Write `packets` to `sender`, concealing short losses. Sequence numbers measure loss, since timestamps jitter."""
    batcher = PacketBatcher(sender, block_ms)
    history = bytearray()
    max_history_bytes = round(MAX_CONCEALED_LOSS_S * sender.bytes_per_s)
    for packet, missing_count, second_sender in packets:
        audio = packet.payload + bytes(-len(packet.payload) % sender.frame_bytes)  # pad to complete frames
        missing_bytes = (missing_count or 0) * len(audio)
        if missing_count is None or missing_bytes > len(history):
            batcher.record_loss(missing_bytes / sender.bytes_per_s, is_gap=True)
        elif missing_count:  # repeating the previous audio distorts the spectrum less than a splice or silence
            batcher.record_loss(missing_bytes / sender.bytes_per_s, is_gap=False)
            batcher.add_audio(bytes(history[-missing_bytes:]), second_sender)
        batcher.add_audio(audio, second_sender)
        history += audio
        del history[:-max_history_bytes]


def _read_packets(receiver: socket.socket, config: RtpConfig) -> Iterator[OrderedPacket]:
    """Raise InputError if only mismatched packets arrive for FIRST_PACKET_TIMEOUT_S. Later ones are ignored."""
    reorder_buffer = ReorderBuffer()
    deadline = time.monotonic() + FIRST_PACKET_TIMEOUT_S
    while True:
        datagram, (host, *_) = receiver.recvfrom(MAX_DATAGRAM_BYTES)
        now = time.monotonic()
        packet = parse_packet(datagram)
        if config.allowed_senders and host not in config.allowed_senders:
            mismatch = f"only from {host}, which is not its `sender`; correct one of the two"
        elif packet is None:
            mismatch = "packets that are not RTP; check the sender's protocol and port"
        elif packet.payload_type != config.payload_type:
            mismatch = f"payload type {packet.payload_type}, not {config.payload_type}; declare what the sender uses"
        else:
            deadline = math.inf
            yield from reorder_buffer.push(packet, host, now)
            continue
        if now > deadline:
            raise InputError(f"{config.name} receives {mismatch}")


def _bind_socket(address: str, port: int, allowed_senders: list[str]) -> socket.socket:
    ip = ipaddress.ip_address(address)
    receiver = socket.socket(socket.AF_INET if ip.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM)
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, ip.is_multicast)
    receiver.bind((address, port))
    if ip.is_multicast:
        membership = ip.packed + bytes(4)  # the routing table selects the interface
        if ip.version == 6:
            receiver.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, membership)
        elif not allowed_senders:
            receiver.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
        else:
            for sender in allowed_senders:
                receiver.setsockopt(socket.IPPROTO_IP, IP_ADD_SOURCE_MEMBERSHIP, membership + socket.inet_aton(sender))
    return receiver
