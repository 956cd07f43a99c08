"""An audio source backed by a capture process, which is restarted whenever it exits or stalls."""

import contextlib
import json
import logging
import os
import queue
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal, cast

from detector.audio.capture.ipc import AudioRecord, StreamHeader, pop_records
from detector.audio.capture.retry_policy import CaptureError, FailureType, RetryPolicy
from detector.audio.padding import PaddingDecoder
from detector.audio.pcm import RateMonitor, decode_pcm
from detector.audio.source import Block
from detector.audio.url_redaction import redact_input_name
from detector.errors import InputError
from detector.throttled_log import ThrottledLogger

log = logging.getLogger(__name__)

type SourceType = Literal["device", "rtp", "rtsp"]

CAPTURE_COMMAND = (sys.executable, "-P", "-m", "detector.audio.capture.worker")
STREAM_OPEN_TIMEOUT_S = 15.0  # allows two connection attempts to a camera
DEVICE_OPEN_TIMEOUT_S = 6.0
DEVICE_STALL_TIMEOUT_S = 2.5
STREAM_STALL_TIMEOUT_S = 8.0  # audio delayed by the network may still arrive
EXIT_TIMEOUT_S = 0.2
MIN_REPORTED_DELAY_S = 30.0
READ_BYTES = 1 << 16


@dataclass
class _Stream:
    """The output of one capture process. The reading thread owns it until it sets `is_released`."""

    descriptor: int
    header: StreamHeader
    buffer: bytearray
    deadline: float  # for the next block
    records: deque[AudioRecord] = field(default_factory=deque)
    padding_decoder: PaddingDecoder = field(default_factory=PaddingDecoder)
    has_started: bool = False
    has_stalled: bool = False
    is_released: threading.Event = field(default_factory=threading.Event)


class ProcessSource:
    """A supervisor thread spawns and reaps the process, so `read` only ever waits for audio.

    `read` uses the pipe directly, which avoids waking a second thread for each block.
    """

    def __init__(self, source_type: SourceType, arguments: dict[str, Any]) -> None:
        """`arguments` are the keyword arguments of the capture worker's opener for `source_type`."""
        self._source_type = source_type
        self._arguments = arguments
        self._is_device = source_type == "device"
        self._name = redact_input_name(arguments["name"]) if self._is_device else arguments["name"]
        self._remedy = "its cable and its driver" if self._is_device else "the sender, the network and the format"
        self._process: subprocess.Popen[bytes] | None = None
        self._opened_streams: queue.SimpleQueue[_Stream | InputError] = queue.SimpleQueue()
        self._newest_stream: _Stream | None = None  # written by the supervisor
        self._stream: _Stream | None = None  # written by the reader
        self._rate_monitor = RateMonitor()
        self._retry_policy = RetryPolicy()
        self._throttled_log = ThrottledLogger(log)
        self._logged_traceback = ""
        self._stop_event = threading.Event()
        self.problem: str | None = None
        self._supervisor = threading.Thread(target=self._supervise_capture, name="capture", daemon=True)
        self._supervisor.start()

    def read(self, timeout_s: float) -> Block | None:
        deadline = time.monotonic() + timeout_s
        if not (stream := self._stream or self._acquire_stream(timeout_s)):
            return None
        stream.records += pop_records(stream.buffer)
        while not stream.records:
            if not select.select([stream.descriptor], [], [], max(deadline - time.monotonic(), 0))[0]:
                if time.monotonic() > stream.deadline:
                    self._release_stream(stream, has_stalled=True)
                return None
            if not (data := os.read(stream.descriptor, READ_BYTES)):
                self._release_stream(stream, has_stalled=False)
                return None
            stream.buffer += data
            stream.records += pop_records(stream.buffer)
        return self._pop_block(stream)

    def close(self) -> None:
        self._stop_event.set()
        if process := self._process:
            process.kill()
        if stream := self._newest_stream:
            self._release_stream(stream, has_stalled=False)
        self._supervisor.join(EXIT_TIMEOUT_S)

    def _acquire_stream(self, timeout_s: float) -> _Stream | None:
        try:
            result = self._opened_streams.get(timeout=timeout_s)
        except queue.Empty:
            return None
        if isinstance(result, InputError):
            raise result
        self._stream = result
        return result

    def _release_stream(self, stream: _Stream, *, has_stalled: bool) -> None:
        self._stream = None
        stream.has_stalled = has_stalled
        stream.is_released.set()

    def _pop_block(self, stream: _Stream) -> Block:
        """Join the pending records up to the next gap."""
        first = stream.records.popleft()
        records = [first]
        while stream.records and not stream.records[0].follows_gap:
            records.append(stream.records.popleft())
        header = stream.header
        samples = decode_pcm(b"".join(record.audio for record in records), header.sample_format, header.channels)
        lost_s = sum(record.lost_s for record in records)
        if not self._is_device:
            self._rate_monitor.push(len(samples) / header.rate_hz, records[-1].captured_at, lost_s + first.dropped_s)
        second_sender = records[-1].second_sender
        block = Block(
            stream.padding_decoder.push(samples),
            header.rate_hz,
            records[-1].captured_at,
            follows_gap=first.follows_gap or not stream.has_started,
            dropped_s=first.dropped_s,
            lost_s=lost_s,
            wrong_format=self._rate_monitor.error_message,
            second_sender=f"{second_sender} sends to {self._name} too, and is ignored" if second_sender else None,
        )
        stream.has_started = True
        stream.deadline = time.monotonic() + (DEVICE_STALL_TIMEOUT_S if self._is_device else STREAM_STALL_TIMEOUT_S)
        self.problem = None
        return block

    # The methods below run on the supervisor thread.

    def _supervise_capture(self) -> None:
        while not self._stop_event.is_set():
            failure_type: FailureType = "outage"
            try:
                problem = self._run_process()
            except OSError as error:
                problem = f"cannot start capture: {error.strerror}; check the box's memory and process limits"
            except CaptureError as error:
                problem = str(error).replace(repr(self._arguments["name"]), repr(self._name))
                failure_type = error.failure_type
            except InputError as error:
                self._opened_streams.put(error)
                return
            delay_s = self._retry_policy.record_failure(failure_type)
            if not self._stop_event.is_set():  # a process that `close` killed has not failed
                self.problem = problem + f" (retrying after {delay_s:.0f} s)" * (delay_s >= MIN_REPORTED_DELAY_S)
            self._stop_event.wait(delay_s)

    def _run_process(self) -> str:
        """Run one capture process until it fails, and return the problem.

        Raises CaptureError if it cannot open the input, and InputError if a retry cannot help.
        """
        pipe = subprocess.PIPE
        process = self._process = subprocess.Popen(CAPTURE_COMMAND, stdin=pipe, stdout=pipe, stderr=pipe)
        try:
            with cast(BinaryIO, process.stdin) as stdin:
                if self._stop_event.is_set():  # `close` ran during the spawn, so it has not killed this process
                    return ""
                stdin.write(json.dumps({"source_type": self._source_type, "arguments": self._arguments}).encode())
            return self._serve_stream(process)
        except TimeoutError:
            return f"{self._name!r} delivers no audio; check {self._remedy}"
        finally:
            process.kill()
            for output in (process.stdout, process.stderr):
                cast(BinaryIO, output).close()
            with contextlib.suppress(subprocess.TimeoutExpired):  # blocked in a driver; subprocess reaps it later
                process.wait(EXIT_TIMEOUT_S)

    def _serve_stream(self, process: subprocess.Popen[bytes]) -> str:
        """Lend the output of `process` to the reader, and return why it ended. Raises TimeoutError on a stall."""
        descriptor = cast(BinaryIO, process.stdout).fileno()
        deadline = time.monotonic() + (DEVICE_OPEN_TIMEOUT_S if self._is_device else STREAM_OPEN_TIMEOUT_S)
        line, newline, buffer = self._read_first_line(descriptor, deadline).partition(b"\n")
        if not newline:
            return self._diagnose_exit(process)
        response = json.loads(line)
        if error := response.get("error"):
            raise InputError(error) if response["is_fatal"] else CaptureError(error, response["failure_type"])
        self._retry_policy.record_success()
        message = "listening to {name!r}: {channels} channels at {rate_hz} Hz{log_suffix}".format_map(response)
        self._throttled_log.log_line(logging.INFO, message)
        if self._is_device:  # pin the name, so that a restart never opens a different device
            self._arguments |= {"name": response["name"], "exact_match": True}
        stream = self._newest_stream = _Stream(descriptor, StreamHeader(**response), buffer, deadline)
        self._opened_streams.put(stream)
        if not self._stop_event.is_set():
            stream.is_released.wait()
        if stream.has_stalled:
            raise TimeoutError
        return self._diagnose_exit(process)

    def _read_first_line(self, descriptor: int, deadline: float) -> bytearray:
        """Read until a newline or EOF. Raises TimeoutError at the monotonic time `deadline`."""
        buffer = bytearray()
        while b"\n" not in buffer:
            if not select.select([descriptor], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise TimeoutError
            if not (data := os.read(descriptor, READ_BYTES)):
                break
            buffer += data
        return buffer

    def _diagnose_exit(self, process: subprocess.Popen[bytes]) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(EXIT_TIMEOUT_S)
        stderr = cast(BinaryIO, process.stderr).fileno()
        output = os.read(stderr, READ_BYTES).decode(errors="replace") if select.select([stderr], [], [], 0)[0] else ""
        if "File " in output:  # a traceback, not a warning
            output = re.sub(r"0x[0-9a-f]+", "0x...", output)  # memory addresses differ between runs
            if output != self._logged_traceback:
                self._throttled_log.log_line(logging.ERROR, f"capture from {self._name!r} crashed:\n{output.rstrip()}")
            self._logged_traceback = output
            return f"capture from {self._name!r} crashed; report the traceback in the box's log to the software's maker"
        if process.returncode == -signal.SIGKILL:
            return f"capture from {self._name!r} was killed; check the box's memory"
        return f"capture from {self._name!r} ended; check {self._remedy}"
