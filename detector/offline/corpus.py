"""A corpus: a directory of audio clips, listed in clips.csv."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from detector.audio.files import read_mono_chunks
from detector.core.types import FloatArray
from detector.errors import InputError
from detector.table_reader import read_table

SAMPLE_RATE_HZ = 16_000  # every clip is resampled to it
MIN_CLIP_DURATION_S = 0.02  # the simulation needs one complete frame, also after speeding a clip up
MIN_SPLIT_GROUP_COUNT = 10


@dataclass(frozen=True)
class Clip:
    file: str
    label: str
    source: str
    group: str  # a speaker or a recording, which is never on both sides of a split


@dataclass(frozen=True)
class Corpus:
    directory: Path
    clips: Sequence[Clip]

    @classmethod
    def open(cls, directory: Path) -> Corpus:
        table_path, clips = directory / "clips.csv", []
        for line, row in read_table(table_path, ("file", "label")):
            if not (directory / row["file"]).is_file():
                raise InputError(
                    f"{table_path}: line {line}: no file {row['file']!r}; give its path within {directory}"
                )
            group = row.get("group") or row["file"]
            clips.append(Clip(row["file"], row["label"].lower(), row.get("source", ""), group))
        return cls(directory, clips)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the clips and their file sizes. It seeds the training audio, so its input's spelling is fixed."""
        entries = (
            f"(Clip(file={clip.file!r}, label={clip.label!r}, source={clip.source!r}, group={clip.group!r}), "
            f"{(self.directory / clip.file).stat().st_size})"
            for clip in self.clips
        )
        return hashlib.sha256(f"[{', '.join(entries)}]".encode()).hexdigest()

    def select_clips(self, labels: Collection[str], sources: Collection[str] = ()) -> list[Clip]:
        return [clip for clip in self.clips if clip.label in labels and (not sources or clip.source in sources)]

    def load_audio(self, clip: Clip) -> FloatArray:
        return np.concatenate(list(read_mono_chunks(self.directory / clip.file, SAMPLE_RATE_HZ, 600)))

    def get_recordings(self, label: str) -> Sequence[FloatArray]:
        """Return the audio of the clips with `label`, decoded on each access."""
        return _LazyRecordings(self, self.select_clips([label]))

    def split_by_group(self, validation_fraction: float) -> tuple[Corpus, Corpus]:
        """Return the training and validation corpora. A label with few groups, such as ride, is in both."""
        groups = defaultdict(set)
        for clip in self.clips:
            groups[clip.label].add((clip.source, clip.group))
        split_labels = {label for label, names in groups.items() if len(names) >= MIN_SPLIT_GROUP_COUNT}

        def is_held_out(clip: Clip) -> bool:
            digest = hashlib.sha256(f"{clip.source}/{clip.group}".encode()).digest()
            return clip.label in split_labels and int.from_bytes(digest[:4]) < validation_fraction * 2**32

        training = [clip for clip in self.clips if not is_held_out(clip)]
        validation = [clip for clip in self.clips if is_held_out(clip) or clip.label not in split_labels]
        return Corpus(self.directory, training), Corpus(self.directory, validation)


@dataclass(frozen=True)
class _LazyRecordings(Sequence[FloatArray]):
    corpus: Corpus
    clips: Sequence[Clip]

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: Any) -> Any:
        audio = self.corpus.load_audio(self.clips[index])
        if len(audio) < MIN_CLIP_DURATION_S * SAMPLE_RATE_HZ:
            path = self.corpus.directory / self.clips[index].file
            raise InputError(f"{path}: shorter than {MIN_CLIP_DURATION_S} s; remove it from clips.csv")
        return audio
