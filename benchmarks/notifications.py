"""Measures webhooks with a simulated fleet, Mosquitto and the real dashboard.

`latency` times alarms from the broker to a webhook's request and to the screen, while a second target hangs. For
comparison, it times the screen without targets too. It exits with 1 if the webhook's p95 exceeds 250 ms.
`crashes` kills the receiver and the dashboard repeatedly. It exits with 1 if an event is missed or out of order.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks import webhook_receiver
from benchmarks.fleet import FleetBenchmark, compute_percentiles, open_observed_page, poll_until
from benchmarks.fleet_simulation import SimulatedBox, SimulatedFleet
from detector.protocol.codec import Message
from detector.protocol.messages import Acknowledgement
from tests.support.broker import Mosquitto
from tests.support.browser import DashboardProcess, launch_chromium, open_publisher
from tests.support.machine import allocate_port
from tests.support.notifications import SECRET, Receiver, respond_never, write_config

BROKER_SETTINGS = "allow_anonymous true\nmax_queued_messages 100000"
MAX_P95_MS = 250
INCIDENT_INTERVAL_S = 0.1
VERDICT_LAG = 5  # the train closes an incident this many incidents later
UPTIME_RANGE_S = (1.0, 5.0)
RECEIVER_DOWNTIME_RANGE_S = (0.0, 2.0)


def measure_alarms(carriage_count, alarm_count, *, has_targets):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        recorder, hanging = stack.enter_context(Receiver()), stack.enter_context(Receiver(respond_never))
        config_path = write_config(directory, {"hanging": hanging.url, "recorder": recorder.url} if has_targets else {})
        broker = stack.enter_context(Mosquitto(directory, BROKER_SETTINGS))
        dashboard = stack.enter_context(DashboardProcess(directory, broker.url, "--config", config_path))
        page = open_observed_page(stack.enter_context(launch_chromium()))
        fleet = stack.enter_context(SimulatedFleet(broker.port, carriage_count))
        poll_until(lambda: dashboard.get_metric('carriages{health="online"}') == carriage_count)
        benchmark = FleetBenchmark(directory, dashboard, fleet, page)
        benchmark.measure_first_paint_ms("", "fleet")
        sent_at = {}
        for _ in range(alarm_count):
            benchmark.raise_alarm(sent_at)
        result = {"broker_to_screen_ms": benchmark.measure_paint_delays_ms(sent_at)}
        if has_targets:
            poll_until(lambda: len(get_opening_times(recorder)) == alarm_count)
            received_at = get_opening_times(recorder)
            result["broker_to_webhook_ms"] = compute_percentiles(
                [1000 * (received_at[n] - sent_at[n]) for n in sent_at]
            )
            result["hanging_requests"] = len(hanging.requests)
        return result


def get_opening_times(receiver):
    """Return when each incident's first request arrived, by the title of its card."""
    pairs = reversed(list(zip(receiver.requests[:], receiver.payloads, strict=False)))
    return {"Train {train} · carriage {carriage}".format_map(body["data"]): item.received_s for item, body in pairs}


def measure_latency(options):
    result = {
        "without_targets": measure_alarms(options.carriages, options.alarms, has_targets=False),
        "with_one_hanging_target": measure_alarms(options.carriages, options.alarms, has_targets=True),
    }
    return result, result["with_one_hanging_target"]["broker_to_webhook_ms"]["p95"] <= MAX_P95_MS


class ReceiverProcess:
    def __init__(self, log_path):
        port = allocate_port()
        self.url = f"http://127.0.0.1:{port}/"
        self._command = [sys.executable, webhook_receiver.__file__, str(port), SECRET, log_path]
        self._rng = random.Random(0)
        self.start()

    def start(self):
        time.sleep(self._rng.uniform(*RECEIVER_DOWNTIME_RANGE_S))
        self._process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)

    def kill(self):
        self._process.kill()
        self._process.wait()


def publish_incidents(send, boxes):
    """Raise an alarm in each of `boxes`, and close it from the train a little later."""
    verdicts = []
    for index, box in enumerate(boxes):
        alarm = box.create_shout(state="end")
        verdicts.append(Message.from_body(f"metro/{box.name}", Acknowledgement(id=alarm.payload["id"], verdict="real")))
        send(alarm, *([verdicts.pop(0)] if index >= VERDICT_LAG else []))
        time.sleep(INCIDENT_INTERVAL_S)
    send(*verdicts)


def kill_repeatedly(process, traffic, seed):
    """Kill and restart `process` until the future `traffic` is done. Return the number of kills."""
    rng = random.Random(seed)
    kill_count = 0
    while not traffic.done():
        time.sleep(rng.uniform(*UPTIME_RANGE_S))
        process.kill()
        kill_count += 1
        process.start()
    return kill_count


def count_faults(payloads, boxes):
    """Check the receiver's view, in which a request whose `webhook-id` it has already seen is ignored."""
    by_id = {}
    for payload in payloads:
        by_id.setdefault(payload["id"], payload)
    types_by_name = defaultdict(list)
    for payload in by_id.values():
        types_by_name["{train}/{carriage}".format_map(payload["data"])].append(payload["type"])
    histories = [types_by_name[box.name] for box in boxes]
    return {
        "missed": sum(not {"incident.opened", "incident.closed"} <= set(types) for types in histories),
        "out_of_order": sum(types[:1] + types[-1:] != ["incident.opened", "incident.closed"] for types in histories),
        "opened_twice": sum(types.count("incident.opened") > 1 for types in histories),
        "repeated_requests": len(payloads) - len(by_id),
    }


def measure_crashes(options):
    boxes = [SimulatedBox(number) for number in range(options.incidents)]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log_path = directory / "requests.jsonl"
        receiver = ReceiverProcess(log_path)
        stack.callback(receiver.kill)
        config_path = write_config(directory, {"recorder": receiver.url})
        broker = stack.enter_context(Mosquitto(directory, BROKER_SETTINGS))
        dashboard = stack.enter_context(DashboardProcess(directory, broker.url, "--config", config_path))
        send = stack.enter_context(open_publisher(broker.port))
        with ThreadPoolExecutor(3) as pool:
            traffic = pool.submit(publish_incidents, send, boxes)
            kill_counts = list(pool.map(kill_repeatedly, (receiver, dashboard), (traffic, traffic), (1, 2)))
            traffic.result()
        # The broker delivers in order, so this marker's closing is queued after all other notifications.
        marker = SimulatedBox(len(boxes))
        publish_incidents(send, [marker])
        query = "/api/incidents?verdict=real&train={}&carriage={}".format(*marker.name.split("/"))
        poll_until(lambda: dashboard.get(query) and dashboard.get_metric("notifications_pending") == 0)
        result = count_faults([json.loads(line) for line in log_path.read_text().splitlines()], boxes)
    kills = dict(zip(("receiver_kills", "dashboard_kills"), kill_counts, strict=True))
    return {"incidents": len(boxes), **kills, **result}, not (result["missed"] or result["out_of_order"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=("latency", "crashes"))
    parser.add_argument("--carriages", type=int, default=2000)
    parser.add_argument("--alarms", type=int, default=120)
    parser.add_argument("--incidents", type=int, default=1000)
    options = parser.parse_args()
    result, has_passed = (measure_latency if options.measurement == "latency" else measure_crashes)(options)
    print(json.dumps(result, indent=2))
    return not has_passed


if __name__ == "__main__":
    sys.exit(main())
