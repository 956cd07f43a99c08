"""Check a box end to end, and give a remedy for each failure."""

import argparse

from detector.cli.options import add_daemon_options, make_range_parser


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_daemon_options(parser)
    parser.add_argument(
        "--listen",
        type=make_range_parser(2.5, 3600.0),
        default=3.0,
        metavar="S",
        help="how long to show the level meter",
    )
    parser.add_argument("--test-alert", action="store_true", help="send a shout flagged as a test")
    parser.epilog = "Stop the daemon first: it holds the microphone and the outbox."


def execute(options: argparse.Namespace) -> int:
    from detector.daemon.doctor.broker_checks import use_credential_store
    from detector.daemon.doctor.local_checks import check_box
    from detector.settings.loader import load_settings

    use_credential_store()
    has_failed = False
    settings = load_settings(options.config, vars(options))
    for result in check_box(settings, options.listen, send_test_alert=options.test_alert):
        print(f"{result.status:<5} {result.subject:<14} {result.detail}", flush=True)
        has_failed |= result.status == "FAIL"
    return int(has_failed)
