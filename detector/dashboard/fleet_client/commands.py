"""Runs the actions of the `fleet` command, and prints their results."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

from detector.dashboard.fleet_client.client import DashboardClient
from detector.errors import InputError
from detector.protocol.field_types import format_timestamp
from detector.table_formatter import format_table

POLL_INTERVAL_S = 0.5
MAX_ROSTER_BYTES = 1024 * 1024
CHANGE_STATES = ("applied", "pending", "refused", "superseded")
INVENTORY_COLUMNS = (
    *("name", "health", "software", "model", "change_state", "self_test", "false_alarms_per_hour", "remarks"),
    *("settings", "problems"),
)

JsonObject = dict[str, Any]


def run_action(client: DashboardClient, options: Namespace) -> int:
    """Run `options.action`, and return the exit code."""
    if options.action == "list":
        _print_inventory(client, options)
    elif options.action == "suggest":
        _print_suggestion(client.get("fleet/suggestion", target=options.target), options)
    elif options.action == "notifications":
        channels = client.get("fleet/notifications")
        _print_result(channels, _format_rows(("name", "kind", "pending", "problem"), channels), options)
    elif options.action == "test-notification":
        return _send_test_notification(client, options)
    elif options.action == "changes" and options.number is None:
        entries = client.get("fleet/log")
        _print_result(entries, map(_format_log_entry, entries), options)
    else:
        return _report_change(client, _request_change(client, options), options)
    return 0


def _request_change(client: DashboardClient, options: Namespace) -> JsonObject:
    """Send the request for `options.action`, and return its entry in the change log."""
    match options.action:
        case "changes":
            return client.get(f"fleet/log/{options.number}")
        case "go-back":
            return client.post_json(f"fleet/log/{options.number}/go_back", force=options.force)
        case "roster":
            with options.file.open("rb") as file:
                content = file.read(MAX_ROSTER_BYTES + 1)
            if len(content) > MAX_ROSTER_BYTES:
                raise InputError(f"{options.file}: larger than 1 MiB; keep only the columns train and carriage")
            return client.put_csv("fleet/roster", content)
        case "set":
            targets, settings = _resolve_targets(client, options), _parse_settings(options)
            return client.post_json("fleet/change", targets=targets, settings=settings, microphone=options.microphone)
        case "quiet":
            return client.post_json("fleet/quiet", targets=_resolve_targets(client, options), hours=options.hours)
    return client.post_json("fleet/" + options.action.replace("-", "_"), targets=_resolve_targets(client, options))


def _resolve_targets(client: DashboardClient, options: Namespace) -> list[str]:
    query = getattr(options, "find", "").strip()
    selects_all = getattr(options, "all", False)
    if sum(map(bool, (options.targets, query, selects_all))) != 1:
        raise InputError("select the carriages in one way: name them, as in `T01 T02/3`, or use --find or --all")
    if not query:
        return ["*"] if selects_all else options.targets
    if names := [row["name"] for row in client.get("fleet/inventory", find=query) if row["health"] != "retired"]:
        return names
    raise InputError(f"no box in service matches {query!r}; try it with `fleet list --find`")


def _parse_settings(options: Namespace) -> dict[str, str | None]:
    """Return the settings of --model and --detection. None resets a key to the value in the box's own file."""
    settings = {} if options.model is None else {"model": options.model or None}
    for assignment in options.detection:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--detection {assignment!r} has no value; write it as threshold=0.95")
        settings[key] = value.strip() or None
    return settings


def _report_change(client: DashboardClient, entry: JsonObject, options: Namespace) -> int:
    """Poll `entry` for up to --wait seconds and print it. Return 1 if a box refused it, or if the wait timed out."""
    timeout_s = getattr(options, "wait", 0)
    deadline = time.monotonic() + timeout_s
    while entry["pending"] and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_S)
        entry = client.get(f"fleet/log/{entry['number']}")
    unapplied = [target for target in entry["targets"] if target["state"] != "applied"]
    lines = ["  {train}/{carriage}: {state} {reason}".format_map(target).rstrip() for target in unapplied]
    _print_result([entry], [_format_log_entry(entry), *lines], options)
    return int(bool(entry["refused"] or (timeout_s and entry["pending"])))


def _send_test_notification(client: DashboardClient, options: Namespace) -> int:
    results = client.post_json("fleet/notifications/test", names=options.names)
    _print_result(results, (f"{result['name']}: {result['error'] or 'sent'}" for result in results), options)
    return int(any(result["error"] for result in results))


def _print_inventory(client: DashboardClient, options: Namespace) -> None:
    if options.csv:
        sys.stdout.buffer.write(client.get_bytes("fleet/inventory.csv", find=options.find))
        return
    rows = client.get("fleet/inventory", find=options.find)
    _print_result(rows, _format_rows(INVENTORY_COLUMNS, rows), options)


def _print_suggestion(suggestion: JsonObject, options: Namespace) -> None:
    setting, value = suggestion["setting"], suggestion["suggested"]
    lines = ["{name}: {false} false and {real} real incidents.".format_map(suggestion)]
    if value is None:
        lines.append(f"No suggestion. {suggestion['reason']}")
    else:
        incidents = (row | {"time": format_timestamp(row["at_s"])} for row in suggestion["incidents"])
        dropped = [incident for incident in incidents if incident["score"] < value]
        lines.append(f"Suggested: {setting}={value}. It would have dropped these incidents:")
        lines += _format_rows(("number", "time", "verdict", "score", "note"), dropped)
    if suggestion["options"]:
        lines.append(f"What each value of {setting} drops. The fleet had {suggestion['fleet_real']} real incidents.")
        lines += _format_rows(("value", "false_dropped", "real_dropped", "fleet_real_dropped"), suggestion["options"])
    _print_result([suggestion], lines, options)


def _format_log_entry(entry: JsonObject) -> str:
    counts = ", ".join(f"{entry[state]} {state}" for state in CHANGE_STATES if entry[state])
    parts = (str(entry["number"]), format_timestamp(entry["at_s"]), entry["author"], entry["description"], counts)
    return "  ".join(filter(None, parts))


def _format_rows(columns: Sequence[str], rows: Iterable[JsonObject]) -> list[str]:
    cells = (["-" if row[name] in (None, "") else _sanitize_text(str(row[name])) for name in columns] for row in rows)
    return format_table(columns, cells, align_left=True).splitlines()


def _sanitize_text(text: str) -> str:
    """Replace control characters, so that `text` from a box cannot send escape sequences to the terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def _print_result(objects: list[JsonObject], lines: Iterable[str], options: Namespace) -> None:
    for line in map(json.dumps, objects) if options.json else lines:
        print(_sanitize_text(line))
