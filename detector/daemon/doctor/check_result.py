"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CheckResult:
    status: Literal["ok", "warn", "FAIL"]
    subject: str
    detail: str
