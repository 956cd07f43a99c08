import pytest

from tests.support.browser import DashboardProcess, open_publisher
from tests.support.dashboard import create_harness


@pytest.fixture
def harness(enter_context):
    return enter_context(create_harness())


@pytest.fixture
def dashboard(enter_context, tmp_path, broker):
    return enter_context(DashboardProcess(tmp_path, broker.url))


@pytest.fixture
def send(enter_context, broker):
    return enter_context(open_publisher(broker.port))
