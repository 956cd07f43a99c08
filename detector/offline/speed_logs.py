"""Derives the train's phases from a table of time and speed.

Unlike the daemon's causal decision from telemetry, this sees the whole ride, so phase changes have no lag.
"""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from detector.core.types import PHASES, FloatArray
from detector.errors import InputError
from detector.offline.number_formats import CLOCK_TIME, infer_group_separator, parse_number, parse_time
from detector.table_reader import MAX_TABLE_SIZE_MIB, TableHeader, find_header, parse_rows, read_lines

EXAMPLE_COLUMNS = "time_s, speed_kmh"
# These match only the letters of a column's name, so that `Speed (km/h)` equals `speed_kmh`. Group 1 is the unit.
TIME_COLUMN = re.compile(r"(?:t|time|timestamp|elapsed|elapsedtime|offset|seconds)(?:s|secs?|seconds|(ms))?")
SPEED_COLUMN = re.compile(r"(?:speed|velocity|v)(|ms|mps|kmh|kph|kmph|mph)")
M_S_PER_UNIT = dict.fromkeys(("ms", "mps"), 1.0) | dict.fromkeys(("kmh", "kph", "kmph"), 1 / 3.6) | {"mph": 0.44704}
PLAUSIBLE_INTERVALS_S = (0.005, 300.0)  # between rows; this distinguishes 1.001 from 1,001
DAY_S = 86_400
# A line above the header can give the log's time at which the recording starts. Group 1 is that time.
START_KEY = "recording_start_s"
START_LINE = re.compile(rf'\W*{START_KEY}\b[\s":=,;|]*(.*?)[\s",;|]*', re.IGNORECASE)
# A logger's own title line may name a time on another clock, or an offset with either sign.
AMBIGUOUS_START_LINE = re.compile(r"\W*(?:recording[ _]start|(?:time[ _]?)?offset)", re.IGNORECASE)
MAX_METRO_SPEED_M_S = 40.0
MAX_METRO_ACCELERATION_M_S2 = 2.0

GRID_STEP_S = 0.1
SMOOTHING_S = 2.0
MAX_GAP_S = 5.0
MAX_GAP_INTERVAL_COUNT = 5
MAX_STANDSTILL_SPEED_M_S = 0.3
MIN_ACCELERATION_M_S2 = 0.15  # sustained throughout a departure or an arrival
MIN_PEAK_ACCELERATION_M_S2 = 0.3  # this and the next apply only to a speed change that is not adjacent to a stop
MIN_SPEED_CHANGE_DURATION_S = 3.0
NOT_LOGGED = -1
STANDBY, DEPARTURE, CRUISE, ARRIVAL = map(PHASES.index, ("standby", "departure", "cruise", "arrival"))

log = logging.getLogger(__name__)


def find_log_header(lines: Sequence[str]) -> TableHeader | None:
    return find_header(lines, lambda names: _match_columns(TIME_COLUMN, names) and _match_columns(SPEED_COLUMN, names))


def read_phases(path: Path, audio_duration_s: float) -> list[tuple[float, float, str]]:
    """Return (start_s, end_s, phase) segments for the part of the audio that the log at `path` covers."""
    times_s, speeds, unit = _read_speeds(path, audio_duration_s)
    if times_s[0] >= audio_duration_s or times_s[-1] <= 0:
        raise InputError(
            f"{path}: its times run from {times_s[0]:.0f} to {times_s[-1]:.0f} s, and the audio lasts "
            f"{audio_duration_s:.0f} s; count them in seconds from the start of the recording, or give the log's time "
            f"at that start in a line `{START_KEY}: TIME` above the header"
        )
    grid_s = np.arange(GRID_STEP_S / 2, audio_duration_s, GRID_STEP_S)
    grid_speeds = np.interp(grid_s, times_s, speeds)
    phases = _classify_phases(grid_speeds * M_S_PER_UNIT[unit or _infer_unit(path, grid_speeds)])
    phases[~_compute_coverage_mask(grid_s, times_s)] = NOT_LOGGED
    return [
        (round(run.start * GRID_STEP_S, 3), min(round(run.stop * GRID_STEP_S, 3), audio_duration_s), PHASES[phase])
        for run in _find_runs(phases)
        if (phase := phases[run.start]) != NOT_LOGGED
    ]


def _match_columns(pattern: re.Pattern[str], columns: list[str]) -> dict[str, str]:
    """Map each of `columns` that matches `pattern` to the unit in its name."""
    matches = {column: pattern.fullmatch(re.sub("[^a-z]", "", column)) for column in columns}
    return {column: match[1] or "" for column, match in matches.items() if match}


def _read_speeds(path: Path, audio_duration_s: float) -> tuple[FloatArray, FloatArray, str]:
    """Return ascending seconds from the recording's start, the speeds, and their unit, which may be empty."""
    lines = read_lines(path, MAX_TABLE_SIZE_MIB)
    header = find_log_header(lines)
    if header is None:
        raise InputError(f"{path}: no header row found; add one that names the columns {EXAMPLE_COLUMNS}")
    time_columns = _match_columns(TIME_COLUMN, header.columns)
    time_column = "time_s" if "time_s" in time_columns else next(iter(time_columns))
    speed_column, unit = next(iter(_match_columns(SPEED_COLUMN, header.columns).items()))
    rows = {number: row for number, row in parse_rows(header, lines, path, [time_column]) if row.get(speed_column)}
    time_cells = {line_number: row[time_column] for line_number, row in rows.items()}
    speed_cells = {line_number: row[speed_column] for line_number, row in rows.items()}
    start_cells = _find_start_cell(lines[: header.line_number - 1], path)
    parse_times = partial(_parse_times_s, time_cells, start_cells, 0.001 if time_columns[time_column] == "ms" else 1)
    try:
        group_separator = infer_group_separator(
            {line_number: [cell] for line_number, cell in (time_cells | start_cells).items()},
            lambda separator: _is_plausible_timing(parse_times(separator), audio_duration_s),
            list(speed_cells.values()),
        )
        times_s = parse_times(group_separator)
        speeds = np.abs(_parse_cells(speed_cells, lambda cell: parse_number(cell, "a speed; write a number")))
        first_indices = _sort_rows(times_s, speeds, list(rows))
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if len(first_indices) < 2:
        raise InputError(f"{path}: fewer than two speeds; give one about every second")
    return times_s[first_indices], speeds[first_indices], unit


def _find_start_cell(title_lines: Sequence[str], path: Path) -> dict[int, str]:
    """Return the value of START_KEY by its line number, if any. Warn of a preceding line that only resembles it."""
    for line_number, line in enumerate(title_lines, 1):
        if match := START_LINE.fullmatch(line):
            return {line_number: match[1]}
        if AMBIGUOUS_START_LINE.match(line):
            remedy = f"to shift the times, write `{START_KEY}: TIME`, with the log's time at which the recording starts"
            log.warning("%s: line %d is ignored; %s", path, line_number, remedy)
    return {}


def _parse_cells(cells_by_line: Mapping[int, str], parse_cell: Callable[[str], float]) -> FloatArray:
    values = []
    for line_number, cell in cells_by_line.items():
        try:
            values.append(parse_cell(cell))
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from None
    return np.array(values, float)


def _parse_times_s(
    time_cells: Mapping[int, str], start_cells: Mapping[int, str], unit_s: float, group_separator: str
) -> FloatArray:
    """Return the seconds from the recording's start for each of `time_cells`, whose unit is `unit_s`."""
    description = "a time within the recording; write seconds from its start"
    times_s = _parse_cells(time_cells, lambda cell: parse_time(cell, description, group_separator)) * unit_s
    start_description = "a time on the log's clock; write seconds"
    start_s = _parse_cells(start_cells, lambda cell: parse_time(cell, start_description, group_separator)).sum()
    if start_cells and time_cells and all(map(CLOCK_TIME.fullmatch, time_cells.values())):  # it may pass midnight
        times_s = np.unwrap(times_s, period=DAY_S)
        start_s += DAY_S * round((times_s.min() - start_s) / DAY_S)
    return times_s - start_s


def _is_plausible_timing(times_s: FloatArray, audio_duration_s: float) -> bool:
    """Return whether `times_s` are in order, have a plausible interval, and overlap the audio."""
    intervals_s = np.diff(times_s)
    intervals_s = intervals_s[intervals_s != 0]
    if not len(intervals_s) or intervals_s.min() < 0 < intervals_s.max():
        return False
    min_interval_s, max_interval_s = PLAUSIBLE_INTERVALS_S
    is_overlapping = times_s.min() < audio_duration_s and times_s.max() > 0
    return bool(is_overlapping and min_interval_s <= abs(np.median(intervals_s)) <= max_interval_s)


def _sort_rows(times_s: FloatArray, speeds: FloatArray, line_numbers: Sequence[int]) -> np.ndarray:
    """Return the index of the first row for each time, in ascending order of time.

    Adjacent rows may share a time. Raises ValueError if a time recurs later with another speed, as after a clock reset.
    """
    _, first_indices, ranks = np.unique(times_s, return_index=True, return_inverse=True)
    is_conflict = (np.diff(times_s, prepend=np.nan) != 0) & (speeds != speeds[first_indices[ranks]])
    if is_conflict.any():
        index = int(is_conflict.argmax())
        raise ValueError(
            f"line {line_numbers[index]}: line {line_numbers[first_indices[ranks[index]]]} gives another speed for the "
            "same time; keep one ride in each log, and quote numbers that contain the separator"
        )
    return first_indices


def _infer_unit(path: Path, speeds: FloatArray) -> str:
    """Return the key in M_S_PER_UNIT for m/s, or for km/h if `speeds` are implausible in m/s, and log the choice."""
    is_too_fast = np.percentile(speeds, 95) > MAX_METRO_SPEED_M_S
    is_too_abrupt = np.percentile(np.abs(_compute_acceleration(speeds)), 95) > MAX_METRO_ACCELERATION_M_S2
    unit = "km/h" if is_too_fast or is_too_abrupt else "m/s"
    log.warning(
        "%s: the speeds are assumed to be %s; to state the unit, name their column speed_kmh or speed_m_s", path, unit
    )
    return unit.replace("/", "")


def _compute_acceleration(speeds: FloatArray) -> FloatArray:
    """Differentiate `speeds` by comparing their means over SMOOTHING_S before and after each grid point."""
    width = round(SMOOTHING_S / GRID_STEP_S)
    kernel = np.concatenate([np.ones(width), [0], -np.ones(width)]) / width / (SMOOTHING_S + GRID_STEP_S)
    return np.convolve(np.pad(speeds, width, "edge"), kernel, "valid")


def _classify_phases(speeds_m_s: FloatArray) -> np.ndarray:
    acceleration = _compute_acceleration(speeds_m_s)
    is_stopped = speeds_m_s < MAX_STANDSTILL_SPEED_M_S
    phases = np.where(is_stopped, STANDBY, CRUISE)
    for phase, change_m_s2 in ((DEPARTURE, acceleration), (ARRIVAL, -acceleration)):
        is_changing = (change_m_s2 > MIN_ACCELERATION_M_S2) & ~is_stopped
        for run in _find_runs(is_changing):
            is_adjacent_to_stop = is_stopped[max(run.start - 1, 0) : run.stop + 1].any()
            is_long = (run.stop - run.start) * GRID_STEP_S >= MIN_SPEED_CHANGE_DURATION_S
            is_strong = change_m_s2[run].max() > MIN_PEAK_ACCELERATION_M_S2
            if is_changing[run.start] and (is_adjacent_to_stop or (is_long and is_strong)):
                phases[run] = phase
    return phases


def _compute_coverage_mask(grid_s: FloatArray, times_s: FloatArray) -> np.ndarray:
    """Return for each point of `grid_s` whether it lies between two `times_s` with no gap between them."""
    intervals_s = np.diff(times_s)
    max_interval_s = max(MAX_GAP_S, MAX_GAP_INTERVAL_COUNT * float(np.median(intervals_s)))
    is_covered = np.concatenate([[False], intervals_s <= max_interval_s, [False]])
    return is_covered[np.searchsorted(times_s, grid_s)]


def _find_runs(values: np.ndarray) -> list[slice]:
    """Return a slice for each run of equal `values`."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return [slice(start, stop) for start, stop in pairwise(edges) if stop > start]
