"""Reads CSV and similar tables with any common separator, letter case or encoding, a title and empty rows."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from detector.errors import InputError

MAX_TABLE_SIZE_MIB = 16
SEPARATORS = ",;\t|"
MAX_HEADER_LINE_NUMBER = 20
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # the ones that editors and spreadsheets save

TableRow = tuple[int, dict[str, str]]
"""A line number, and the cells by column name."""


@dataclass(frozen=True)
class TableHeader:
    line_number: int
    separator: str
    columns: list[str]


def read_lines(path: Path, max_size_mib: int) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read((max_size_mib << 20) + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path and its permissions") from None
    if len(data) > max_size_mib << 20:
        raise InputError(f"{path}: larger than {max_size_mib} MiB; split it")
    return _decode_lines(data, path)


def read_table(path: Path, columns: Sequence[str], max_size_mib: int = MAX_TABLE_SIZE_MIB) -> list[TableRow]:
    """Return the rows of `path` below the first header that has all of `columns`."""
    return _parse_lines(read_lines(path, max_size_mib), path, columns)


def parse_table(data: bytes, source_name: str, columns: Sequence[str]) -> list[TableRow]:
    """Parse `data` as `read_table` does. Error messages start with `source_name`."""
    return _parse_lines(_decode_lines(data, source_name), source_name, columns)


def find_header(lines: Sequence[str], is_header: Callable[[list[str]], object]) -> TableHeader | None:
    for line_number, line in enumerate(lines[:MAX_HEADER_LINE_NUMBER], 1):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])
            if is_header(columns := [_normalize_column_name(cell) for cell in cells]):
                return TableHeader(line_number, separator, columns)
    return None


def parse_rows(
    header: TableHeader, lines: Sequence[str], source_name: Path | str, required_columns: Sequence[str] = ()
) -> list[TableRow]:
    """Parse the non-empty `lines` below `header`. Each must have a value in all `required_columns`."""
    reader = csv.reader(lines[header.line_number :], delimiter=header.separator, skipinitialspace=True)
    rows = []
    try:
        for cells in filter(any, ([cell.strip() for cell in row] for row in reader)):
            line_number = header.line_number + reader.line_num
            rows.append(
                (line_number, _map_cells(cells, header, required_columns, f"{source_name}: line {line_number}"))
            )
    except csv.Error as error:
        raise InputError(f"{source_name}: {error}; check its quotation marks") from None
    return rows


def _decode_lines(data: bytes, source_name: Path | str) -> list[str]:
    from charset_normalizer import from_bytes

    text = from_bytes(data, cp_isolation=ENCODINGS, threshold=1, preemptive_behaviour=False).best()
    if text is None:
        raise InputError(f"{source_name}: not text in UTF-8, UTF-16 or Windows-1252; save it as CSV or text in UTF-8")
    return list(io.StringIO(str(text), newline=None))


def _parse_lines(lines: Sequence[str], source_name: Path | str, columns: Sequence[str]) -> list[TableRow]:
    header = find_header(lines, set(columns).issubset)
    if header is None:
        raise InputError(f"{source_name}: no header row found; add one that names the columns {', '.join(columns)}")
    return parse_rows(header, lines, source_name, columns)


def _normalize_column_name(cell: str) -> str:
    return "_".join(cell.replace('"', "").lower().split())


def _map_cells(cells: list[str], header: TableHeader, required_columns: Sequence[str], location: str) -> dict[str, str]:
    if any(cells[len(header.columns) :]):
        raise InputError(f"{location}: more cells than the header has; quote those that contain the separator")
    row = dict(zip(header.columns, cells, strict=False))
    for column in required_columns:
        if not row.get(column):
            raise InputError(f"{location}: {column} is empty; fill it in or remove the row")
    return row
