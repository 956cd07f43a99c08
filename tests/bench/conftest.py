import time

import pytest

from detector.daemon.box_id import get_box_id
from detector.daemon.remote_control.desired_state_store import DesiredStateStore
from detector.daemon.remote_control.quiet_period import QuietPeriod
from detector.protocol.desired_state import DesiredState
from detector.protocol.field_types import Time


@pytest.fixture(scope="session")
def store_desired_state():
    """A function that writes what the service of T1/2 stores for a desired state, and returns the box's id."""

    def write_state(state_directory, quiet_s=None, **fields):
        quiet_until = quiet_s and Time(time.time() + quiet_s)
        desired = DesiredState(revision=5, quiet_until=quiet_until, **fields)
        DesiredStateStore(state_directory, "metro/T1/2").save(desired, quiet_s and QuietPeriod.start(quiet_s, 3600))
        return get_box_id(state_directory)

    return write_state
