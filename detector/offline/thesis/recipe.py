"""The schema of a thesis system's recipe, in which each field's name is its key. models/thesis has the recipes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from detector.core.features import FeatureSettings
from detector.core.shout_tracker import ShoutRule
from detector.offline.tasks import TaskName
from detector.offline.training.recipe import LearningRate, Seed, Size, StepCount

Extent = Annotated[int, Meta(ge=1, le=200)]

PAPER_COEFFICIENTS = 12


class FrontEndRecipe(Struct, frozen=True):
    """Features from 50 Hz to `high_hz`, with a 25 ms window and a 10 ms hop."""

    kind: Literal["mfcc", "mfsc", "mfcc12+energy"] = "mfcc"
    sample_rate_hz: Literal["16000", "44100"] = "16000"
    high_hz: Annotated[float, Meta(ge=1000, le=22_050)] = 8000.0

    def __post_init__(self) -> None:
        if self.high_hz > int(self.sample_rate_hz) / 2:
            raise ValueError(f"high_hz {self.high_hz:g} exceeds half the rate; lower it, or set sample_rate_hz: 44100")

    @property
    def settings(self) -> FeatureSettings:
        rate_hz = int(self.sample_rate_hz)
        window = (rate_hz + 20) // 40
        return FeatureSettings(rate_hz, window, rate_hz // 100, 1 << window.bit_length(), 40, 40, 50.0, self.high_hz)

    @property
    def width(self) -> int:
        return PAPER_COEFFICIENTS + 1 if self.kind == "mfcc12+energy" else self.settings.coefficients


class SystemRecipe(Struct, frozen=True):
    version: str
    network: Literal["nn", "dbn", "cnn", "lstm"]
    format: Literal["1"] = "1"
    task: TaskName = "voice"
    features: FrontEndRecipe = field(default_factory=FrontEndRecipe)
    units: tuple[Size, ...] = (128,)
    context_frames: Extent = 10  # ignored for an LSTM
    maps: Size = 50
    filter: tuple[Extent, Extent] = (5, 15)  # time, frequency
    pooling: tuple[Extent, Extent] = (10, 10)
    training: Literal["pre-segmented", "streaming"] = "pre-segmented"
    steps: StepCount = 1500
    pretraining_steps: StepCount = 1000  # for each layer of a DBN
    learning_rate: LearningRate = 0.003
    seed: Seed = 0
    rule: ShoutRule = ShoutRule(threshold=0.8, release=0.3, vote_s=0.2, hold_s=4.0, alarm_evidence_s=3.5)

    def __post_init__(self) -> None:
        if not 1 <= len(self.units) <= (1 if self.network == "lstm" else 8):
            raise ValueError(f"units has {len(self.units)} entries; give one for an LSTM, and one to eight otherwise")
        if self.network == "cnn" and 0 in self.pooled_shape:
            raise ValueError("filter and pooling do not fit the input; make them smaller, or raise context_frames")

    @property
    def window_frames(self) -> int:
        return 1 if self.network == "lstm" else self.context_frames

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        sizes = zip((self.context_frames, self.features.width), self.filter, self.pooling, strict=True)
        return tuple(max(size - width + 1, 0) // pool for size, width, pool in sizes)
