"""Checks the model, the microphones, the state directory and the clock, and then the broker."""

import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from copy import replace
from pathlib import Path

from tqdm import tqdm

from detector.atomic_file import create_private_directory, write_atomically
from detector.audio.capture.process_source import STREAM_OPEN_TIMEOUT_S
from detector.audio.source import Source
from detector.audio.source_factory import open_source
from detector.daemon.delivery import outbox_store
from detector.daemon.detection.audio_input import AudioInput
from detector.daemon.doctor.broker_checks import check_broker
from detector.daemon.doctor.check_result import CheckResult
from detector.daemon.doctor.level_floor_check import LevelFloorCheck
from detector.daemon.monitoring import linux
from detector.daemon.remote_control.config_copy import open_config_copy
from detector.daemon.remote_control.effective_config import EffectiveConfig
from detector.error_boundary import ErrorBoundary
from detector.errors import InputError, format_exception_cause
from detector.protocol.field_types import format_timestamp
from detector.protocol.problems import DeliveryProblem
from detector.settings.loader import Settings

METER_RANGE_DB = 90
FAULT_DELAY_S = 2.0
READ_TIMEOUT_S = 0.25


def check_box(settings: Settings, listen_s: float, *, send_test_alert: bool) -> Iterator[CheckResult]:
    logging.getLogger("detector").setLevel(logging.WARNING)
    yield CheckResult("ok", "configuration", f"topics start with {settings.topic_prefix}/")
    config = None
    try:
        with open_config_copy(settings, ErrorBoundary()) as manager:
            config = manager.effective_config
        yield _check_model(config)
    except InputError as error:
        yield CheckResult("FAIL", "model", str(error))
    for name in settings.inputs:
        yield from check_microphones(name, settings, config, listen_s)
    yield _check_state_directory(settings)
    yield _check_clock()
    yield from check_broker(settings, send_test_alert=send_test_alert)


def _check_clock() -> CheckResult:
    now = format_timestamp(time.time())
    if linux.is_clock_synced():
        return CheckResult("ok", "clock", f"synchronised: {now}")
    return CheckResult("warn", "clock", f"{now} is not synchronised; point chrony or timesyncd at the train's clock")


def _check_model(config: EffectiveConfig) -> CheckResult:
    if config.problems:
        return CheckResult("FAIL", "model", next(iter(config.problems.values())))
    return CheckResult("ok", "model", f"version {config.model.description.version}, {config.model.path}")


def check_microphones(
    name: str, settings: Settings, config: EffectiveConfig | None, listen_s: float
) -> Iterator[CheckResult]:
    """Listen to the input `name` for `listen_s`, and check its microphones and their level floors in `config`."""
    settings = replace(settings, microphone=replace(settings.microphone, fault_delay_s=FAULT_DELAY_S))
    try:
        with closing(open_source(name, settings)) as source:
            audio_input = AudioInput(name, source, settings)
            floor_check = LevelFloorCheck(audio_input, config) if config else None
            levels = _measure_levels(audio_input, source, listen_s, floor_check)
    except InputError as error:
        yield CheckResult("FAIL", "microphone", str(error))
        return
    for index, state in audio_input.get_microphone_states(time.monotonic()).items():
        label = f"{audio_input.name}, {state.name}" if len(settings.placements) > 1 else audio_input.name
        if state.problems:
            yield CheckResult("FAIL", "microphone", f"{label}: {next(iter(state.problems.values()))}")
        elif not levels[index]:
            yield CheckResult("FAIL", "microphone", f"{label}: too little audio to measure; give a longer recording")
        else:
            yield CheckResult("ok", "microphone", f"{label}: {min(levels[index]):.0f} to {max(levels[index]):.0f} dBFS")
            if floor_check and (result := floor_check.get_result(index, label)):
                yield result


def _measure_levels(
    audio_input: AudioInput, source: Source, listen_s: float, floor_check: LevelFloorCheck | None
) -> dict[int, list[float]]:
    """Collect each microphone's levels for `listen_s`, and display them on one meter each."""
    levels: dict[int, list[float]] = {index: [] for index in audio_input.microphones}
    measured_s = 0.0
    deadline = time.monotonic() + listen_s + STREAM_OPEN_TIMEOUT_S
    with ExitStack() as stack:
        options = {"total": METER_RANGE_DB, "bar_format": "{desc} |{bar:45}|", "disable": None, "leave": False}
        meters = {index: stack.enter_context(tqdm(**options)) for index in levels}  # type: ignore[call-overload]
        while measured_s < listen_s and time.monotonic() <= deadline and not (source.problem or audio_input.has_ended):
            if block := audio_input.read(READ_TIMEOUT_S):
                audio_input.update_health(block, time.monotonic())
                if floor_check:
                    floor_check.push(block)
                measured_s += len(block.samples) / block.rate_hz
            for index, state in audio_input.get_microphone_states(time.monotonic()).items():
                if (level := state.level_dbfs) is not None and [level] != levels[index][-1:]:
                    levels[index].append(level)
                    meters[index].n = min(max(level + METER_RANGE_DB, 0), METER_RANGE_DB)
                    meters[index].set_description_str(f"{state.name:<12} {level:4.0f} dBFS")
    return levels


def _check_state_directory(settings: Settings) -> CheckResult:
    """Check the state directory without leaving a file, which the service could not write if root owned it."""
    directory = settings.state_directory
    try:
        create_private_directory(directory)
        os.close(outbox_store.lock_directory(directory))
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            write_atomically(Path(temporary_directory, "probe"), b"probe")
        contents = outbox_store.load_outbox(directory, ErrorBoundary())
    except OSError as error:
        cause = format_exception_cause(error)
        return CheckResult("FAIL", "state", f"{directory}: {cause}; give a writable state_dir of its own")
    if contents.is_corrupt:
        detail = DeliveryProblem.OUTBOX_CORRUPT.format_detail(f"the outbox in {directory} is corrupt")
        return CheckResult("FAIL", "state", detail)
    return CheckResult("ok", "state", f"{directory}: {len(contents.pending)} messages are pending")
