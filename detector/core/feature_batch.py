"""The features of one call of the network, which may serve several microphones."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from detector.core.features import FeatureExtractor, average_channels
from detector.core.model_protocol import StepOutputs
from detector.core.types import FloatArray


class FeatureBatch(NamedTuple):
    """The features of the same number of steps for each of `microphones`."""

    microphones: list[int]
    start_samples: list[int]
    channel_slices: list[slice]  # each microphone's rows of `mel` and `voice_power`
    mel: FloatArray
    voice_power: FloatArray
    mfcc: FloatArray


def compute_feature_batch(
    extractor: FeatureExtractor, microphones: list[int], start_samples: list[int], blocks: list[FloatArray]
) -> FeatureBatch:
    """Compute the features of `blocks`, one (channels, samples) for each microphone. The MFCCs mix its channels."""
    channel_slices = [slice(*bounds) for bounds in pairwise(accumulate(map(len, blocks), initial=0))]
    mel, voice_power = extractor.compute_powers(blocks[0] if len(blocks) == 1 else np.concatenate(blocks))
    is_mono = len(mel) == len(blocks)
    mixed_mel = mel if is_mono else np.stack([average_channels(mel[channels]) for channels in channel_slices])
    return FeatureBatch(microphones, start_samples, channel_slices, mel, voice_power, extractor.compute_mfcc(mixed_mel))


def concatenate_batches(batches: list[tuple[FeatureBatch, StepOutputs]]) -> tuple[FeatureBatch, StepOutputs]:
    """Join consecutive `batches` of the same microphones along the time axis."""
    if len(batches) == 1:
        return batches[0]
    features, outputs = zip(*batches, strict=True)
    arrays = {name: np.hstack([getattr(part, name) for part in features]) for name in ("mel", "voice_power", "mfcc")}
    return features[0]._replace(**arrays), {name: np.hstack([part[name] for part in outputs]) for name in outputs[0]}
