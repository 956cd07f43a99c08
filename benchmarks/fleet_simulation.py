"""Simulates a large fleet without audio, and a long history, for benchmarks/fleet.py.

The boxes share one MQTT connection. They publish real messages, respond to replay requests and report desired
settings without running a detector, so the measurements cover only the broker, the dashboard and the page.
"""

import json
import random
import socket
import threading
import time
import zlib
from contextlib import AbstractContextManager, closing

from msgspec.structs import asdict
from paho.mqtt import client as mqtt

from detector.core.types import PHASES
from detector.dashboard.clock import DAY_S
from detector.dashboard.incidents.events import Event
from detector.dashboard.incidents.log_entries import Closed, EventReceived
from detector.dashboard.incidents.repository import build_incident_row, build_log_row
from detector.dashboard.incidents.state_machine import replay_log
from detector.dashboard.migrations import open_database
from detector.protocol.messages import HEARTBEAT_INTERVAL_S, MAX_REPLAY_MESSAGES, JournalSpan, ModelIdentity
from tests.support.browser import FakeBox

CARRIAGES_PER_TRAIN = 6
NOTICES_PER_SECOND = 10
HISTORY_DAYS = 80
EVENTS_PER_ALARM = 10
BATCH_SIZE = 50_000
DETECTION = {"threshold": 0.926, "release": 0.3, "vote_s": 0.12, "hold_s": 4.0, "alarm_threshold": 0.5}
MODEL = ModelIdentity(name="shout-detector.onnx", sha256="0123456789abcdef" * 4)
STOPS = ("République", "Bastille", "Châtelet", "Gare de Lyon", "Opéra", "Nation", "Hôtel de Ville")
SCORES = (0.02,) * 50 + (0.95,) * 10


def get_carriage_name(number):
    return f"T{number // CARRIAGES_PER_TRAIN + 1:03}", str(number % CARRIAGES_PER_TRAIN + 1)


def fill_history(directory, event_count, carriage_count):
    """Store `event_count` past events. One in `EVENTS_PER_ALARM` is an alarm with a closed incident."""
    rng = random.Random(0)
    now_s = time.time()
    with closing(open_database(directory)) as database:
        database.connection.executescript("PRAGMA cache_size = -500000; PRAGMA synchronous = OFF")
        for number in range(1, event_count + 1):
            event = _make_past_event(
                number,
                get_carriage_name(rng.randrange(carriage_count)),
                now_s - HISTORY_DAYS * DAY_S * (1 - number / event_count),
            )
            database.put("events", asdict(event))
            if event.incident:
                verdict = Closed(at_s=event.at_s + 20, author="Operator", verdict=rng.choice(("real", "false")))
                log = [EventReceived(at_s=event.at_s, event=event, scores=SCORES), verdict]
                for entry in log:
                    database.put("log", build_log_row(event.incident, entry))
                database.put("incidents", build_incident_row(replay_log(event.incident, log)))
            if number % BATCH_SIZE == 0:
                database.flush()
        for day in range(int(now_s // DAY_S) - HISTORY_DAYS, int(now_s // DAY_S)):
            database.put("fleet_listening", {"minute": day * 1440, "seconds": carriage_count * DAY_S})
            for train, carriage in map(get_carriage_name, range(carriage_count)):
                database.put("carriage_listening", {"day": day, "train": train, "carriage": carriage, "seconds": DAY_S})
        database.flush()


def _make_past_event(number, name, at_s):
    is_alarm = number % EVENTS_PER_ALARM == 0
    return Event(
        number=number,
        train=name[0],
        carriage=name[1],
        id=f"{zlib.crc32(repr(name).encode()):016x}-{number}",
        at_s=at_s - 60,
        received_s=at_s - 60,
        seq=1,
        state="end",
        severity="alarm" if is_alarm else "notice",
        confidence=0.9,
        danger=0.5 + number % 499 / 1000,
        duration_s=1.5,
        microphone="main",
        environment="cruise",
        next_stop=STOPS[number % len(STOPS)],
        incident=number // EVENTS_PER_ALARM if is_alarm else None,
    )


class SimulatedBox(FakeBox):
    def __init__(self, number):
        super().__init__(*get_carriage_name(number), box=f"{number:016x}")
        self.name = "/".join(get_carriage_name(number))
        self.is_online = True
        self.revision = 0
        self.detection = DETECTION
        self.quiet_until = None
        self.journal = []
        self.event_count = 0

    def create_heartbeat(self):
        journal = (JournalSpan(boot=self.message_factory.boot, first=1, last=len(self.journal)),)
        fields = {"detection": self.detection, "quiet_until": self.quiet_until, "model": MODEL, "clock_synced": True}
        return self.create_status(remote_control=True, revision=self.revision, journal=journal, **fields)

    def create_event_messages(self, severity, states):
        self.event_count += 1
        for state in states:
            self.journal.append(
                self.create_shout(self.event_count, state, severity, number=len(self.journal) + 1, scores=SCORES)
            )
        return self.journal[-len(states) :]


class SimulatedFleet(AbstractContextManager):
    def __init__(self, port, carriage_count):
        self.boxes = [SimulatedBox(number) for number in range(carriage_count)]
        self._boxes_by_name = {box.name: box for box in self.boxes}
        self._lock = threading.RLock()
        self._stop_event = threading.Event()
        self._client = client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5)
        client.on_socket_open = lambda _client, _data, connection: connection.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
        )
        client.on_message = lambda _client, _data, message: self._handle_message(message)
        client.connect("127.0.0.1", port)
        client.subscribe([("metro/+/+/desired", 1), ("metro/+/+/replay", 0)])
        client.loop_start()
        self._traffic_thread = threading.Thread(target=self._generate_traffic, daemon=True)
        self._traffic_thread.start()

    def stop_traffic(self):
        self._stop_event.set()
        self._traffic_thread.join()

    def __exit__(self, *_):
        self.stop_traffic()
        self._client.disconnect()
        self._client.loop_stop()

    @property
    def event_count(self):
        return sum(box.event_count for box in self.boxes)

    def raise_event(self, box, severity, states=("start", "end"), is_lost=False):
        with self._lock:
            messages = box.create_event_messages(severity, states)
        return None if is_lost else [self._send(message) for message in messages][-1]

    def reconnect_box(self, box):
        """Resubscribe `box`, so that it receives its retained desired state."""
        box.is_online = True
        self._client.subscribe(f"metro/{box.name}/desired", 1)
        self._send(box.create_heartbeat())

    def _send(self, message, **changes):
        """Publish `message` with `changes`. State messages use QoS 0, as on the shipped bridge."""
        is_state = message.payload["type"] != "shout"
        return self._client.publish(message.topic, json.dumps(message.payload | changes), int(not is_state), is_state)

    def _handle_message(self, message):
        _, train, carriage, message_type = message.topic.split("/")
        box = self._boxes_by_name[f"{train}/{carriage}"]
        request = json.loads(message.payload)
        if not box.is_online:
            return
        if message_type == "desired":
            box.revision = request["revision"]
            box.detection = DETECTION | request.get("detection", {})
            box.quiet_until = request.get("quiet_until")
            self._send(box.create_heartbeat())
            return
        requested = [alert for first, last in request["ranges"] for alert in box.journal[first - 1 : last]]
        for alert in requested[:MAX_REPLAY_MESSAGES]:
            self._send(alert, replayed=True)

    def _generate_traffic(self):
        """Publish each box's heartbeats, a phase change with half of them, and occasional notices."""
        rng = random.Random(1)
        started_at = time.monotonic()
        heartbeat_count = 0
        while not self._stop_event.wait(0.02):
            while heartbeat_count < (time.monotonic() - started_at) / HEARTBEAT_INTERVAL_S * len(self.boxes):
                box = self.boxes[heartbeat_count % len(self.boxes)]
                heartbeat_count += 1
                if not box.is_online:
                    continue
                self._send(box.create_heartbeat())
                if rng.random() < 0.5:
                    self._send(box.create_phase(rng.choice(PHASES)))
                if rng.random() < NOTICES_PER_SECOND * HEARTBEAT_INTERVAL_S / len(self.boxes):
                    self.raise_event(box, "notice")
