"""Runs a recording through the daemon's pipeline, faster than real time."""

from collections.abc import Callable, Iterator
from pathlib import Path

from detector.api.events import FoundPhase, ScanResult, to_found_shout, to_seconds
from detector.api.progress import open_progress_bar
from detector.api.stream import AudioStream
from detector.audio.files import AudioFile
from detector.core.pipeline import Pipeline, PipelineEvent
from detector.core.shout_tracker import Shout, ShoutRule
from detector.core.types import UNKNOWN_PHASE
from detector.errors import InputError
from detector.model import Model


def scan_recording(path: Path, model: Model, rule: ShoutRule) -> Iterator[ScanResult]:
    return iter_scan_results(path, Pipeline(model.create_stream(), rule), show_progress=True)


def iter_scan_results(path: Path, pipeline: Pipeline, *, show_progress: bool) -> Iterator[ScanResult]:
    """Yield each shout and each phase in `path` once it has ended, in constant memory.

    If the file is damaged, raise InputError after the events that precede the damage.
    """
    phase = UNKNOWN_PHASE
    phase_start_sample = 0
    read_errors: list[InputError] = []

    def close_phase(end_sample: int) -> list[FoundPhase]:
        times_s = to_seconds(phase_start_sample, pipeline.rate_hz), to_seconds(end_sample, pipeline.rate_hz)
        return [FoundPhase(*times_s, phase, str(path))] if end_sample > phase_start_sample else []

    for event in _iter_pipeline_events(path, pipeline, read_errors.append, show_progress):
        if not isinstance(event, Shout):
            yield from close_phase(event.at_sample)
            phase = event.state
            phase_start_sample = event.at_sample
        elif event.state == "end":
            yield to_found_shout(event, pipeline.rate_hz, str(path))
    yield from close_phase(pipeline.get_sample_count())
    if read_errors:
        raise read_errors[0]


def _iter_pipeline_events(
    path: Path, pipeline: Pipeline, on_read_error: Callable[[InputError], None], show_progress: bool
) -> Iterator[PipelineEvent]:
    with (
        AudioFile(path) as file,  # its duration may require a pass over it
        open_progress_bar(
            path.name, lambda: file.duration_s, is_enabled=show_progress, unit="s", unit_scale=True
        ) as advance_bar,
    ):
        stream = AudioStream(pipeline, file.rate_hz, file.channels)
        try:
            for block in file.read_blocks(stream.block_samples / file.rate_hz):
                yield from stream.push(block)
                advance_bar(len(block) / file.rate_hz)
        except InputError as error:
            on_read_error(error)
    yield from stream.flush()
