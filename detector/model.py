"""Loads, validates and runs a model file. This is the only module that imports onnxruntime."""

import base64
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta

from detector.core.context_scheduler import ContextScheduler
from detector.core.features import FeatureSettings
from detector.core.model_protocol import Scores, StepOutputs
from detector.core.shout_tracker import ShoutRule
from detector.core.types import DETAIL_NAMES, PHASES, VOICE_CLASSES, FloatArray
from detector.errors import InputError
from detector.settings.parser import parse_document

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import; the box must connect only to its broker
import onnxruntime

ONE_GRAPH_FORMAT = "1"
TWO_GRAPH_FORMAT = "2"
FORMAT_KEY = "shout_detector.format"
DESCRIPTION_KEY = "shout_detector.description"
CONTEXT_GRAPH_KEY = "shout_detector.context_graph"
INITIAL_CONTEXT = np.array([1 / len(PHASES)] * len(PHASES) + [0] * (len(DETAIL_NAMES) - 1), np.float32)
STATE_DTYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64}
MAX_CACHED_BINDINGS = 16
MAX_MODEL_SIZE_BYTES = 256 * 1024 * 1024


@dataclass(frozen=True)
class ModelDescription:
    """The JSON document in a model file's metadata. The field names are its keys."""

    version: str
    features: FeatureSettings
    frames_per_step: Annotated[int, Meta(ge=1, le=100)]
    rule: ShoutRule
    voice_classes: tuple[str, ...] = VOICE_CLASSES
    environment_classes: tuple[str, ...] = PHASES
    task: str | None = None
    """Set if the graph also has the output `task`, with a score for each class of that task."""
    context_frames: Annotated[int, Meta(ge=1, le=1000)] = 1
    """The input window of a non-recurrent network."""
    data_to_parameters: float | None = None
    steps_per_tick: Annotated[int, Meta(ge=1, le=100)] = 1
    """The interval at which the context graph runs."""

    @property
    def detects_shouts(self) -> bool:
        return self.task != "environment"

    @property
    def step_samples(self) -> int:
        return self.frames_per_step * self.features.hop_samples

    def __post_init__(self) -> None:
        if self.voice_classes != VOICE_CLASSES:
            raise ValueError(f"voice_classes is {self.voice_classes}; expected {VOICE_CLASSES}")
        if self.environment_classes != PHASES:
            raise ValueError(f"environment_classes is {self.environment_classes}; expected {PHASES}")


def get_shipped_path(file_name: str) -> Path:
    return Path(str(files("detector.models") / file_name))


class Model:
    """Holds the weights. Each audio stream gets its recurrent state from `create_stream`."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or get_shipped_path("shout-detector.onnx")
        session = _open_session(_read_model_file(self.path), self.path)
        metadata = session.get_modelmeta().custom_metadata_map
        if FORMAT_KEY not in metadata:
            raise InputError(f"{self.path}: not a shout-detector model; make one with `shout-detector train`")
        if metadata[FORMAT_KEY] not in (ONE_GRAPH_FORMAT, TWO_GRAPH_FORMAT):
            raise InputError(f"{self.path}: model format {metadata[FORMAT_KEY]!r} is not known; upgrade shout-detector")
        try:
            self.description = parse_document(ModelDescription, json.loads(metadata[DESCRIPTION_KEY]))
            step_shape = (1, self.description.frames_per_step, self.description.features.coefficients)
            self.step_graph = _Graph(session, step_shape)
            self.context_graph = None
            if metadata[FORMAT_KEY] == TWO_GRAPH_FORMAT:
                tick_shape = (1, self.description.steps_per_tick, self.step_graph.widths["summary"])
                session = _open_session(base64.b64decode(metadata[CONTEXT_GRAPH_KEY]), self.path)
                self.context_graph = _Graph(session, tick_shape)
            self._validate_outputs()
        except Exception as error:  # onnxruntime's errors have no common base class
            cause = str(error).partition("\n")[0]
            raise InputError(f"{self.path}: the model does not work ({cause}); copy or export it again") from None

    def create_stream(self, microphone_count: int = 1) -> ModelStream:
        return ModelStream(self, microphone_count)

    def _validate_outputs(self) -> None:
        description = self.description
        frame_count = 2 * description.steps_per_tick * description.frames_per_step
        mfcc = np.zeros((1, frame_count, description.features.coefficients), np.float32)
        scores = self.create_stream().compute_scores(mfcc)
        for probabilities, classes in ((scores.voice, VOICE_CLASSES), (scores.environment, PHASES)):
            if probabilities.shape[2] != len(classes) or not np.allclose(probabilities.sum(axis=2), 1, atol=1e-3):
                raise ValueError(f"its output is not a probability distribution over {', '.join(classes)}")


class ModelStream:
    """Implements StreamingModel for an ONNX model."""

    def __init__(self, model: Model, microphone_count: int) -> None:
        self.microphone_count = microphone_count
        self.features = model.description.features
        self.step_samples = model.description.step_samples
        self._model = model
        self._step_stream = _GraphStream(model.step_graph, microphone_count)
        self._context_stream: _GraphStream | None = None
        self._scheduler: ContextScheduler | None = None
        if model.context_graph:
            context_stream = self._context_stream = _GraphStream(model.context_graph, microphone_count)
            self._scheduler = ContextScheduler(
                lambda summary, microphones: context_stream.run(summary, microphones)["context"],
                model.description.steps_per_tick,
                microphone_count,
                INITIAL_CONTEXT,
            )

    def create_stream(self, microphone_count: int) -> ModelStream:
        return self._model.create_stream(microphone_count)

    def reset(self, microphone: int) -> None:
        for component in (self._step_stream, self._context_stream, self._scheduler):
            if component:
                component.reset(microphone)

    def count_steps_to_tick(self, microphone: int) -> int:
        return self._scheduler.count_steps_to_tick(microphone) if self._scheduler else 1

    def compute_scores(self, mfcc: FloatArray, microphones: Sequence[int] = (0,)) -> Scores:
        return self.complete_scores(self.compute_step_outputs(mfcc, microphones), microphones)

    def compute_step_outputs(self, mfcc: FloatArray, microphones: Sequence[int]) -> StepOutputs:
        if not np.isfinite(mfcc).all():  # NaN corrupts the state permanently, while the output can stay finite
            raise ValueError("mfcc has values that are not finite")
        return self._step_stream.run(mfcc, microphones)

    def complete_scores(self, outputs: StepOutputs, microphones: Sequence[int]) -> Scores:
        voice = outputs["voice"]
        task = outputs.get("task", voice[..., :0])
        if not self._scheduler:
            details: FloatArray = np.zeros((*voice.shape[:2], len(DETAIL_NAMES)), np.float32)
            return Scores(voice, outputs["environment"], task, details)
        context = self._scheduler.push(outputs["summary"], microphones)
        details = np.concatenate([outputs["scream"], context[..., len(PHASES) :]], axis=2)
        return Scores(voice, context[..., : len(PHASES)], task, details)


class _Graph:
    """An ONNX graph that returns one row of scores for an input of `unit_shape`.

    Every input except the first is recurrent state: zeros initially, and then the output `next_<name>`.
    """

    def __init__(self, session: onnxruntime.InferenceSession, unit_shape: tuple[int, int, int]) -> None:
        self.session = session
        self.rows_per_score = unit_shape[1]
        self.input_name = session.get_inputs()[0].name
        names = [node.name for node in session.get_outputs() if not node.name.startswith("next_")]
        outputs = session.run(names, {self.input_name: np.zeros(unit_shape, np.float32), **self.create_state(1)})
        self.widths = {name: output.shape[2] for name, output in zip(names, outputs, strict=True)}

    def create_state(self, microphone_count: int) -> dict[str, FloatArray]:
        nodes = self.session.get_inputs()[1:]
        return {node.name: np.zeros((microphone_count, *node.shape[1:]), STATE_DTYPES[node.type]) for node in nodes}


class _GraphStream:
    """A graph with a recurrent state for each microphone."""

    def __init__(self, graph: _Graph, microphone_count: int) -> None:
        self._microphone_count = microphone_count
        self._state = graph.create_state(microphone_count)
        self._get_binding = lru_cache(MAX_CACHED_BINDINGS)(partial(_IoBinding, graph))

    def reset(self, microphone: int) -> None:
        for tensor in self._state.values():
            tensor[microphone] = 0

    def run(self, inputs: FloatArray, microphones: Sequence[int]) -> dict[str, FloatArray]:
        rows = slice(None) if len(microphones) == self._microphone_count else list(microphones)
        binding = self._get_binding(inputs.shape)
        binding.inputs[:] = inputs
        for name, tensor in self._state.items():
            binding.state[name][:] = tensor[rows]
        binding.run()
        for name, tensor in self._state.items():
            tensor[rows] = binding.next_state[name]
        return {name: output.copy() for name, output in binding.outputs.items()}


class _IoBinding:
    """Buffers bound to the session for one input shape. On live audio, converting arrays costs a fifth of a call."""

    def __init__(self, graph: _Graph, shape: tuple[int, ...]) -> None:
        microphone_count, row_count, _ = shape
        self.inputs = np.zeros(shape, np.float32)
        self.state = graph.create_state(microphone_count)
        self.next_state = graph.create_state(microphone_count)
        self.outputs = {
            name: np.zeros((microphone_count, row_count // graph.rows_per_score, width), np.float32)
            for name, width in graph.widths.items()
        }
        binding = graph.session.io_binding()
        state_outputs = {f"next_{name}": tensor for name, tensor in self.next_state.items()}
        for bind_buffer, buffers in (
            (binding.bind_input, {graph.input_name: self.inputs, **self.state}),
            (binding.bind_output, self.outputs | state_outputs),
        ):
            for name, buffer in buffers.items():
                bind_buffer(name, "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)
        self.run = partial(graph.session.run_with_iobinding, binding)


def _read_model_file(path: Path) -> bytes:
    """Return the contents of `path`, or no bytes if it exceeds MAX_MODEL_SIZE_BYTES."""
    try:
        with path.open("rb") as file:
            is_within_limit = os.fstat(file.fileno()).st_size <= MAX_MODEL_SIZE_BYTES
            return file.read(MAX_MODEL_SIZE_BYTES) if is_within_limit else b""
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a model's .onnx file") from None


def _open_session(graph: bytes, path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # a thread pool spins a core between calls
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception:
        limit = f"{MAX_MODEL_SIZE_BYTES >> 20} MiB"
        raise InputError(f"{path}: not a whole ONNX file of at most {limit}; copy or export it again") from None
