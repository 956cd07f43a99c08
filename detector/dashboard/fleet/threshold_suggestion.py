"""Suggests a threshold for a carriage with false alarms, from the verdicts and the peak scores of past incidents.

An incident counts as dropped if its peak score is below the threshold. That is a lower bound: the vote needs a
sustained score, so a higher threshold can drop or delay other incidents too.
"""

import math
from bisect import bisect_left

from msgspec import Struct

from detector.dashboard.clock import DAY_S
from detector.dashboard.fleet.carriage import Carriage, Report
from detector.protocol.messages import DetectionValues
from detector.settings.remote_control import RemoteLimits

VERDICT_WINDOW_S = 90 * DAY_S
MIN_FALSE_ALARM_COUNT = 3
MIN_FALSE_DROP_FRACTION = 1 / 3
MAX_REAL_DROP_FRACTION = 0.05  # of the whole fleet's real incidents, because one carriage has too few
SCORE_RESOLUTION = 0.001
MAX_OPTION_COUNT = 4


class Scores(Struct):
    confidence: float
    danger: float | None


class JudgedIncident(Scores):
    number: int
    at_s: float
    verdict: str
    note: str


class ScoredIncident(Struct):
    number: int
    at_s: float
    verdict: str
    note: str
    score: float


class ThresholdOption(Struct):
    value: float
    false_dropped: int
    real_dropped: int
    fleet_real_dropped: int


class Suggestion(Struct):
    """`fleet suggest --json` prints it, so its fields are released."""

    name: str
    setting: str
    current: float | None
    suggested: float | None
    reason: str | None
    false: int
    real: int
    fleet_real: int
    options: list[ThresholdOption]
    incidents: list[ScoredIncident]


def suggest_threshold(carriage: Carriage, judged: list[JudgedIncident], fleet_real: list[Scores]) -> Suggestion:
    """Evaluate thresholds on `judged`, the incidents of `carriage`, and on `fleet_real`, all real incidents."""
    settings = _get_min_settings(carriage.report)
    uses_danger = settings.get("alarm_threshold") is not None if settings else any(row.danger for row in judged)
    setting = "alarm_threshold" if uses_danger else "threshold"
    _, max_value = RemoteLimits().alarm_threshold if uses_danger else RemoteLimits().threshold

    def get_score(row: Scores) -> float | None:
        """Return None if the current threshold already drops `row`."""
        score = row.danger if uses_danger else row.confidence
        return score if score is not None and score >= (settings.get(setting) or 0.0) else None

    incidents = [
        ScoredIncident(row.number, row.at_s, row.verdict, row.note, score)
        for row in judged
        if (score := get_score(row)) is not None
    ]
    false_scores = sorted(incident.score for incident in incidents if incident.verdict == "false")
    real_scores = sorted(incident.score for incident in incidents if incident.verdict == "real")
    fleet_scores = sorted(score for score in map(get_score, fleet_real) if score is not None)
    options = [
        ThresholdOption(value, *(bisect_left(scores, value) for scores in (false_scores, real_scores, fleet_scores)))
        for value in sorted({round(score + SCORE_RESOLUTION, 3) for score in false_scores})
        if value <= max_value
    ]
    max_dropped = MAX_REAL_DROP_FRACTION * len(fleet_scores)
    safe = [option for option in options if not option.real_dropped and option.fleet_real_dropped <= max_dropped]
    best = safe[-1] if safe else None
    reason = _find_rejection_reason(best, len(false_scores), len(fleet_scores))
    shown = options[::-1][:: math.ceil(len(options) / MAX_OPTION_COUNT) or 1]
    return Suggestion(
        name=carriage.name,
        setting=setting,
        current=settings.get(setting),
        suggested=None if reason or not best else best.value,
        reason=reason,
        false=len(false_scores),
        real=len(real_scores),
        fleet_real=len(fleet_scores),
        options=[option for option in options if option is best or option in shown],
        incidents=incidents,
    )


def _get_min_settings(report: Report) -> DetectionValues:
    """Return the lowest value of each setting over the microphones, since any of them can raise an incident."""
    rules = [values or report.detection for values in report.microphones.values()] or [report.detection]
    return {key: min(filter(None, (rule.get(key) for rule in rules)), default=None) for key in report.detection}


def _find_rejection_reason(best: ThresholdOption | None, false_count: int, fleet_real_count: int) -> str | None:
    if false_count < MIN_FALSE_ALARM_COUNT:
        return f"Fewer than {MIN_FALSE_ALARM_COUNT} of its incidents were judged false, which is too few to learn from."
    if not fleet_real_count:
        return "No incident in the fleet was judged real yet, so nothing shows what a higher setting would miss."
    if best is None or best.false_dropped < MIN_FALSE_DROP_FRACTION * false_count:
        return (
            "Its false alarms score as high as real incidents do. Check the microphone, or fit the model to the line."
        )
    return None
