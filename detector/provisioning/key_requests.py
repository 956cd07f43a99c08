"""Applies --renew and --revoke: decides which subjects get files, and rejects a removal that nobody confirmed."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from detector.errors import InputError
from detector.provisioning.ledger import Ledger
from detector.provisioning.machines import SHORE
from detector.provisioning.subjects import Subject, get_owner, is_target_selected
from detector.settings.parser import find_nearest_name

log = logging.getLogger(__name__)

MAX_LISTED_TARGET_COUNT = 5


@dataclass(frozen=True)
class KeyRequests:
    """The targets of --renew and --revoke. One that is in both gets a new key, and its earlier ones are revoked."""

    renewed: Collection[str] = ()
    revoked: Collection[str] = ()


def apply_key_requests(
    ledger: Ledger, subjects: Sequence[Subject], legacy_targets: Iterable[str], requests: KeyRequests
) -> list[Subject]:
    """Record `requests` in `ledger`, and return the `subjects` that are not revoked.

    A revoked target gets no files until it is renewed by its own name, since a rollout could reach the stolen machine.
    """
    targets = _include_owners(subject.target for subject in subjects)
    previous_targets = _include_owners([*ledger.targets, *legacy_targets])
    revoked_targets = {*ledger.revoked_targets, *requests.revoked}
    _require_targets(requests.renewed, targets)
    _require_targets(requests.revoked, {*targets, *previous_targets, *ledger.revoked_targets})
    _validate_broker_revocations(subjects, requests)
    _reject_removals({name for name in previous_targets - targets if not is_target_selected(name, revoked_targets)})
    revoked_targets -= set(requests.renewed)
    for target in requests.renewed:
        if (owner := get_owner(target)) in revoked_targets:
            raise InputError(f"{target} cannot be renewed while all of {owner} is revoked; add --renew {owner}")
    for target in sorted(revoked_targets & targets):
        log.warning("%s is revoked, so it has no files; once it is replaced, run with --renew %s", target, target)
    active_subjects = [subject for subject in subjects if not is_target_selected(subject.target, revoked_targets)]
    ledger.targets = sorted({subject.target for subject in active_subjects})
    ledger.revoked_targets = sorted(revoked_targets)
    return active_subjects


def _include_owners(targets: Iterable[str]) -> set[str]:
    return {name for target in targets for name in (target, get_owner(target))}


def _require_targets(targets: Iterable[str], valid_targets: set[str]) -> None:
    for target in targets:
        if target not in valid_targets:
            nearest_target = find_nearest_name(target, valid_targets)
            raise InputError(f"{target!r} is not in the fleet file; the nearest valid target is {nearest_target!r}")


def _validate_broker_revocations(subjects: Sequence[Subject], requests: KeyRequests) -> None:
    for target, owner in ((subject.target, get_owner(subject.target)) for subject in subjects if subject.hosts):
        if target in requests.revoked and owner not in requests.revoked:
            cause = f"the boxes would still trust the old certificate of {target}"
            raise InputError(f"{cause}; revoke {owner}, which replaces its authority")
    if SHORE in requests.revoked and SHORE not in requests.renewed:
        cause = f"every bridge and dashboard needs the authority of {SHORE}"
        raise InputError(f"{cause}; replace or secure that machine, then add --renew {SHORE}")


def _reject_removals(removed_targets: set[str]) -> None:
    """Raise InputError for any of `removed_targets`, which a typo or a truncated fleet file would lock out."""
    names = sorted({owner if (owner := get_owner(name)) in removed_targets else name for name in removed_targets})
    if names:
        listed_names = ", ".join(names[:MAX_LISTED_TARGET_COUNT])
        others = f" and {count} more" if (count := len(names[MAX_LISTED_TARGET_COUNT:])) else ""
        cause = f"certificates exist for {listed_names}{others}, which the fleet file omits"
        raise InputError(f"{cause}; list each there, or withdraw it for good, as with --revoke {names[0]}")
