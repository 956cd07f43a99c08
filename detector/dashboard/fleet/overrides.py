"""A carriage's overrides of its box's own settings: how they are edited, sent, and compared with a report."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from detector.dashboard.errors import ConflictError, RequestError
from detector.dashboard.fleet.carriage import Report
from detector.errors import InputError
from detector.protocol.desired_state import DesiredState
from detector.protocol.field_types import format_timestamp
from detector.settings.parser import parse_document

MODEL_KEY = "model"  # its value is NAME or NAME@HASH
QUIET_UNTIL_KEY = "quiet_until_s"
HASH_PREFIX_LENGTH = 12
MAX_LISTED_CHOICES = 4
COMPETING_SETTINGS = {"alarm_threshold": "alarm_evidence_s", "alarm_evidence_s": "alarm_threshold"}

type SettingValue = float | str
type Values = dict[str, SettingValue]
"""By MODEL_KEY, QUIET_UNTIL_KEY, a detection setting, or `MICROPHONE/SETTING`."""
type Edits = Mapping[str, SettingValue | None]
"""With the keys of `Values`. None restores the box's own value."""


def apply_edits(values: Edits, *layers: Edits) -> Values:
    merged = {key: value for layer in (values, *layers) for key, value in layer.items()}
    return {key: value for key, value in merged.items() if value is not None}


def expand_edits(edits: Edits, values: Values) -> Edits:
    """Extend `edits` to remove each of `values` that would mask them: a microphone's own, or the other alarm rule's."""
    expanded = dict(edits)
    for key, value in edits.items():
        microphone, _, setting = key.rpartition("/")
        masking_settings = {setting, None if value is None else COMPETING_SETTINGS.get(setting)}
        for other_key in values:
            other_microphone, _, other_setting = other_key.rpartition("/")
            if other_setting in masking_settings and microphone in ("", other_microphone):
                expanded.setdefault(other_key, None)
    return expanded


def split_model(model: SettingValue) -> tuple[str, str]:
    """Return the name in `model`, and the prefix of its hash or ""."""
    name, _, hash_prefix = str(model).partition("@")
    return name, hash_prefix.lower()


def pin_model(model: SettingValue, reports: Iterable[Report]) -> str:
    """Add to `model` the hash that `reports` list for it. Raises ConflictError if they list different files."""
    name, hash_prefix = split_model(model)
    hashes = {digest[:HASH_PREFIX_LENGTH] for report in reports if (digest := report.model_hashes.get(name))}
    choices = sorted(f"{name}@{digest}" for digest in hashes if is_valid_value(MODEL_KEY, f"{name}@{digest}"))
    if hash_prefix or not choices:
        return str(model)
    if len(choices) > 1:
        cause = f"these boxes have {len(choices)} different files named {name}"
        raise ConflictError(f"{cause}; choose {' or '.join(choices[:MAX_LISTED_CHOICES])}")
    return choices[0]


def get_reported_model(report: Report) -> str:
    return f"{report.model_name}@{report.model_sha256[:HASH_PREFIX_LENGTH]}"


def get_reported_overrides(report: Report, stored: Values) -> Values:
    """Return the overrides in force. An older box does not list them, so those of `stored` that it uses stand in."""
    if report.overrides is None:
        values = {key: value for key, value in stored.items() if not find_mismatch({key: value}, report)}
        has_model = MODEL_KEY in stored and split_model(stored[MODEL_KEY])[0] == report.model_name
    else:
        values = dict(report.overrides)
        has_model = report.has_model_override
    model = get_reported_model(report) if has_model else None
    values = apply_edits(values, {MODEL_KEY: model, QUIET_UNTIL_KEY: report.quiet_until_s})
    return {key: value for key, value in values.items() if is_valid_value(key, value)}


def is_valid_value(key: str, value: SettingValue) -> bool:
    """Return whether a document can hold `value`. An invalid one from one box must not block a fleet-wide change."""
    try:
        build_desired_state(1, (key, value))
    except RequestError:
        return False
    return True


def find_mismatch(edits: Edits, report: Report) -> str | None:
    """Describe a setting or model in `edits` for which `report` has another value. Quiet is not compared."""
    for key, value in edits.items():
        if value is None:
            if key in (report.overrides or {}) or (key == MODEL_KEY and report.has_model_override):
                return f"the box still overrides {key}"
        elif key == MODEL_KEY:
            name, hash_prefix = split_model(value)
            if report.model_name and not (report.model_name == name and report.model_sha256.startswith(hash_prefix)):
                return f"the box reports the model {get_reported_model(report)}"
        else:
            microphone, _, setting = key.rpartition("/")
            reported = (report.microphones.get(microphone) or report.detection).get(setting, value)
            if reported != value and (not microphone or microphone in report.microphones):
                return f"the box reports {key}={reported}"
    return None


@lru_cache(maxsize=64)  # a fleet-wide change mostly repeats one document
def build_desired_state(revision: int, *values: tuple[str, SettingValue | None]) -> DesiredState:
    """Build the MQTT document from the key-value pairs `values`, and validate it as a box would."""
    document: dict[str, Any] = {"revision": revision, "detection": {}, "microphones": {}}
    for key, value in values:
        microphone, _, setting = key.rpartition("/")
        if key == MODEL_KEY and value is not None:
            name, hash_prefix = split_model(value)
            document |= {"model": name or value, "model_sha256": hash_prefix or None}
        elif key == QUIET_UNTIL_KEY:
            document["quiet_until"] = value and format_timestamp(float(value))
        elif microphone:
            document["microphones"].setdefault(microphone, {})[setting] = value
        elif key != MODEL_KEY:
            document["detection"][setting] = value
    try:
        return parse_document(DesiredState, document)
    except InputError as error:
        raise RequestError(str(error)) from None
