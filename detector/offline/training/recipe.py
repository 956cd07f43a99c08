"""The schema of a training recipe. models/recipe.yaml is the annotated example.

A field's name is its key in recipes and in model metadata, unless `field(name=...)` gives the key.
"""

from collections.abc import Collection
from copy import replace
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field, to_builtins

from detector.core.features import FeatureSettings
from detector.core.shout_tracker import ShoutRule
from detector.errors import InputError
from detector.offline.simulation.dsp import HOP, RATE_HZ
from detector.offline.simulation.voice_styles import STYLES
from detector.settings.detection import DetectionSettings
from detector.settings.parser import parse_document

# The voice network's classes. They are finer than the model's three voice classes, which improves training.
Kind = Literal[
    "scream", "shout", "speech", "nonverbal", "baby", "song", "machine", "background",
    "laughter", "music", "children", "crowd",
]  # fmt: skip
KINDS: tuple[Kind, ...] = get_args(Kind)
SHOUT_KINDS = ("scream", "shout")
SPEECH_KINDS = ("speech",)
NEGATIVE_KINDS = KINDS[len(SHOUT_KINDS) :]
NOISE_KINDS = ("machine", "background")

Style = Literal[
    "talk", "imitation", "shout", "scream", "shriek", "roar", "song", "child", "hearty", "wail", "raised", "retuned",
    "drone", "frozen",
]  # fmt: skip
RETIRED_STYLES = ("drone", "frozen")  # stored recipes name them; their pools have no clips
Arrangement = Literal["fit", "chatter", "cheer", "chant", "accompanied", "panic"]
Synthesiser = Literal[
    "syllables", "buzzer", "jingle", "instrument", "siren", "squeal", "screech", "whine", "chirps", "bell",
    "air_release", "knock", "door", "pump",
]  # fmt: skip
Fraction = Annotated[float, Meta(ge=0, le=1)]
StepCount = Annotated[int, Meta(ge=1, le=10_000_000)]
Seed = Annotated[int, Meta(ge=0, le=2**32)]
Size = Annotated[int, Meta(ge=1, le=1024)]
LearningRate = Annotated[float, Meta(ge=1e-6, le=1)]
Weight = Annotated[float, Meta(ge=0, le=1000)]
Cost = Annotated[float, Meta(ge=0, le=100)]
SnrDb = Annotated[float, Meta(ge=-30, le=60)]
Bias = Annotated[float, Meta(ge=-10, le=10)]
Speed = Annotated[float, Meta(ge=0.3, le=3)]

DEFAULT_RULE = ShoutRule(threshold=0.9, release=0.15, vote_s=0.12, hold_s=4.0, alarm_evidence_s=3.5)


def validate_rule(rule: ShoutRule) -> None:
    """Raise ValueError if `rule` is outside the limits of a box's detection settings."""
    try:
        parse_document(DetectionSettings, to_builtins(rule))
    except InputError as error:
        raise ValueError(f"rule.{error}") from None


class Pool(Struct, frozen=True):
    """One source of foreground sounds: corpus clips, a synthesiser, or an arrangement of other pools."""

    kind: Kind
    weight: Weight
    continuous_weight: Weight = field(default=0.0, name="lasting_weight")
    labels: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    synthesiser: Synthesiser | None = None
    style: Style | None = None
    arrangement: Arrangement | None = None
    voices: tuple[str, ...] = ()
    clips: Annotated[int, Meta(ge=1, le=100_000)] = 500
    snr_db: tuple[SnrDb, SnrDb] = (-3.0, 22.0)
    speed: tuple[Speed, Speed] = (0.92, 1.08)
    loudspeaker_probability: Fraction = field(default=0.0, name="loudspeaker")
    strain_probability: Fraction = field(default=0.0, name="strain")
    bend_octaves: Fraction = 0.0
    label_weight: Fraction = field(default=1.0, name="trust")

    def __post_init__(self) -> None:
        if bool(self.labels) + bool(self.synthesiser) + bool(self.arrangement) != 1:
            raise ValueError("a pool needs one source; set exactly one of labels, synthesiser and arrangement")
        if bool(self.arrangement) != bool(self.voices):
            raise ValueError("arrangement and voices require each other; set both, or neither")
        for key, (low, high) in {"snr_db": self.snr_db, "speed": self.speed}.items():
            if low > high:
                raise ValueError(f"the range {key} [{low:g}, {high:g}] is reversed; give the lower value first")
        if self.continuous_weight and self.kind in SHOUT_KINDS:
            raise ValueError(f"a pool of kind {self.kind} cannot be continuous; remove lasting_weight")
        if self.synthesiser and (self.synthesiser == "syllables") != (self.style in (*STYLES, *RETIRED_STYLES)):
            raise ValueError(f"style is {self.style}; syllables need a vocoder style, and other synthesisers take none")


class VoiceRecipe(Struct, frozen=True):
    steps: StepCount = 4000
    scenes_per_step: Size = 12
    scenes: Annotated[int, Meta(ge=1, le=1_000_000)] = 50_000
    learning_rate: LearningRate = 0.004
    weight_decay: Fraction = 0.05
    channels: tuple[Size, Size, Size, Size] = (16, 32, 48, 48)
    dense_units: Size = 128
    lstm_units: Size = 128
    dropout: Annotated[float, Meta(ge=0, le=0.9)] = 0.1
    background_minutes: Annotated[float, Meta(ge=0.1, le=1000)] = field(default=90.0, name="bed_minutes")
    mask_probability: Fraction = field(default=0.0, name="masked_share")
    band_shift: Annotated[float, Meta(ge=0, le=8)] = 0.0
    false_alarm_cost: Cost = 2.0


class PooledRecipe(Struct, frozen=True):
    """The voice network's second head, and the plain scenes on which it is trained."""

    weights: dict[str, Weight]  # of the pools in plain scenes
    units: Size = 96
    scenes_per_step: Size = 5
    scenes: Annotated[int, Meta(ge=1, le=1_000_000)] = 20_000


class EnvironmentRecipe(Struct, frozen=True):
    steps: StepCount = 1500
    rides_per_step: Size = 16
    learning_rate: LearningRate = 0.004
    weight_decay: Fraction = 0.1
    lstm_units: Size = 64
    rides: Annotated[int, Meta(ge=1, le=5000)] = 200


class SeverityRecipe(Struct, frozen=True):
    steps: StepCount = 3000
    episodes_per_step: Size = 32
    learning_rate: LearningRate = 0.004
    weight_decay: Fraction = 0.1
    lstm_units: Size = 48
    episodes: Annotated[int, Meta(ge=2, le=100_000)] = 4000
    shouting_weight: Annotated[float, Meta(ge=0, le=20)] = 3.0
    bias: Bias = 0.0  # added to the log odds of danger
    false_alarm_cost: Cost = 2.0


class Recipe(Struct, frozen=True):
    version: str
    sounds: dict[str, Pool]
    format: Literal["1"] = "1"
    seed: Seed = 0
    validation_fraction: Annotated[float, Meta(ge=0, le=0.5)] = field(default=0.06, name="held_out_share")
    features: FeatureSettings = field(default_factory=FeatureSettings)
    bias: dict[Kind, Bias] = field(default_factory=dict)
    pooled_bias: dict[Kind, Bias] = field(default_factory=dict)
    rule: ShoutRule = DEFAULT_RULE
    voice: VoiceRecipe = field(default_factory=VoiceRecipe)
    pooled: PooledRecipe | None = None
    environment: EnvironmentRecipe = field(default_factory=EnvironmentRecipe)
    severity: SeverityRecipe | None = None
    steps_per_tick: Annotated[int, Meta(ge=1, le=25)] = 5

    @property
    def head_count(self) -> int:
        """The voice network has a step head, and optionally a pooled head."""
        return 2 if self.pooled else 1

    def get_bias_matrix(self, kinds: Collection[str]) -> list[list[float]]:
        """Return the logit bias for each head and each of KINDS, with 0 for those that are not in `kinds`."""
        biases = (self.bias, self.pooled_bias)[: self.head_count]
        return [[bias.get(kind, 0.0) if kind in kinds else 0.0 for kind in KINDS] for bias in biases]

    def __post_init__(self) -> None:
        validate_rule(self.rule)
        if self.features != replace(self.features, sample_rate_hz=RATE_HZ, hop_samples=HOP):
            raise ValueError(f"features: the mixing rate is fixed; keep sample_rate_hz {RATE_HZ}, hop_samples {HOP}")
        if (band_count := self.features.mel_bands) % 8:
            raise ValueError(f"features.mel_bands: {band_count} cannot be halved three times; use a multiple of 8")
        if (self.severity is None) != (self.rule.alarm_threshold is None):
            raise ValueError("the section severity and rule.alarm_threshold require each other; set both, or neither")
        if self.pooled_bias and not self.pooled:
            raise ValueError("pooled_bias has no head to apply to; add the section pooled, or remove pooled_bias")
        if self.pooled and (unknown := self.pooled.weights.keys() - self.sounds.keys()):
            raise ValueError(f"pooled.weights: no pool {min(unknown)!r}; name pools under sounds")
        single_voice_pools = {name for name, pool in self.sounds.items() if not pool.arrangement}
        for name, pool in self.sounds.items():
            if unknown := set(pool.voices) - single_voice_pools:
                raise ValueError(f"sounds.{name}.voices: no pool {min(unknown)!r}; name pools without an arrangement")
