"""Interval lists behave as the sets of numbers that they represent."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from detector.protocol.field_types import MAX_SAFE_INTEGER
from detector.protocol.interval_set import (
    clip_intervals,
    count_numbers,
    merge_intervals,
    select_numbers,
    subtract_intervals,
)

INTERVAL = st.tuples(st.integers(0, 30), st.integers(0, 30))
INTERVALS = st.lists(INTERVAL)


def expand_intervals(intervals):
    return [number for start, end in intervals for number in range(max(start, 1), end + 1)]


def to_set(intervals):
    return set(expand_intervals(intervals))


@given(INTERVALS)
def test_merge_returns_minimal_sorted_intervals(intervals):
    merged = merge_intervals(intervals)
    assert expand_intervals(merged) == sorted(to_set(intervals))
    assert all(1 <= start <= end for start, end in merged)
    assert all(left[1] + 1 < right[0] for left, right in pairwise(merged))


@given(INTERVALS)
def test_count_equals_set_size(intervals):
    assert count_numbers(intervals) == len(to_set(intervals))


@given(INTERVALS, INTERVAL)
def test_clip_equals_set_intersection(intervals, bounds):
    assert expand_intervals(clip_intervals(intervals, bounds)) == sorted(to_set(intervals) & to_set([bounds]))


@given(INTERVALS, INTERVALS)
def test_subtract_equals_set_difference(intervals, removed):
    assert expand_intervals(subtract_intervals(intervals, removed)) == sorted(to_set(intervals) - to_set(removed))


@given(st.sets(st.integers(1, 30)), INTERVALS)
def test_select_returns_numbers_inside_intervals(numbers, intervals):
    assert select_numbers(sorted(numbers), intervals) == sorted(numbers & to_set(intervals))


def test_subtract_handles_widest_interval():
    assert subtract_intervals([(0, MAX_SAFE_INTEGER)], [(2, 3)]) == [(1, 1), (4, MAX_SAFE_INTEGER)]
