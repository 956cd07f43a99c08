"""Runs `provision`: validates the fleet file, updates the ledger, and writes the files that differ."""

import time
from contextlib import nullcontext
from pathlib import Path

from detector.provisioning.authority_import import (
    create_first_ledger,
    find_legacy_authorities,
    import_authorities,
    list_legacy_targets,
)
from detector.provisioning.fleet_file import FleetFile
from detector.provisioning.inventory import create_rollout_files
from detector.provisioning.issuer import update_ledger
from detector.provisioning.key_requests import KeyRequests, apply_key_requests
from detector.provisioning.layout import create_output_files
from detector.provisioning.ledger import load_ledger, save_ledger
from detector.provisioning.output_directory import apply_changes, find_changes, lock_directory
from detector.provisioning.plan import create_plan
from detector.provisioning.subjects import list_subjects


def provision_fleet(
    fleet_path: Path,
    output_directory: Path,
    requests: KeyRequests | None = None,
    *,
    is_dry_run: bool = False,
    now_s: float | None = None,
) -> list[str]:
    """Bring `output_directory` into line with the file at `fleet_path`. Return a line for each change."""
    requests = requests or KeyRequests()
    plan = create_plan(FleetFile(fleet_path))
    with nullcontext() if is_dry_run else lock_directory(output_directory):
        ledger = load_ledger(output_directory) or create_first_ledger(output_directory)
        previous_paths = ledger.paths
        legacy_paths = find_legacy_authorities(output_directory, ledger)
        legacy_targets = list_legacy_targets(output_directory, legacy_paths)
        subjects = apply_key_requests(ledger, list_subjects(plan.fleet), legacy_targets, requests)
        lines = list(import_authorities(legacy_paths, ledger, subjects))
        lines += update_ledger(ledger, subjects, plan.fleet.lifetimes, requests, int(now_s or time.time()))
        directories = {subject.directory for subject in subjects}
        machines = [machine for machine in plan.machines if machine.directory in directories]
        files = create_output_files(plan, subjects, ledger) | create_rollout_files(machines)
        changes = find_changes(output_directory, files, previous_paths)
        if not is_dry_run:
            ledger.paths = sorted([*files, *changes.deleted])
            save_ledger(output_directory, ledger)
            apply_changes(output_directory, changes)
            if changes.deleted:
                ledger.paths = sorted(files)
                save_ledger(output_directory, ledger)
    if previous_paths:
        return [*lines, *changes.describe_directories(previous_paths, files)]
    return [*lines, f"created the directories of {len(machines)} machines"]
