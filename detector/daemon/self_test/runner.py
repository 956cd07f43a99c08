"""Tests a box in service: its model, rules, delivery and microphones. With a loudspeaker, the last hear a chirp."""

import contextlib
import itertools
import logging
import math
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from detector.core.shout_tracker import ShoutRule
from detector.core.types import FloatArray
from detector.daemon.detection.loop import DetectionLoop
from detector.daemon.rate_limit import RateLimiter
from detector.daemon.reporting.alert_sender import AlertSender
from detector.daemon.self_test import chirp
from detector.daemon.self_test.model_check import check_rule, run_model_check
from detector.error_boundary import ErrorBoundary
from detector.model import Model
from detector.protocol import codec
from detector.protocol.field_types import Time
from detector.protocol.message_factory import MessageFactory
from detector.protocol.messages import CheckOutcome, Problem, SelfTestRequest, SelfTestResult
from detector.protocol.mqtt.connection import ReceivedMessage
from detector.protocol.problems import BoxProblem
from detector.protocol.reports import MicrophoneState, ShoutReport, StatusFields
from detector.settings.loader import Settings
from detector.settings.remote_control import SECONDS_PER_HOUR

log = logging.getLogger(__name__)

MIN_REQUEST_INTERVAL_S = 10.0
INITIAL_DELAY_S = 60.0  # short, or a box that is switched off every night would never reach a daily test
POLL_INTERVAL_S = 30.0
MAX_CAPTURE_LATENCY_S = 3.0  # a camera or a pipe may buffer its audio
MAX_ERROR_LENGTH = 200
SCHEDULED_REQUEST_ID = "scheduled"


class SelfTestRunner:
    """Runs tests on its own thread. The `get_` arguments return the current values, which can change."""

    def __init__(
        self,
        get_settings: Callable[[], Settings],
        get_model: Callable[[], Model],
        get_rules: Callable[[], Mapping[str, ShoutRule]],
        get_microphones: Callable[[], Sequence[MicrophoneState]],
        get_floor_problems: Callable[[], Mapping[str, str]],
        loop: DetectionLoop,
        alert_sender: AlertSender,
        message_factory: MessageFactory,
        errors: ErrorBoundary,
    ) -> None:
        self._get_settings = get_settings
        self._get_model = get_model
        self._get_rules = get_rules
        self._get_microphones = get_microphones
        self._get_floor_problems = get_floor_problems
        self._loop = loop
        self._alert_sender = alert_sender
        self._errors = errors
        self._microphone_names = [microphone.name for microphone in get_settings().placements]
        self._event_ids = (f"{message_factory.boot}-test-{number}" for number in itertools.count(1))
        self._rate_limiter = RateLimiter(MIN_REQUEST_INTERVAL_S)
        self._request_ids: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._result: SelfTestResult | None = None
        self._started_at = time.monotonic()
        self._last_scheduled_at = -math.inf
        self.topic = codec.get_topic(message_factory.prefix, SelfTestRequest)
        threading.Thread(target=self._serve_requests, name="self-test", daemon=True).start()

    @property
    def problems(self) -> Mapping[str, str]:
        result = self._result
        if result is None or result.passed:
            return {}
        return {BoxProblem.SELF_TEST_FAILED: BoxProblem.SELF_TEST_FAILED.format_detail(result.detail)}

    def add_status_fields(self, fields: StatusFields) -> StatusFields:
        return replace(fields, self_test=self._result)

    def handle_request(self, message: ReceivedMessage) -> None:
        with contextlib.suppress(codec.InvalidMessageError):
            request = codec.decode_payload(bytes(message.payload), SelfTestRequest)
            if not message.retain and self._request_ids.empty() and self._rate_limiter.try_acquire():
                self._request_ids.put(request.id)

    def close(self) -> None:
        self._request_ids.put(None)

    def _serve_requests(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                if (request_id := self._request_ids.get(timeout=POLL_INTERVAL_S)) is None:
                    return
                self._run_test(request_id)
            if self._is_scheduled_test_due():
                self._last_scheduled_at = time.monotonic()
                self._run_test(SCHEDULED_REQUEST_ID)

    def _is_scheduled_test_due(self) -> bool:
        interval_hours = self._get_settings().self_test.interval_hours
        now = time.monotonic()
        if interval_hours is None or now - self._started_at < INITIAL_DELAY_S:
            return False
        return now - self._last_scheduled_at >= interval_hours * SECONDS_PER_HOUR

    def _run_test(self, request_id: str) -> None:
        loudspeaker = self._get_settings().self_test.loudspeaker
        event_id = None
        model_error: str | None = "the model test raised an internal error"
        microphone_error = "the microphone test raised an internal error" if loudspeaker else None
        with self._errors.guard("self_test"):
            event_id, model_error = self._test_model()
        if loudspeaker:
            with self._errors.guard("self_test"):
                microphone_error = self._test_microphones(loudspeaker)
        microphone_error = microphone_error or self._describe_failed_microphones()
        detail = ", and ".join(error for error in (model_error, microphone_error) if error)
        self._result = SelfTestResult(
            id=request_id,
            time=Time(time.time()),
            passed=not detail,
            model=_to_outcome(model_error),
            microphone=_to_outcome(microphone_error) if loudspeaker or microphone_error else "skipped",
            event=event_id,
            detail=detail,
        )
        log.info("self-test %s", "failed" if detail else "passed")

    def _test_model(self) -> tuple[str | None, str | None]:
        """Return (id of the test alert, None) or (None, error message). Live detection keeps its own model state."""
        result = run_model_check(self._get_model())
        if (shout := result.shout) is None:
            return None, f"the model fails the built-in check, since {result.failure_reason}"
        for rule in dict.fromkeys(self._get_rules().values()):
            if failure := check_rule(result, rule):
                return None, f"the detection settings fail the built-in check, since {failure.reason}"
        microphone = self._microphone_names[0]
        start = ShoutReport(0, "start", "notice", shout.confidence, shout.level_dbfs, microphone, 0.0, 0.0, shout.sound)
        event_id = next(self._event_ids)
        for report in (start, replace(start, state="end")):
            self._alert_sender.send_test_alert(report, time.monotonic(), event_id)
        return event_id, None

    def _describe_failed_microphones(self) -> str | None:
        states = self._get_microphones()
        failed = [state.name for state in states if any(Problem(code=code).blocks_detection for code in state.problems)]
        if failed:
            return f"no usable audio comes from {', '.join(failed)}"
        return "level_floor_dbfs mutes the live input" if self._get_floor_problems() else None

    def _test_microphones(self, loudspeaker: str) -> str | None:
        """Play the chirp on `loudspeaker`. Return an error message unless every microphone captures it."""
        blocks: dict[int, list[FloatArray]] = defaultdict(list)
        with self._loop.tap_audio(lambda microphone, samples: blocks[microphone].append(samples.copy())):
            if error := chirp.play_chirp(loudspeaker):
                return f"the loudspeaker cannot play ({error[:MAX_ERROR_LENGTH]})"
            time.sleep(MAX_CAPTURE_LATENCY_S)
        rate_hz = self._get_model().description.features.sample_rate_hz
        failed = [name for index, name in enumerate(self._microphone_names) if not _has_chirp(blocks[index], rate_hz)]
        return f"the chirp was not heard by {', '.join(failed)}" if failed else None


def _has_chirp(blocks: list[FloatArray], rate_hz: int) -> bool:
    compatible = [block for block in blocks if block.shape[1] == blocks[-1].shape[1]]  # reopening may change channels
    correlation = chirp.compute_chirp_correlation(np.concatenate(compatible), rate_hz) if compatible else 0.0
    return correlation >= chirp.MIN_CORRELATION


def _to_outcome(error: str | None) -> CheckOutcome:
    return "failed" if error else "passed"
