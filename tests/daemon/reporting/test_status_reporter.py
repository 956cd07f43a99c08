"""The status reporter, with a publish function that fails."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from detector.daemon.monitoring.metrics import Metrics
from detector.daemon.reporting.status_reporter import StatusReporter
from detector.error_boundary import ErrorBoundary
from detector.protocol.reports import MicrophoneState
from tests.support.alerts import MESSAGE_FACTORY


def test_failed_publication_is_retried_before_the_heartbeat():
    sink = SimpleNamespace(problems={}, pending_count=0, lost_count=0, journal_spans=())
    publish_retained = Mock(side_effect=[RuntimeError, None])
    reporter = StatusReporter(MESSAGE_FACTORY, sink, publish_retained, Metrics(), ErrorBoundary())
    microphones = [MicrophoneState("main", None, {"microphone_stalled": "no audio"})]
    with pytest.raises(RuntimeError):
        reporter.update(0.0, microphones, {})
    for now in (0.25, 0.5):
        reporter.update(now, microphones, {})
    assert publish_retained.call_count == 2
    assert publish_retained.call_args.args[0].payload["state"] == "degraded"
