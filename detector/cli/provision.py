"""Write every machine's settings, certificates and broker configuration from one fleet file."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fleet_file", type=Path, metavar="FILE", help="the fleet file; see docs/configuration.md")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="the same directory at every run")
    for flag, help_text in (
        ("--renew", "give it a new certificate and key; its earlier certificates stay valid, unless they are revoked"),
        ("--revoke", "revoke all its certificates, and write no files for it until --renew names it"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar="TARGET", help=help_text)
    parser.add_argument("--dry-run", action="store_true", help="print what would change, and write nothing")
    parser.epilog = "A TARGET is TRAIN, TRAIN/CARRIAGE, TRAIN/CLIENT, shore, shore/CLIENT or dashboard."


def execute(options: argparse.Namespace) -> int:
    from detector.provisioning.key_requests import KeyRequests
    from detector.provisioning.provisioner import provision_fleet

    requests = KeyRequests(options.renew, options.revoke)
    lines = provision_fleet(options.fleet_file, options.output, requests, is_dry_run=options.dry_run)
    print("\n".join(lines) or "nothing changed")
    if options.dry_run:
        print("this was a dry run, so nothing was written")
    elif lines:
        print(f"back up {options.output / 'authorities'}; a change takes effect once it is installed on its machine")
    return 0
