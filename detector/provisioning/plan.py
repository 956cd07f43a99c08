"""Derives the machines, with their settings, from the fleet file. This completes its validation."""

from dataclasses import dataclass

from detector.provisioning.address_assigner import AddressAssigner
from detector.provisioning.fleet_file import FleetFile
from detector.provisioning.machine_settings import SettingsBuilder
from detector.provisioning.machines import DASHBOARD, SETTINGS_DIRECTORY, SHORE, Machine, get_train_directory
from detector.provisioning.schema import Fleet


@dataclass(frozen=True)
class FleetPlan:
    fleet: Fleet
    machines: list[Machine]
    settings_files: dict[str, dict[str, bytes]]  # by directory, then by name
    topic_root: str


def create_plan(fleet_file: FleetFile) -> FleetPlan:
    planner = _Planner(fleet_file)
    planner.add_shore()
    for train_index in range(len(fleet_file.fleet.trains)):
        planner.add_train(train_index)
    return planner.plan


class _Planner:
    def __init__(self, fleet_file: FleetFile) -> None:
        self._fleet = fleet_file.fleet
        self._builder = SettingsBuilder(fleet_file)
        self._assigner = AddressAssigner(fleet_file)
        self.plan = FleetPlan(self._fleet, [], {}, self._builder.topic_root)

    def add_shore(self) -> None:
        shore, config_directory = self._fleet.shore, self._fleet.mosquitto.config_dir
        ssh = self._assigner.assign_shore_address()
        self.plan.machines.append(Machine("shore", SHORE, config_directory, ssh, broker_port=shore.port))
        result = self._builder.build_dashboard_settings()
        dashboard_ssh = self._assigner.assign_dashboard_address(ssh)
        self.plan.machines.append(
            Machine("dashboard", DASHBOARD, SETTINGS_DIRECTORY, dashboard_ssh, settings=result.settings)
        )
        self.plan.settings_files[DASHBOARD] = result.files

    def add_train(self, train_index: int) -> None:
        train = self._fleet.trains[train_index]
        ssh = self._assigner.assign_broker_address(train_index)
        directory, config_directory = get_train_directory(train.name, "broker"), self._fleet.mosquitto.config_dir
        self.plan.machines.append(
            Machine("broker", directory, config_directory, ssh, train.name, broker_port=train.broker_port)
        )
        for index, carriage in enumerate(train.carriages):
            names = (train.name, carriage.name)
            ssh = self._assigner.assign_box_address(train_index, index)
            result = self._builder.build_box_settings(train_index, index)
            directory = get_train_directory(*names)
            self.plan.machines.append(Machine("box", directory, SETTINGS_DIRECTORY, ssh, *names, result.settings))
            self.plan.settings_files[directory] = result.files
