"""Exercises the ONVIF-format event and the notification targets. Nothing is sent unless a flag requests it."""

import time
from collections.abc import Sequence

import msgspec

from detector.bench.broker_probe import publish_with_echo
from detector.bench.dashboard_poller import DashboardPoller
from detector.bench.findings import Findings
from detector.daemon.service import create_message_factory
from detector.errors import InputError
from detector.protocol.field_types import format_timestamp
from detector.protocol.reports import AlertContext, ShoutReport
from detector.settings.loader import Settings

ONVIF_PART_NAME = "the ONVIF-format event"
TARGETS_PART_NAME = "the notification targets"
ALARM_EVENTS = frozenset({"opened", "escalated"})
PROOFS = {
    "webhook": "it answered a signed `test` event with 2xx at {time}; that does not show that it records an incident",
    "apprise": "its service accepted the dashboard's test at {time}; that does not show that anyone read it",
}


class _Channel(msgspec.Struct, frozen=True):
    """The keys of the dashboard's listing that are used here."""

    name: str
    target: str
    kind: str
    events: frozenset[str]
    trains: list[str] | None
    problem: str | None

    def has_train(self, train: str) -> bool:
        return self.trains is None or train.casefold() in map(str.casefold, self.trains)


def check_onvif_event(settings: Settings, findings: Findings, *, is_requested: bool) -> None:
    """If `is_requested`, publish one event for each microphone, since each has its own topic."""
    if not is_requested:
        findings.add_part(ONVIF_PART_NAME, "--onvif was not given" if settings.mqtt.onvif else "mqtt.onvif is off")
        return
    factory = create_message_factory(settings, is_test=True)
    now_s = time.time()
    reports = (ShoutReport(1, "start", "alarm", 1.0, 0.0, item.name, 0.0, 0.0) for item in settings.placements)
    alerts = (factory.create_shout(report, now_s, AlertContext()) for report in reports)
    messages = [factory.create_onvif_event(alert).message for alert in alerts]
    try:
        publish_with_echo(settings, messages)
    except InputError as error:
        findings.add_fault(f"{ONVIF_PART_NAME} failed: {error}")
        findings.add_part(ONVIF_PART_NAME, "it did not come back from the broker")
        return
    proof = f"the broker passed it on at {format_timestamp(now_s)} on {', '.join(item.topic for item in messages)}"
    findings.add_part(ONVIF_PART_NAME, f"{proof}; that does not show that a video system got it", took_part=True)


def validate_target_names(dashboard: DashboardPoller, names: Sequence[str]) -> None:
    """Raise InputError unless `dashboard` has each target in `names`, and the token may test them."""
    try:
        targets = dict.fromkeys(channel.target for channel in _fetch_channels(dashboard))
    except InputError as error:
        raise InputError(f"--notify: {error}") from None
    if unknown_names := [name for name in names if name not in targets]:
        remedy = f"use {' or '.join(map(repr, targets))}" if targets else "add it to dashboard.notifications"
        raise InputError(f"--notify: the dashboard has no target {unknown_names[0]!r}; {remedy}")


def check_notifications(
    dashboard: DashboardPoller | None, train: str, names: Sequence[str], findings: Findings
) -> None:
    """Have `dashboard` send a test to the targets in `names`, and report on every target of `train`."""
    if dashboard is None:
        findings.add_part(TARGETS_PART_NAME, "--dashboard was not given")
        return
    try:
        channels = _fetch_channels(dashboard)
        results = dashboard.client.post_json("fleet/notifications/test", names=names) if names else []
    except InputError as error:
        findings.add_part(TARGETS_PART_NAME, str(error) if names else f"they could not be listed: {error}")
        if names or dashboard.notification_problem:
            findings.add_fault(f"--notify: {error}" if names else f"the dashboard {dashboard.notification_problem}")
        return
    errors = {result["name"]: result["error"] for result in results}
    if not channels:
        findings.add_part(TARGETS_PART_NAME, "the dashboard has none")
    for channel in channels:
        _report_channel(channel, train, errors, findings)


def _report_channel(channel: _Channel, train: str, errors: dict[str, str | None], findings: Findings) -> None:
    """Report on `channel`. `errors` holds the result of each test, by channel name."""
    part_name = f"notification target {channel.name}"
    if channel.name not in errors:
        findings.add_part(part_name, "--notify did not name it" if channel.has_train(train) else "it has other trains")
        if channel.problem and channel.has_train(train):
            findings.add_fault(f"the dashboard cannot notify {channel.name}: {channel.problem}; check that target")
        return
    if error := errors[channel.name]:
        findings.add_fault(f"the test of {part_name} failed: {error}; check that target")
        findings.add_part(part_name, f"its test failed: {error}")
    else:
        findings.add_part(part_name, PROOFS[channel.kind].format(time=format_timestamp(time.time())), took_part=True)
    if not (channel.has_train(train) and channel.events & ALARM_EVENTS):
        findings.add_fault(f"{part_name} gets no alarm of train {train}; check its events and its trains")


def _fetch_channels(dashboard: DashboardPoller) -> list[_Channel]:
    try:
        return msgspec.convert(dashboard.client.get("fleet/notifications"), list[_Channel])
    except msgspec.ValidationError:
        raise InputError("the response is not from a dashboard of this release; upgrade it") from None
