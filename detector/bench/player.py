"""Plays a recording on an output device, and records when each block was written."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detector.audio.capture.devices import Device, import_sounddevice
from detector.audio.files import AudioFile
from detector.audio.preprocessor import Preprocessor
from detector.bench.envelope import compute_envelope
from detector.core.types import FloatArray
from detector.errors import InputError

BLOCK_DURATION_S = 0.01
BUFFER_DURATION_S = 0.08  # a shorter buffer underruns on a busy machine


@dataclass(frozen=True)
class Playback:
    envelope: FloatArray
    timeline: FloatArray  # rows of a position in the recording and the time at which it was written to the device
    output_latency_s: float  # as the driver reports it


def play_recording(path: Path, device: Device, should_stop: Callable[[], bool]) -> Playback:
    sounddevice = import_sounddevice()
    envelopes = []
    write_times = []
    position_s = 0.0
    stream_options = device.rate_hz, 0, device.index, device.channels, "float32", BUFFER_DURATION_S
    try:
        with AudioFile(path) as file, sounddevice.OutputStream(*stream_options) as stream:
            output_latency_s = float(stream.latency)
            preprocessor = Preprocessor(file.rate_hz, file.channels, device.rate_hz)
            for block in file.read_blocks(BLOCK_DURATION_S):
                if should_stop():
                    break
                samples = np.repeat(preprocessor.push(block)[:, :1], device.channels, axis=1)
                stream.write(samples)
                position_s += len(samples) / device.rate_hz
                write_times.append((position_s, time.monotonic()))
                envelopes.append(compute_envelope(samples, device.rate_hz, position_s))
    except sounddevice.PortAudioError as error:
        raise InputError(f"cannot play on {device.name!r}: {error}; check that it is free") from None
    envelope = np.concatenate(envelopes)
    timeline = _remove_jitter(np.array(write_times))
    envelope[:, 0] = np.interp(envelope[:, 0], *timeline.T)
    return Playback(envelope, timeline, output_latency_s)


def _remove_jitter(timeline: FloatArray) -> FloatArray:
    """Replace each clock offset in `timeline` with its minimum over one second, because writes return in bursts."""
    offsets = np.pad(timeline[:, 1] - timeline[:, 0], round(0.5 / BLOCK_DURATION_S), "edge")
    min_offsets = np.lib.stride_tricks.sliding_window_view(offsets, len(offsets) - len(timeline) + 1).min(axis=1)
    return np.column_stack([timeline[:, 0], timeline[:, 0] + min_offsets])
