import pytest

from detector.provisioning.key_requests import KeyRequests
from detector.provisioning.provisioner import provision_fleet
from tests.support.fleet_files import MINIMAL_FLEET, SECOND_TRAIN


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "with space"


@pytest.fixture
def provision(tmp_path, output_directory):
    def run_provision(text=MINIMAL_FLEET + SECOND_TRAIN, renewed=(), revoked=(), **options):
        (path := tmp_path / "fleet.yaml").write_text(text)
        return provision_fleet(path, output_directory, KeyRequests(renewed, revoked), **options)

    return run_provision
