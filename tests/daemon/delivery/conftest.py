import errno
import os
from pathlib import Path

import pytest

from detector.daemon.delivery import outbox_store
from detector.daemon.delivery.mqtt_publisher import MqttPublisher
from detector.error_boundary import ErrorBoundary
from detector.protocol.mqtt.connection import ConnectionFactory
from detector.settings.broker import BrokerAddress, MqttSettings
from tests.support.alerts import MESSAGE_FACTORY
from tests.support.outbox import open_outbox


@pytest.fixture(autouse=True)
def _short_retry_interval(monkeypatch):
    monkeypatch.setattr(outbox_store, "RETRY_INTERVAL_S", 0.05)


@pytest.fixture
def errors():
    return ErrorBoundary()


@pytest.fixture
def start_publisher(tmp_path, request, errors):
    def start(url, **settings):
        factory = ConnectionFactory(BrokerAddress(url), MqttSettings(**settings), "box")
        outbox = open_outbox(tmp_path, 1000, errors)
        publisher = MqttPublisher(
            factory,
            outbox,
            lambda: MESSAGE_FACTORY.create_status(0, "lost", {}),
            errors=errors,
            echo_topics=["metro/T1/2/shout", "metro/T1/2/status"],
        )
        request.addfinalizer(lambda: publisher.close(1))
        return publisher

    return start


@pytest.fixture
def make_disk_read_only(monkeypatch):
    """Patch both ways to write a file, because permissions do not apply to root and a mount needs privileges."""
    original_open = Path.open

    def reject_write(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    def open_read_only(path, mode="r", *arguments, **options):
        return (original_open if mode[0] == "r" else reject_write)(path, mode, *arguments, **options)

    def apply_patches():
        monkeypatch.setattr(Path, "open", open_read_only)
        monkeypatch.setattr(outbox_store, "write_atomically", reject_write)

    return apply_patches
