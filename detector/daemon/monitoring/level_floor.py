"""Reports a `level_floor_dbfs` that mutes a microphone. The built-in check cannot, since it does not know the gain."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from detector.core.shout_tracker import ShoutRule
from detector.protocol.problems import BoxProblem
from detector.protocol.reports import MicrophoneState, StatusFields

MAX_FLOOR_MARGIN_DB = 20.0  # above the loudest level since start-up; wide, since a parked train is quiet


class LevelFloorMonitor:
    """A status provider. It reports nothing during the first `fault_delay_s`."""

    def __init__(
        self,
        get_microphones: Callable[[], Sequence[MicrophoneState]],
        get_rules: Callable[[], Mapping[str, ShoutRule]],
        fault_delay_s: float,
    ) -> None:
        self._get_microphones = get_microphones
        self._get_rules = get_rules
        self._report_after = time.monotonic() + fault_delay_s
        self._peaks_dbfs: dict[str, float] = {}

    @property
    def problems(self) -> Mapping[str, str]:
        if time.monotonic() < self._report_after:
            return {}
        code = BoxProblem.LEVEL_FLOOR_TOO_HIGH
        for name, rule in self._get_rules().items():
            peak_dbfs = self._peaks_dbfs.get(name, math.inf)
            if rule.level_floor_dbfs > peak_dbfs + MAX_FLOOR_MARGIN_DB:
                cause = f"level_floor_dbfs is {rule.level_floor_dbfs:g}, but {name} has not passed {peak_dbfs:.0f} dBFS"
                return {code: code.format_detail(cause)}
        return {}

    def add_status_fields(self, fields: StatusFields) -> StatusFields:
        """Record the current levels. `fields` are unchanged."""
        for state in self._get_microphones():
            if state.level_dbfs is not None:
                self._peaks_dbfs[state.name] = max(state.level_dbfs, self._peaks_dbfs.get(state.name, -math.inf))
        return fields
