"""Runs the bench: inspects the box, plays the sounds under each of its rules, and tests the links beyond it."""

import logging
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from copy import replace
from dataclasses import dataclass
from pathlib import Path

from detector.audio.capture.devices import Device, list_devices, select_device
from detector.audio.url_redaction import redact_input_name
from detector.bench import hearing, recorder_links
from detector.bench.box_inspection import Box, check_for_changes, inspect_box
from detector.bench.dashboard_poller import DashboardPoller
from detector.bench.findings import Findings
from detector.bench.measurement import generate_cpu_load, measure_recording
from detector.bench.outcomes import BenchCase, Outcome, compute_statistics
from detector.bench.playlist import Playlist
from detector.bench.result import BenchResult, Statistics, SystemUnderTest
from detector.bench.state_directory import create_outbox_directory
from detector.bench.timings import compute_timings
from detector.core.shout_tracker import ShoutRule
from detector.daemon.doctor.local_checks import FAULT_DELAY_S
from detector.daemon.running_service import validate_certificate_unused
from detector.offline.labels import Recording
from detector.settings.broker import MqttSettings
from detector.settings.detection import DetectionSettings
from detector.settings.loader import Settings
from detector.settings.microphones import MicrophonePlacement


@dataclass(frozen=True)
class BenchPlan:
    config_path: Path | None
    recordings: list[Recording]  # if empty, synthetic sounds are played, as many as the three counts specify
    single_shout_count: int
    quarrel_count: int
    negative_count: int
    output_device: str | None
    busy_core_count: int
    dashboard: DashboardPoller | None
    sends_onvif_event: bool
    target_names: list[str]  # the notification targets that get a test


def run_bench(settings: Settings, plan: BenchPlan) -> BenchResult:
    findings = Findings()
    box = inspect_box(settings, plan.config_path, findings, is_playing=bool(plan.output_device))
    system = SystemUnderTest.from_box(box)
    device = select_device(list_devices("output"), plan.output_device) if plan.output_device else None
    if not device:
        hearing.check_idle_microphones(box, findings)
    if findings.faults:
        logging.getLogger(__name__).warning("this run will fail: %s", findings.faults[0])
    outcomes_by_group = _measure_groups(box, plan, device)
    outcomes = [outcome for group in outcomes_by_group.values() for outcome in group]
    has_dashboard = plan.dashboard is not None
    totals = compute_statistics(outcomes, has_dashboard=has_dashboard)
    traces = [outcome.measurement.trace for outcome in outcomes]
    if device:
        hearing.check_played_microphones(box, traces, findings)
    for detail in (detail for trace in traces for detail in trace.delivery_problems.values()):
        findings.add_fault(detail)
    check_for_changes(box, findings)
    _add_audio_parts(plan, totals, findings)
    _add_delivery_parts(box, totals, findings)
    recorder_links.check_onvif_event(box.settings, findings, is_requested=plan.sends_onvif_event)
    recorder_links.check_notifications(plan.dashboard, settings.train, plan.target_names, findings)
    buffers_ms = [buffer_ms for outcome in outcomes for buffer_ms in outcome.timings.output_buffers_ms]
    groups = outcomes_by_group if len(outcomes_by_group) > 1 else {}
    return BenchResult(
        **vars(totals),
        subject=system,
        audio="your recordings" if plan.recordings else "simulated",
        path=f"{device.name} -> {', '.join(map(redact_input_name, settings.inputs))}" if device else "a file",
        output_buffer_ms=round(statistics.median(buffers_ms), 1) if buffers_ms else None,
        broker=str(settings.broker or "embedded"),
        dashboard=redact_input_name(plan.dashboard.url) if plan.dashboard else None,
        busy_cores=plan.busy_core_count,
        by_microphones={key: compute_statistics(group, has_dashboard=has_dashboard) for key, group in groups.items()},
        faults=findings.faults,
        limitations=findings.limitations,
        parts=findings.parts,
    )


def _measure_groups(box: Box, plan: BenchPlan, device: Device | None) -> dict[str, list[Outcome]]:
    """Play all sounds once for each group of microphones with the same rule. The keys list the groups' names."""
    groups: dict[ShoutRule, list[MicrophonePlacement]] = defaultdict(list)
    for placement in box.settings.placements:
        groups[box.config.rules[placement.name]].append(placement)
    outcomes: dict[str, list[Outcome]] = defaultdict(list)
    with ExitStack() as stack:
        isolated = _create_isolated_settings(box, stack)
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cases = list(map(BenchCase, plan.recordings)) or _synthesise_cases(plan, directory)
        stack.enter_context(generate_cpu_load(plan.busy_core_count))
        if plan.dashboard:
            stack.enter_context(plan.dashboard.poll_in_background())
        for rule, placements in groups.items():
            settings = replace(isolated, microphones=tuple(placements), detection=DetectionSettings(**vars(rule)))
            names = ", ".join(placement.name for placement in placements)
            for case in cases:
                outcomes[names].append(_measure_case(settings, case.apply_hold(rule.hold_s), device, plan.dashboard))
                validate_certificate_unused(box.settings)  # the service may have started meanwhile
    return outcomes


def _measure_case(
    settings: Settings, case: BenchCase, device: Device | None, dashboard: DashboardPoller | None
) -> Outcome:
    detection = replace(settings.detection, hold_s=case.hold_s)
    measurement = measure_recording(replace(settings, detection=detection), case.recording, device)
    if dashboard:
        measurement.dashboard = dashboard.arrival_times
        measurement.dashboard.wait_until_received(measurement.delivered_ids, measurement.alarm_ids)
    return Outcome(case, measurement, compute_timings(measurement, case.shouts))


def _create_isolated_settings(box: Box, stack: ExitStack) -> Settings:
    """Return settings with the model in force, a temporary outbox, and an embedded broker if none is configured."""
    settings = replace(
        box.settings,
        model=box.config.model.path,
        microphone=replace(box.settings.microphone, fault_delay_s=FAULT_DELAY_S),
        state_dir=Path(stack.enter_context(create_outbox_directory(box.settings.state_directory))),
        metrics="off",
    )
    if settings.broker:
        return settings
    from detector.embedded_broker import run_embedded_broker

    return replace(settings, broker=stack.enter_context(run_embedded_broker()), mqtt=MqttSettings(protocol="3.1.1"))


def _synthesise_cases(plan: BenchPlan, output_directory: Path) -> list[BenchCase]:
    playlist = Playlist(output_directory)
    cases = [BenchCase(playlist.write_single_shouts(plan.single_shout_count), measures_alarms=False)]
    for seed in range(1, plan.quarrel_count + 1):
        cases.append(BenchCase(playlist.write_quarrel(seed), measures_alerts=False))
    if plan.negative_count:
        cases.append(BenchCase(playlist.write_negatives(plan.negative_count)))
    return cases


def _add_audio_parts(plan: BenchPlan, totals: Statistics, findings: Findings) -> None:
    detail = "your recordings were played" if plan.recordings else "the sounds were synthetic"
    findings.add_part("real audio", detail, took_part=bool(plan.recordings))
    if not totals.alarms_ms:
        findings.add_part("an alarm", "no played shout raised one")
    if not totals.harmless_sounds:
        findings.add_part("harmless sounds", "none was played")


def _add_delivery_parts(box: Box, totals: Statistics, findings: Findings) -> None:
    """Report the broker, the bridge and the dashboard. Each took part only if the test alerts passed through it."""
    broker = box.settings.broker
    has_alerts = bool(totals.alerts_ms)
    detail = f"{len(totals.alerts_ms)} timed alerts came back from {broker}"
    if not broker:
        detail = "none is configured, so bench used an embedded one, and the service would only print its alerts"
    findings.add_part("the site's broker", detail, took_part=bool(broker) and has_alerts)

    is_on_dashboard = has_alerts and totals.not_on_dashboard == 0
    dashboard_detail = "it received the test alerts, which open no incident; no browser was used"
    if not is_on_dashboard:
        dashboard_detail = "--dashboard was not given" if totals.not_on_dashboard is None else "alerts did not reach it"
    has_bridge = bool(box.broker_state.is_bridge_connected)
    detail = "the broker reports no connected bridge"
    if has_bridge:
        detail = f"it is connected, and {'the' if is_on_dashboard else 'no'} alerts were followed to the dashboard"
    findings.add_part("the bridge and the shore's broker", detail, took_part=has_bridge and is_on_dashboard)
    findings.add_part("the dashboard", dashboard_detail, took_part=is_on_dashboard)
