"""Resolves targets to carriages. A target is `TRAIN`, `TRAIN/CARRIAGE`, or ALL_TARGETS."""

from collections.abc import Iterable, Sequence

from detector.dashboard.errors import NotFoundError
from detector.dashboard.fleet.carriage import Carriage
from detector.settings.parser import find_nearest_name

ALL_TARGETS = "*"
MAX_LISTED_NAMES = 6


def select_carriages(
    fleet: Iterable[Carriage], targets: Sequence[str], *, includes_retired: bool = False
) -> list[Carriage]:
    """Return the carriages of `fleet` that `targets` name. An exact match precedes a case-insensitive one."""
    by_target: dict[str, list[Carriage]] = {}
    for carriage in fleet:
        if carriage.is_in_service or includes_retired:
            for name in (carriage.name, carriage.train, ALL_TARGETS):
                by_target.setdefault(name, []).append(carriage)
    if not by_target:
        raise NotFoundError("no carriage is in service yet; see the inventory")
    by_folded_target = {name.casefold(): carriages for name, carriages in by_target.items()}
    selected: dict[str, Carriage] = {}
    for target in map(str.strip, targets):
        carriages = by_target.get(target) or by_folded_target.get(target.casefold())
        if not carriages:
            expected = "known train or carriage" if includes_retired else "train or carriage in service"
            raise NotFoundError(f"{target!r} is no {expected}; the nearest is {find_nearest_name(target, by_target)!r}")
        selected |= {carriage.name: carriage for carriage in carriages}
    return list(selected.values())


def format_targets(targets: Sequence[str]) -> str:
    if ALL_TARGETS in targets:
        return "the whole fleet"
    omitted_count = len(targets) - MAX_LISTED_NAMES
    return ", ".join(targets[:MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
