"""Measures the dashboard with a large simulated fleet and a long history, from Mosquitto to a page in Chromium.

It times alarms, a fleet-wide settings change, replay, the HTTP API and the history queries.
Exits with 1 if an event is lost or duplicated, or if a box does not receive the change.
"""

import argparse
import json
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.fleet_requests import measure_api, measure_history, measure_paths
from benchmarks.fleet_simulation import SimulatedFleet, fill_history
from detector.bench.resource_usage import read_cpu_time_s, read_memory_mb
from tests.support.broker import Mosquitto
from tests.support.browser import DashboardProcess, launch_chromium
from tests.support.machine import CLI_PATH, wait_until

ALARM_INTERVAL_S = 0.5
CHANGE_COUNT = 6
MAX_OPEN_INCIDENTS = 10
OFFLINE_STRIDE = 10  # every tenth carriage goes offline
BURST_SIZE = 5000
LONG_INCIDENT_EVENTS = 300
API_INCIDENT_COUNT = 30
TIMEOUT_S = 300
# Records the time of the first task after the next animation frame, when that frame has been painted.
PAINT_OBSERVER_SCRIPT = """
window.shownAt = {};
const FIRST = { fleet: ".car", incident: "#incident-events tr", inventory: "#boxes tr" };
new MutationObserver(() => {
  const names = [...document.querySelectorAll(".card h3 a")].map((link) => link.textContent);
  names.push(...Object.keys(FIRST).filter((name) => !(name in shownAt) && document.querySelector(FIRST[name])));
  for (const name of names.filter((name) => !(name in shownAt))) {
    shownAt[name] = null;
    requestAnimationFrame(() => setTimeout(() => { shownAt[name] = Date.now(); }));
  }
}).observe(document, { childList: true, subtree: true });
"""


def measure_duration_s(function):
    started_at = time.monotonic()
    function()
    return round(time.monotonic() - started_at, 2)


def poll_until(condition):
    """Check `condition` five times a second, because faster polling would slow the measured operation."""
    wait_until(lambda: condition() or time.sleep(0.2), TIMEOUT_S)


def compute_percentiles(delays_ms):
    return {f"p{rank}": round(np.percentile(delays_ms, rank)) for rank in (50, 95, 100)} | {"alarms": len(delays_ms)}


def open_observed_page(browser):
    page = browser.new_page(viewport={"width": 1920, "height": 1080}, color_scheme="dark")
    page.add_init_script(PAINT_OBSERVER_SCRIPT)
    return page


class FleetBenchmark:
    def __init__(self, directory, dashboard, fleet, page):
        self.database_path = directory / "dashboard" / "dashboard.sqlite"
        self.dashboard = dashboard
        self.fleet = fleet
        self.page = page
        self.offline_boxes = fleet.boxes[OFFLINE_STRIDE - 1 :: OFFLINE_STRIDE]
        self.unused_boxes = [box for box in fleet.boxes if box not in self.offline_boxes]
        random.Random(0).shuffle(self.unused_boxes)

    def measure_first_paint_ms(self, fragment, name):
        self.page.goto(self.dashboard.get_login_link(), wait_until="commit")
        self.page.goto("about:blank")
        self.page.goto(self.dashboard.url + fragment)
        return round(
            wait_until(lambda: self.page.evaluate(f"shownAt.{name} && shownAt.{name} - performance.timeOrigin"))
        )

    def raise_alarm(self, sent_at):
        """Raise an alarm, record its time in `sent_at`, and periodically close all but two open incidents."""
        box = self.unused_boxes.pop()
        sent_at["Train {} · carriage {}".format(*box.name.split("/"))] = time.time()
        self.fleet.raise_event(box, "alarm")
        time.sleep(ALARM_INTERVAL_S)
        if len(sent_at) % MAX_OPEN_INCIDENTS == 0:
            incident_ids = [row["number"] for row in self.dashboard.get("/api/incidents?verdict=open")]
            self.dashboard.close_incidents(incident_ids[2:], "real")

    def measure_paint_delays_ms(self, sent_at):
        wait_until(lambda: all(map(self.page.evaluate("shownAt").get, sent_at)))
        shown_at = self.page.evaluate("shownAt")
        return compute_percentiles([shown_at[name] - 1000 * at for name, at in sent_at.items()])

    def measure_alarms(self, count):
        result = {"first_paint_of_the_fleet_ms": [self.measure_first_paint_ms("", "fleet") for _ in range(5)]}
        pid = self.dashboard.process.pid
        started_at = time.monotonic()
        before_s = read_cpu_time_s(pid)
        sent_at = {}
        for _ in range(count):
            self.raise_alarm(sent_at)
        result["broker_to_screen_ms"] = self.measure_paint_delays_ms(sent_at)
        result["cpu_fraction"] = round((read_cpu_time_s(pid) - before_s) / (time.monotonic() - started_at), 2)
        return result | {"memory_mb": round(read_memory_mb(pid))}

    def measure_changes(self):
        """Time fleet-wide settings changes while `offline_boxes` are offline and alarms continue."""
        result = {"online_applied_s": [], "offline_applied_after_return_s": []}
        sent_at = {}
        for index in range(CHANGE_COUNT):
            for box in self.offline_boxes:
                box.is_online = False
            with ThreadPoolExecutor() as pool:
                change = pool.submit(measure_duration_s, partial(self.change_online_boxes, (93 + index) / 100))
                while not change.done():
                    self.raise_alarm(sent_at)
            result["online_applied_s"].append(change.result())
            result["offline_applied_after_return_s"].append(measure_duration_s(self.reconnect_offline_boxes))
        return result | {"broker_to_screen_meanwhile_ms": self.measure_paint_delays_ms(sent_at)}

    def change_online_boxes(self, threshold):
        self.dashboard.post("api/fleet/change", targets=["*"], settings={"threshold": threshold})
        self.wait_until_applied(len(self.fleet.boxes) - len(self.offline_boxes))

    def reconnect_offline_boxes(self):
        for box in self.offline_boxes:
            self.fleet.reconnect_box(box)
        self.wait_until_applied(len(self.fleet.boxes))

    def wait_until_applied(self, count):
        poll_until(lambda: self.dashboard.get("/api/fleet/log")[0]["applied"] == count)

    def measure_replay_s(self, boxes, event_count):
        """Drop `event_count` alerts and time their recovery, including the wait for the next heartbeat."""
        expected_count = self.dashboard.get_metric("alerts_recovered") + event_count
        for index in range(event_count):
            self.fleet.raise_event(boxes[index % len(boxes)], "notice", ("end",), is_lost=True)
        return measure_duration_s(
            lambda: poll_until(lambda: self.dashboard.get_metric("alerts_recovered") >= expected_count)
        )

    def create_long_incident(self):
        box = self.unused_boxes.pop()
        for _ in range(LONG_INCIDENT_EVENTS):
            self.fleet.raise_event(box, "alarm", ("start", "update", "end"))
        query = "/api/incidents?train={}&carriage={}".format(*box.name.split("/"))
        poll_until(lambda: [row["outbursts"] for row in self.dashboard.get(query)[:1]] == [LONG_INCIDENT_EVENTS])
        return self.dashboard.get(query)[0]["number"]

    def measure_queries(self):
        incident_id = self.create_long_incident()
        paths = {f"incident_of_{LONG_INCIDENT_EVENTS}_outbursts": f"api/incidents/{incident_id}"}
        result = measure_history(self.dashboard) | measure_paths(self.dashboard, paths)
        for arguments in ("list", "quiet T001 --hours 1 --wait 60"):
            command = [CLI_PATH, "fleet", *arguments.split(), "--url", self.dashboard.url]
            result[f"fleet {arguments}_s"] = measure_duration_s(
                lambda command=command: subprocess.check_output(command)
            )
        result["first_paint_of_the_long_incident_ms"] = self.measure_first_paint_ms(
            f"#incident?number={incident_id}", "incident"
        )
        return result | {"first_paint_of_the_inventory_ms": self.measure_first_paint_ms("#fleet", "inventory")}

    def measure_api(self):
        expected_count = len(self.dashboard.get("/api/incidents?verdict=open")) + API_INCIDENT_COUNT
        for _ in range(API_INCIDENT_COUNT):
            self.fleet.raise_event(self.unused_boxes.pop(), "alarm")
        poll_until(lambda: len(self.dashboard.get("/api/incidents?verdict=open")) >= expected_count)
        return measure_api(self.dashboard)

    def measure_restart(self, old_event_count):
        """Time a restart after `kill -9`, with `BURST_SIZE` alerts queued at the broker."""
        self.fleet.stop_traffic()
        self.dashboard.kill()
        for index in range(BURST_SIZE):
            last_publish = self.fleet.raise_event(self.fleet.boxes[index % len(self.fleet.boxes)], "notice", ("end",))
        last_publish.wait_for_publish(TIMEOUT_S)
        expected_count = old_event_count + self.fleet.event_count
        with closing(sqlite3.connect(self.database_path)) as database:

            def restart_dashboard():
                self.dashboard.start()
                poll_until(lambda: database.execute("SELECT max(number) FROM events").fetchone()[0] >= expected_count)

            duration_s = measure_duration_s(restart_dashboard)
            stored_count = database.execute("SELECT count(*) FROM events").fetchone()[0]
        size_mb = round(self.database_path.stat().st_size / 2**20)
        return {
            f"process_{BURST_SIZE}_queued_s": duration_s,
            "events_lost": expected_count - stored_count,
            "history_mb": size_mb,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--carriages", type=int, default=2000)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--alarms", type=int, default=120)
    parser.add_argument("--screenshot", type=Path)
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fill_history(directory / "dashboard", options.events, options.carriages)
        broker = stack.enter_context(Mosquitto(directory, "allow_anonymous true\nmax_queued_messages 100000"))
        dashboard = stack.enter_context(DashboardProcess(directory, broker.url))
        page = open_observed_page(stack.enter_context(launch_chromium()))
        fleet = stack.enter_context(SimulatedFleet(broker.port, options.carriages))
        poll_until(lambda: dashboard.get_metric('carriages{health="online"}') == options.carriages)

        benchmark = FleetBenchmark(directory, dashboard, fleet, page)
        result = {"alarms": benchmark.measure_alarms(options.alarms)}
        if options.screenshot:
            page.screenshot(path=options.screenshot)
        result["changes"] = benchmark.measure_changes()
        result["replay"] = {
            "1000_alerts_of_one_box_s": benchmark.measure_replay_s(fleet.boxes[:1], 1000),
            f"{BURST_SIZE}_alerts_of_all_boxes_s": benchmark.measure_replay_s(fleet.boxes, BURST_SIZE),
        }
        result["api"] = benchmark.measure_api()
        result["queries"] = benchmark.measure_queries()
        result["restart"] = benchmark.measure_restart(options.events)
    print(json.dumps(result, indent=2))
    return bool(result["restart"]["events_lost"])


if __name__ == "__main__":
    sys.exit(main())
