"""Serve the operators' page: incidents, the fleet and its history."""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="F", help="a YAML file of settings")
    parser.add_argument("--broker", metavar="URL", help="default: mqtt://127.0.0.1:1883")
    parser.add_argument("--listen", dest="dashboard.listen", metavar="HOST:PORT", help="default: 127.0.0.1:8080")
    parser.add_argument("--state-dir", metavar="D", help="the directory of the history and the accounts")
    parser.epilog = "Any address but loopback needs accounts, dashboard.cert_file and dashboard.key_file."


def execute(options: argparse.Namespace) -> int:
    import time

    from detector.daemon.monitoring.linux import notify_systemd
    from detector.daemon.supervisor import supervise_process
    from detector.dashboard.accounts.access_token import format_login_link
    from detector.dashboard.server import run_dashboard
    from detector.settings.loader import load_settings

    settings = load_settings(options.config, vars(options))
    with supervise_process() as supervisor, run_dashboard(settings) as url:
        is_terminal = sys.stdout is not None and sys.stdout.isatty()  # other output may end up in a log
        print(format_login_link(url, settings.get_state_directory()) if is_terminal else url, flush=True)
        notify_systemd("READY=1")
        while not supervisor.should_stop():
            time.sleep(0.1)
    return int(supervisor.has_failed)
