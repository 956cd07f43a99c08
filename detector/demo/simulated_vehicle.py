"""Simulates the trains' other systems: the next-stop telemetry, and a guard who acknowledges the quarrel."""

import itertools
import json
import threading
import time
from contextlib import closing, suppress

from detector.demo.fleet import QUARREL_CARRIAGE, TRAIN_SEEDS, get_next_stop_topic
from detector.protocol.codec import Message, get_topic
from detector.protocol.messages import Acknowledgement, ShoutMessage
from detector.protocol.mqtt.connection import BrokerError, ConnectionFactory, ReceivedMessage
from detector.settings.broker import MqttSettings

STOPS = ("Harbour", "Market Square", "University", "North Park")
STOP_INTERVAL_S = 45
GUARD_DELAY_S = 45
POLL_INTERVAL_S = 0.1


def run_vehicle_systems(connection_factory: ConnectionFactory, mqtt: MqttSettings, stop_event: threading.Event) -> None:
    prefix = mqtt.format_prefix(*QUARREL_CARRIAGE)
    pending_alarms: list[tuple[float, str]] = []  # the monotonic time and the event id of each unacknowledged alarm

    def record_alarm(message: ReceivedMessage) -> None:
        shout = json.loads(message.payload)
        is_shout = shout.get("type") == "shout"  # the embedded broker also sends other topics' retained messages
        if is_shout and shout["severity"] == "alarm" and not shout["test"] and not shout["quiet"]:
            pending_alarms.append((time.monotonic(), shout["id"]))

    with suppress(BrokerError), closing(connection_factory.connect(on_message=record_alarm)) as connection:
        connection.subscribe({get_topic(prefix, ShoutMessage): 1})
        for leg_index in itertools.count():
            for train_index, train in enumerate(TRAIN_SEEDS):
                stop_name = STOPS[(leg_index + train_index) % len(STOPS)]
                connection.publish(Message(get_next_stop_topic(train), {"name": stop_name}), retain=True)
            deadline = time.monotonic() + STOP_INTERVAL_S
            while time.monotonic() < deadline:
                if stop_event.is_set():
                    return
                connection.poll(POLL_INTERVAL_S)
                if pending_alarms and time.monotonic() - pending_alarms[0][0] > GUARD_DELAY_S:
                    connection.publish(Message.from_body(prefix, _create_acknowledgement(pending_alarms[0][1])))
                    pending_alarms.clear()


def _create_acknowledgement(event_id: str) -> Acknowledgement:
    note = "Two passengers were quarrelling."
    return Acknowledgement(id=event_id, verdict="real", note=note, source="the simulated guard")
