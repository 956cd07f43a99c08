"""Parses numbers and times as people and spreadsheets write them, with a decimal point or comma and digit groups.

A cell such as `1,000` is ambiguous by itself, so the rest of its file decides.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence

MARKS = (",", ".")
CLOCK_TIME = re.compile(r"(?:(\d{1,3}):)?(\d{1,3}):(\d\d(?:[.,]\d+)?)")
AMBIGUOUS_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}([.,])\d{3}")
# Group 1 separates the digit groups, which have two digits in India. Another mark may start the fraction.
GROUPED_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}([.,\s'\N{RIGHT SINGLE QUOTATION MARK}])(?:\d{2,3}\1)*\d{3}(?:(?!\1)[.,]\d*)?"
)


def parse_number(cell: str, description: str, group_separator: str = "") -> float:
    """Parse `cell`, or raise ValueError, which says that it is not `description`.

    The mark in an ambiguous `cell` is a decimal mark, unless it is `group_separator`.
    """
    text = cell
    if (match := GROUPED_NUMBER.fullmatch(cell)) and (
        match[1] == group_separator or not AMBIGUOUS_NUMBER.fullmatch(cell)
    ):
        text = cell.replace(match[1], "")
    try:
        number = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{cell[:40]!r} is not {description}, such as 12.5")
    return number


def parse_time(cell: str, description: str, group_separator: str = "") -> float:
    """Parse `cell` as `parse_number` does, or as [H:]MM:SS."""
    if match := CLOCK_TIME.fullmatch(cell):
        return int(match[1] or 0) * 3600 + int(match[2]) * 60 + float(match[3].replace(",", "."))
    return parse_number(cell, description, group_separator)


def infer_group_separator(
    cells_by_line: Mapping[int, Sequence[str]], is_plausible: Callable[[str], bool], other_cells: Sequence[str] = ()
) -> str:
    """Return the `group_separator` for the ambiguous numbers in `cells_by_line`. Raises ValueError if it is unclear.

    `is_plausible(group_separator)` tests the resulting values. If it does not decide, the marks in the unambiguous
    cells do, and then those in `other_cells`.
    """
    cells = [cell for row in cells_by_line.values() for cell in row]
    if not (first_match := next(filter(None, map(AMBIGUOUS_NUMBER.fullmatch, cells)), None)):
        return ""
    mark = first_match[1]
    is_grouping_plausible = is_plausible(mark)
    if is_grouping_plausible != is_plausible(""):
        return mark if is_grouping_plausible else ""
    for decimal_marks in map(_find_decimal_marks, (cells, other_cells)):
        if decimal_marks:
            return "" if mark in decimal_marks else mark
    if mark == "." and (all(mark in cell for cell in cells) or not is_grouping_plausible):  # the standard notation
        return ""
    cell = first_match[0]
    line_number = next(number for number, row in cells_by_line.items() if cell in row)
    raise ValueError(
        f"line {line_number}: {cell!r} may mean {parse_number(cell, '', mark):g} or {parse_number(cell, ''):g}; "
        "write the numbers without thousands separators, and with other than three decimal places"
    )


def _find_decimal_marks(cells: Sequence[str]) -> set[str]:
    """Return the decimal marks that the unambiguous numbers among `cells` use or imply."""
    decimal_marks = set()
    for cell in cells:
        if AMBIGUOUS_NUMBER.fullmatch(cell):
            continue
        if (match := GROUPED_NUMBER.fullmatch(cell)) and match[1] in MARKS:
            decimal_marks |= set(MARKS) - {match[1]}
        else:
            decimal_marks |= {mark for mark in MARKS if mark in cell}
    return decimal_marks
