import pytest

from tests.support.dashboard import create_harness
from tests.support.notifications import PAGE_URL, Receiver, create_paging_channel, create_webhook_channel


@pytest.fixture
def harness(enter_context):
    return enter_context(
        create_harness(channels=[create_webhook_channel(), create_paging_channel()], public_url=PAGE_URL)
    )


@pytest.fixture
def webhook(harness):
    return harness.channels[0].sender


@pytest.fixture
def pager(harness):
    return harness.channels[1].sender


@pytest.fixture
def receiver(enter_context):
    return enter_context(Receiver())
