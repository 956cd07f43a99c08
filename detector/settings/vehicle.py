"""The topics and fields of the train's telemetry."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from detector.settings.validators import Topic


class VehicleSettings(Struct, frozen=True):
    speed_topic: Topic | None = None
    """Carries a number."""
    speed_field: str = "speed"
    """The speed's JSON key."""
    speed_unit: Literal["m/s", "km/h"] = "m/s"
    """The speed's unit."""
    doors_topic: Topic | None = None
    """Carries `true`, `1` or `open`, or `false`, `0` or `closed`."""
    doors_field: str = "open"
    """The doors' JSON key."""
    max_age_s: Annotated[float, Meta(ge=0.5, le=600)] = field(name="fresh_s", default=5.0)
    """How long speed and doors stay valid."""
    next_stop_topic: Topic | None = None
    """Carries a name, valid for 30 minutes."""
    next_stop_field: str = "name"
    """The stop's JSON key."""
    position_topic: Topic | None = None
    """Carries an object in degrees, valid for 30 s."""
    latitude_field: str = "latitude"
    """The latitude's JSON key."""
    longitude_field: str = "longitude"
    """The longitude's JSON key."""

    @property
    def topics(self) -> list[str]:
        topics = (self.speed_topic, self.doors_topic, self.next_stop_topic, self.position_topic)
        return [topic for topic in dict.fromkeys(topics) if topic]
