"""Measure the latency from a sound's onset to a subscriber, and check it against agreed limits."""

import argparse
import dataclasses
import json
import logging
import math
from pathlib import Path

from detector.cli.options import add_box_options, add_recordings_argument, add_report_options, make_range_parser
from detector.errors import InputError

SHOUTS_PER_QUARREL = 4
SHOUTS_PER_NEGATIVE = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recordings_argument(parser, "recordings with label tracks (default: synthetic sounds)", is_optional=True)
    add_box_options(parser)
    parser.add_argument("--play", metavar="DEVICE", help="play through this output, and listen to the box's input")
    parser.add_argument("--load", type=make_range_parser(0, 256), default=0, metavar="N", help="keep N cores busy")
    add_report_options(parser)
    count, milliseconds = make_range_parser(0, 1000), make_range_parser(0.0, 1e6)

    add = parser.add_argument_group("synthetic sounds").add_argument
    add("--count", type=make_range_parser(1, 1000), default=20, metavar="N", help="single cries (default: 20)")
    add("--quarrels", type=make_range_parser(0, 100), metavar="N", help="to time the alarm (default: --count / 4)")
    add("--harmless", type=count, metavar="N", help="that should not alert (default: --count / 2)")

    add = parser.add_argument_group("dashboard").add_argument
    add("--dashboard", metavar="URL", help="also measure the latency to this dashboard")
    add("--token-file", type=Path, metavar="F", help="an operator's token (default: a local dashboard's access token)")
    add("--ca-file", type=Path, metavar="F", help="the CA that issued its certificate")

    add = parser.add_argument_group("recorders and pagers", "These may start a recording, or page people.").add_argument
    add("--onvif", action="store_true", help="publish one ONVIF-format event for each microphone")
    add("--notify", action="append", metavar="NAME", help="have --dashboard send this target a test; may be repeated")

    add = parser.add_argument_group("limits", "Any of these adds a verdict; a failure exits with 1.").add_argument
    add("--max-p95-ms", type=milliseconds, metavar="MS", help="p95 from the onset to a subscriber")
    add("--max-alarm-ms", type=milliseconds, metavar="MS", help="p95 from the first cry to the alarm")
    add("--max-dashboard-ms", type=milliseconds, metavar="MS", help="p95 from the onset to the dashboard")
    add("--max-missed", type=make_range_parser(0.0, 100.0), metavar="PERCENT", help="of sounds or alarms (default: 20)")
    add("--max-false-alerts", type=count, metavar="N", help="events without a shout")
    add("--max-false-alarms", type=count, metavar="N", help="those of severity alarm")
    parser.epilog = "Its alerts are flagged as tests. Without a broker, it uses an embedded one."


def execute(options: argparse.Namespace) -> int:
    from detector.bench.acceptance import Limits, evaluate_limits
    from detector.bench.dashboard_poller import DashboardPoller
    from detector.bench.recorder_links import validate_target_names
    from detector.bench.runner import BenchPlan, run_bench
    from detector.bench.summary import build_tables
    from detector.daemon.doctor.broker_checks import use_credential_store
    from detector.offline.labels import load_labelled_recordings
    from detector.settings.loader import load_settings
    from detector.table_formatter import format_tables

    _validate_options(options)
    if options.html:  # report a missing dependency before the measurement starts
        from detector.bench.report import render_html_report

        options.html.parent.mkdir(parents=True, exist_ok=True)
    use_credential_store()
    settings = load_settings(options.config, vars(options))
    if options.dashboard and not settings.broker:
        raise InputError("--dashboard needs a broker that leads to the dashboard; add --broker or --config")
    if options.onvif and not (settings.broker and settings.mqtt.onvif):
        raise InputError("--onvif needs a box that sends these events; set its broker, and mqtt.onvif to true")
    poller = DashboardPoller(options.dashboard, options.token_file, options.ca_file) if options.dashboard else None
    if poller and options.notify:
        validate_target_names(poller, options.notify)
    plan = BenchPlan(
        config_path=options.config,
        recordings=load_labelled_recordings(options.files),
        single_shout_count=options.count,
        quarrel_count=_get_count(options.quarrels, options.count / SHOUTS_PER_QUARREL),
        negative_count=_get_count(options.harmless, options.count / SHOUTS_PER_NEGATIVE),
        output_device=options.play,
        busy_core_count=options.load,
        dashboard=poller,
        sends_onvif_event=options.onvif,
        target_names=list(dict.fromkeys(options.notify or ())),
    )
    limits = Limits(**{limit.name: getattr(options, limit.name) for limit in dataclasses.fields(Limits)})
    result = run_bench(settings, plan)
    verdict = evaluate_limits(result, limits)
    if options.json:
        print(json.dumps(dataclasses.asdict(result) | {"verdict": dataclasses.asdict(verdict)}))
        logging.getLogger(__name__).info("%s", verdict.text)
    else:
        print(format_tables(build_tables(result, verdict)), verdict.text, sep="\n\n")
    if options.html:
        options.html.write_text(render_html_report(result, verdict), encoding="utf-8", errors="replace")
    return int(verdict.has_passed is False)


def _validate_options(options: argparse.Namespace) -> None:
    if options.input and not options.play:
        raise InputError("--input needs a sound source; add --play DEVICE, or give a recording as FILE")
    if options.files and (options.quarrels or options.harmless):
        raise InputError("--quarrels and --harmless are synthetic sounds; leave them out, or give no recordings")
    if not options.dashboard and (options.max_dashboard_ms is not None or options.token_file or options.ca_file):
        raise InputError("--max-dashboard-ms, --token-file and --ca-file concern a dashboard; add --dashboard URL")
    if options.notify and not options.dashboard:
        raise InputError("--notify needs the dashboard that has the target; add --dashboard URL")
    if options.quarrels == 0 and options.max_alarm_ms is not None:
        raise InputError("--max-alarm-ms needs a quarrel to time; raise --quarrels")
    if options.harmless == 0 and (options.max_false_alerts, options.max_false_alarms) != (None, None):
        raise InputError("a limit on false alerts needs harmless sounds; raise --harmless")


def _get_count(requested: int | None, default: float) -> int:
    return math.ceil(default) if requested is None else requested
