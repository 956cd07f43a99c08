"""Checks a bench result against limits. A fault of the box fails, and so does a limit on an unmeasured value."""

from dataclasses import dataclass, replace

from detector.bench.findings import Part
from detector.bench.result import BenchResult, Statistics

DEFAULT_MAX_MISSED_PERCENT = 20.0
OPTIONAL_LIMITS = {
    "max_p95_ms": "the time to an alert",
    "max_alarm_ms": "the time to an alarm",
    "max_dashboard_ms": "the time to the dashboard",
    "max_false_alerts": "false alerts",
    "max_false_alarms": "false alarms",
}


@dataclass(frozen=True)
class Limits:
    """The field names are the destinations of the command-line flags."""

    max_p95_ms: float | None = None
    max_alarm_ms: float | None = None
    max_dashboard_ms: float | None = None
    max_missed: float | None = None  # per cent
    max_false_alerts: int | None = None
    max_false_alarms: int | None = None


@dataclass(frozen=True)
class Check:
    measure: str
    limit: float
    measured: float | None
    has_passed: bool
    finding: str


@dataclass(frozen=True)
class Verdict:
    """The field names, and those of `Check`, are keys of `bench --json`."""

    has_passed: bool | None  # None if no limit was set and the box has no fault
    text: str  # the outcome on its first line, and then what it covers
    checks: list[Check]


def evaluate_limits(result: BenchResult, limits: Limits) -> Verdict:
    checks = []
    if result.faults or limits != Limits():
        checks.append(_check_limit("faults of the box", 0, len(result.faults), ";\n".join(result.faults)))
    if limits != Limits():
        checks += _check_microphone_groups(result, limits)
    has_passed: bool | None = None
    outcome = "No verdict: no limit was set."
    if findings := [check.finding for check in checks if not check.has_passed]:
        has_passed, outcome = False, f"FAILED: {';\n'.join(findings)}."
    elif checks:
        has_passed, outcome = True, f"Passed: all {len(checks)} checks are within their limits."
        if result.limitations:
            outcome += f" This is NOT an acceptance of an installed box: {'; '.join(result.limitations)}."
        elif not all(part.took_part for part in result.parts):
            outcome += " That proves nothing about the parts that took no part."
    return Verdict(has_passed, "\n".join([outcome, *_describe_scope(result, limits)]), checks)


def _describe_scope(result: BenchResult, limits: Limits) -> list[str]:
    """Return the lines that name the box, the limits that are unset, and the parts that the run did and did not use."""
    subject = result.subject
    box = f"Box {subject.box}" if subject.box else f"A box with no id in {subject.state_directory}"
    lines = [f"{box}: train {subject.train}, carriage {subject.carriage}."]
    unset = [description for name, description in OPTIONAL_LIMITS.items() if getattr(limits, name) is None]
    if unset and limits != Limits():
        lines.append(f"No limit was set on {', '.join(unset)}.")
    lines += _format_parts("Took no part:", [part for part in result.parts if not part.took_part])
    return lines + _format_parts("Took part:", [part for part in result.parts if part.took_part])


def _format_parts(heading: str, parts: list[Part]) -> list[str]:
    return [heading, *(f"- {part.name}: {part.detail}" for part in parts)] if parts else []


def _check_microphone_groups(result: BenchResult, limits: Limits) -> list[Check]:
    """Check each group by itself, so that a sensitive microphone does not compensate for an insensitive one."""
    if not result.by_microphones:
        return _check_latencies(result, limits) + _check_counts(result, limits)
    return [
        replace(check, measure=f"{names}: {check.measure}", finding=check.finding and f"{names}: {check.finding}")
        for names, statistics in result.by_microphones.items()
        for check in _check_latencies(statistics, limits) + _check_counts(statistics, limits)
    ]


def _check_latencies(result: Statistics, limits: Limits) -> list[Check]:
    checks = []
    for name, measure, description, limit in (
        ("total", "onset to subscriber", "p95", limits.max_p95_ms),
        ("first_cry_to_alarm", "first cry to alarm", "p95 to the alarm", limits.max_alarm_ms),
        ("onset_to_dashboard", "onset to dashboard", "p95 to the dashboard", limits.max_dashboard_ms),
    ):
        if limit is not None:
            p95_ms = result.latency_ms.get(name, {}).get("p95")
            finding = f"nothing was timed from {measure}"
            if p95_ms is not None:
                finding = f"{description} is {p95_ms:.0f} ms, over {limit:g}"
            checks.append(_check_limit(f"{measure}, p95 (ms)", limit, p95_ms, finding))
    return checks


def _check_counts(result: Statistics, limits: Limits) -> list[Check]:
    """Check misses, losses and false alerts, so that low latency alone does not pass."""
    max_percent = DEFAULT_MAX_MISSED_PERCENT if limits.max_missed is None else limits.max_missed
    finding = f"{result.undelivered} alerts were not delivered"
    checks = [_check_limit("alerts not delivered", 0, result.undelivered, finding)]
    finding = f"{result.misses} of {result.sounds} sounds were missed" if result.sounds else "no shout was played"
    checks.append(_check_misses("sounds missed (%)", max_percent, result.misses, result.sounds, finding))
    if result.quarrels:
        miss_count = result.quarrels_without_alarm
        finding = f"{miss_count} of {result.quarrels} quarrels raised no alarm"
        checks.append(_check_misses("quarrels without an alarm (%)", max_percent, miss_count, result.quarrels, finding))
    if result.not_on_dashboard is not None:
        finding = f"{result.not_on_dashboard} alerts did not reach the dashboard"
        checks.append(_check_limit("alerts not on the dashboard", 0, result.not_on_dashboard, finding))
    for description, limit, count in (
        ("false alerts", limits.max_false_alerts, result.false_alerts),
        ("false alarms", limits.max_false_alarms, result.false_alarms),
    ):
        if limit is not None:
            checks.append(_check_limit(description, limit, count, f"there were {count} {description}, over {limit}"))
    return checks


def _check_limit(measure: str, limit: float, measured: float | None, finding: str) -> Check:
    has_passed = measured is not None and measured <= limit
    return Check(measure, limit, measured, has_passed, "" if has_passed else finding)


def _check_misses(measure: str, max_percent: float, miss_count: int, total_count: int, finding: str) -> Check:
    """Fail above `max_percent`, and under any limit if nothing was detected."""
    percent = round(100 * miss_count / total_count, 3) if total_count else None
    if miss_count == total_count:
        return Check(measure, max_percent, percent, False, finding)
    return _check_limit(measure, max_percent, percent, finding)
