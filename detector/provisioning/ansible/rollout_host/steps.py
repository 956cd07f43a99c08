"""The steps of a rollout.

`inspect` lists the files to copy. `prepare` validates them, and prints a plan. `activate` installs them, restarts the
service and checks its health. It rolls back by itself, so a train that loses its connection is not left deaf.
`roll_back` undoes an activation because another machine of the train has failed.
"""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .broker_sessions import SessionStore, is_client_id_assigned
from .files import FileState, read_file, write_files
from .request import Request, StepError, run_command
from .service import DISCONNECTED, NOT_RUNNING, WRONG_RELEASE, Service
from .staging import BROKER_CONFIG_NAME, Staging

DONE, FAILED, NOT_DONE, FAILED_WITHOUT_BACKUP = 0, 1, 3, 4  # exit statuses
DELAYED_PROBLEMS = {"microphone_quiet", "microphone_muffled", "microphone_unvarying"}  # hidden after a restart
CREDENTIAL_SUFFIXES = (".crl", ".key", ".pem")
CONFLICTING_ROLES = {"shore": "broker", "broker": "shore", "dashboard": "box", "box": "dashboard"}


@dataclass
class Activation:
    """The record of the latest activation, which is saved before the first change."""

    baseline: list[str] = field(default_factory=list)  # the problems before it
    paths: list[str] = field(default_factory=list)  # each has a backup, unless it did not exist
    old_release: str | None = None
    client_ids: dict[str, str] = field(default_factory=dict)  # of a broker's renamed sessions, by user name
    run_id: str = ""
    started_at: float = 0
    is_finished: bool = False


def is_regression(problems: set[str], baseline: Iterable[str]) -> bool:
    return NOT_RUNNING not in baseline and bool(problems.difference(baseline))


def list_revocation_paths(backup: Mapping[Path, FileState | None]) -> list[Path]:
    """Return the paths in `backup` whose old version would let a broker trust a revoked certificate again."""
    replaced_names = {path.name for path, state in backup.items() if state}
    if "revoked.crl" in replaced_names and replaced_names & {"ca.pem", "shore-ca.pem"}:  # the authority is new
        return [path for path in backup if path.suffix in CREDENTIAL_SUFFIXES]
    return [path for path in backup if path.name in ("revoked.crl", "accepted-ca.pem")]


class Rollout:
    """Each public method is a step, and returns its exit status and its output."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._service = Service(request)
        self._directory = request.get_path(f"/var/lib/shout-rollout/{request.role}")
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = os.open(self._directory, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)  # a step that lost its connection may still be running
        record = read_file(self._directory / "activation.json")
        self._activation = Activation(**json.loads(record.content)) if record else Activation()
        self._staging = Staging(request, self._service, self._directory)

    def close(self) -> None:
        os.close(self._lock)

    def inspect_cache(self) -> tuple[int, str]:
        return DONE, "\n".join(self._staging.list_missing_files())

    def prepare_update(self) -> tuple[int, str]:
        if not self._request.install_directory.startswith("/"):
            raise StepError("mosquitto.config_dir is relative; give an absolute path in the fleet file")
        # `provision` cannot tell that two host names lead to one machine.
        other_directory = self._directory.with_name(CONFLICTING_ROLES[self._request.role])
        if (other_directory / "activation.json").exists():
            cause = f"this machine has the role {other_directory.name}, whose files a {self._request.role} overwrites"
            raise StepError(f"{cause}; correct its SSH address, or delete {other_directory} to change its role")
        if missing_files := self._staging.list_missing_files():
            return NOT_DONE, f"{missing_files[0][66:]} did not arrive intact; check it and the disk space, and rerun."
        release = None if self._request.is_broker else self._staging.prepare_release()
        is_stopped = self._service.read_property("MainPID") == "0"
        if self._activation.started_at and not self._activation.is_finished:
            baseline = self._activation.baseline
        else:
            if is_stopped and (self._service.release or self._request.is_broker):
                self._service.restart_unit()
            baseline = sorted(self._check_health(self._request.health_timeout_s / 4, is_restarted=is_stopped))
        return DONE, json.dumps({"release": release, "baseline": baseline})

    def activate_update(self, release: str | None, baseline: list[str]) -> tuple[int, str]:
        """Install the files and `release`. A problem that is not in `baseline` causes a rollback."""
        files = self._staging.read_changed_files()
        is_changed = bool(files) or release != self._service.release
        is_changed |= WRONG_RELEASE in baseline or not self._activation.is_finished
        if is_changed:
            self._save_backup(files, baseline)
            try:
                write_files(files)
                if release:
                    self._switch_release(release)
                else:
                    self._rename_sessions()
            except (OSError, StepError) as error:
                return FAILED, f"The update failed: {error}. {self.roll_back('Rolled back')[1]}"
            self._service.restart_unit()
        problems = self._check_health(self._request.health_timeout_s, is_restarted=is_changed)
        state = "Updated" if is_changed else "Files unchanged"
        message = f"{state}, but unhealthy: {', '.join(sorted(problems))}; see `journalctl -u {self._service.name}`."
        if is_regression(problems, baseline):
            return FAILED, f"{message} {self.roll_back('Rolled back')[1]}" if is_changed else message
        if is_changed:
            self._save_activation(is_finished=True)
        if not problems:
            return DONE, f"{state}, and healthy."
        if is_changed and release and not self._activation.old_release:
            return FAILED_WITHOUT_BACKUP, message
        return NOT_DONE, f"{message} It was unhealthy before."

    def roll_back(self, message: str = "Rolled back with the other machines") -> tuple[int, str]:
        """Undo this run's activation, but keep each part without which the service stops or disconnects."""
        activation = self._activation
        if activation.run_id != self._request.run_id:
            return FAILED, "There was nothing to roll back."
        if not (activation.old_release or self._request.is_broker):
            return FAILED, "The first installation was left in place."
        backup = {path: read_file(self._get_backup_path(path)) for path in map(Path, activation.paths)}
        retained_paths = list_revocation_paths(backup)
        new_credentials = {path: read_file(path) for path in backup if path.suffix in CREDENTIAL_SUFFIXES}
        new_release = self._service.release
        problems = self._restore_files({path: state for path, state in backup.items() if path not in retained_paths})
        if is_regression(problems & {NOT_RUNNING}, activation.baseline):
            if new_release != activation.old_release:
                previous_release = activation.old_release or ""
                activation.old_release = new_release  # it may have converted the stored data
                problems = self._restore_files({}, previous_release)
                message += ", except the release, because the old one no longer starts"
            elif retained_paths:
                problems = self._restore_files(backup)
                message += ", INCLUDING THE REVOCATIONS, because the broker does not start with them"
        if is_regression(problems & {DISCONNECTED}, activation.baseline) and new_credentials and new_release:
            problems = self._restore_files(new_credentials)
            message += ", except the certificate, because the old one no longer connects"
        self._save_activation(is_finished=True)
        return FAILED, f"{message}; now {', '.join(sorted(problems)) or 'healthy'}."

    def _get_backup_path(self, path: Path) -> Path:
        return self._directory / "backup" / path.relative_to(self._request.get_path("/"))

    def _save_backup(self, paths: Iterable[Path], baseline: list[str]) -> None:
        """Copy `paths`. After an interrupted activation, add to its backup, which holds the last verified state."""
        if self._activation.is_finished or not self._activation.started_at:
            shutil.rmtree(self._directory / "backup", ignore_errors=True)
            self._activation = Activation(baseline, old_release=self._service.release)
        paths = [path for path in paths if str(path) not in self._activation.paths]
        write_files({self._get_backup_path(path): read_file(path) for path in paths})
        self._activation.paths += map(str, paths)
        self._activation.run_id = self._request.run_id
        self._activation.started_at = time.time()
        self._save_activation(is_finished=False)

    def _save_activation(self, *, is_finished: bool) -> None:
        self._activation.is_finished = is_finished
        content = json.dumps(asdict(self._activation)).encode()
        write_files({self._directory / "activation.json": FileState(content, 0o600, os.getuid(), os.getgid())})

    def _switch_release(self, release: str) -> None:
        old_release = self._activation.old_release or release
        previous_release = "" if old_release == release else old_release
        run_command(self._request, "sh", self._staging.get_installer(release), "activate", previous_release)

    def _rename_sessions(self) -> None:
        """Name the broker's sessions after their users, if this activation turns on `use_username_as_clientid`."""
        config_path = self._request.get_path(self._request.install_directory) / BROKER_CONFIG_NAME
        if str(config_path) in self._activation.paths and not is_client_id_assigned(self._get_backup_path(config_path)):
            store = self._open_session_store()
            self._activation.client_ids |= store.list_client_ids()
            self._save_activation(is_finished=False)
            store.set_client_ids({})

    def _open_session_store(self) -> SessionStore:
        """Stop the broker, which then saves its sessions, and read them."""
        self._service.run_systemctl("stop", self._service.name)
        directory = self._staging.read_broker_option("persistence_location")
        return SessionStore(self._request.get_path(f"{directory}/mosquitto.db"))

    def _restore_files(self, files: Mapping[Path, FileState | None], previous_release: str = "") -> set[str]:
        """Write `files`, switch to the old release and restart, unless nothing differs. Return the problems."""
        files = {path: state for path, state in files.items() if read_file(path) != state}
        release = self._activation.old_release
        is_changed = bool(files) or release != self._service.release
        if is_changed:
            self._save_activation(is_finished=False)
            write_files(files)
            if release and release != self._service.release:
                installer = self._service.release_link.with_name("install.sh")  # release 0.2.0 holds none
                run_command(self._request, "sh", installer, "switch", release, previous_release)
        try:
            if is_changed and self._activation.client_ids:
                self._open_session_store().set_client_ids(self._activation.client_ids)
        finally:
            if is_changed or self._service.read_property("MainPID") == "0":
                self._service.restart_unit()
        return self._check_health(self._request.health_timeout_s, is_restarted=is_changed)

    def _check_health(self, timeout_s: float, *, is_restarted: bool) -> set[str]:
        stable_duration_s = self._request.stable_duration_s / (1 if is_restarted else 10)
        problems = self._service.wait_for_health(timeout_s, stable_duration_s)
        elapsed_s = time.time() - self._activation.started_at
        if 0 <= elapsed_s < self._request.fault_delay_s + self._request.health_timeout_s:
            problems |= DELAYED_PROBLEMS.intersection(self._activation.baseline)
        return problems
