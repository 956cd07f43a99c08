"""Reads label tracks: Audacity's text format, a table with the columns start_s, end_s and label, or a speed log."""

import csv
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from detector.audio.files import TABLE_SUFFIXES, AudioFile, find_recordings
from detector.core.types import PHASES, SOUND_CLASSES, UNKNOWN_PHASE
from detector.errors import InputError
from detector.offline import speed_logs
from detector.offline.number_formats import infer_group_separator, parse_time
from detector.offline.tasks import Task
from detector.settings.parser import find_nearest_name
from detector.table_reader import MAX_TABLE_SIZE_MIB, TableHeader, find_header, parse_rows, read_lines

CLASS_NAMES = (*SOUND_CLASSES, *PHASES, UNKNOWN_PHASE)
SYNONYMS = {"stand-by": "standby", "stand by": "standby", "conversation": "speech", "noise": "background"}
PRECEDENCE = {"speech": 1, "shout": 2, "scream": 3, "compressor": 1}
MAX_TRACK_SIZE_MIB = 2  # about 70,000 labels
END_TOLERANCE_S = 0.05  # editors and decoders differ slightly on a file's duration
POINT_LABEL_DURATION_S = 1.0  # the assumed duration of a shout whose label marks only its start
COLUMNS = ("start_s", "end_s", "label")
TIME_DESCRIPTION = "a time; write seconds"
DRAFT_PREFIX = "unconfirmed draft"

log = logging.getLogger(__name__)


@dataclass(frozen=True, order=True)
class Label:
    start_s: float
    end_s: float
    name: str
    may_be_compressor: bool = field(default=False, compare=False)
    """True for a `standby` from a speed log, since speed does not distinguish it from `compressor`."""

    @property
    def is_shouting(self) -> bool:
        return self.name in ("scream", "shout")

    def get_step_slice(self, step_s: float) -> slice:
        return slice(max(round(self.start_s / step_s), 0), max(round(self.end_s / step_s), 0))

    def crop_to_segment(self, start_s: float, duration_s: float) -> Label:
        """Return this label relative to the segment at `start_s`. Outside the segment, its length is not positive."""
        return replace(self, start_s=max(self.start_s - start_s, 0), end_s=min(self.end_s - start_s, duration_s))


def format_audacity_labels(labels: Iterable[Label]) -> str:
    return "".join(f"{label.start_s:.3f}\t{label.end_s:.3f}\t{label.name}\n" for label in labels)


def format_draft_track(labels: Iterable[Label]) -> str:
    """Format a model's `labels` with a marker, which is a point label so that it survives editing in Audacity."""
    marker = Label(0, 0, f"{DRAFT_PREFIX.upper()}: model-labelled. Delete this label once you have checked the others")
    return format_audacity_labels([marker, *labels])


def find_sidecar_files(recording_path: Path) -> tuple[list[Path], list[Path]]:
    """Return the label tracks and the speed logs that have the stem of `recording_path`."""
    track_paths: list[Path] = []
    log_paths: list[Path] = []
    for suffix in TABLE_SUFFIXES:
        for spelling in (suffix, suffix.upper(), suffix.title(), suffix[:-3] + suffix[-3:].upper()):
            path = recording_path.with_name(recording_path.stem + spelling)
            if path.is_file() and not any(map(path.samefile, track_paths + log_paths)):
                lines = read_lines(path, MAX_TABLE_SIZE_MIB) if suffix == ".csv" else []
                is_log = suffix == ".speed.csv" or (speed_logs.find_log_header(lines) and not _find_track_header(lines))
                (log_paths if is_log else track_paths).append(path)
    return track_paths, log_paths


def read_labels(path: Path, audio_duration_s: float) -> list[Label]:
    """Return the sorted labels of the track at `path`. Raise InputError, with the line number, for an invalid one."""
    labels = []
    point_line_numbers = []
    rows = _read_track_rows(path)
    try:
        time_cells = {line_number: cells[:2] for line_number, cells in rows}
        group_separator = infer_group_separator(time_cells, partial(_has_valid_times, rows, audio_duration_s))
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    for line_number, cells in rows:
        if cells[-1].lower().startswith(DRAFT_PREFIX):
            raise InputError(
                f"{path}: line {line_number} marks an unconfirmed draft, whose labels are only the model's own output; "
                "correct them and delete that line, or empty the file if nobody shouts in the recording"
            )
        try:
            label = _parse_label(cells, audio_duration_s, group_separator)
        except ValueError as error:
            raise InputError(f"{path}: line {line_number}: {error}") from None
        if label.end_s > label.start_s:
            labels.append(label)
            continue
        point_line_numbers.append(line_number)
        if label.is_shouting:
            labels.append(replace(label, end_s=min(label.start_s + POINT_LABEL_DURATION_S, audio_duration_s)))
    if point_line_numbers:
        log.warning(
            "%s: %d of its labels mark a point, the first on line %d. A shout is assumed to last %g s from there, "
            "and other points are ignored",
            *(path, len(point_line_numbers), point_line_numbers[0], POINT_LABEL_DURATION_S),
        )
    return sorted(labels)


def _find_track_header(lines: Sequence[str]) -> TableHeader | None:
    return find_header(lines, set(COLUMNS).issubset)


def _read_track_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Return the line number and the cells of each label at `path`, in the order of COLUMNS."""
    lines = read_lines(path, MAX_TRACK_SIZE_MIB)
    if header := _find_track_header(lines):
        return [(number, [row.get(name, "") for name in COLUMNS]) for number, row in parse_rows(header, lines, path)]
    if path.suffix.lower() == ".csv":
        raise InputError(
            f"{path}: no header row found; add one that names the columns {', '.join(COLUMNS)}, "
            f"or for a speed log {speed_logs.EXAMPLE_COLUMNS}"
        )
    rows = [(line_number, cells) for line_number, line in enumerate(lines, 1) if (cells := _split_audacity_line(line))]
    return rows[next((index for index, (_, cells) in enumerate(rows) if not _is_title(cells)), 0) :]


def _split_audacity_line(line: str) -> list[str]:
    separator = next((character for character in "\t;|" if character in line), None)
    if separator is None and (len(line.split()) < len(COLUMNS) or ", " in line):
        separator = ","
    is_csv = separator == "," and len(line) <= csv.field_size_limit()
    raw_cells = next(csv.reader([line], skipinitialspace=True), []) if is_csv else line.split(separator)
    cells = [cell for cell in (cell.strip().strip('"').strip() for cell in raw_cells) if cell]
    if not cells or cells[0] == "\\":  # such a line holds the frequency range of the previous label
        return []
    return [*cells[:2], " ".join(cells[2:])]


def _is_title(cells: list[str]) -> bool:
    """Return whether `cells` neither start with a time nor end with a class name."""
    return not (cells[0].lstrip("-.")[:1].isdigit() or cells[-1].lower() in (*CLASS_NAMES, *SYNONYMS))


def _has_valid_times(rows: list[tuple[int, list[str]]], audio_duration_s: float, group_separator: str) -> bool:
    """Return whether each label of `rows` ends after its start and within the audio. Unparsable rows are skipped."""
    for _, cells in rows:
        with suppress(ValueError):
            start_s, end_s = _parse_times_s(cells, group_separator)
            if not start_s <= end_s <= audio_duration_s + END_TOLERANCE_S:
                return False
    return True


def _parse_times_s(cells: list[str], group_separator: str) -> tuple[float, float]:
    start_cell, end_cell = cells[:2]
    start_s = parse_time(start_cell, TIME_DESCRIPTION, group_separator)
    return start_s, parse_time(end_cell, TIME_DESCRIPTION, group_separator) if end_cell else start_s


def _parse_label(cells: list[str], audio_duration_s: float, group_separator: str) -> Label:
    """Parse `cells`, or raise ValueError. A point label may have any text, since points also serve as bookmarks."""
    if len(cells) < len(COLUMNS):
        raise ValueError("not a label; write its start and end in seconds, then its class, separated by tabs")
    start_s, end_s = _parse_times_s(cells, group_separator)
    name = " ".join(cells[2].lower().split())
    name = SYNONYMS.get(name, name)
    if end_s < start_s:
        raise ValueError(f"the label ends at {end_s:g} s, before it starts at {start_s:g} s; correct the times")
    if end_s > start_s and not name:
        raise ValueError("not a label, since it has no class; add one, such as shout")
    if end_s > start_s and name not in CLASS_NAMES:
        nearest_name = find_nearest_name(name[:40], CLASS_NAMES)
        raise ValueError(f"unknown class {name[:40]!r}; the nearest valid one is {nearest_name!r}")
    if start_s < 0 or end_s > audio_duration_s + END_TOLERANCE_S:
        raise ValueError(
            f"{start_s:g}-{end_s:g} s is outside the audio, which lasts {audio_duration_s:.2f} s; correct the times"
        )
    return Label(min(start_s, audio_duration_s), min(end_s, audio_duration_s), name)


@dataclass(frozen=True)
class Recording:
    path: Path
    labels: list[Label]

    def __fspath__(self) -> str:
        return str(self.path)


def load_labelled_recordings(paths: Iterable[Path], *, allow_unlabelled: bool = False) -> list[Recording]:
    """Read and validate the labels of every recording under `paths`, so that an error appears before any long work."""
    recordings = []
    for path in find_recordings(paths):
        with AudioFile(path) as audio:
            track_paths, log_paths = find_sidecar_files(path)
            if not (track_paths or log_paths or allow_unlabelled):
                remedy = f"put its labels in {path.with_suffix('.txt').name}, which stays empty if there are none"
                raise InputError(f"{path}: no label track; {remedy}")
            labels = _require_identical(path, {file: read_labels(file, audio.duration_s) for file in track_paths})
            phases = _require_identical(path, {file: _read_phase_labels(file, audio.duration_s) for file in log_paths})
        recordings.append(Recording(path, _replace_phases(path, labels, phases) if phases else labels))
    return recordings


def _require_identical(recording_path: Path, labels_by_file: dict[Path, list[Label]]) -> list[Label]:
    """Return the labels that all files in `labels_by_file` give, or raise InputError if they differ."""
    first, *others = list(labels_by_file.values()) or [[]]
    if any(labels != first for labels in others):
        names = " and ".join(path.name for path in labels_by_file)
        raise InputError(f"{recording_path}: {names} give different labels; remove or rename the outdated one")
    return first


def _read_phase_labels(log_path: Path, audio_duration_s: float) -> list[Label]:
    segments = speed_logs.read_phases(log_path, audio_duration_s)
    return [Label(start_s, end_s, phase, may_be_compressor=phase == "standby") for start_s, end_s, phase in segments]


def _replace_phases(recording_path: Path, labels: list[Label], phases: list[Label]) -> list[Label]:
    """Replace the phases in `labels`, which may come from a model, with the measured `phases`."""
    sound_labels = [label for label in labels if label.name in (*SOUND_CLASSES, "compressor")]
    if len(sound_labels) < len(labels):
        log.warning("%s: its phases come from the speed log, and not from the label track", recording_path)
    return sorted(sound_labels + phases)


def get_step_classes(
    labels: Iterable[Label], classes: Sequence[str], step_count: int, step_s: float, default: int
) -> np.ndarray:
    """Return an index into `classes` for each step, or `default` without a label. PRECEDENCE resolves overlaps."""
    indices = np.full(step_count, default)
    for label in sorted(labels, key=lambda label: PRECEDENCE.get(label.name, 0)):
        if label.name in classes:
            indices[label.get_step_slice(step_s)] = classes.index(label.name)
    return indices


def get_step_targets(labels: Sequence[Label], task: Task, step_count: int, step_s: float) -> np.ndarray:
    """Return targets of shape (steps, groups of `task`). An unlabelled step is background, with an unknown phase."""
    sounds = get_step_classes(labels, SOUND_CLASSES, step_count, step_s, SOUND_CLASSES.index("background"))
    return task.get_targets(sounds, get_step_classes(labels, PHASES, step_count, step_s, -1))
