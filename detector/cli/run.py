"""Listen, and publish alerts over MQTT."""

import argparse
from typing import TYPE_CHECKING

from detector.cli.options import add_daemon_options

if TYPE_CHECKING:
    from detector.settings.loader import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_daemon_options(parser)
    parser.add_argument(
        "--check", action="store_true", help="only check the settings, their files and the model; the service may run"
    )


def _read_settings(options: argparse.Namespace) -> Settings:
    from detector.settings.loader import load_settings

    return load_settings(options.config, vars(options))


def _read_startable_settings(options: argparse.Namespace) -> Settings:
    """Read the settings, and raise InputError for an input or a credential that would stop the next start."""
    from detector.audio.source_factory import validate_stream_addresses
    from detector.protocol.mqtt.connection import ConnectionFactory

    settings = _read_settings(options)
    validate_stream_addresses(settings)
    if settings.broker:
        ConnectionFactory(settings.broker, settings.mqtt, client_id="")  # it reads the credentials
    return settings


def execute(options: argparse.Namespace) -> int:
    from detector.daemon.supervisor import supervise_process

    if options.check:
        from detector.daemon.remote_control.effective_config import resolve_config

        resolve_config(_read_startable_settings(options), desired=None, current=None)
        return 0
    with supervise_process(lambda: _read_startable_settings(options)) as supervisor:
        from detector.audio.source_factory import open_sources

        settings = _read_settings(options)
        with open_sources(settings) as sources:
            from detector.daemon.service import run_service  # slow to import, so the capture processes start first

            is_delivered = run_service(settings, sources, supervisor.should_stop, supervisor=supervisor)
    return 0 if is_delivered and not supervisor.has_failed else 1
