"""Class names, in the order of the model's outputs, and the array type of audio and features."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating[Any]]

VOICE_CLASSES = ("shout", "speech", "background")
SOUND_CLASSES = ("scream", *VOICE_CLASSES)  # the classes of label tracks
PHASES = ("standby", "compressor", "departure", "cruise", "arrival")
UNKNOWN_PHASE = "unknown"

ShoutState = Literal["start", "update", "end"]
Severity = Literal["notice", "alarm"]
Sound = Literal["scream", "shout"]

AMID_CLASSES = ("baby", "singing", "laughter", "music", "children", "crowd")
"""Other recent sounds, which an event lists in its `amid` field."""
DETAIL_NAMES = ("scream", "danger", *AMID_CLASSES)
"""The columns of `details`: the probability that a shout is a scream, that an alarm is due, and of each amid class."""
