"""Creates alerts without audio."""

from detector.protocol.message_factory import MessageFactory
from detector.protocol.reports import AlertContext, ShoutReport

MESSAGE_FACTORY = MessageFactory("metro/T1/2", "T1", "2", "1")


def make_alert(event_number, state="start", severity="notice", unix_s=1.8e9, clock_synced=True):
    report = ShoutReport(event_number, state, severity, 0.9, -20.0, "main", 0, 0)
    return MESSAGE_FACTORY.create_shout(report, unix_s, AlertContext(environment="cruise", clock_synced=clock_synced))


def get_event_number(event_id):
    return int(event_id.rpartition("-")[2])
