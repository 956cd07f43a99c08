"""Run a simulated fleet through the real pipeline, an embedded broker and the dashboard."""

import argparse

from detector.cli.options import make_range_parser


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--duration", type=make_range_parser(1.0, 86_400.0), default=90.0, metavar="S", help="in seconds (default: 90)"
    )
    parser.add_argument(
        "--listen", default="127.0.0.1:0", metavar="HOST:PORT", help="for the dashboard (default: a free port)"
    )


def execute(options: argparse.Namespace) -> int:
    import amqtt  # noqa: F401  imported first, so that an error names the demo extra, which includes the others

    from detector.daemon.supervisor import supervise_process
    from detector.demo.runner import run_demo

    with supervise_process() as supervisor:
        is_delivered = run_demo(options.duration, options.listen, supervisor.should_stop)
    return 0 if is_delivered and not supervisor.has_failed else 1
