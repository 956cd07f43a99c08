import json
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest

from detector.daemon.vehicle_telemetry import VehicleTelemetry
from detector.protocol.messages import Position
from detector.settings.vehicle import VehicleSettings


class FakeTrain:
    def __init__(self, **settings):
        self.now = 0.0
        vehicle_settings = VehicleSettings(speed_topic="speed", doors_topic="doors", **settings)
        self.telemetry = VehicleTelemetry(vehicle_settings, lambda: self.now)

    def publish(self, topic, payload, acoustic_phase="cruise", retain=False):
        """Deliver `payload` one second after the previous message, and return the resulting phase."""
        self.now += 1
        self.telemetry.handle_message(SimpleNamespace(topic=topic, payload=payload.encode(), retain=retain))
        return self.telemetry.get_phase(acoustic_phase)


def test_speed_profile_yields_phases_in_order():
    train = FakeTrain(speed_field="data.v", speed_unit="km/h")
    speeds = np.interp(np.arange(70), [5, 22, 45, 62], [0, 60, 60, 0]) + np.arange(70) % 2 * 0.5
    phases = [train.publish("speed", json.dumps({"data": {"v": speed}})) for speed in speeds]
    assert [phase for phase, _ in groupby(phases)] == ["standby", "departure", "cruise", "arrival", "standby"]


def test_expired_speed_yields_no_phase():
    train = FakeTrain()
    assert train.publish("speed", "0") == "standby"
    train.now += 6
    assert train.telemetry.get_phase("cruise") is None


def test_doors_mean_standby_only_while_open():
    train = FakeTrain()
    assert train.publish("doors", '{"open": true}') == "standby"
    assert train.publish("doors", "false") is None


def test_acoustic_compressor_overrides_standby():
    train = FakeTrain()
    assert train.publish("doors", "OPEN") == "standby"
    assert train.publish("doors", "OPEN", acoustic_phase="compressor") is None


@pytest.mark.parametrize("payload", ["", "fast", "NaN", "1e99", "{", "{}", '{"speed": [1]}', '{"speed":' * 2000])
def test_invalid_speed_is_only_counted(payload):
    train = FakeTrain()
    assert train.publish("speed", payload) is None
    assert train.telemetry.invalid_message_count == 1


def test_retained_speed_is_ignored():
    assert FakeTrain().publish("speed", "0", retain=True) is None


def test_retained_next_stop_is_accepted():
    train = FakeTrain(next_stop_topic="stop")
    train.publish("stop", "Harbour", retain=True)
    assert train.telemetry.next_stop == "Harbour"


@pytest.fixture
def located_train():
    train = FakeTrain(next_stop_topic="trip", next_stop_field="next.name", position_topic="trip", longitude_field="lon")
    train.publish("trip", '{"next": {"name": "Zoo\\u0000\\ud800"}, "latitude": 59.9, "lon": 10.7}')
    return train


def test_location_is_read_from_configured_fields(located_train):
    assert located_train.telemetry.next_stop == "Zoo"
    assert located_train.telemetry.position == Position(latitude=59.9, longitude=10.7)


def test_position_expires_before_next_stop(located_train):
    located_train.now += 60
    assert located_train.telemetry.next_stop == "Zoo"
    assert located_train.telemetry.position is None


def test_invalid_location_yields_no_values(located_train):
    located_train.now += 60
    located_train.publish("trip", '{"next": {"name": null}, "latitude": NaN, "lon": 10.7}')
    assert located_train.telemetry.next_stop is None
    assert located_train.telemetry.position is None


def test_silent_topic_is_logged_once(caplog):
    train = FakeTrain()
    train.now += 200
    train.publish("speed", "0")
    train.publish("speed", "0")
    assert [message.partition(";")[0] for message in caplog.messages] == ["nothing has come on doors"]
