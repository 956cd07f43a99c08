"""Formats CSV for spreadsheets."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

BYTE_ORDER_MARK = "\ufeff"  # makes spreadsheets decode the file as UTF-8


def format_csv(rows: Iterable[Mapping[str, object]], columns: Sequence[str], *, has_header: bool) -> str:
    text = io.StringIO()
    if has_header:
        text.write(BYTE_ORDER_MARK + ",".join(columns) + "\r\n")
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_escape_cell(row[column]) for column in columns] for row in rows)
    return text.getvalue()


def _escape_cell(cell: object) -> object:
    """Convert a boolean `cell` to 0 or 1, and escape text that a spreadsheet would run as a formula."""
    if isinstance(cell, bool):
        return int(cell)
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
