"""The interface that the pipeline requires of a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from detector.core.features import FeatureSettings
from detector.core.types import FloatArray

type StepOutputs = dict[str, FloatArray]
"""Each is (microphones, steps, columns). `voice` is final, and the others are internal to the model."""


class Scores(NamedTuple):
    """Each field is (microphones, steps, classes)."""

    voice: FloatArray
    environment: FloatArray
    task: FloatArray  # has no classes unless the model defines a task
    details: FloatArray  # DETAIL_NAMES; zeros if the model does not predict them


class StreamingModel(Protocol):
    """A model with a recurrent state for each microphone."""

    @property
    def features(self) -> FeatureSettings: ...

    @property
    def step_samples(self) -> int: ...

    @property
    def microphone_count(self) -> int: ...

    def compute_scores(self, mfcc: FloatArray, microphones: Sequence[int]) -> Scores:
        """Score `mfcc`, (microphones, frames, coefficients) in complete steps, for the ascending `microphones`."""

    def compute_step_outputs(self, mfcc: FloatArray, microphones: Sequence[int]) -> StepOutputs:
        """Run the first half of `compute_scores`."""

    def complete_scores(self, outputs: StepOutputs, microphones: Sequence[int]) -> Scores:
        """Run the second half on `outputs`, which may be the concatenation of several results of the first."""

    def count_steps_to_tick(self, microphone: int) -> int:
        """Return the number of steps after which `environment` and the danger score are next updated."""

    def reset(self, microphone: int) -> None: ...

    def create_stream(self, microphone_count: int) -> StreamingModel:
        """Return a stream with the same weights and an initial state."""
