"""Records when a consumer received the first alert and the first alarm of each event."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

ARRIVAL_TIMEOUT_S = 10.0
POLL_INTERVAL_S = 0.05


@dataclass
class ArrivalTimes:
    """`time.monotonic()` timestamps, keyed by event ID."""

    alert_at: dict[str, float] = field(default_factory=dict)
    alarm_at: dict[str, float] = field(default_factory=dict)

    def record_arrival(self, event_id: str, severity: str) -> None:
        now = time.monotonic()
        self.alert_at.setdefault(event_id, now)
        if severity == "alarm":
            self.alarm_at.setdefault(event_id, now)

    def find_missing_ids(self, alert_ids: Collection[str], alarm_ids: Collection[str] = ()) -> set[str]:
        missing_alert_ids = {event_id for event_id in list(alert_ids) if event_id not in self.alert_at}
        return missing_alert_ids | {event_id for event_id in list(alarm_ids) if event_id not in self.alarm_at}

    def wait_until_received(self, alert_ids: Collection[str], alarm_ids: Collection[str] = ()) -> None:
        """Wait up to `ARRIVAL_TIMEOUT_S` for messages that are still in transit after the daemon has exited."""
        deadline = time.monotonic() + ARRIVAL_TIMEOUT_S
        while self.find_missing_ids(alert_ids, alarm_ids) and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_S)
