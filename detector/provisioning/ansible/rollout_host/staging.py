"""Verifies the files that the playbook has copied, and unpacks the release, without affecting the service."""

import hashlib
import os
import pwd
import re
import tempfile
from pathlib import Path

from .files import FileState, read_file
from .request import Request, StepError, run_command
from .service import Service

BROKER_CONFIG_NAME = "mosquitto.conf"
BROKER_DROP_IN_PATH = "/etc/systemd/system/mosquitto.service.d/shout-detector.conf"
BROKER_DROP_IN = b"""\
# Mosquitto exits if its listener's address is not up yet. By default, systemd stops restarting it after five attempts.
[Unit]
StartLimitIntervalSec=0

[Service]
Restart=always
RestartSec=2
"""


class Staging:
    def __init__(self, request: Request, service: Service, directory: Path) -> None:
        self._request = request
        self._service = service
        self._directory = directory
        self._cache = directory / "cache"  # each file is named after its checksum
        self._cache.mkdir(exist_ok=True)
        installed = read_file(self._service.release_link / "SHA256SUMS")
        is_bundle_installed = installed and installed.content.decode().strip() == request.bundle
        self._bundle = "" if is_bundle_installed else request.bundle

    def list_missing_files(self) -> list[str]:
        def is_cached(checksum: str) -> bool:
            state = read_file(self._cache / checksum)
            return state is not None and hashlib.sha256(state.content).hexdigest() == checksum

        lines = [*self._request.settings.splitlines(), *self._bundle.splitlines()]
        return [line for line in lines if not is_cached(line[:64])]

    def prepare_release(self) -> str:
        """Unpack the bundle beside the running release, and check the settings with it. Return its name."""
        release = self._service.release
        if release and not self._bundle and not self.read_changed_files():
            return release
        with tempfile.TemporaryDirectory(dir=self._directory) as directory:
            self._link_files(self._request.settings, Path(directory, "settings"))
            self._link_files(self._bundle, Path(directory))
            if self._bundle:
                if ("dashboard" in Path(directory, "extras").read_text()) != (self._request.role == "dashboard"):
                    raise StepError(
                        f"the bundle is not for a {self._request.role}; build it with DASHBOARD=ARCHITECTURE"
                    )
                Path(directory, "SHA256SUMS").write_text(f"{self._bundle}\n")
                release = run_command(self._request, "sh", Path(directory, "install.sh"), "build")
                self._prune_cache()
            if not release or not self.get_installer(release).exists():
                raise StepError("no release, or an old one, is installed; add -e bundle=DIRECTORY")
            run_command(self._request, "sh", self.get_installer(release), "check", Path(directory, "settings"))
        return release

    def _link_files(self, checksum_lines: str, directory: Path) -> None:
        for name, checksum in parse_checksums(checksum_lines).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(self._cache / checksum, directory / name)

    def _prune_cache(self) -> None:
        checksums = {*parse_checksums(self._request.settings).values(), *parse_checksums(self._bundle).values()}
        for path in self._cache.iterdir():
            if path.name not in checksums:
                path.unlink()

    def get_installer(self, release: str) -> Path:
        return self._service.release_link.with_name(release) / "install.sh"

    def read_changed_files(self) -> dict[Path, FileState]:
        """Return the files that differ from the installed ones, by their installation paths."""
        request = self._request
        service_user, service_group = self._get_account_ids()
        files = {}
        for name, checksum in parse_checksums(request.settings).items():
            path = request.get_path(request.install_directory) / name
            if request.models_directory and name.startswith("./models/"):
                path = request.get_path(request.models_directory) / name.removeprefix("./models/")
            # Mosquitto warns about an ACL that it does not own, but it reads its configuration as root.
            is_service_owned = request.is_broker and path.suffix != ".conf"
            access = (0o600, service_user) if is_service_owned else (0o640, os.getuid())
            files[path] = FileState((self._cache / checksum).read_bytes(), *access, service_group)
        if request.is_broker:
            files[request.get_path(BROKER_DROP_IN_PATH)] = FileState(BROKER_DROP_IN, 0o644, os.getuid(), os.getgid())
        return {path: state for path, state in files.items() if read_file(path) != state}

    def read_broker_option(self, name: str) -> str | None:
        """Return the value of the option `name` in the new mosquitto.conf, or None if it has none."""
        checksum = parse_checksums(self._request.settings)[f"./{BROKER_CONFIG_NAME}"]
        match = re.search(rf"(?m)^{name} (.*)", (self._cache / checksum).read_text())
        return match[1] if match else None

    def _get_account_ids(self) -> tuple[int, int]:
        """Return the user id and the group id that the service runs with."""
        name = self.read_broker_option("user") if self._request.is_broker else None
        if self._request.root and not name:
            return os.getuid(), os.getgid()
        name = name or ("mosquitto" if self._request.is_broker else "shout-detector")
        try:
            account = pwd.getpwnam(name)
        except KeyError:
            raise StepError(f"the user {name} does not exist; install {self._service.name}") from None
        return account.pw_uid, account.pw_gid


def parse_checksums(text: str) -> dict[str, str]:
    return {line[66:]: line[:64] for line in text.splitlines()}
