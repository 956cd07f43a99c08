"""A subscriber on its own thread, for the duration of a command."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from detector.protocol.mqtt.connection import POLL_INTERVAL_S, BrokerError, ConnectionFactory, MessageHandler
from detector.threads import run_in_background

FINAL_POLL_COUNT = 3


@contextmanager
def subscribe_in_background(factory: ConnectionFactory, topics: list[str], handler: MessageHandler) -> Iterator[None]:
    def receive_messages(stop_event: threading.Event) -> None:
        with suppress(BrokerError):  # the caller detects that no message arrives
            while not stop_event.is_set():
                connection.poll(POLL_INTERVAL_S)
            for _ in range(FINAL_POLL_COUNT):  # for messages that are still in transit
                connection.poll(POLL_INTERVAL_S)

    with closing(factory.connect(on_message=handler)) as connection:
        connection.subscribe(dict.fromkeys(topics, 1))
        with run_in_background(receive_messages):
            yield
