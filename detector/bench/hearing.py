"""Finds out whether each of a box's microphones can hear, without taking a device from a running service."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from detector.audio.source_factory import is_device, validate_stream_addresses
from detector.audio.url_redaction import redact_input_name
from detector.bench.box_inspection import Box
from detector.bench.findings import Findings
from detector.bench.instrumented_daemon import DaemonTrace
from detector.daemon.doctor.local_checks import check_microphones
from detector.daemon.monitoring.level_floor import MAX_FLOOR_MARGIN_DB
from detector.errors import InputError
from detector.protocol.messages import Problem, StatusMessage
from detector.protocol.problems import BoxProblem, MicrophoneProblem

LISTEN_DURATION_S = 3.0
ALSA_DIRECTORY = Path("/proc/asound")
PART_NAME = "the real microphone"
# A cable from the output device carries nothing between two sounds.
PAUSE_PROBLEMS = (MicrophoneProblem.SILENT, MicrophoneProblem.QUIET, MicrophoneProblem.MUFFLED)


def check_idle_microphones(box: Box, findings: Findings) -> None:
    """Check the microphones of a `box` whose test sounds come from a file."""
    if status := box.status:
        details = _check_reported_levels(box, status, findings)
    elif not box.is_configured:
        details = ["no --config names an input, so none was checked"]
    elif box.is_service_running:
        details = ["the service holds it, and its state is unknown"]
    else:
        details = [_listen_to_input(box, name, findings) for name in box.settings.inputs]
    for name in box.settings.inputs:
        if os.path.isfile(name) and not name.lower().endswith(".sdp"):
            findings.add_limitation(f"input {name} is a recording")
            details.append(f"input {name} is a recording, so with these settings the box hears no carriage")
    findings.add_part(PART_NAME, "; ".join(["the sounds came from a file", *details]))


def check_played_microphones(box: Box, traces: Sequence[DaemonTrace], findings: Findings) -> None:
    """Check each microphone in `traces`, since one that works would hide the others in the box's alerts."""
    for name, rule in box.config.rules.items():
        has_detected = any(trace.peak_scores.get(name, 0) >= rule.threshold for trace in traces)
        states = (state for trace in traces for state in trace.microphones if state.name == name)
        for code, detail in (problem for state in states for problem in state.problems.items()):
            if Problem(code=code).blocks_detection and not (has_detected and code in PAUSE_PROBLEMS):
                findings.add_fault(f"microphone {name} cannot hear: {detail}")
        detail = "its input picked up the played shouts" if has_detected else "it detected no played shout"
        findings.add_part(f"{PART_NAME} {name}", detail, took_part=has_detected)


def _check_reported_levels(box: Box, status: StatusMessage, findings: Findings) -> list[str]:
    """Check the levels in `status` at once. The service itself reports a low one only after `patience_s`."""
    try:
        validate_stream_addresses(box.settings)
    except InputError as error:
        findings.add_fault(f"the service could not start again: {error}")
    details = []
    for microphone in status.microphones:
        name = microphone.name
        level_dbfs = -math.inf if microphone.level_dbfs is None else microphone.level_dbfs
        level = "no signal" if microphone.level_dbfs is None else f"{level_dbfs:.0f} dBFS"
        detail = f"the service reports {level} on {name}"
        details.append(detail)
        floor_dbfs = box.config.rules.get(name, box.config.rule).level_floor_dbfs
        if microphone.problem:  # it is among the service's problems
            continue
        if level_dbfs < box.settings.microphone.quiet_dbfs:
            findings.add_fault(f"the box cannot hear: {MicrophoneProblem.QUIET.format_detail(detail)}")
        elif floor_dbfs > level_dbfs + MAX_FLOOR_MARGIN_DB:
            cause = f"level_floor_dbfs is {floor_dbfs:g}, but {detail}"
            findings.add_fault(BoxProblem.LEVEL_FLOOR_TOO_HIGH.format_detail(cause))
    return details


def _listen_to_input(box: Box, name: str, findings: Findings) -> str:
    """Run the doctor's checks on the input `name`, and return what they showed."""
    label = redact_input_name(name)
    if name == "-" or Path(name).is_fifo():
        findings.add_fault(f"cannot tell whether the box hears, since its input {label} is a pipe; start the service")
        return f"input {label} was not read"
    results = list(check_microphones(name, box.settings, box.config, LISTEN_DURATION_S))
    if not (failures := [result.detail for result in results if result.status == "FAIL"]):
        signals = "; ".join(result.detail for result in results)
        return f"its input was only checked for a signal ({signals})"
    if is_device(name) and _is_capture_device_busy():  # PortAudio omits a busy device from its list
        cause = f"another program holds a capture device, which may be input {label}"
        findings.add_fault(f"{cause}; stop that program")
    for failure in failures:
        findings.add_fault(f"the box cannot hear: {failure}")
    return f"input {label} failed its check"


def _is_capture_device_busy() -> bool:
    with suppress(OSError):
        return any(path.read_text().strip() != "closed" for path in ALSA_DIRECTORY.glob("card*/pcm*c/sub*/status"))
    return False
