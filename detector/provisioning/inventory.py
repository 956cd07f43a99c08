"""Creates the Ansible inventory of a fleet, and collects the playbook's files that go beside it."""

import io
import zipfile
from collections.abc import Sequence
from importlib import resources

import yaml

from detector.provisioning.machines import Machine
from detector.settings.validators import parse_listen_address

PLAYBOOK_DIRECTORY = resources.files("detector.provisioning") / "ansible"
APPLICATION_MAIN = "from rollout_host.command import main\n\nraise SystemExit(main())\n"
HEADER = "# Written by `shout-detector provision`. Change the fleet file, or override a variable with `-e`.\n"
DEFAULT_VARIABLES = {
    "trains_per_batch": 4,
    "health_timeout_s": 60,
    "stable_duration_s": 20,  # longer than a heartbeat's interval and than systemd's watchdog
    "ansible_pipelining": True,
    "ansible_python_interpreter": "/usr/bin/python3",
    "ansible_ssh_extra_args": "-o ServerAliveInterval=15",  # otherwise a train in a tunnel blocks its batch
}
ROLES_BY_GROUP = {
    "control_room": ("shore", "dashboard"),
    "trains": ("broker", "box"),
    "brokers": ("shore", "broker"),
    "boxes": ("box",),
}
CONNECTABLE_HOSTS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # by wildcard address


class _InventoryDumper(yaml.CSafeDumper):
    """Tags each string that could hold a Jinja expression, so that Ansible never evaluates it."""


def _represent_text(dumper: _InventoryDumper, text: str) -> yaml.ScalarNode:
    if "{" in text or "#" in text:
        return dumper.represent_scalar("!unsafe", text, style='"')
    return dumper.represent_str(text)


_InventoryDumper.add_representer(str, _represent_text)


def create_rollout_files(machines: Sequence[Machine]) -> dict[str, bytes]:
    """Return the inventory of `machines` and the playbook's files, by their names in the output directory."""
    inventory = yaml.dump(_build_inventory(machines), Dumper=_InventoryDumper, sort_keys=False)
    return {
        "inventory.yaml": (HEADER + inventory).encode(),
        "rollout.yaml": (PLAYBOOK_DIRECTORY / "rollout.yaml").read_bytes(),
        "rollout_host.pyz": _pack_host_application(),
    }


def _pack_host_application() -> bytes:
    """Return the package rollout_host as a zip application. Unlike `zipapp`, this records no modification times."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), APPLICATION_MAIN)
        for path in sorted((PLAYBOOK_DIRECTORY / "rollout_host").iterdir(), key=lambda path: path.name):
            if path.name.endswith(".py"):
                archive.writestr(zipfile.ZipInfo(f"rollout_host/{path.name}"), path.read_bytes())
    return buffer.getvalue()


def _build_inventory(machines: Sequence[Machine]) -> dict[str, object]:
    shore = next(machine for machine in machines if machine.role == "shore")
    # The machines of one unit, which is the control room or a train, are updated and rolled back together.
    unit_indexes = {train: index for index, train in enumerate(dict.fromkeys(machine.train for machine in machines))}
    hosts = {}
    for machine in machines:
        address = machine.ssh
        connection = {"ansible_host": address.host, "ansible_user": address.user, "ansible_port": address.port}
        hosts[_get_host_name(machine)] = {name: value for name, value in connection.items() if value} | {
            "unit_index": unit_indexes[machine.train],
            "source_directory": machine.directory,
            "machine": _describe_machine(machine, shore),
        }
    groups = {
        group: {"hosts": {_get_host_name(machine): None for machine in machines if machine.role in roles}}
        for group, roles in ROLES_BY_GROUP.items()
    }
    return {"all": {"vars": DEFAULT_VARIABLES, "hosts": hosts, "children": groups}}


def _get_host_name(machine: Machine) -> str:
    return f"{machine.train}/{machine.carriage or 'broker'}" if machine.train else machine.role


def _describe_machine(machine: Machine, shore: Machine) -> dict[str, object]:
    """Return the fields of rollout_host's `Request` that the fleet file determines."""
    fields: dict[str, object] = {"role": machine.role, "install_directory": machine.install_directory}
    if (settings := machine.settings) is None:
        upstream_port = shore.broker_port if machine.train else None
        return fields | {"listen_port": machine.broker_port, "upstream_port": upstream_port}
    fields["upstream_port"] = settings.broker and settings.broker.port
    if machine.role == "box":
        fields["models_directory"] = str(machine.install_directory / settings.models_directory)
        fields["fault_delay_s"] = settings.microphone.fault_delay_s
        if address := parse_listen_address(settings.metrics):
            fields["metrics_host"] = CONNECTABLE_HOSTS.get(address[0], address[0])
            fields["metrics_port"] = address[1]
    return fields
