"""A disk cache, in the work directory, of audio and features that are slow to decode or synthesise."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.random import Generator
from tqdm import tqdm

from detector.core.types import FloatArray
from detector.offline.corpus import Clip, Corpus
from detector.offline.simulation.ride import RECORDING_LABELS
from detector.offline.training import sound_generators
from detector.offline.training.ragged_array import RaggedArrayFile
from detector.offline.training.recipe import RETIRED_STYLES, Pool
from detector.offline.training.sound_generators import BACKGROUND_DURATION_S, Clips

BACKGROUND_LABELS = (
    "ride", "cruise", "departure", "arrival", "street", "station", "babble", "motor", "vehicle", "standby",
)  # fmt: skip
TARGET_SHARD_COUNT = 64
MIN_SHARD_SIZE, MAX_SHARD_SIZE = 2, 200

type ArrayFactory = Callable[[Generator], Iterator[FloatArray]]


@dataclass(frozen=True)
class ClipSelection(Sequence[FloatArray]):
    """A view of decoded clips. Each of `locations` is a label and an index into that label's file."""

    files_by_label: Mapping[str, RaggedArrayFile]
    locations: Sequence[tuple[str, int]]

    def __len__(self) -> int:
        return len(self.locations)

    def __getitem__(self, index: Any) -> Any:
        label, file_index = self.locations[index]
        return self.files_by_label[label][file_index]


@dataclass(frozen=True)
class AudioCache:
    """Decodes and synthesises audio once. The result is the same with and without `executor`."""

    corpus: Corpus
    directory: Path
    seed: int
    scale: float = 1.0  # multiplies the number of synthesised items
    executor: Executor | None = None

    def scale_count(self, count: float) -> int:
        return int(np.ceil(count * self.scale))

    def get_or_write(self, name: str, key: object, count: int, arrays: Iterable[FloatArray]) -> RaggedArrayFile:
        """Return the file for `key`, and consume the `count` lazy `arrays` only if it does not exist.

        `key` is JSON-serialisable, and covers every input of `arrays` except the corpus and the seed.
        """
        path = self.directory / f"{self._hash_key(name, key, count)[:8].hex()}.f16"
        if not path.with_suffix(".npz").exists():
            self.directory.mkdir(parents=True, exist_ok=True)
            RaggedArrayFile.write(path, tqdm(arrays, name, count, disable=None, leave=False))
        return RaggedArrayFile(path)

    def get_or_generate(self, name: str, key: object, count: int, factory: ArrayFactory) -> RaggedArrayFile:
        """Return `count` arrays from the picklable `factory`, which is seeded from `key` once for each shard."""
        task = partial(_generate_shard, factory, self._hash_key(name, key, count))
        return self.get_or_write(name, key, count, self._map_shards(task, range(count)))

    def _hash_key(self, *parts: object) -> bytes:
        return hashlib.sha256(msgspec.json.encode((parts, self.seed, self.corpus.fingerprint))).digest()

    def _map_shards[T](
        self, task: Callable[[tuple[T, ...]], list[FloatArray]], items: Sequence[T]
    ) -> Iterator[FloatArray]:
        shard_size = min(max(len(items) // TARGET_SHARD_COUNT, MIN_SHARD_SIZE), MAX_SHARD_SIZE)
        shards = batched(items, shard_size, strict=False)
        yield from chain.from_iterable(self.executor.map(task, shards) if self.executor else map(task, shards))

    @cached_property
    def _label_indices(self) -> dict[Clip, int]:
        """The index of each clip among those with its label."""
        labels = {clip.label for clip in self.corpus.clips}
        return {clip: index for label in labels for index, clip in enumerate(self.corpus.select_clips([label]))}

    def _decode_label(self, label: str) -> RaggedArrayFile:
        clips = self.corpus.select_clips([label])
        arrays = self._map_shards(partial(_decode_shard, self.corpus.directory), clips)
        return self.get_or_write("decoding", label, len(clips), arrays)

    def load_clips(self, clips: Sequence[Clip]) -> Clips:
        files = {label: self._decode_label(label) for label in {clip.label for clip in clips}}
        return ClipSelection(files, [(clip.label, self._label_indices[clip]) for clip in clips])

    def load_labelled(self, *labels: str) -> Clips:
        """Return the audio of the corpus's clips that have one of `labels`."""
        return self.load_clips(self.corpus.select_clips(labels))

    def load_ride_recordings(self) -> dict[str, Clips]:
        return {label: recordings for label in RECORDING_LABELS if (recordings := self.load_labelled(label))}

    def load_pool(self, pool: Pool, pools_by_name: Mapping[str, Pool]) -> tuple[Clips, FloatArray]:
        """Return the sounds of `pool` and the sampling probability of each. `pools_by_name` resolves `pool.voices`."""
        if pool.style in RETIRED_STYLES:
            return (), np.empty(0)
        if pool.arrangement:
            return self._load_arrangement(pool, [pools_by_name[name] for name in pool.voices])
        clips = self.corpus.select_clips(pool.labels, pool.sources)
        recordings, probabilities = self.load_clips(clips), _balance_groups(clips)
        if pool.labels and not (pool.style and clips):
            return recordings, probabilities
        factory = partial(sound_generators.generate_sounds, pool, recordings, probabilities)
        return self._generate_pool(pool, _get_synthesis_key(pool), factory)

    def _load_arrangement(self, pool: Pool, members: list[Pool]) -> tuple[Clips, FloatArray]:
        voices = [(member, clips) for member in members if (clips := self.load_pool(member, {})[0])]
        if not voices:
            return (), np.empty(0)
        key = [(_get_synthesis_key(member), member.speed) for member in members]
        factory = partial(sound_generators.generate_arrangements, str(pool.arrangement), voices)
        return self._generate_pool(pool, key, factory)

    def _generate_pool(self, pool: Pool, key: object, factory: ArrayFactory) -> tuple[Clips, FloatArray]:
        name, count = str(pool.arrangement or pool.style or pool.synthesiser), self.scale_count(pool.clips)
        return self.get_or_generate(name, key, count, factory), np.full(count, 1 / count)

    def load_backgrounds(self, minutes: float) -> RaggedArrayFile:
        """Return `minutes` of background noise."""
        recordings, speech = self.load_labelled(*BACKGROUND_LABELS), self.load_labelled("speech", "laugh")
        factory = partial(sound_generators.generate_backgrounds, recordings, self.load_ride_recordings(), speech)
        return self.get_or_generate("backgrounds", (), self.scale_count(minutes * 60 / BACKGROUND_DURATION_S), factory)


def _get_synthesis_key(pool: Pool) -> object:
    return pool.kind, pool.labels, pool.sources, pool.synthesiser, pool.style, pool.clips


def _decode_shard(directory: Path, clips: Sequence[Clip]) -> list[FloatArray]:
    return [Corpus(directory, clips).load_audio(clip) for clip in clips]


def _generate_shard(factory: ArrayFactory, key_hash: bytes, indices: Sequence[int]) -> list[FloatArray]:
    arrays = factory(np.random.default_rng([*key_hash, indices[0]]))
    return [array.astype(np.float16) for array in islice(arrays, len(indices))]


def _balance_groups(clips: Sequence[Clip]) -> FloatArray:
    """Return a sampling probability for each clip that limits the influence of groups with many clips."""
    names = [f"{clip.source}/{clip.group}" for clip in clips]
    _, group_indices, group_sizes = np.unique(names, return_inverse=True, return_counts=True)
    weights: FloatArray = group_sizes[group_indices] ** -0.35
    return weights / weights.sum()
