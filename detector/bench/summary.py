"""Formats a bench result for the terminal and the HTML report."""

from collections.abc import Mapping

from detector.bench.acceptance import Verdict
from detector.bench.playlist import SINGLE_SHOUT_HOLD_S
from detector.bench.result import BenchResult
from detector.bench.timings import PERCENTILES
from detector.table_formatter import Table


def build_tables(result: BenchResult, verdict: Verdict) -> list[Table]:
    subject = result.subject
    system = {
        "date (UTC)": subject.date,
        "train": subject.train,
        "carriage": subject.carriage,
        "box": subject.box,
        "host": subject.host,
        "machine": subject.machine,
        **subject.versions,
        "model's SHA-256": subject.model_sha256,
    }
    method = {
        "audio": result.audio,
        "hold_s for single cries": SINGLE_SHOUT_HOLD_S if result.audio == "simulated" else None,
        "played through": result.path,
        "output buffer, taken out (ms)": result.output_buffer_ms,
        "broker": result.broker,
        "dashboard": result.dashboard,
        "cores kept busy": result.busy_cores,
    }
    counts = {
        "sounds": result.sounds,
        "missed": result.misses,
        "quarrels": result.quarrels,
        "quarrels without an alarm": result.quarrels_without_alarm,
        "harmless sounds": result.harmless_sounds,
        "false alerts": result.false_alerts,
        "of these, alarms": result.false_alarms,
        "alerts not delivered": result.undelivered,
        "alerts not on the dashboard": result.not_on_dashboard,
        "other alerts": result.other_alerts,
        "CPU (% of a core)": result.cpu_percent,
        "memory (MB)": result.memory_mb,
    }
    stages = [
        (name.replace("_", " "), *(f"{value:.1f}" for value in row.values())) for name, row in result.latency_ms.items()
    ]
    return [
        _build_item_table("What was tested", system),
        _build_item_table("Settings", subject.settings),
        _build_item_table("Method", method),
        Table("Times, in ms", ("stage", *PERCENTILES), stages),
        _build_item_table("Counts", counts),
        *([_build_check_table(verdict)] if verdict.checks else []),
    ]


def _build_item_table(title: str, items: Mapping[str, object]) -> Table:
    return Table(title, ("item", "value"), [(name, str(value)) for name, value in items.items() if value is not None])


def _build_check_table(verdict: Verdict) -> Table:
    rows: list[tuple[str, ...]] = []
    for check in verdict.checks:
        measured = "-" if check.measured is None else f"{check.measured:g}"
        rows.append((check.measure, f"{check.limit:g}", measured, "passed" if check.has_passed else "FAILED"))
    return Table("Against the limits", ("measure", "at most", "measured", "result"), rows)
