"""Resolves a box's model and rules: its configuration file, overridden by the control room's desired state."""

from dataclasses import dataclass
from pathlib import Path

from detector.core.shout_tracker import ShoutRule
from detector.daemon.remote_control import model_registry
from detector.daemon.self_test.model_check import ModelCheckResult, check_rule, run_model_check
from detector.errors import InputError
from detector.model import Model
from detector.protocol.desired_state import DesiredState
from detector.protocol.messages import ModelIdentity, Overrides
from detector.protocol.problems import BoxProblem
from detector.settings.detection import DetectionSettings
from detector.settings.loader import Settings
from detector.settings.remote_control import RemoteLimits


@dataclass(frozen=True)
class EffectiveConfig:
    model: Model
    identity: ModelIdentity
    model_check: ModelCheckResult
    rule: ShoutRule
    rules: dict[str, ShoutRule]  # by microphone name, in the order of the settings
    revision: int
    overrides: Overrides
    problems: dict[str, str]  # from the built-in check, which only the box's own file may fail


def resolve_config(
    settings: Settings, desired: DesiredState | None, current: EffectiveConfig | None
) -> EffectiveConfig:
    """Validate `desired` against `settings`, and combine them without side effects. Raises InputError.

    `current` is None at start-up, when a model in `settings` that fails the built-in check is only reported.
    """
    desired = desired or DesiredState(revision=0)
    names = [microphone.name for microphone in settings.placements]
    if unknown := desired.microphones.keys() - set(names):
        raise InputError(f"microphones: this box has no {min(unknown)!r}; it has {', '.join(names)}")
    path = model_registry.find_model(desired.model, settings)
    identity = model_registry.compute_identity(path)
    if not identity.sha256.startswith(desired.model_sha256 or ""):
        cause = f"this box's {identity.name} has the hash {identity.sha256[:8]}, not {desired.model_sha256:.8}"
        raise InputError(f"model: {cause}; copy the requested file to the box")
    if current and identity.sha256 == current.identity.sha256:
        model, model_check = current.model, current.model_check
    else:
        model, model_check = _load_model(path, len(names), current, is_validated=bool(current or desired.model))

    model_rule = model.description.rule
    local_rule = settings.detection.apply_to_rule(model_rule)
    sections = {f"microphones.{name}": overrides for name, overrides in desired.microphones.items()}
    for section, overrides in ({"detection": desired.detection} | sections).items():
        _validate_overrides(section, overrides, local_rule, model_rule, settings.remote_limits)
    box_wide = settings.detection.merge(desired.detection)
    by_name = {name: box_wide.merge(desired.microphones.get(name, DetectionSettings())) for name in names}
    rules = {name: detection.apply_to_rule(model_rule) for name, detection in by_name.items()}
    is_local_model = path == model_registry.find_model(None, settings)
    _validate_rules(model_check, rules, desired, exempt_rule=local_rule if is_local_model else None)
    problems = _find_check_problems(model_check, local_rule if local_rule in rules.values() else None)
    rule = box_wide.apply_to_rule(model_rule)
    return EffectiveConfig(
        model, identity, model_check, rule, rules, desired.revision, desired.to_overrides(), problems
    )


def _find_check_problems(model_check: ModelCheckResult, rule: ShoutRule | None) -> dict[str, str]:
    """Return, by code, the problem of a model or of a `rule` that fails the built-in check."""
    if reason := model_check.failure_reason:
        cause = f"the model fails the built-in check, since {reason}"
        return {BoxProblem.MODEL_DEAF: BoxProblem.MODEL_DEAF.format_detail(cause)}
    if rule and (failure := check_rule(model_check, rule)):
        code = BoxProblem.SETTINGS_DEAF if failure.is_deaf else BoxProblem.SETTINGS_INSENSITIVE
        return {code: code.format_detail(f"the detection settings fail the built-in check, since {failure.reason}")}
    return {}


def _load_model(
    path: Path, microphone_count: int, current: EffectiveConfig | None, *, is_validated: bool
) -> tuple[Model, ModelCheckResult]:
    model = Model(path)
    if current:
        model_registry.validate_compatibility(model, current.model)
    model_check = run_model_check(model)
    if is_validated:
        model_registry.validate_model(model, model_check, microphone_count)
    return model, model_check


def _validate_rules(
    model_check: ModelCheckResult, rules: dict[str, ShoutRule], desired: DesiredState, exempt_rule: ShoutRule | None
) -> None:
    """Raise InputError if one of `rules` fails the built-in check, unless it is the box's own `exempt_rule`."""
    for rule, name in {rule: name for name, rule in rules.items() if rule != exempt_rule}.items():
        if failure := check_rule(model_check, rule):
            section = f"microphones.{name}" if name in desired.microphones else "detection"
            cause = f"these settings fail the built-in check, since {failure.reason}"
            raise InputError(f"{section}: {cause}; use values nearer to the model's own")


def _validate_overrides(
    section: str, overrides: DetectionSettings, local_rule: ShoutRule, model_rule: ShoutRule, limits: RemoteLimits
) -> None:
    """Raise InputError for a value that is outside `limits` and differs from that in `local_rule`."""
    for key, value in vars(overrides).items():
        minimum, maximum = getattr(limits, key)
        if value not in (None, getattr(local_rule, key)) and not minimum <= value <= maximum:
            raise InputError(f"{section}.{key}: {value:g} is outside this box's limits; use {minimum:g} to {maximum:g}")
    if overrides.alarm_threshold and model_rule.alarm_threshold is None:
        raise InputError(f"{section}.alarm_threshold: this model has no danger score; set alarm_evidence_s")
