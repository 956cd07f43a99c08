"""Generates the manual's tables and the example settings from the code: `python -m tests.support.reference_tables`.

A generated region lies between two marker comments, `generated:NAME` and `/generated`.
"""

import argparse
import ast
import inspect
import re
import textwrap
from functools import cache
from itertools import groupby, pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect as schema

from detector import cli
from detector.daemon.monitoring.metrics import Metrics
from detector.protocol.problems import PROBLEMS_BY_CODE
from detector.provisioning.schema import Fleet
from detector.settings.dashboard import DashboardSettings
from detector.settings.loader import Settings
from detector.settings.notifications import NotificationTarget
from tests.support.dashboard import create_harness
from tests.support.machine import PROJECT_ROOT

GENERATED_PATHS = (
    *(f"docs/{name}.md" for name in ("commands", "configuration", "metrics", "problems")),
    *(f"deploy/{name}.yaml" for name in ("config", "dashboard")),
)
REGION_PATTERN = re.compile(
    r"^((?:<!--|### )generated:(\w+(?:-\w+)*).*\n)(?s:.*?)^((?:<!--|### )/generated)", re.MULTILINE
)
SECTION_TYPES = (schema.DataclassType, schema.StructType)
BOX_ONLY_MQTT_KEYS = ("mqtt.outbox_messages", "mqtt.journal_messages", "mqtt.onvif")
KEYS_SET_IN_EXAMPLES = ("format", "broker", "state_dir")
EXAMPLE_VALUES = {"train": "T01"}


class Setting(NamedTuple):
    key: str
    default: str
    description: str
    value_type: Any


@cache
def read_field_docstrings(section_type):
    """Return the docstring below each field of `section_type`, by the field's name."""
    statements = ast.parse(inspect.getsource(section_type)).body[0].body
    return {
        field.target.id: " ".join(following.value.value.split())
        for field, following in pairwise(statements)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def list_settings(section_type, prefix=""):
    """Yield every key of `section_type`, with those of its sections. Raise ValueError for one without a docstring."""
    for field in schema.type_info(section_type).fields:
        key = prefix + field.encode_name
        value_type = field.type.types[0] if isinstance(field.type, schema.UnionType) else field.type
        if isinstance(value_type, SECTION_TYPES):
            yield from list_settings(value_type.cls, f"{key}.")
            continue
        if not (description := read_field_docstrings(section_type).get(field.name)):
            raise ValueError(f"{key} has no description; add a docstring below {section_type.__name__}.{field.name}")
        yield Setting(key, "required" if field.required else format_value(field.default), description, value_type)
        if isinstance(item_type := getattr(value_type, "item_type", None), SECTION_TYPES):
            yield from list_settings(item_type.cls, f"{key}[].")


def format_value(value):
    if value in (None, (), msgspec.NODEFAULT):
        return ""
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_value, value))}]"
    return f"{value:g}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)


def describe_setting(setting):
    """Return the description of `setting`, followed by its range or its choices."""
    value_type = setting.value_type
    if getattr(value_type, "le", None) is not None:
        return f"{setting.description} ({format_value(value_type.ge)} to {format_value(value_type.le)})"
    if isinstance(value_type, schema.LiteralType) and len(value_type.values) > 1:
        return f"{setting.description} ({', '.join(f'`{value}`' for value in value_type.values)})"
    return setting.description


def format_table(header, rows):
    return "".join(" | ".join(row).rstrip() + "\n" for row in (header, ["|".join(["---"] * len(header))], *rows))


def format_settings_table(settings):
    """Tabulate `settings`. A key is shown with its default, as it would be written in the file."""
    rows = []
    for setting in settings:
        is_required = setting.default == "required"
        entry = setting.key if is_required or not setting.default else f"{setting.key}: {setting.default}"
        rows.append((f"`{entry}`" + " (required)" * is_required, describe_setting(setting)))
    return format_table(("Key and default", "Meaning and range"), rows)


def format_example_file(settings):
    """Return `settings` as YAML with each key commented out, below its description."""
    lines = []
    settings = [setting for setting in settings if "[]" not in setting.key and setting.key not in KEYS_SET_IN_EXAMPLES]
    settings.sort(key=lambda setting: "." in setting.key)
    for section, members in groupby(settings, lambda setting: setting.key.rpartition(".")[0]):
        indent = "  " if section else ""
        lines += ["", f"{section}:"] if section else []
        for setting in members:
            lines += (f"{indent}## {line}" for line in textwrap.wrap(describe_setting(setting), 115))
            value = EXAMPLE_VALUES.get(setting.key, setting.default)
            lines.append(f"{indent}# {setting.key.rpartition('.')[2]}: {value}".rstrip())
    return "\n".join(lines).strip() + "\n"


def list_subcommands(parser):
    groups = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return {name: command for group in groups for name, command in group.choices.items()}


def format_commands_table():
    rows = []
    for name, command in list_subcommands(cli._build_parser()).items():
        actions = list_subcommands(command)
        flags = [flag for parser in (command, *actions.values()) for flag in parser._option_string_actions]
        words = [word for word in dict.fromkeys([*actions, *flags]) if word not in ("-h", "--help")]
        rows.append((f"`{name}`", command.description, " ".join(f"`{word}`" for word in words)))
    return format_table(("Command", "Purpose", "Actions and flags"), rows)


def format_problems_table(group):
    def format_sentence(text):
        return re.sub(r"(?<!`)\b[a-z]+[_.][a-z_.]*[a-z]\b", r"`\g<0>`", f"{text[0].upper()}{text[1:]}.")

    codes = [code for code in PROBLEMS_BY_CODE.values() if code.group == group]
    rows = [(f"`{code}`", f"{format_sentence(code.cause)} {format_sentence(code.remedy)}") for code in codes]
    return format_table(("Code", "Cause and remedy"), rows)


def format_metrics_table(families, prefix):
    rows = []
    for family in sorted(families, key=lambda family: family.name):
        if family.name.startswith(prefix):
            labels = getattr(family, "_labelnames", ()) or [*family.samples[-1].labels]
            name = family.name.removeprefix(prefix) + "_total" * (family.type == "counter")
            rows.append((f"`{name}{{{','.join(labels)}}}`" if labels else f"`{name}`", family.documentation))
    return format_table(("Metric", "Meaning"), rows)


def collect_box_metrics():
    metrics = Metrics()
    component = SimpleNamespace(lost_count=0, pending_count=0, invalid_message_count=0, error_counts={})
    metrics.register_components(component, component, component, has_broker=False)
    metrics.set_phase("cruise")  # a labelled gauge shows its labels only in a sample
    metrics.problems.labels("starting")
    return list(metrics.registry.collect())


@cache
def render_regions():
    """Return the text of each generated region, by its name."""
    settings = list(list_settings(Settings))
    box_settings = [setting for setting in settings if not setting.key.startswith("dashboard.")]
    dashboard_example = [setting for setting in settings if setting.key.startswith(("mqtt.", "dashboard."))]
    with create_harness() as harness:
        dashboard_metrics = harness.services.metrics.collect()
    return {
        "box-settings": format_settings_table(box_settings),
        "dashboard-settings": format_settings_table(s for s in list_settings(DashboardSettings) if "[]" not in s.key),
        "target-settings": format_settings_table(list_settings(NotificationTarget)),
        "fleet-file": format_settings_table(list_settings(Fleet)),
        "box-example": format_example_file(box_settings),
        "dashboard-example": format_example_file(s for s in dashboard_example if s.key not in BOX_ONLY_MQTT_KEYS),
        "commands": format_commands_table(),
        "box-metrics": format_metrics_table(collect_box_metrics(), "shout_detector_"),
        "dashboard-metrics": format_metrics_table(dashboard_metrics, "shout_fleet_"),
    } | {f"{code.group}-problems": format_problems_table(code.group) for code in PROBLEMS_BY_CODE.values()}


def render_file(relative_path):
    """Return the file at `relative_path` with its generated regions up to date."""
    text = (PROJECT_ROOT / relative_path).read_text(encoding="utf-8")
    return REGION_PATTERN.sub(lambda match: f"{match[1]}\n{render_regions()[match[2]]}\n{match[3]}", text)


if __name__ == "__main__":
    for path in GENERATED_PATHS:
        (PROJECT_ROOT / path).write_text(render_file(path), encoding="utf-8")
