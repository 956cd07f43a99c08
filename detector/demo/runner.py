"""Runs the demo: a simulated fleet, an embedded broker, the dashboard, and a subscriber that prints."""

import json
import logging
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from detector.dashboard.accounts.access_token import format_login_link
from detector.dashboard.server import run_dashboard
from detector.demo.fleet import QUARREL_CARRIAGE, run_boxes, simulate_boxes
from detector.demo.simulated_pager import run_pager
from detector.demo.simulated_vehicle import run_vehicle_systems
from detector.embedded_broker import run_embedded_broker
from detector.protocol.mqtt.background_subscriber import subscribe_in_background
from detector.protocol.mqtt.connection import ConnectionFactory, ReceivedMessage
from detector.settings.broker import MqttSettings
from detector.settings.dashboard import DashboardSettings
from detector.settings.loader import Settings
from detector.settings.parser import parse_document
from detector.threads import run_in_background

PRINTED_FIELDS = ("state", "severity", "confidence", "duration_s", "environment", "verdict", "note", "revision")
ESCALATION_DELAY_S = 25
INTRODUCTION = """\
The audio is simulated, on three synthetic trains. Nothing is played aloud or recorded.
A quarrel breaks out in train T01, carriage 2. Take it on the page, add a note, and close it.
If you leave it, it is escalated, and then a simulated guard closes it from the train.
The guards' pages go through Apprise to a simulated phone, which prints them here.
On the Fleet page, you can change the boxes' settings, make them quiet, and test them."""


def run_demo(duration_s: float, listen: str, should_stop: Callable[[], bool]) -> bool:
    """Run for `duration_s` with the dashboard on `listen`, and return whether all alerts were delivered."""
    logging.getLogger("detector").setLevel(logging.WARNING)
    # The microphone dropout is intentional, so its warnings are suppressed.
    logging.getLogger("detector.daemon.reporting.status_reporter").setLevel(logging.ERROR)
    mqtt = MqttSettings(protocol="3.1.1")
    with ExitStack() as stack:
        state_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        guards = {"name": "guards", "apprise_file": stack.enter_context(run_pager(state_directory))}
        options = {"listen": listen, "escalate_after_s": ESCALATION_DELAY_S, "notifications": [guards]}
        dashboard = parse_document(DashboardSettings, options)
        broker = stack.enter_context(run_embedded_broker())
        settings = Settings(broker=broker, metrics="off", state_dir=state_directory, mqtt=mqtt, dashboard=dashboard)
        # The link is printed even to a pipe, because its token opens nothing but this temporary, simulated fleet.
        url = format_login_link(stack.enter_context(run_dashboard(settings)), state_directory)
        print(f"The dashboard is at {url} for {duration_s:g} s, or until Ctrl-C.\n{INTRODUCTION}", flush=True)

        def simulate_vehicles(stop_event: threading.Event) -> None:
            run_vehicle_systems(ConnectionFactory(broker, mqtt, "train-systems"), mqtt, stop_event)

        stack.enter_context(run_in_background(simulate_vehicles))
        boxes = simulate_boxes()
        prefix = mqtt.format_prefix(*QUARREL_CARRIAGE)
        print(f"A subscriber on {broker} receives, of every shout and verdict, and of {prefix}:\n", flush=True)
        topics = [f"{mqtt.format_prefix('+', '+')}/{name}" for name in ("shout", "acknowledgement")]
        topics += [f"{prefix}/status", f"{prefix}/environment"]
        factory = ConnectionFactory(broker, mqtt, "subscriber")
        stack.enter_context(subscribe_in_background(factory, topics, partial(_print_message, time.monotonic())))
        return run_boxes(boxes, settings, state_directory, duration_s, should_stop)


def _print_message(started_at: float, message: ReceivedMessage) -> None:
    payload = json.loads(message.payload)
    summary = json.dumps({field: payload[field] for field in PRINTED_FIELDS if payload.get(field)})
    print(f"{time.monotonic() - started_at:5.1f} s  {message.topic:<27} {summary}\n", end="", flush=True)
