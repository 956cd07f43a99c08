"""An MQTT broker inside this process, on loopback."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from amqtt import broker as amqtt_broker
from amqtt.session import Session

from detector.settings.broker import BrokerAddress

TIMEOUT_S = 10


class _PatchedBroker(amqtt_broker.Broker):  # type: ignore[misc]
    async def _publish_retained_messages_for_subscription(
        self, subscription: tuple[str, int], session: Session
    ) -> None:
        """Skip other clients' subscriptions: amqtt iterates over them on connect, and fails if one is added."""
        if any(subscriber is session for subscriber, _ in self._subscriptions.get(subscription[0], ())):
            await super()._publish_retained_messages_for_subscription(subscription, session)

    async def shutdown(self) -> None:
        """Abort all client sockets first: amqtt leaks those that a peer has reset, and then waits for them forever."""
        for server in self._servers.values():
            server.instance.close()
            server.instance.abort_clients()
        await super().shutdown()


async def _start_broker(address: str) -> _PatchedBroker:
    listeners = {"default": {"type": "tcp", "bind": address}}
    plugins = {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}}
    broker = _PatchedBroker({"listeners": listeners, "plugins": plugins})
    await broker.start()
    return broker


@contextmanager
def run_embedded_broker() -> Iterator[BrokerAddress]:
    """Run an MQTT 3.1.1 broker on a background thread, and yield its address."""
    for logger_name in ("amqtt", "transitions"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # on exit, it cancels amqtt's remaining tasks
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever, name="broker", daemon=True)
        thread.start()
        try:
            broker = asyncio.run_coroutine_threadsafe(_start_broker(address), loop).result(TIMEOUT_S)
            try:
                yield BrokerAddress(address)
            finally:
                asyncio.run_coroutine_threadsafe(broker.shutdown(), loop).result(TIMEOUT_S)
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
