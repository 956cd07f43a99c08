import pytest


@pytest.fixture
def box(harness):
    return harness.create_box()


@pytest.fixture
def alarm(harness, box):
    """An ended alarm that has opened incident 1."""
    message = box.create_shout(state="end")
    harness.receive(message)
    return message
