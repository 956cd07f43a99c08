"""Finds the parts of a file that consists of several complete files, such as a chained Ogg stream.

A decoding library stops after the first part, or reads the others in the first one's format. MP3, AAC and MPEG-TS
need no splitting, because each of their frames describes itself.
"""

import os
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Literal, NamedTuple

from detector.audio.decoders import DecodingError

MAX_PART_COUNT = 10_000
MAX_BOX_COUNT = 1_000_000
SEARCH_CHUNK_BYTES = 1 << 18
HEADER_BYTES = 64
OGG_PAGE_HEADER_BYTES = 27
OGG_FIRST_PAGE_PREFIX = b"OggS\0\x02"
MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"

type ByteReader = Callable[[int, int], bytes]
"""Takes an offset from the start of a part, and a byte count."""


class Container(NamedTuple):
    marker: bytes  # a literal within the signature, to search for
    marker_offset: int
    signature: bytes  # a regular expression for the start of a file
    get_length: Callable[[ByteReader], int] = lambda _: 0  # as the header declares it; 0 if it does not


def _read_integer(read_bytes: ByteReader, offset: int, byte_count: int, byte_order: Literal["little", "big"]) -> int:
    return int.from_bytes(read_bytes(offset, byte_count), byte_order)


def _get_mp4_length(read_bytes: ByteReader) -> int:
    """Sum the top-level boxes up to the next `ftyp` box, the end of the file or an invalid box."""
    offset = 0
    for _ in range(MAX_BOX_COUNT):
        header = read_bytes(offset, 16)
        length = int.from_bytes(header[:4])
        length = int.from_bytes(header[8:]) if length == 1 else length
        if length < len(b"sizetype") or (offset and header[4:8] == b"ftyp"):
            break
        offset += length
    return offset


def _get_matroska_length(read_bytes: ByteReader) -> int:
    header, _, size_field = read_bytes(0, 2 * HEADER_BYTES).partition(MATROSKA_SEGMENT_ID)
    if not size_field:
        return 0
    width = 9 - size_field[0].bit_length()  # the first set bit ends the prefix of a variable-length integer
    return len(header) + len(MATROSKA_SEGMENT_ID) + width + int.from_bytes(size_field[:width]) % (1 << 7 * width)


CONTAINERS = (
    Container(b"WAVE", 8, rb"RIFF....WAVE", lambda read: _read_integer(read, 4, 4, "little") + 8),
    Container(b"AVI LIST", 8, rb"RIFF....AVI ", lambda read: _read_integer(read, 4, 4, "little") + 8),
    Container(b"WAVEds64", 8, rb"RF64....WAVE", lambda read: _read_integer(read, 20, 8, "little") + 8),
    Container(b"riff\x2e\x91\xcf\x11", 0, rb"riff\x2e\x91\xcf\x11", lambda read: _read_integer(read, 16, 8, "little")),
    Container(b"FORM", 0, rb"FORM....AIF[FC]", lambda read: _read_integer(read, 4, 4, "big") + 8),
    Container(
        b".snd\0\0",
        0,
        rb"\.snd\0\0.{6}\0\0\0",
        lambda read: _read_integer(read, 4, 4, "big") + _read_integer(read, 8, 4, "big"),
    ),
    Container(b"caff\0\1\0\0desc", 0, rb"caff\0\x01\0\0desc"),
    Container(b"fLaC", 0, rb"fLaC[\0\x80]\0\0\x22"),
    Container(OGG_FIRST_PAGE_PREFIX + bytes(8), 0, rb"OggS\0\x02\0{8}"),
    Container(b"ftyp", 4, rb"\0\0\0.ftyp[ -~]{4}", _get_mp4_length),
    Container(b"\x1a\x45\xdf\xa3", 0, rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81\x01", _get_matroska_length),
    Container(b"\x30\x26\xb2\x75\x8e\x66\xcf\x11", 0, rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11"),  # ASF
    Container(b"FLV\1", 0, rb"FLV\x01.\0\0\0\x09\0{4}"),
    Container(b"#!AMR", 0, rb"#!AMR(-WB)?\n"),
)


def find_part_ranges(descriptor: int) -> list[range]:
    """Return the byte range of each part of the open file `descriptor`. An ordinary file has one part."""
    size_bytes = os.fstat(descriptor).st_size
    offsets = [0]
    while (offset := _find_part_end(descriptor, offsets[-1], size_bytes)) < size_bytes:
        offsets.append(offset)
        if len(offsets) > MAX_PART_COUNT:
            raise DecodingError(f"consists of more than {MAX_PART_COUNT} concatenated files; give them separately")
    return [range(start, stop) for start, stop in pairwise([*offsets, size_bytes])]


def _find_part_end(descriptor: int, start_offset: int, size_bytes: int) -> int:
    """Trust the declared length if the file ends or another part starts there. Otherwise search for a signature."""

    def read_bytes(offset: int, byte_count: int) -> bytes:
        return os.pread(descriptor, byte_count, min(start_offset + offset, size_bytes))

    if not (container := _identify_container(read_bytes(0, HEADER_BYTES))):
        return size_bytes
    length = container.get_length(read_bytes)
    if length and (start_offset + length == size_bytes or _identify_container(read_bytes(length, HEADER_BYTES))):
        return start_offset + length
    # The chunks overlap by one byte less than the marker, so each occurrence is found once.
    search_offset = _skip_first_ogg_pages(read_bytes) or container.marker_offset + 1
    while chunk := read_bytes(search_offset, SEARCH_CHUNK_BYTES + len(container.marker) - 1):
        index = -1
        while (index := chunk.find(container.marker, index + 1)) >= 0:
            offset = search_offset + index - container.marker_offset
            if re.match(container.signature, read_bytes(offset, HEADER_BYTES), re.DOTALL):
                return start_offset + offset
        search_offset += SEARCH_CHUNK_BYTES
    return size_bytes


def _identify_container(header: bytes) -> Container | None:
    return next((container for container in CONTAINERS if re.match(container.signature, header, re.DOTALL)), None)


def _skip_first_ogg_pages(read_bytes: ByteReader) -> int:
    """Return the offset after the initial pages of a link, which has one for each multiplexed stream."""
    offset = 0
    while (header := read_bytes(offset, OGG_PAGE_HEADER_BYTES)).startswith(OGG_FIRST_PAGE_PREFIX):
        segment_lengths = read_bytes(offset + OGG_PAGE_HEADER_BYTES, header[-1])
        offset += OGG_PAGE_HEADER_BYTES + len(segment_lengths) + sum(segment_lengths)
    return offset
