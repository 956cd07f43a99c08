"""Computes every file of the output from the plan and the ledger."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from detector.provisioning.ledger import AUTHORITIES_DIRECTORY, Authority, Ledger
from detector.provisioning.machine_settings import TABLE_FILE_NAMES
from detector.provisioning.machines import DASHBOARD, SHORE
from detector.provisioning.mosquitto_config import REVOCATION_LIST_PATH, create_shore_config, create_train_config
from detector.provisioning.plan import FleetPlan
from detector.provisioning.subjects import Subject

CONSTRAINED_AUTHORITY_PATH = "certs/accepted-ca.pem"


def create_output_files(plan: FleetPlan, subjects: Sequence[Subject], ledger: Ledger) -> dict[str, bytes]:
    """Return each file's content by its path. A machine that is not among `subjects` is only on the roster."""
    directories = (
        *_list_credential_files(subjects, ledger),
        *_list_broker_files(plan, subjects, ledger),
        *plan.settings_files.items(),
        (DASHBOARD, {TABLE_FILE_NAMES["roster_file"]: _format_roster(plan)}),
        (DASHBOARD, {TABLE_FILE_NAMES["expiry_file"]: _format_expiries(subjects, ledger)}),
    )
    active_directories = {AUTHORITIES_DIRECTORY, *(subject.directory for subject in subjects)}
    return {
        f"{directory}/{name}": content
        for directory, files in directories
        if directory in active_directories
        for name, content in files.items()
    }


def _list_credential_files(subjects: Sequence[Subject], ledger: Ledger) -> Iterator[tuple[str, Mapping[str, bytes]]]:
    for name, authority in ledger.authorities.items():
        yield AUTHORITIES_DIRECTORY, {f"{name}.key": authority.key, f"{name}.pem": authority.certificate.pem}
    for subject in subjects:
        authority = ledger.authorities[subject.authority]
        credential = authority.credentials[subject.common_name]
        contents = (authority.certificate.pem, credential.certificate.pem, credential.key)
        yield subject.directory, dict(zip(subject.file_names, contents, strict=True))


def _list_broker_files(
    plan: FleetPlan, subjects: Sequence[Subject], ledger: Ledger
) -> Iterator[tuple[str, Mapping[str, bytes]]]:
    trains = {train.name: train for train in plan.fleet.trains}
    vehicle_topics: dict[str | None, list[str]] = defaultdict(list)
    for machine in plan.machines:
        vehicle_topics[machine.train] += machine.settings.vehicle.topics if machine.settings else []
    for broker in (subject for subject in subjects if subject.hosts):
        name, authority = broker.authority, ledger.authorities[broker.authority]
        yield broker.directory, _get_revocation_files(authority)
        ca_path = CONSTRAINED_AUTHORITY_PATH if authority.constrained_certificate else broker.file_names[0]
        if name == SHORE:
            config = create_shore_config(plan.fleet, plan.topic_root, ca_path)
        else:
            config = create_train_config(plan.fleet, trains[name], plan.topic_root, ca_path, vehicle_topics[name])
        yield broker.directory, config


def _get_revocation_files(authority: Authority) -> dict[str, bytes]:
    files = {
        REVOCATION_LIST_PATH: authority.revocation_list and authority.revocation_list.pem,
        CONSTRAINED_AUTHORITY_PATH: authority.constrained_certificate,
    }
    return {path: content for path, content in files.items() if content}


def _format_roster(plan: FleetPlan) -> bytes:
    rows = [f"{machine.train},{machine.carriage}\n" for machine in plan.machines if machine.carriage]
    return "".join(["train,carriage\n", *rows]).encode()


def _format_expiries(subjects: Sequence[Subject], ledger: Ledger) -> bytes:
    """Tabulate when the certificates and revocation lists expire. A box is left out, since it reports its own."""
    expiries: dict[tuple[str, str], list[int]] = defaultdict(list)
    for subject in (subject for subject in subjects if not subject.is_box):
        authority = ledger.authorities[subject.authority]
        certificate = authority.credentials[subject.common_name].certificate
        if subject.hosts and authority.revocation_list:
            expiries[subject.target, "revocation_list"] += [authority.revocation_list.expiry_s]
        expiries[subject.target, "certificate"] += [certificate.expiry_s]
    rows = [
        f"{target},{kind},{time.strftime('%Y-%m-%d', time.gmtime(min(times_s)))}\n"
        for (target, kind), times_s in expiries.items()
    ]
    return "".join(["name,kind,expires\n", *rows]).encode()
