"""Variants of the shipped model."""

import json

import onnx

from detector.model import DESCRIPTION_KEY, get_shipped_path

SHOUT_AND_SPEECH_SWAPPED = (1, 0, 2)  # misses every shout
SHOUT_AND_BACKGROUND_SWAPPED = (2, 1, 0)  # detects shouts in background noise


def save_model_variant(path, voice_order=None, **overrides):
    """Save the shipped model with its voice outputs permuted by `voice_order`, and `overrides` in its description."""
    model = onnx.load(get_shipped_path("shout-detector.onnx"))
    (entry,) = (entry for entry in model.metadata_props if entry.key == DESCRIPTION_KEY)
    original = json.loads(entry.value)
    changes = {key: original[key] | value if isinstance(value, dict) else value for key, value in overrides.items()}
    entry.value = json.dumps(original | changes)
    if voice_order:
        for node in model.graph.node:
            for names in (node.input, node.output):
                names[:] = ["unpermuted_voice" if name == "voice" else name for name in names]
        model.graph.initializer.append(onnx.helper.make_tensor("order", onnx.TensorProto.INT64, [3], voice_order))
        model.graph.node.append(onnx.helper.make_node("Gather", ["unpermuted_voice", "order"], ["voice"], axis=2))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path
