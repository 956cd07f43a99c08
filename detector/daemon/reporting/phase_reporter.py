"""Publishes the train's phase, from vehicle telemetry if that is available, and otherwise from the microphones."""

from collections.abc import Callable

from detector.core.phase_decoder import PhaseChange
from detector.core.types import UNKNOWN_PHASE
from detector.daemon.monitoring import linux
from detector.daemon.monitoring.metrics import Metrics
from detector.daemon.vehicle_telemetry import VehicleTelemetry
from detector.protocol.codec import Message
from detector.protocol.message_factory import MessageFactory

NO_PHASE = PhaseChange(0, UNKNOWN_PHASE, 0.0)


class PhaseReporter:
    def __init__(
        self,
        message_factory: MessageFactory,
        publish_retained: Callable[[Message], None],
        metrics: Metrics,
        vehicle: VehicleTelemetry,
    ) -> None:
        self._message_factory = message_factory
        self._publish_retained = publish_retained
        self._metrics = metrics
        self._vehicle = vehicle
        self._phases_by_microphone: dict[int, PhaseChange] = {}
        self._last_published: tuple[str, str] | None = None
        self.state = UNKNOWN_PHASE

    def record_phase(self, microphone: int, change: PhaseChange) -> None:
        self._phases_by_microphone = dict(sorted((self._phases_by_microphone | {microphone: change}).items()))

    def publish_if_changed(self, captured_at: float) -> None:
        """Publish the vehicle's phase, or else that of the first microphone whose phase is known."""
        known = (change for change in self._phases_by_microphone.values() if change.state != UNKNOWN_PHASE)
        acoustic = next(known, NO_PHASE)
        state, confidence, source = acoustic.state, acoustic.confidence, "acoustic"
        if vehicle_state := self._vehicle.get_phase(acoustic.state):
            state, confidence, source = vehicle_state, 1.0, "vehicle"
        self.state = state
        if (state, source) != self._last_published:
            unix_s = linux.convert_to_unix_time(captured_at)
            self._publish_retained(self._message_factory.create_environment(unix_s, state, confidence, source))
            self._last_published = state, source
            self._metrics.set_phase(state)
