"""A range of a file's bytes, which a decoding library can open as a file."""

import io
import os
from collections.abc import Buffer


class FileRange(io.RawIOBase):
    """Reads `byte_range` of the open file `descriptor`, with a position of its own."""

    def __init__(self, descriptor: int, byte_range: range) -> None:
        self._descriptor = descriptor
        self._range = byte_range
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: len(self._range)}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)[: max(len(self._range) - self._position, 0)]
        byte_count = os.preadv(self._descriptor, [view], self._range.start + self._position) if len(view) else 0
        self._position += byte_count
        return byte_count
