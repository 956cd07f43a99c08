"""The names that the package `detector` exports."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detector.api.events import FoundPhase, FoundShout, PhaseEvent, ShoutEvent, to_live_event
from detector.api.file_scan import iter_scan_results
from detector.api.stream import AudioStream
from detector.audio.files import MAX_CHANNEL_COUNT, MAX_RATE_HZ, MIN_RATE_HZ, find_recordings
from detector.audio.padding import PaddingDecoder
from detector.audio.pcm import INT16_SCALE
from detector.core.pipeline import Pipeline, PipelineEvent
from detector.core.types import FloatArray
from detector.errors import ArgumentError, InputError
from detector.model import Model
from detector.settings.detection import DetectionSettings
from detector.settings.loader import load_settings
from detector.settings.parser import parse_document

__all__ = ["Detector", "FoundPhase", "FoundShout", "InputError", "PhaseEvent", "ShoutEvent", "scan"]

MAX_CACHED_MODELS = 4
MAX_DEFERRED_STEPS = 20

FilePath = str | os.PathLike[str]


class DetectionKeywords(TypedDict, total=False):
    """The keys of a box's `detection` section. An omitted key takes the value in `config`, or else the model's."""

    threshold: float | None
    release: float | None
    vote_s: float | None
    hold_s: float | None
    alarm_evidence_s: float | None
    level_floor_dbfs: float | None
    alarm_threshold: float | None


class Detector:
    """Detects events on one microphone. The events do not depend on how its audio is split into blocks."""

    def __init__(
        self,
        rate_hz: float,
        *,
        model: FilePath | None = None,
        config: FilePath | None = None,
        **detection: Unpack[DetectionKeywords],
    ) -> None:
        if not isinstance(rate_hz, int | float | np.number) or not MIN_RATE_HZ <= rate_hz <= MAX_RATE_HZ:
            raise ArgumentError(f"rate_hz is {rate_hz!r}; give a number from {MIN_RATE_HZ} to {MAX_RATE_HZ}")
        self.rate_hz: int = round(float(rate_hz))
        self._pipeline: Pipeline = _build_pipeline_factory(model, config, detection)()
        self._pipeline.max_deferred_steps = MAX_DEFERRED_STEPS
        self._stream: AudioStream | None = None
        self._padding_decoder = PaddingDecoder()
        self._deferred_blocks: list[FloatArray] = []
        self._missing_sample_count = 0  # until a shout event is possible

    def push(self, samples: ArrayLike) -> list[ShoutEvent | PhaseEvent]:
        """Process `samples`, floats or 16-bit integers shaped (samples,) or (samples, channels); return new events."""
        block = _validate_samples(samples)
        if not len(block):
            return []
        channel_count = block.shape[1]
        stream = self._stream = self._stream or AudioStream(self._pipeline, self.rate_hz, channel_count)
        if channel_count != stream.channels:
            raise ArgumentError(
                f"this block has {channel_count} channels, and those before it had {stream.channels}; "
                "call flush() before the number changes"
            )
        events = []
        for start in range(0, len(block), stream.block_samples):
            self._deferred_blocks.append(_to_float32(block[start : start + stream.block_samples]))
            self._missing_sample_count -= len(self._deferred_blocks[-1])
            if self._missing_sample_count <= 0:  # each call of the network costs more than its arithmetic does
                events += self._process_deferred_blocks(stream)
        return self._to_live_events(events) if events else []

    def flush(self) -> list[ShoutEvent | PhaseEvent]:
        """End the open events and return them. Later audio starts from a reset state, and its times continue."""
        events = self._process_deferred_blocks(self._stream) + self._stream.flush() if self._stream else []
        self._stream, self._padding_decoder, self._missing_sample_count = None, PaddingDecoder(), 0
        return self._to_live_events(events)

    def _process_deferred_blocks(self, stream: AudioStream) -> list[PipelineEvent]:
        if not self._deferred_blocks:
            return []
        samples, self._deferred_blocks = np.concatenate(self._deferred_blocks), []
        events = stream.push(self._padding_decoder.push(samples))
        self._missing_sample_count = stream.count_samples_to_next_event()
        return events

    def _to_live_events(self, events: list[PipelineEvent]) -> list[ShoutEvent | PhaseEvent]:
        return [to_live_event(event, self._pipeline.rate_hz) for event in events]


def scan(
    path: FilePath | Iterable[FilePath],
    *,
    model: FilePath | None = None,
    config: FilePath | None = None,
    **detection: Unpack[DetectionKeywords],
) -> Iterator[FoundShout | FoundPhase]:
    """Yield each shout and each phase once it has ended. `path` is a recording, a directory, or several of either.

    If a file is unreadable or damaged, yield the events of all readable audio, and then raise InputError.
    """
    is_collection = isinstance(path, Iterable) and not isinstance(path, str | bytes | os.PathLike | io.IOBase)
    paths = [_to_path(item, "path") for item in (cast(Iterable[object], path) if is_collection else [path])]
    if not paths:
        raise ArgumentError("path is an empty collection; give at least one recording or directory")
    return _scan_paths(paths, _build_pipeline_factory(model, config, detection))


def _scan_paths(paths: list[Path], create_pipeline: Callable[[], Pipeline]) -> Iterator[FoundShout | FoundPhase]:
    error_messages = []
    for recording_path in find_recordings(paths):
        try:
            yield from iter_scan_results(recording_path, create_pipeline(), show_progress=False)
        except InputError as error:
            error_messages.append(str(error))
    if error_messages:
        raise InputError("\n".join(error_messages))


def _build_pipeline_factory(
    model_path: FilePath | None, config_path: FilePath | None, detection: DetectionKeywords
) -> Callable[[], Pipeline]:
    """Validate the arguments, and return a function that creates a pipeline in its initial state."""
    path = None if model_path is None else _to_path(model_path, "model")
    try:
        settings = parse_document(DetectionSettings, detection)
    except InputError as error:
        raise ArgumentError(str(error)) from None
    if config_path is not None:
        config = load_settings(_to_path(config_path, "config"), flags={}, environment={})
        settings = config.detection.merge(settings)
        path = path or config.model
    path = path and path.absolute()
    model = _load_cached_model(path, path.stat().st_mtime_ns if path and path.is_file() else None)
    rule = settings.apply_to_rule(model.description.rule)
    return lambda: Pipeline(model.create_stream(), rule)


@lru_cache(MAX_CACHED_MODELS)
def _load_cached_model(path: Path | None, _modified_at_ns: int | None) -> Model:
    """Load `path` once per modification time, because loading takes longer than scanning a short recording."""
    return Model(path)


def _to_path(path: object, parameter_name: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{parameter_name} is of type {type(path).__name__}; give the path of a file")
    text = os.fsdecode(path)
    if not text or "://" in text:  # a URL may contain a password, so it is not quoted
        raise ArgumentError(f"{parameter_name} is {'a URL' if text else 'empty'}; give the path of a file")
    return Path(text if os.path.exists(text) else os.path.expanduser(text))


def _validate_samples(samples: ArrayLike) -> NDArray[Any]:
    """Return `samples` as (samples, channels) without copying, or raise ArgumentError."""
    if isinstance(samples, bytes | bytearray):
        raise ArgumentError("samples are raw bytes; give their type, as in numpy.frombuffer(data, numpy.int16)")
    try:
        block = np.asarray(samples)
    except ValueError:
        raise ArgumentError("samples have rows of different lengths; give each the same number of channels") from None
    is_int16 = block.dtype.kind == "i" and block.dtype.itemsize == 2
    if block.dtype.kind != "f" and not is_int16:
        raise ArgumentError(f"samples are of type {block.dtype}; give an array of floats from -1 to 1, or of int16")
    if block.ndim == 1:
        return block[:, None]
    if block.ndim != 2 or not 1 <= block.shape[1] <= MAX_CHANNEL_COUNT:
        raise ArgumentError(
            f"samples have the shape {block.shape}; give (samples,) or (samples, channels), "
            f"with at most {MAX_CHANNEL_COUNT} channels. If the channels come first, transpose the array"
        )
    return block


def _to_float32(block: NDArray[Any]) -> FloatArray:
    if block.dtype.kind == "i":
        return np.multiply(block, INT16_SCALE, order="C")
    return block.astype(np.float32, order="C")
