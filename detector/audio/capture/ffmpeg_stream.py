"""Decodes RTSP cameras and compressed RTP streams with PyAV, in the capture process."""

import contextlib
import io
import itertools
import os
import re
import socket
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from detector.audio.capture.ipc import AudioSender, PacketBatcher, RtpConfig, StreamHeader
from detector.audio.capture.rtp import SEQUENCE_MODULUS, TIMESTAMP_MODULUS, OrderedPacket
from detector.audio.sample_formats import SAMPLE_BYTES
from detector.errors import InputError, MissingDependencyError, format_missing_extra

LOOPBACK = "127.0.0.1"
LOW_LATENCY_OPTIONS = {"analyzeduration": "1", "probesize": "32", "reorder_queue_size": "0"}
SAMPLE_FORMATS = {"u8": "u8", "s16": "s16le", "s32": "s32le", "flt": "f32le", "dbl": "f64le"}
TYPE_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}  # by sample size in bytes
MAX_CONSECUTIVE_BAD_PACKETS = 50
MIN_GAP_S = 0.1
MAX_REPORTED_LOSS_S = 2.0


class _RelayState:
    """Passes packet losses and the second sender from the relay thread to the decoder thread."""

    def __init__(self) -> None:
        self.clock_hz = 1
        self.lost_ticks: deque[float] = deque()
        self.second_sender = ""

    def pop_losses_s(self, _frame: Any) -> Iterator[float]:
        """Yield the duration of each loss since the previous frame."""
        while self.lost_ticks:
            yield self.lost_ticks.popleft() / self.clock_hz


class UdpLossCounter:
    """Measures the losses in an RTSP session over UDP, where FFmpeg reports a missing packet only in its log.

    A jump in the timestamps is no evidence by itself, because a camera's timestamps jitter.
    """

    second_sender = ""

    def __init__(self) -> None:
        self._log_records: list[tuple[int, str, str]] | None = None
        self._expected_time_s = 0.0

    def pop_losses_s(self, frame: Any) -> Iterator[float]:
        """Yield the duration of the loss before `frame`, if any. The first call starts to capture this thread's log."""
        if self._log_records is None:
            av_logging = import_pyav().logging
            av_logging.set_level(av_logging.WARNING)
            self._log_records = av_logging.Capture().__enter__()  # until the process exits
        time_s = self._expected_time_s if frame.time is None else frame.time
        if time_s > self._expected_time_s and any("RTP: missed" in message for *_, message in self._log_records):
            yield time_s - self._expected_time_s
        self._log_records.clear()
        self._expected_time_s = time_s + frame.samples / frame.sample_rate


type LossCounter = _RelayState | UdpLossCounter


def open_encoded_stream(config: RtpConfig, packets: Iterator[OrderedPacket]) -> AudioSender:
    """Decode `packets`. FFmpeg reads RTP only from a socket, so they are relayed over loopback."""
    av = import_pyav()
    port = _find_free_port()
    state = _RelayState()
    threading.Thread(target=_relay_packets, args=(packets, port, state), daemon=True).start()
    sdp = f"v=0\nc=IN IP4 {LOOPBACK}\n" + re.sub(r"(?m)^(c=|a=source-filter|a=rtcp:).*\n?", "", config.media_section)
    sdp = re.sub(r"m=audio .*", f"m=audio {port} RTP/AVP {config.payload_type}", sdp)
    options = LOW_LATENCY_OPTIONS | {"protocol_whitelist": "udp,rtp", "localaddr": LOOPBACK}
    try:
        container = av.open(io.BytesIO(sdp.encode()), "r", "sdp", options)
        state.clock_hz = round(1 / container.streams.audio[0].time_base)
        return start_decoder(config.name, container, config.block_ms, state)
    except (av.FFmpegError, StopIteration, IndexError) as error:
        cause = describe_error(error)
        raise InputError(f"cannot decode {config.name}: {cause}; save its SDP file from the sender again") from None


def _find_free_port() -> int:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _relay_packets(packets: Iterator[OrderedPacket], port: int, state: _RelayState) -> None:
    relay = socket.socket(type=socket.SOCK_DGRAM)
    relay.bind((LOOPBACK, 0))
    previous_timestamp = 0
    for index, (packet, missing_count, second_sender) in enumerate(packets):
        if missing_count:
            elapsed_ticks = (packet.timestamp - previous_timestamp) % TIMESTAMP_MODULUS
            state.lost_ticks.append(elapsed_ticks * missing_count / (missing_count + 1))
        previous_timestamp = packet.timestamp
        state.second_sender = second_sender
        # Renumber the packets, or FFmpeg would drop them after the sender restarts.
        sequence_number = (index % SEQUENCE_MODULUS).to_bytes(2)
        relay.sendto(packet.datagram[:2] + sequence_number + packet.datagram[4:], (LOOPBACK, port))


def import_pyav() -> Any:
    try:
        import av
    except ImportError:
        raise MissingDependencyError(format_missing_extra("network")) from None
    return av


def describe_error(error: Exception) -> str:
    """Avoid `str(error)`, which would include the password."""
    if isinstance(error, TimeoutError | import_pyav().ExitError):
        return "it sends no audio"
    return getattr(error, "strerror", None) or "it gives no audio that can be decoded"


def start_decoder(name: str, container: Any, block_ms: int, state: LossCounter | None = None) -> AudioSender:
    frames = _decode_frames(container)
    first_frame = next(frames)
    sender = AudioSender(StreamHeader(name, *_get_frame_format(first_frame)))
    arguments = (itertools.chain([first_frame], frames), sender, state or _RelayState(), block_ms)
    threading.Thread(target=_forward_frames, args=arguments, daemon=True).start()
    return sender


def _decode_frames(container: Any) -> Iterator[Any]:
    """Decode the first audio track of `container` that delivers audio, skipping corrupt packets.

    A talkback track delivers none, and FFmpeg does not tell it apart from the microphone's.
    """
    tracks = [track for track in container.streams.audio if track.codec_context]
    for track in tracks:
        track.codec_context.thread_count = 1
    selected_index = None
    bad_packet_count = 0
    for packet in container.demux(tracks) if tracks else ():
        if selected_index not in (None, packet.stream_index):
            continue
        try:
            frames = packet.decode()
        except import_pyav().FFmpegError:
            bad_packet_count += 1
            if bad_packet_count > MAX_CONSECUTIVE_BAD_PACKETS:
                return
        else:
            bad_packet_count = 0
            selected_index = packet.stream_index if frames else selected_index
            yield from frames


def _forward_frames(frames: Iterator[Any], sender: AudioSender, state: LossCounter, block_ms: int) -> None:
    """Write `frames` to `sender`, ignoring timestamps: cameras derive them from a wall clock, so they jitter."""
    batcher = PacketBatcher(sender, block_ms)
    header = sender.header
    mismatch_count = 0
    with contextlib.suppress(import_pyav().FFmpegError):  # the daemon restarts the process after any exit
        for frame in frames:
            # A corrupt packet may decode in another format. If that persists, the camera has been reconfigured.
            has_same_format = _get_frame_format(frame) == (header.rate_hz, header.channels, header.sample_format)
            mismatch_count = 0 if has_same_format else mismatch_count + 1
            if mismatch_count > MAX_CONSECUTIVE_BAD_PACKETS:
                break
            for lost_s in state.pop_losses_s(frame):
                batcher.record_loss(min(lost_s, MAX_REPORTED_LOSS_S), is_gap=lost_s > MIN_GAP_S)
            if has_same_format:
                batcher.add_audio(_interleave_channels(frame, SAMPLE_BYTES[header.sample_format]), state.second_sender)
    os._exit(1)


def _get_frame_format(frame: Any) -> tuple[int, int, str]:
    return frame.sample_rate, frame.layout.nb_channels, SAMPLE_FORMATS[frame.format.packed.name]


def _interleave_channels(frame: Any, sample_bytes: int) -> bytes:
    """Replace av.AudioResampler, which would start one thread per core."""
    channels = frame.layout.nb_channels
    if channels == 1 or not frame.format.is_planar:
        return bytes(frame.planes[0])[: frame.samples * channels * sample_bytes]
    type_code: Any = TYPE_CODES[sample_bytes]
    samples = memoryview(bytearray(frame.samples * channels * sample_bytes)).cast(type_code)
    for channel, plane in enumerate(frame.planes):
        samples[channel::channels] = memoryview(bytes(plane)[: frame.samples * sample_bytes]).cast(type_code)
    return samples.tobytes()
