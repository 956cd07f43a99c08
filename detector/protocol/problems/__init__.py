"""Every problem that a box can report, with its group and its remedy."""

from detector.protocol.problems.box import BoxProblem
from detector.protocol.problems.code import DETECTION_BLOCKING_GROUPS, Group, ProblemCode
from detector.protocol.problems.delivery import DeliveryProblem
from detector.protocol.problems.microphone import MicrophoneProblem

__all__ = [
    "DETECTION_BLOCKING_GROUPS",
    "PROBLEMS_BY_CODE",
    "BoxProblem",
    "DeliveryProblem",
    "Group",
    "MicrophoneProblem",
    "ProblemCode",
]

PROBLEMS_BY_CODE: dict[str, ProblemCode] = {
    code.value: code for code in (*MicrophoneProblem, *DeliveryProblem, *BoxProblem)
}
"""A newer box may send codes that are not listed."""
