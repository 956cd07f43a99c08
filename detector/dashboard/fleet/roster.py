"""Parses the roster, a CSV list of the expected carriages."""

import re
import unicodedata

import msgspec

from detector.dashboard.errors import RequestError
from detector.errors import InputError
from detector.protocol.field_types import Name
from detector.table_reader import parse_table

TOTAL_ROW_LABEL = "total"


def parse_roster(content: bytes) -> list[tuple[str, str]]:
    try:
        rows = parse_table(content, "the roster", ("train", "carriage"))
    except InputError as error:
        raise RequestError(str(error)) from None
    return [
        (_parse_name(row["train"], line_number, "train"), _parse_name(row["carriage"], line_number, "carriage"))
        for line_number, row in rows
        if row["train"].casefold() != TOTAL_ROW_LABEL
    ]


def normalize_name(name: str) -> str:
    """Fold the letter case and the leading zeros of `name`, so that `T1/03` matches `t1/3`."""
    return re.sub(r"(?<![^/])0+(?=\d+(?:/|$))", "", unicodedata.normalize("NFKC", name).casefold())


def _parse_name(cell: str, line_number: int, column: str) -> str:
    name = re.sub(r"^(\d+)[.,]0+$", r"\1", unicodedata.normalize("NFKC", cell))
    try:
        return msgspec.convert(name, Name)
    except msgspec.ValidationError:
        cause = f"the roster: line {line_number}: {cell[:80]!r} is not the name of a {column}"
        raise RequestError(f"{cause}; use 1 to 64 printable characters without / + #") from None
