"""Checks that the train's bridge forwards this box's topics. The broker accepts any train's name, but bridges one."""

import re
import time
from collections.abc import Callable, Mapping

from detector.protocol.mqtt.connection import ReceivedMessage
from detector.protocol.problems import DeliveryProblem
from detector.protocol.reports import StatusFields

TOPIC_FILTER = "metro/+/bridge"  # as in deploy/mosquitto/bridge.conf
MAX_OUTAGE_S = 600.0  # longer than any tunnel
MAX_TRAIN_COUNT = 1000
MAX_STATES_ON_TRAIN = 2  # a renamed bridge leaves its retained state behind


class BridgeMonitor:
    """Reads the bridges' retained states. `train` is None if the shipped bridge cannot carry `topic_prefix`.

    `get_certified_train` returns the train that the certificates were issued for, if that is known.
    """

    def __init__(
        self,
        topic_prefix: str,
        get_certified_train: Callable[[], str | None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        match = re.fullmatch(r"metro/([^/]+)/[^/]+", topic_prefix)
        self.train = match[1] if match else None
        self._get_certified_train = get_certified_train
        self._clock = clock
        self._states: dict[str, bool] = {}  # whether the bridge is connected, by train; replaced, and never mutated
        self._changed_at = clock()
        self._is_own_state_live = False  # the last message came from this train's bridge, so other states are stale

    @property
    def is_connected(self) -> bool | None:
        """Whether this train's bridge is connected, or None if the broker has none."""
        return self._states.get(self.train or "")

    @property
    def problems(self) -> Mapping[str, str]:
        if mismatch := self._describe_mismatch():
            cause = f"{mismatch}, so alerts of {self.train} never reach the shore"
            return {DeliveryProblem.BRIDGE_MISMATCH: DeliveryProblem.BRIDGE_MISMATCH.format_detail(cause)}
        if self.is_connected is False and self._clock() - self._changed_at > MAX_OUTAGE_S:
            return {DeliveryProblem.BRIDGE_DOWN: DeliveryProblem.BRIDGE_DOWN.format_detail()}
        return {}

    def add_status_fields(self, fields: StatusFields) -> StatusFields:
        return fields

    def handle_message(self, message: ReceivedMessage) -> None:
        was_connected, train = self.is_connected, message.topic.split("/")[1]
        states = {name: state for name, state in self._states.items() if name != train}
        if message.payload in (b"0", b"1") and (len(states) < MAX_TRAIN_COUNT or train == self.train):
            states[train] = message.payload == b"1"
        if states.get(self.train or "") != was_connected:
            self._changed_at = self._clock()
        self._is_own_state_live = train == self.train and not message.retain
        self._states = states

    def _describe_mismatch(self) -> str | None:
        if other_train := self._find_other_train():
            return f"it forwards train {other_train}"
        certified_train = self._get_certified_train()
        if self.is_connected is not None and certified_train not in (None, self.train):
            return f"its certificates are for train {certified_train}"  # the shore's ACL then denies in silence
        return None

    def _find_other_train(self) -> str | None:
        """Return the train that is bridged in place of this one. A broker with several bridges is not on a train."""
        states = self._states
        trains = [train for train in states if states[train]] or list(states)
        if self.train is None or self.train in trains or self._is_own_state_live:
            return None
        is_only_bridge = len(trains) == 1 and len(states) <= MAX_STATES_ON_TRAIN
        similar = [train for train in trains if is_only_bridge or train.casefold() == self.train.casefold()]
        return ascii(similar[0])[1:-1] if similar else None
