"""List, change, test and retire boxes, and test notifications, through a running dashboard."""

import argparse
from pathlib import Path

from detector.cli.options import make_range_parser

TOKEN_FILE_HELP = "a supervisor's token from `accounts token` (default: a local dashboard's access token)"
ACTIONS = {
    "list": "List every box, with its versions, settings and health.",
    "set": "Change detection settings or the model.",
    "quiet": "Suppress carriages' alarms for some hours, such as during cleaning.",
    "changes": "Show the log, or the state of one change in each carriage.",
    "go-back": "Revert a change.",
    "self-test": "Ask boxes to test themselves.",
    "roster": "Set the expected carriages, with a CSV file that has the columns train and carriage.",
    "retire": "Take carriages out of service.",
    "replace": "Expect a new box in a carriage. It gets the old one's settings.",
    "restore": "Undo `retire` or `replace`.",
    "suggest": "Suggest a threshold for a carriage with false alarms, from operators' verdicts.",
    "notifications": "List the targets of webhooks and pages, with their state.",
    "test-notification": "Send a test notification, and report whether each target has accepted it.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits with 1 if a change is refused or still pending after --wait, or if a test is not sent."
    actions = parser.add_subparsers(title="actions", metavar="ACTION", dest="action", required=True)
    commands = {name: actions.add_parser(name, help=summary, description=summary) for name, summary in ACTIONS.items()}
    for command in commands.values():
        command.add_argument("--url", default="http://127.0.0.1:8080/", help="the dashboard (default: %(default)s)")
        command.add_argument("--token-file", type=Path, metavar="F", help=TOKEN_FILE_HELP)
        command.add_argument("--ca-file", type=Path, metavar="F", help="the authority of the dashboard's certificate")
        command.add_argument("--json", action="store_true", help="print JSON lines")
    for name in ("set", "quiet", "self-test", "retire", "replace", "restore"):
        commands[name].add_argument("targets", nargs="*", metavar="TARGET", help="TRAIN, or TRAIN/CARRIAGE")
    for name in ("list", "set", "quiet", "self-test"):
        commands[name].add_argument("--find", default="", metavar="WORDS", help="select boxes whose rows contain WORDS")
    for name in ("set", "quiet", "self-test"):
        commands[name].add_argument("--all", action="store_true", help="every carriage in service")
    for name in ("set", "quiet", "go-back", "changes"):
        commands[name].add_argument(
            "--wait",
            type=make_range_parser(0.0, 86_400.0),
            default=0.0,
            metavar="S",
            help="the timeout for the boxes' responses",
        )
    commands["list"].add_argument("--csv", action="store_true", help="print every column, as CSV")
    commands["set"].add_argument(
        "--detection", action="append", default=[], metavar="KEY=VALUE", help="KEY= restores the box's own value"
    )
    commands["set"].add_argument(
        "--microphone", default="", metavar="NAME", help="limit --detection to this microphone"
    )
    commands["set"].add_argument("--model", metavar="NAME", help="an installed model, or NAME@HASH; '' resets it")
    commands["quiet"].add_argument(
        "--hours", type=float, required=True, metavar="H", help="the duration, up to 12; 0 ends the quiet period"
    )
    commands["changes"].add_argument("number", type=int, nargs="?", metavar="NUMBER")
    commands["go-back"].add_argument("number", type=int, metavar="NUMBER")
    commands["go-back"].add_argument("--force", action="store_true", help="also overwrite the values of later changes")
    commands["roster"].add_argument("file", type=Path, metavar="FILE")
    commands["test-notification"].add_argument(
        "names", nargs="*", metavar="NAME", help="a target (default: all whose events include test)"
    )
    commands["suggest"].add_argument("target", metavar="TRAIN/CARRIAGE")


def execute(options: argparse.Namespace) -> int:
    from detector.dashboard.fleet_client.client import DashboardClient
    from detector.dashboard.fleet_client.commands import run_action

    return run_action(DashboardClient(options.url, options.token_file, options.ca_file), options)
