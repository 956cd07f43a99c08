"""Arrays of different lengths in one file, which processes share through a memory map."""

import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detector.atomic_file import write_atomically
from detector.core.types import FloatArray


class RaggedArrayFile(Sequence[FloatArray]):
    """Arrays of different lengths in one memory-mapped float16 file, with an index file beside it."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        with np.load(path.with_suffix(".npz")) as index:
            self._offsets = index["ends"]
            self._rows = np.asarray(np.memmap(path, np.float16, "r")).reshape(-1, *index["row_shape"])

    def __reduce__(self) -> tuple[type[RaggedArrayFile], tuple[Path]]:
        """Pickle only the path, so that a worker process maps the same pages and copies no audio."""
        return type(self), (self._path,)

    @staticmethod
    def write(path: Path, arrays: Iterable[FloatArray]) -> None:
        """Write `arrays` to `path`. The index is written last, so a file without one is incomplete."""
        offsets, index = [0], io.BytesIO()
        with path.open("wb") as file:
            for array in arrays:
                file.write(array.astype(np.float16).tobytes())
                offsets.append(offsets[-1] + len(array))
            file.flush()
            os.fsync(file.fileno())  # or a power loss could leave an index without its data
        np.savez(index, ends=offsets, row_shape=np.array(array.shape[1:], int))
        write_atomically(path.with_suffix(".npz"), index.getvalue())

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        return self._rows[self._offsets[index] : self._offsets[index + 1]]
