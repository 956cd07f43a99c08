"""Measures how long the shipped bridge takes to deliver a queued alert after a radio outage, on loopback."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from detector.table_formatter import format_table
from tests.support.alerts import make_alert
from tests.support.broker import TcpProxy
from tests.support.machine import wait_until
from tests.support.network import BrokerNetwork

OUTAGE_DURATIONS_S = (1, 5, 12, 17, 20, 23, 31, 45, 60)
FAULTS = {"rejects_connections": "refuses connections", "drops_traffic": "drops traffic"}


def measure_delivery_delay_s(fault, outage_s):
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        network = BrokerNetwork(Path(directory))
        shore = stack.enter_context(network.create_shore_broker())
        subscriber = stack.enter_context(network.create_subscriber(shore, "control-room"))
        radio = stack.enter_context(TcpProxy(shore.port))
        train = stack.enter_context(network.create_train_broker(shore_port=radio.port))
        wait_until(lambda: 1 in subscriber.get_payloads("/bridge"))
        setattr(radio, fault, True)
        with closing(network.connect(train, "T1/2")) as box:
            box.publish(make_alert(1).message)
            wait_until(lambda: box.poll(0.1))
        time.sleep(outage_s)
        assert not subscriber.get_payloads("shout")
        setattr(radio, fault, False)
        restored_at = time.monotonic()
        subscriber.wait_for_message("shout")
        return round(time.monotonic() - restored_at, 1)


def main():
    with ThreadPoolExecutor(len(FAULTS) * len(OUTAGE_DURATIONS_S)) as pool:
        futures = {
            outage_s: [pool.submit(measure_delivery_delay_s, fault, outage_s) for fault in FAULTS]
            for outage_s in OUTAGE_DURATIONS_S
        }
    rows = [(outage_s, *(future.result() for future in pair)) for outage_s, pair in futures.items()]
    print(format_table(("outage_s", *FAULTS.values()), rows))


if __name__ == "__main__":
    main()
