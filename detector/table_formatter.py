"""Formats tables as aligned text for a terminal."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def format_tables(tables: Iterable[Table]) -> str:
    return "\n\n".join(f"{table.title}\n{format_table(table.header, table.rows)}" for table in tables)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, align_left: bool = False) -> str:
    """Align the first column to the left, and the others to the right unless `align_left` is set."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    first_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    align_cell = str.ljust if align_left else str.rjust
    return "\n".join(
        "  ".join([first_cell.ljust(first_width), *map(align_cell, cells, widths, strict=True)]).rstrip()
        for first_cell, *cells in lines
    )
