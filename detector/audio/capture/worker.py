"""The capture process, which copies audio from PortAudio or a network stream to standard output.

PortAudio and FFmpeg can hang, spin, or miss a device that is plugged in later. Restarting a separate process
recovers from all three. It does not import numpy, to keep its memory use low.

It reads its request as JSON from standard input, where other users cannot see a camera's password. It writes one line
of JSON, a StreamHeader or an error, and then audio records. Standard error carries only crash tracebacks.
"""

import faulthandler
import json
import os
import signal
import sys
import threading
from typing import Any, NoReturn

from detector.audio.capture.ipc import AudioSender, CameraConfig, RtpConfig
from detector.audio.capture.retry_policy import CaptureError
from detector.errors import InputError, MissingDependencyError

OPEN_TIMEOUT_S = 20
IDLE_TIMEOUT_S = 10


def run_capture(request: dict[str, Any], output_descriptor: int) -> None:
    signal.alarm(OPEN_TIMEOUT_S)  # ends a hung process even if the daemon has exited
    try:
        sender = _open_source(request["source_type"], request["arguments"])
    except InputError as error:
        is_fatal = isinstance(error, MissingDependencyError)
        failure_type = error.failure_type if isinstance(error, CaptureError) else "outage"
        _write_json_line(output_descriptor, {"error": str(error), "is_fatal": is_fatal, "failure_type": failure_type})
        return
    signal.alarm(0)
    _write_json_line(output_descriptor, sender.header._asdict())
    sender.send_until_idle(output_descriptor, IDLE_TIMEOUT_S)


def _open_source(source_type: str, arguments: dict[str, Any]) -> AudioSender:
    """Import only the backend that `source_type` needs."""
    if source_type == "device":
        from detector.audio.capture.devices import open_device

        return open_device(**arguments)
    from detector.audio.capture import camera, ffmpeg_stream, rtp

    if source_type == "rtsp":
        return camera.open_camera(CameraConfig(**arguments))
    config = RtpConfig(**arguments)
    open_stream = rtp.open_pcm_stream if config.encoding in rtp.PCM_FORMATS else ffmpeg_stream.open_encoded_stream
    return open_stream(config, rtp.receive_packets(config))


def _write_json_line(descriptor: int, fields: dict[str, Any]) -> None:
    os.write(descriptor, json.dumps(fields).encode() + b"\n")


def _format_traceback(error: BaseException, request: dict[str, Any]) -> str:
    import traceback

    # An exception's message may quote a camera's URL, including its password.
    message = "" if request.get("source_type") == "rtsp" else f": {error}"
    return f"{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}{message}\n"


def main() -> None:
    output_descriptor = os.dup(sys.stdout.fileno())
    crash_descriptor = os.dup(sys.stderr.fileno())
    faulthandler.enable(crash_descriptor)
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    for stream in (sys.stdout, sys.stderr):  # ALSA prints warnings about unrelated devices
        os.dup2(null_descriptor, stream.fileno())
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the daemon handles signals to the group
        signal.signal(signal_number, signal.SIG_IGN)
    request: dict[str, Any] = {}

    def exit_process(error: BaseException | None) -> NoReturn:
        try:
            if error and not isinstance(error, BrokenPipeError):
                os.write(crash_descriptor, _format_traceback(error, request).encode())
        finally:
            os._exit(1)  # a normal exit would wait for PortAudio

    threading.excepthook = lambda failure: exit_process(failure.exc_value)
    sys.unraisablehook = lambda failure: exit_process(failure.exc_value)  # raised in PortAudio's callback
    try:
        request |= json.load(sys.stdin)
        run_capture(request, output_descriptor)
    except Exception as error:
        exit_process(error)
    exit_process(None)


if __name__ == "__main__":
    main()
