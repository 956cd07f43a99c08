"""Raises alarms along box -> train's broker -> bridge -> shore's broker -> dashboard, while each is killed and wiped.

It uses the shipped TLS brokers and ACLs, all on loopback, and a simulated ride with synthetic screams.
Exits with 1 unless the dashboard holds every alarm exactly once.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from benchmarks import fast_box
from tests.support.chain import DeliveryChain
from tests.support.machine import wait_until

SPEED = 8
UNLIMITED_DURATION_S = 1e6
SCREAM_INTERVAL_S = 3
MAX_OUTAGE_S = 9
MAX_FAULT_INTERVAL_S = 4
DELIVERY_TIMEOUT_S = 120


class FaultInjector:
    def __init__(self, chain, rng):
        self.chain = chain
        self.rng = rng
        self.counts = Counter()
        self.start_box()

    def start_box(self):
        self.chain.start_box(command=fast_box.build_command(SPEED, UNLIMITED_DURATION_S, SCREAM_INTERVAL_S))

    def sleep_randomly(self, max_duration_s):
        time.sleep(self.rng.uniform(0.1, max_duration_s))

    def simulate_outage(self):
        """Wait for a random outage duration, then kill the box with a probability of 0.2."""
        self.sleep_randomly(MAX_OUTAGE_S)
        if self.rng.random() < 0.2:
            self.counts["kill box during another fault"] += 1
            self.kill_box()

    def kill_box(self):
        self.chain.kill_box()
        self.start_box()

    def kill_broker(self, broker, delete_data):
        broker.kill()
        if delete_data:
            self.chain.network.delete_broker_data(broker)
        self.simulate_outage()
        broker.start()

    def suspend_broker(self, broker):
        broker.suspend()
        self.simulate_outage()
        broker.resume()

    def cut_radio(self):
        self.chain.radio_link.drops_traffic = True
        self.simulate_outage()
        self.chain.radio_link.drops_traffic = False

    def kill_dashboard(self, delete_data):
        self.chain.dashboard.kill()
        if delete_data:
            shutil.rmtree(self.chain.directory / "dashboard")
        self.simulate_outage()
        self.chain.dashboard.start()

    def is_delivery_complete(self):
        return self.chain.get_raised_alarm_ids() <= set(self.chain.get_displayed_alarm_ids())

    def wait_for_delivery(self):
        """Restart the box without screams, and return the seconds until the dashboard has every alarm."""
        self.chain.kill_box()
        started_at = time.monotonic()
        self.chain.start_box(command=fast_box.build_command(1, UNLIMITED_DURATION_S, 0))
        with suppress(AssertionError):
            wait_until(lambda: time.sleep(1) or self.is_delivery_complete(), DELIVERY_TIMEOUT_S)
        return round(time.monotonic() - started_at, 1)

    def delete_box_state(self):
        """Wait for delivery first, because an alarm survives only if one copy remains."""
        self.wait_for_delivery()
        self.chain.kill_box()
        shutil.rmtree(self.chain.directory / "state")
        self.counts["wipe box"] += 1
        self.start_box()

    def inject_faults(self, min_alarm_count, can_wipe_dashboard):
        """Inject every fault once per round, in random order, until `min_alarm_count` alarms have been raised."""
        faults = {"kill box": self.kill_box, "cut radio": self.cut_radio}
        faults["kill dashboard"] = partial(self.kill_dashboard, delete_data=False)
        if can_wipe_dashboard:
            faults["wipe dashboard"] = partial(self.kill_dashboard, delete_data=True)
        for name, broker in (("train's broker", self.chain.train_broker), ("shore's broker", self.chain.shore_broker)):
            faults[f"kill {name}"] = partial(self.kill_broker, broker, delete_data=False)
            faults[f"wipe {name}"] = partial(self.kill_broker, broker, delete_data=True)
            faults[f"freeze {name}"] = partial(self.suspend_broker, broker)
        while len(self.chain.get_raised_alarm_ids()) < min_alarm_count:
            for name in self.rng.sample(list(faults), len(faults)):
                self.sleep_randomly(MAX_FAULT_INTERVAL_S)
                self.counts[name] += 1
                faults[name]()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alarms", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        chain = DeliveryChain(stack.enter_context, Path(directory))
        injector = FaultInjector(chain, random.Random(options.seed))
        injector.inject_faults(options.alarms // 2, can_wipe_dashboard=True)
        injector.delete_box_state()
        injector.inject_faults(options.alarms, can_wipe_dashboard=False)
        delivery_s = injector.wait_for_delivery()
        raised_ids = chain.get_raised_alarm_ids()
        display_counts = Counter(chain.get_displayed_alarm_ids())
        result = {
            "alarms_raised": len(raised_ids),
            "alarms_lost": len(raised_ids - display_counts.keys()),
            "alarms_shown_twice": sum(count > 1 for count in display_counts.values()),
            "alerts_lost_since_dashboard_start": chain.dashboard.get_metric("alerts_lost_total"),
            "final_delivery_s": delivery_s,
            "faults": dict(sorted(injector.counts.items())),
        }
    print(json.dumps(result, indent=2))
    return bool(result["alarms_lost"] or result["alarms_shown_twice"])


if __name__ == "__main__":
    sys.exit(main())
