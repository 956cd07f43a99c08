"""Sets of journal numbers as lists of closed intervals. No operation's cost depends on an interval's width."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

from detector.protocol.field_types import Interval


def merge_intervals(intervals: Iterable[Interval]) -> list[Interval]:
    """Return the same set as sorted, disjoint, non-empty intervals. Journal numbers start at 1."""
    merged: list[Interval] = []
    for start, end in sorted((max(start, 1), end) for start, end in intervals):
        if merged and start <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        elif start <= end:
            merged.append((start, end))
    return merged


def count_numbers(intervals: Iterable[Interval]) -> int:
    return sum(end - start + 1 for start, end in merge_intervals(intervals))


def clip_intervals(intervals: Iterable[Interval], bounds: Interval) -> list[Interval]:
    """Return the part of `intervals` that lies within `bounds`."""
    return merge_intervals((max(start, bounds[0]), min(end, bounds[1])) for start, end in intervals)


def subtract_intervals(intervals: Iterable[Interval], removed: Iterable[Interval]) -> list[Interval]:
    """Return the part of `intervals` that is not in `removed`."""
    holes = merge_intervals(removed)
    remainder = []
    for start, end in merge_intervals(intervals):
        index = bisect_left(holes, start, key=lambda hole: hole[1])
        position = start
        while index < len(holes) and holes[index][0] <= end:
            remainder.append((position, holes[index][0] - 1))
            position = holes[index][1] + 1
            index += 1
        remainder.append((position, end))
    return merge_intervals(remainder)


def select_numbers(sorted_numbers: Sequence[int], intervals: Iterable[Interval]) -> list[int]:
    """Return the items of `sorted_numbers` that lie in `intervals`."""
    return [
        number
        for start, end in merge_intervals(intervals)
        for number in sorted_numbers[bisect_left(sorted_numbers, start) : bisect_right(sorted_numbers, end)]
    ]
