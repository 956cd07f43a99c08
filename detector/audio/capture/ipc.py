"""The pipe from a capture process to the daemon: its record format, and a bounded backlog for when it is full."""

import contextlib
import fcntl
import os
import select
import struct
import threading
import time
from collections import deque
from typing import NamedTuple

from detector.audio.sample_formats import SAMPLE_BYTES

MAX_BACKLOG_S = 10.0
PIPE_CAPACITY_S = 0.5
MAX_PIPE_BYTES = 1 << 20  # Linux's default limit for unprivileged users

RECORD_HEADER = struct.Struct("<IHddd?")


class RtpConfig(NamedTuple):
    name: str
    block_ms: int
    address: str
    port: int
    allowed_senders: list[str]  # empty to allow any
    payload_type: int
    encoding: str
    rate_hz: int
    channels: int
    media_section: str  # of the SDP file


class CameraConfig(NamedTuple):
    name: str  # `url` without its secrets
    block_ms: int
    url: str
    ca_file: str | None
    fingerprints: list[str]  # SHA-256 in hexadecimal; if there are any, they replace `ca_file`


class StreamHeader(NamedTuple):
    name: str
    rate_hz: int
    channels: int
    sample_format: str
    log_suffix: str = ""


class AudioRecord(NamedTuple):
    audio: bytes
    second_sender: str
    captured_at: float  # monotonic time of the newest frame
    dropped_s: float  # from the backlog, immediately before this record
    lost_s: float
    follows_gap: bool

    def to_bytes(self) -> bytes:
        sender = self.second_sender.encode()
        return RECORD_HEADER.pack(len(self.audio), len(sender), *self[2:]) + sender + self.audio


def pop_records(buffer: bytearray) -> list[AudioRecord]:
    """Remove and return the complete records at the start of `buffer`."""
    records = []
    offset = 0
    while len(buffer) >= offset + RECORD_HEADER.size:
        audio_length, sender_length, *fields = RECORD_HEADER.unpack_from(buffer, offset)
        audio_offset = offset + RECORD_HEADER.size + sender_length
        if len(buffer) < audio_offset + audio_length:
            break
        sender = buffer[offset + RECORD_HEADER.size : audio_offset].decode()
        offset = audio_offset + audio_length
        records.append(AudioRecord(bytes(buffer[audio_offset:offset]), sender, *fields))
    del buffer[:offset]
    return records


def resize_pipe(descriptor: int, size_bytes: int) -> None:
    if hasattr(fcntl, "F_SETPIPE_SZ"):
        with contextlib.suppress(OSError):  # not a pipe, or the user's pipe quota is exhausted
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, min(size_bytes, MAX_PIPE_BYTES))


class AudioSender:
    """Sends one stream's audio. `write` never blocks, and wakes no other thread unless the pipe is full.

    Beyond MAX_BACKLOG_S, the oldest audio is dropped and counted.
    """

    def __init__(self, header: StreamHeader) -> None:
        self.header = header
        self.frame_bytes = header.channels * SAMPLE_BYTES[header.sample_format]
        self.bytes_per_s = self.frame_bytes * header.rate_hz
        self.producer: object = None  # keeps a PortAudio stream from being garbage-collected
        self._pipe: int | None = None
        self._unsent = b""  # the remainder of a partially written record
        self._backlog: deque[AudioRecord] = deque()
        self._backlog_bytes = 0
        self._dropped_s = 0.0
        self._written_at = time.monotonic()
        self._pipe_full = threading.Condition(threading.Lock())

    def write(self, audio: bytes, *, lost_s: float = 0.0, follows_gap: bool = False, second_sender: str = "") -> None:
        with self._pipe_full:
            self._written_at = time.monotonic()
            self._backlog.append(AudioRecord(audio, second_sender, self._written_at, 0.0, lost_s, follows_gap))
            self._backlog_bytes += len(audio)
            while self._backlog_bytes > MAX_BACKLOG_S * self.bytes_per_s:
                dropped_bytes = len(self._backlog.popleft().audio)
                self._backlog_bytes -= dropped_bytes
                self._dropped_s += dropped_bytes / self.bytes_per_s
            if not self._flush_backlog():
                self._pipe_full.notify()

    def send_until_idle(self, pipe: int, idle_timeout_s: float) -> None:
        """Drain the backlog into `pipe` until there is no `write` for `idle_timeout_s`. Raises BrokenPipeError."""
        os.set_blocking(pipe, False)
        resize_pipe(pipe, round(PIPE_CAPACITY_S * self.bytes_per_s))
        self._pipe = pipe
        while (remaining_s := self._written_at + idle_timeout_s - time.monotonic()) > 0:
            with self._pipe_full:
                if self._flush_backlog():
                    self._pipe_full.wait(remaining_s)
                    continue
            select.select([], [pipe], [], remaining_s)

    def _flush_backlog(self) -> bool:
        """Write until the pipe is full. Return whether the backlog is empty."""
        if self._pipe is None:
            return False
        while self._unsent or self._backlog:
            if not self._unsent:
                record = self._backlog.popleft()
                self._backlog_bytes -= len(record.audio)
                if self._dropped_s:
                    record = record._replace(dropped_s=self._dropped_s, follows_gap=True)
                    self._dropped_s = 0.0
                self._unsent = record.to_bytes()
            try:
                self._unsent = self._unsent[os.write(self._pipe, self._unsent) :]
            except BlockingIOError:
                return False
        return True


class PacketBatcher:
    """Joins a network stream's packets into blocks of `block_ms`."""

    def __init__(self, sender: AudioSender, block_ms: int) -> None:
        self._sender = sender
        self._block_bytes = sender.bytes_per_s * block_ms // 1000
        self._audio = bytearray()
        self._lost_s = 0.0
        self._follows_gap = False

    def add_audio(self, audio: bytes, second_sender: str = "") -> None:
        self._audio += audio
        if len(self._audio) >= self._block_bytes:
            self._write_block(second_sender)

    def record_loss(self, lost_s: float, *, is_gap: bool) -> None:
        if is_gap and self._audio:
            self._write_block("")
        self._lost_s += lost_s
        self._follows_gap |= is_gap

    def _write_block(self, second_sender: str) -> None:
        audio = bytes(self._audio)
        self._sender.write(audio, lost_s=self._lost_s, follows_gap=self._follows_gap, second_sender=second_sender)
        self._audio.clear()
        self._lost_s = 0.0
        self._follows_gap = False
