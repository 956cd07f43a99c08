from types import SimpleNamespace

import pytest

from detector.daemon.monitoring.metrics import Metrics
from detector.daemon.reporting.alert_sender import AlertSender
from detector.protocol.message_factory import MessageFactory
from detector.protocol.reports import AlertContext, ShoutReport
from tests.support.contract import validate_payload

NOTICE = [("start", "notice"), ("end", "notice")]
ALARM = [("start", "notice"), ("update", "alarm"), ("update", "alarm"), ("end", "alarm")]


def collect_onvif_messages(message_sequence, quiet_count=0, is_test=False):
    """Send `message_sequence`, whose first `quiet_count` messages fall in a quiet period."""
    sent = []
    sink = SimpleNamespace(send_alert=lambda alert, _: sent.append(alert.message))
    message_factory = MessageFactory("metro/T1/2", "T1", "2", "1", is_test=is_test)
    contexts = (AlertContext(quiet=index < quiet_count) for index in range(len(message_sequence)))
    sender = AlertSender(message_factory, sink, Metrics(), lambda: next(contexts), has_onvif=True)
    for state, severity in message_sequence:
        sender.send_alert(ShoutReport(1, state, severity, 0.9, -20, "door", 0, 0), 0)
    return [message for message in sent if "onvif" in message.topic]


def test_onvif_topic_ends_with_the_source_values():
    (message,) = collect_onvif_messages(ALARM)
    validate_payload(message.topic, message.payload)
    assert message.topic.endswith("/Class/&" + "/".join(message.payload["Source"].values()))


@pytest.mark.parametrize(
    ("message_sequence", "options", "count"),
    [
        (NOTICE, {}, 0),
        (ALARM + NOTICE + ALARM, {}, 2),
        (ALARM, {"is_test": True}, 0),
        (ALARM + NOTICE, {"quiet_count": 4}, 0),
        (ALARM, {"quiet_count": 2}, 1),
    ],
)
def test_onvif_event_is_sent_once_per_real_alarm(message_sequence, options, count):
    assert len(collect_onvif_messages(message_sequence, **options)) == count
