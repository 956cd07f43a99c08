"""The base class of problem codes."""

from enum import StrEnum
from typing import Literal, Self

Group = Literal["microphone", "input", "model", "delivery", "box"]
"""`microphone`: no usable audio. `input`: degraded audio. `model`: no shout can be detected."""

DETECTION_BLOCKING_GROUPS = ("microphone", "model")


class ProblemCode(StrEnum):
    """A member's value is its code. The table in docs/problems.md is generated from the members."""

    group: Group
    cause: str
    remedy: str

    def __new__(cls, code: str, group: Group, cause: str, remedy: str) -> Self:
        member = str.__new__(cls, code)
        member._value_ = code
        member.group = group
        member.cause = cause
        member.remedy = remedy
        return member

    def format_detail(self, cause: str | None = None) -> str:
        """Return the cause, then the remedy. `cause` overrides the generic one."""
        return f"{cause or self.cause}; {self.remedy}"
