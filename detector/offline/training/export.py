"""Exports trained networks to one ONNX file, and restores them from it."""

import base64
import copy
import io
import json
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from detector import model
from detector.atomic_file import write_atomically
from detector.core.features import MfccFramer
from detector.core.types import PHASES
from detector.errors import InputError
from detector.offline.simulation.scenario import simulate_scenario
from detector.offline.training.layers import StatefulNetwork, TensorDict
from detector.offline.training.networks import FRAMES_PER_STEP
from detector.offline.training.onnx_graphs import DetectorGraphs
from detector.offline.training.recipe import KINDS, Recipe
from detector.offline.training.suppressor import Suppressor
from detector.settings import parser

RECIPE_KEY = "shout_detector.recipe"
OPSET_VERSION = 17
IR_VERSION = 8
MAX_SCORE_DIFFERENCE = 1e-3
UNKNOWN_KIND_LOGIT = -30.0

# Only the deprecated TorchScript exporter writes opset 17 and keeps the weights' names; the torch.export one fails to
# convert from opset 18. The comparison in `_write_verified` covers what the other warnings are about.
EXPECTED_EXPORTER_WARNINGS = (
    "You are using the legacy TorchScript-based ONNX export",
    "The feature will be removed",
    "Converting a tensor to a Python boolean",
    "Exporting a model to ONNX with a batch_size other than 1",
    "Constant folding - Only steps=1",
)

type ReferenceScorer = Callable[[Tensor], Tensor]
"""Maps the MFCCs of a whole sequence to the expected fields of `Scores`, concatenated."""


class ExportError(RuntimeError):
    """The exported graph does not reproduce the network's scores."""


def export_detector(graphs: DetectorGraphs, recipe: Recipe, path: Path) -> None:
    """Write `graphs` to `path` as a two-graph model, with `recipe` in its metadata."""
    steps_per_tick = recipe.steps_per_tick
    description = model.ModelDescription(
        recipe.version, recipe.features, FRAMES_PER_STEP, recipe.rule, steps_per_tick=steps_per_tick
    )
    graphs.eval()
    step_graph = _trace_graph(graphs.step, _create_example_input(description), ("voice", "scream", "summary"))
    summary = torch.zeros(1, 3 * steps_per_tick, recipe.head_count * len(KINDS) + recipe.features.mel_bands)
    context_graph = _trace_graph(graphs.context, {"summary": summary}, ("context",))
    metadata = {
        model.FORMAT_KEY: model.TWO_GRAPH_FORMAT,
        model.CONTEXT_GRAPH_KEY: base64.b64encode(context_graph.SerializeToString()).decode(),
        RECIPE_KEY: json.dumps(msgspec.to_builtins(recipe)),
    }

    def score_sequence(mfcc: Tensor) -> Tensor:
        voice, scream, summary, *_ = graphs.step(mfcc, *graphs.step.create_state(len(mfcc)).values())
        by_tick = graphs.context(summary, *graphs.context.create_state(len(mfcc)).values())[0]
        initial = torch.from_numpy(model.INITIAL_CONTEXT).expand(len(mfcc), 1, -1)
        context = torch.cat([initial, by_tick], dim=1)[:, torch.arange(1, voice.shape[1] + 1) // steps_per_tick]
        return torch.cat([voice, context[..., : len(PHASES)], scream, context[..., len(PHASES) :]], dim=2)

    _write_verified(step_graph, description, metadata, score_sequence, path)


def export_system(network: StatefulNetwork, description: model.ModelDescription, path: Path) -> None:
    """Write `network` to `path` as one graph that scores the voice, the phases and its task at every step."""
    score_names = ("voice", "environment", "task")
    graph = _trace_graph(network.eval(), _create_example_input(description), score_names)

    def score_sequence(mfcc: Tensor) -> Tensor:
        return torch.cat(network(mfcc, *network.create_state(len(mfcc)).values())[: len(score_names)], dim=2)

    _write_verified(graph, description, {model.FORMAT_KEY: model.ONE_GRAPH_FORMAT}, score_sequence, path)


def _create_example_input(description: model.ModelDescription) -> TensorDict:
    return {"mfcc": torch.zeros(1, 3 * description.frames_per_step, description.features.coefficients)}


def _write_verified(
    graph: onnx.ModelProto,
    description: model.ModelDescription,
    metadata: dict[str, str],
    reference: ReferenceScorer,
    path: Path,
) -> None:
    """Write `graph` to `path` if its step-by-step scores match `reference`. Otherwise raise ExportError."""
    onnx.helper.set_model_props(graph, metadata | {model.DESCRIPTION_KEY: json.dumps(msgspec.to_builtins(description))})
    content = graph.SerializeToString()
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        candidate_path = Path(directory, path.name)
        candidate_path.write_bytes(content)
        difference = _measure_max_difference(reference, model.Model(candidate_path))
    if not difference <= MAX_SCORE_DIFFERENCE:  # also true for NaN
        raise ExportError(f"the exported graph differs from the network by {difference:.2g}; {path} is not written")
    write_atomically(path, content)


def _trace_graph(network: StatefulNetwork, inputs: TensorDict, score_names: tuple[str, ...]) -> onnx.ModelProto:
    """Trace `network` on the example `inputs`. Each state input NAME gets an output next_NAME."""
    state = network.create_state(1)
    output_names = [*score_names, *(f"next_{name}" for name in state)]
    axes = {name: {0: "batch"} for name in [*state, *output_names]}
    axes |= {name: {0: "batch", 1: "inputs"} for name in inputs}
    axes |= {name: {0: "batch", 1: "answers"} for name in score_names}
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "|".join(EXPECTED_EXPORTER_WARNINGS))
        torch.onnx.export(
            network,
            (*inputs.values(), *state.values()),
            buffer,  # type: ignore[arg-type]
            input_names=[*inputs, *state],
            output_names=output_names,
            dynamic_axes=axes,
            opset_version=OPSET_VERSION,
            dynamo=False,
            do_constant_folding=False,  # `restore_detector` needs the weights' names; onnxruntime folds on loading
        )
    graph = onnx.load_from_string(buffer.getvalue())
    graph.ir_version = IR_VERSION
    return graph


def _measure_max_difference(reference: ReferenceScorer, exported: model.Model) -> float:
    """Compare `exported` with `reference` on a batch of two channels, which also detects crosstalk between rows."""
    description = exported.description
    mfcc = MfccFramer(description.features).push(simulate_scenario(0, 12, first_shout_s=3).audio)
    step_count = len(mfcc) // description.frames_per_step // description.steps_per_tick * description.steps_per_tick
    mfcc = np.stack([mfcc, mfcc[::-1]])[:, : step_count * description.frames_per_step]
    with torch.no_grad():
        expected = reference(torch.from_numpy(mfcc)).numpy()
    stream = exported.create_stream(2)
    actual = np.hstack([np.dstack(stream.compute_scores(step, (0, 1))) for step in np.split(mfcc, step_count, axis=1)])
    return float(np.abs(actual[..., : expected.shape[2]] - expected).max())


def restore_detector(path: Path) -> tuple[DetectorGraphs, Recipe]:
    """Return the networks and the recipe from which the model at `path` was exported."""
    model.Model(path)  # raises InputError with the cause if the file is not a model
    graph = onnx.load(path)
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    if RECIPE_KEY not in metadata:
        raise InputError(f"{path}: cannot be fine-tuned; start from the shipped model, or train this one again")
    recipe = parser.parse_document(Recipe, json.loads(metadata[RECIPE_KEY]))
    weights = _extract_weights(graph)
    if model.CONTEXT_GRAPH_KEY in metadata:
        weights |= _extract_weights(onnx.load_from_string(base64.b64decode(metadata[model.CONTEXT_GRAPH_KEY])))
    else:
        recipe = copy.replace(recipe, steps_per_tick=1)
        _pad_missing_kinds(weights)
    graphs = DetectorGraphs(recipe)
    if (templates := weights.get("suppressor.templates")) is not None:
        graphs.step.suppressor = Suppressor(*templates.shape)
    for part in (graphs.step, graphs.context):
        counters = {name: value for name, value in part.state_dict().items() if name.endswith("num_batches_tracked")}
        part.load_state_dict({name: (weights | counters)[name] for name in part.state_dict()})
    return graphs.eval(), recipe


def _extract_weights(graph: onnx.ModelProto) -> TensorDict:
    weights = {weight.name: torch.tensor(onnx.numpy_helper.to_array(weight)) for weight in graph.graph.initializer}
    # The exporter deduplicates equal weights through Identity nodes.
    aliases = (node for node in graph.graph.node if node.op_type == "Identity" and node.input[0] in weights)
    return weights | {node.output[0]: weights[node.input[0]] for node in aliases}


def _pad_missing_kinds(weights: TensorDict) -> None:
    """Extend the output layer of a format 1 model, which has a prefix of KINDS, with kinds that it never predicts."""
    weight_name, bias_name = "voice.memory.logits.weight", "voice.memory.logits.bias"
    missing_count = len(KINDS) - len(weights[bias_name])
    weights[weight_name] = functional.pad(weights[weight_name], (0, 0, 0, missing_count))
    weights[bias_name] = functional.pad(weights[bias_name], (0, missing_count), value=UNKNOWN_KIND_LOGIT)
