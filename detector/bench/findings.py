"""What a bench run finds out about a box, apart from its latencies."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Part:
    """One link between a scream and an operator. The field names are keys of `bench --json`."""

    name: str
    took_part: bool
    detail: str  # what was proved, or why nothing was


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)  # each fails the run, whatever its limits
    limitations: list[str] = field(default_factory=list)  # why a pass is no acceptance of an installed box
    parts: list[Part] = field(default_factory=list)

    def add_fault(self, text: str) -> None:
        if (printable := _replace_control_characters(text)) not in self.faults:
            self.faults.append(printable)

    def add_limitation(self, text: str) -> None:
        self.limitations.append(_replace_control_characters(text))

    def add_part(self, name: str, detail: str, *, took_part: bool = False) -> None:
        self.parts.append(Part(_replace_control_characters(name), took_part, _replace_control_characters(detail)))


def _replace_control_characters(text: str) -> str:
    """Keep `text` from a broker or a dashboard on one line, so that it cannot imitate a line of the verdict."""
    return "".join(character if character.isprintable() else " " for character in text)
