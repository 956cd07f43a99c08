"""The classification tasks of Laffitte's thesis and paper, as groups of mutually exclusive classes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from detector.core.types import PHASES, SOUND_CLASSES, VOICE_CLASSES

TaskName = Literal[
    "alert",
    "shout-noise",
    "shout-speech-noise",
    "four-labels",
    "voice",
    "environment",
    "compound",
    "multi-label",
    "two-heads",
]
IGNORE_INDEX = -100  # the default `ignore_index` of torch's losses


@dataclass(frozen=True)
class TaskClass:
    name: str
    sounds: tuple[str, ...] = ()  # empty matches every sound
    phase: str | None = None

    @property
    def voice_class(self) -> str | None:
        """The member of VOICE_CLASSES that it maps to."""
        return {"scream": "shout"}.get(self.sounds[-1], self.sounds[-1]) if self.sounds else None


@dataclass(frozen=True)
class Task:
    """At each step, one class of each group is the target, or none if the task ignores that step."""

    groups: tuple[tuple[TaskClass, ...], ...]
    has_sigmoids: bool = False  # instead of a softmax for each group

    @cached_property
    def classes(self) -> tuple[TaskClass, ...]:
        return sum(self.groups, ())

    @property
    def has_phases(self) -> bool:
        return any(member.phase for member in self.classes)

    def get_targets(self, sounds: np.ndarray, phases: np.ndarray) -> np.ndarray:
        """Map indices into SOUND_CLASSES and PHASES (-1 if unknown) to a class index for each step and group."""
        table = np.full((len(SOUND_CLASSES), len(PHASES) + 1, len(self.groups)), IGNORE_INDEX)
        for column, group in enumerate(self.groups):
            for index, member in enumerate(group):
                rows = [SOUND_CLASSES.index(sound) for sound in member.sounds or SOUND_CLASSES]
                table[rows, PHASES.index(member.phase) if member.phase else slice(None), column] = index
        return table[sounds, phases]

    def get_head_matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrices that sum the task's classes to VOICE_CLASSES and to PHASES."""
        voice = [[member.voice_class == name for name in VOICE_CLASSES] for member in self.classes]
        phases = [[member.phase == name for name in PHASES] for member in self.classes]
        return np.array(voice, np.float32), np.array(phases, np.float32)


def find_segments(targets: np.ndarray) -> np.ndarray:
    """Return the (start, stop) of each run of equal `targets`, which is the thesis's pre-segmented data."""
    edges = np.flatnonzero(np.diff(targets, axis=0, prepend=-1, append=-1).any(axis=1))
    runs = np.column_stack([edges[:-1], edges[1:]])
    return runs[(targets[runs[:, 0]] != IGNORE_INDEX).any(axis=1)]


_SCREAM, _SHOUT, _SPEECH, _NOISE = (TaskClass(sound, (sound,)) for sound in SOUND_CLASSES)
_VOICE = (TaskClass("shout", ("scream", "shout")), _SPEECH, _NOISE)
_ENVIRONMENT = tuple(TaskClass(phase, (), phase) for phase in PHASES)

TASKS: dict[str, Task] = {
    "alert": Task(((_VOICE[0], TaskClass("other", ("speech", "background"))),)),
    "shout-noise": Task(((_SHOUT, _NOISE),)),
    "shout-speech-noise": Task(((_SHOUT, _SPEECH, _NOISE),)),
    "four-labels": Task(((_SCREAM, _SHOUT, _SPEECH, _NOISE),)),
    "voice": Task((_VOICE,)),
    "environment": Task((_ENVIRONMENT,)),
    "compound": Task(
        (tuple(TaskClass(f"{voice.name}+{phase}", voice.sounds, phase) for voice in _VOICE for phase in PHASES),)
    ),
    "multi-label": Task((_VOICE, _ENVIRONMENT), has_sigmoids=True),
    "two-heads": Task((_VOICE, _ENVIRONMENT)),
}
