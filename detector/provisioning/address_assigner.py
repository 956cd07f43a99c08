"""Assigns each role its SSH address, and rejects two roles that would overwrite each other's files on one machine."""

from detector.dashboard.loopback import is_loopback
from detector.provisioning.addresses import SshAddress, normalize_host, parse_ssh_address
from detector.provisioning.fleet_file import FleetFile
from detector.provisioning.machines import DASHBOARD, SHORE
from detector.settings.parser import KeyPath, format_key, quote_value

DEFAULT_SSH_PORT = 22
BROKER_CONFLICT = "a machine runs only one broker"
RELEASE_CONFLICT = "a machine runs only one box or one dashboard"
CONFLICT_REMEDY = "give each its own machine, or see 'Try it on one machine' in docs/integrating.md"


class AddressAssigner:
    """Each public method returns the role's SSH address, or raises InputError with a line of the fleet file."""

    def __init__(self, fleet_file: FleetFile) -> None:
        self._fleet_file = fleet_file
        self._fleet = fleet_file.fleet
        self._owners: dict[tuple[str, str, int], tuple[str, KeyPath]] = {}  # by conflict, host and port
        self._shore_host, *aliases = map(normalize_host, self._fleet.shore.host)
        self._shore_aliases = {host for host in aliases if not is_loopback(host)}

    def assign_shore_address(self) -> SshAddress:
        shore = self._fleet.shore
        return self._assign_address(SHORE, BROKER_CONFLICT, {("shore", "ssh"): shore.ssh}, SshAddress(shore.host[0]))

    def assign_dashboard_address(self, shore_address: SshAddress) -> SshAddress:
        text = (self._fleet.dashboard or {}).get("ssh")
        key_path = ("dashboard", "ssh") if text else ("shore", "ssh")
        return self._assign_address(DASHBOARD, RELEASE_CONFLICT, {key_path: text}, shore_address)

    def assign_broker_address(self, train_index: int) -> SshAddress:
        train = self._fleet.trains[train_index]
        name = f"{train.name}/broker"
        if normalize_host(train.broker_host[0]) == self._shore_host:
            # A trial runs both brokers by hand, on loopback or each in its own directory.
            is_trial = is_loopback(self._shore_host) or not self._fleet.mosquitto.config_dir.startswith("/")
            if not is_trial or train.broker_port == self._fleet.shore.port:
                cause = f"{name} has the address of {SHORE}, {self._shore_host}, but {BROKER_CONFLICT}"
                key_path = ("trains", train_index, "broker_host")
                raise self._fleet_file.create_error(key_path, f"{cause}; {CONFLICT_REMEDY}")
        texts: dict[KeyPath, object] = {
            ("trains", train_index, "broker_ssh"): train.broker_ssh,
            ("ssh", "broker"): self._fleet.ssh.broker,
        }
        return self._assign_address(name, BROKER_CONFLICT, texts, SshAddress(f"{train.name}-broker"), train.name)

    def assign_box_address(self, train_index: int, carriage_index: int) -> SshAddress:
        train = self._fleet.trains[train_index]
        carriage = train.carriages[carriage_index]
        names = (train.name, carriage.name)
        texts: dict[KeyPath, object] = {
            ("trains", train_index, "carriages", carriage_index, "ssh"): carriage.ssh,
            ("ssh", "box"): self._fleet.ssh.box,
        }
        return self._assign_address("/".join(names), RELEASE_CONFLICT, texts, SshAddress("-".join(names)), *names)

    def _assign_address(
        self, name: str, conflict: str, texts: dict[KeyPath, object], default: SshAddress, *placeholders: str
    ) -> SshAddress:
        """Give `name` the first of `texts` that is set, or `default`. Roles with one `conflict` may not share it."""
        key_path = next(filter(texts.get, texts), next(iter(texts)))
        text = texts[key_path]
        if not (address := parse_ssh_address(str(text), *placeholders) if text else default):
            cause = f"{format_key(key_path)}: {quote_value(str(text))} is not an SSH address"
            raise self._fleet_file.create_error(key_path, f"{cause}; write [USER@]HOST[:PORT]")
        host = normalize_host(address.host)
        key = (conflict, self._shore_host if host in self._shore_aliases else host, address.port or DEFAULT_SSH_PORT)
        owner, owner_path = self._owners.setdefault(key, (name, key_path))
        if owner != name:
            owner_line = self._fleet_file.get_line_number(owner_path)
            cause = f"{name} has the SSH address of {owner} in line {owner_line}, {address.host}, but {conflict}"
            raise self._fleet_file.create_error(key_path, f"{cause}; {CONFLICT_REMEDY}")
        return address
