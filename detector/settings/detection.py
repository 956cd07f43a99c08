"""The settings that decide what is an event, and what is an alarm."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from msgspec import Meta

if TYPE_CHECKING:
    from detector.core.shout_tracker import ShoutRule

Probability = Annotated[float, Meta(ge=0.001, le=0.999999)]


@dataclass(frozen=True)
class DetectionSettings:
    """One layer of detection settings. A field that is None comes from the layer below, and finally from the model."""

    threshold: Probability | None = None
    """An event starts when most scores in the vote reach this."""
    release: Probability | None = None
    """The vote passes until most scores fall below this."""
    vote_s: Annotated[float, Meta(ge=0.01, le=2)] | None = None
    """The vote's length. Half of it adds to the delay."""
    hold_s: Annotated[float, Meta(ge=0.1, le=60)] | None = None
    """An event ends this long after the vote was last above `release`."""
    alarm_evidence_s: Annotated[float, Meta(ge=0.01, le=10)] | None = None
    """The evidence at which an event becomes an alarm."""
    level_floor_dbfs: Annotated[float, Meta(ge=-200, le=0)] | None = None
    """Quieter audio scores 0. It is off by default."""
    alarm_threshold: Probability | None = None
    """The danger score at which an event becomes an alarm."""

    def merge(self, overrides: DetectionSettings) -> Self:
        """Return these settings with the layer `overrides` applied on top."""
        return replace(self, **overrides._get_overridden_fields())

    def apply_to_rule(self, rule: ShoutRule) -> ShoutRule:
        """Return a model's `rule` with these settings applied. Without a danger score, it keeps the evidence rule."""
        merged_rule = replace(rule, **self._get_overridden_fields())
        return replace(merged_rule, alarm_threshold=None) if rule.alarm_threshold is None else merged_rule

    def _get_overridden_fields(self) -> dict[str, Any]:
        """Return the fields that this layer replaces. `alarm_evidence_s` alone selects the evidence rule."""
        fields = {key: value for key, value in vars(self).items() if value is not None}
        return ({"alarm_threshold": None} if self.alarm_evidence_s else {}) | fields
