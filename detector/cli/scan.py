"""Find shouts and train phases in recordings."""

import argparse
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from detector.cli.options import add_model_options, add_recordings_argument, load_model_and_rule
from detector.errors import InputError, log_error

if TYPE_CHECKING:
    from detector.api.events import ScanResult

COLUMNS = ("event", "start", "end", "alert", "alarm", "severity", "confidence", "sound", "amid")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recordings_argument(parser, "recordings, or directories of them")
    add_model_options(parser)
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print one JSON object for each event")
    output.add_argument("--labels", action="store_true", help="print one recording's draft track for Audacity")
    output.add_argument(
        "--write-labels", action="store_true", help="write a draft track beside each recording that has none"
    )
    parser.add_argument("--plot", type=Path, metavar="PNG", help="also draw one recording's scores and events")


def execute(options: argparse.Namespace) -> int:
    from detector.api.file_scan import scan_recording
    from detector.api.process_pool import map_in_processes
    from detector.audio.files import find_recordings

    paths = find_recordings(options.files)
    if len(paths) > 1 and (options.labels or options.plot):
        raise InputError("--labels and --plot describe one recording; scan each on its own, or use --write-labels")
    model, rule = load_model_and_rule(options)
    if options.plot:
        from detector.offline.evaluation.timeline import scan_and_plot

        return _report_results(options, paths[0], scan_and_plot(paths[0], model, rule, options.plot))
    if options.write_labels:
        paths = [path for path in paths if _needs_label_track(path)]
    scans = zip(paths, map_in_processes(scan_recording, paths, model, rule), strict=True)
    return max((_report_results(options, path, get_results()) for path, get_results in scans), default=0)


def _report_results(options: argparse.Namespace, path: Path, results: Iterable[ScanResult]) -> int:
    """Output `results`, including those that precede a read error, and return the exit code."""
    from detector.api.process_pool import BufferedIterator

    try:
        if options.json:
            _print_json(results)
            return 0
        buffered = BufferedIterator(results)
        if buffered.items and options.labels:
            print(_format_draft(buffered.items), end="")
        elif buffered.items and options.write_labels:
            _write_labels(path, buffered.items)
        elif buffered.items:
            _print_table(path, buffered.items, is_damaged=buffered.error is not None)
        if buffered.error:
            raise buffered.error
    except InputError as error:
        log_error(error)
        return 2
    return 0


def _print_json(results: Iterable[ScanResult]) -> None:
    from detector.api.events import to_json_object
    from detector.api.progress import print_line

    for result in results:
        print_line(json.dumps(to_json_object(result)))


def _needs_label_track(path: Path) -> bool:
    from detector.offline.labels import find_sidecar_files

    track_paths, _ = find_sidecar_files(path)
    for track_path in track_paths:
        logging.getLogger(__name__).info("%s exists, and is not overwritten", track_path)
    return not track_paths


def _write_labels(path: Path, results: list[ScanResult]) -> None:
    from detector.offline.labels import find_sidecar_files

    if not _needs_label_track(path):  # a.wav and a.mp4 share one track
        return
    _, speed_log_paths = find_sidecar_files(path)
    if speed_log_paths:
        results = [result for result in results if result.type == "shout"]
    path.with_suffix(".txt").write_text(_format_draft(results), encoding="utf-8")
    print(path.with_suffix(".txt"))


def _format_draft(results: list[ScanResult]) -> str:
    from detector.offline.labels import Label, format_draft_track

    labels = (Label(item.start_s, item.end_s, "shout" if item.type == "shout" else item.state) for item in results)
    return format_draft_track(sorted(labels))


def _print_table(path: Path, results: list[ScanResult], *, is_damaged: bool) -> None:
    from detector.table_formatter import format_table

    shout_count = sum(result.type == "shout" for result in results)
    caveat = " in the part that could be read" if is_damaged else ""
    print(f"{path}: {shout_count} shout event{'s' * (shout_count != 1)}{caveat}")
    print(format_table(COLUMNS, map(_format_row, sorted(results, key=lambda result: result.start_s))), end="\n\n")


def _format_row(result: ScanResult) -> list[str]:
    times = [_format_time(result.start_s), _format_time(result.end_s)]
    if result.type == "environment":
        cells = [result.state, *times]
        return cells + [""] * (len(COLUMNS) - len(cells))
    alarm_time = "" if result.alarm_s is None else _format_time(result.alarm_s)
    decision = [_format_time(result.alert_s), alarm_time, result.severity, f"{result.confidence:.2f}"]
    return ["SHOUT", *times, *decision, result.sound, ", ".join(result.amid)]


def _format_time(time_s: float) -> str:
    minutes, centiseconds = divmod(round(time_s * 100), 6000)
    return f"{minutes // 60}:{minutes % 60:02}:{centiseconds / 100:05.2f}"
