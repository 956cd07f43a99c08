"""Starts the dashboard's threads and its HTTP server, and stops them in reverse order."""

import logging
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from detector.dashboard.accounts.access_token import ensure_access_token
from detector.dashboard.accounts.sessions import SessionManager
from detector.dashboard.accounts.store import AccountStore
from detector.dashboard.clock import HOUR_S, Clock
from detector.dashboard.fleet.credential_expiry import CredentialExpiryMonitor
from detector.dashboard.fleet.roster_file import validate_roster_file
from detector.dashboard.loopback import is_loopback
from detector.dashboard.migrations import open_database
from detector.dashboard.mqtt_session import MqttSession
from detector.dashboard.notifications.channels import open_channels
from detector.dashboard.periodic_tasks import TICK_INTERVAL_S
from detector.dashboard.service import DashboardServices
from detector.dashboard.storage.maintenance import StorageMaintenance
from detector.dashboard.storage.state_directory import ACCESS_TOKEN_FILE_NAME
from detector.dashboard.web.app import create_app
from detector.dashboard.web.listener import BoundedListener
from detector.errors import InputError, format_exception_cause
from detector.protocol.mqtt.connection import ConnectionFactory
from detector.settings.broker import BrokerAddress
from detector.settings.dashboard import DashboardSettings
from detector.settings.loader import Settings
from detector.settings.validators import parse_listen_address
from detector.threads import run_in_background

log = logging.getLogger(__name__)

ACCOUNTS_REMEDY = "give each person an account with `shout-detector accounts add NAME`"


@contextmanager
def run_dashboard(settings: Settings) -> Iterator[str]:
    """Run the dashboard on background threads, and yield the page's URL."""
    options = settings.dashboard
    state_directory = settings.get_state_directory()
    accounts = AccountStore(state_directory)
    _check_shared_password(options, accounts)
    with ExitStack() as stack:
        listener = stack.enter_context(_open_listener(options, accounts))
        settings = _set_listen_port(settings, listener.getsockname()[1])
        channels = stack.enter_context(open_channels(settings.dashboard))
        _check_files(settings)  # before a migration, after which the previous release cannot start
        database = stack.enter_context(closing(open_database(state_directory)))
        maintenance = stack.enter_context(closing(StorageMaintenance(database, Clock())))
        services = DashboardServices(database, settings, Clock(), lambda: mqtt_session.problem, channels)
        factory = _create_connection_factory(settings, services.identity.client_id)
        queues = (services.publish_queue, services.incident_channel)
        mqtt_session: MqttSession = MqttSession(
            factory, services.identity, settings.mqtt, database, services.router, *queues
        )
        stack.callback(services.tasks.save_history)
        token = _load_access_token(accounts, state_directory)
        sessions = SessionManager(accounts, database, services.clock, options.session_hours * HOUR_S, token)
        server = _create_http_server(create_app(services, sessions, listener), listener, options)

        def update_state(stop_event: threading.Event) -> None:
            while not stop_event.wait(TICK_INTERVAL_S):
                services.tasks.update_state()

        def update_history(stop_event: threading.Event) -> None:
            while not stop_event.wait(TICK_INTERVAL_S):
                services.tasks.update_history()

        def serve_http(_: threading.Event) -> None:
            server.run([listener])

        maintenance.maintain_files()
        services.tasks.update_state()
        writers = (maintenance.run_maintenance, database.run_writer, services.notifications.run_workers)
        for target in (*writers, mqtt_session.run, update_state, update_history, serve_http):
            stack.enter_context(run_in_background(target))
        stack.callback(setattr, server, "should_exit", True)
        yield options.format_url(*listener.getsockname()[:2])


def check_dashboard_files(settings: Settings) -> None:
    """Raise InputError if a file that `settings` name would stop the start. The installer calls this."""
    with open_channels(settings.dashboard):
        _check_files(settings)


def _check_files(settings: Settings) -> None:
    """Read the tables, the broker's credentials and the HTTPS certificate that `settings` name."""
    options = settings.dashboard
    if options.roster_file:
        validate_roster_file(options.roster_file)
    CredentialExpiryMonitor(options.expiry_file, Clock())
    _create_connection_factory(settings, client_id="")
    if options.cert_file:
        try:  # the password prevents a prompt, which the service could not answer
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.cert_file, options.key_file, password="")
        except OSError as error:
            cause = f"dashboard.cert_file or key_file: {error.strerror}"
            raise InputError(f"{cause}; give readable, unencrypted PEM files") from None


def _create_connection_factory(settings: Settings, client_id: str) -> ConnectionFactory:
    broker = settings.broker or BrokerAddress("127.0.0.1")
    return ConnectionFactory(broker, settings.mqtt, client_id, is_persistent=True)


def _load_access_token(accounts: AccountStore, state_directory: Path) -> str:
    if accounts.is_login_required:
        return ""
    log.info("there are no accounts; log in with the token in %s", state_directory / ACCESS_TOKEN_FILE_NAME)
    return ensure_access_token(state_directory)


def _check_shared_password(options: DashboardSettings, accounts: AccountStore) -> None:
    """Reject `password_file` without accounts: ignoring it would lock its users out without an explanation."""
    if options.password_file is None:
        return
    if not accounts.is_configured:
        raise InputError(f"dashboard.password_file: there is no shared password any more; {ACCOUNTS_REMEDY}")
    log.warning("dashboard.password_file is not used, since people have accounts; remove the key")


def _open_listener(options: DashboardSettings, accounts: AccountStore) -> BoundedListener:
    if (address := parse_listen_address(options.listen)) is None:
        raise InputError("dashboard.listen: the dashboard needs an address; write HOST:PORT, such as 127.0.0.1:8080")
    host = address[0]
    if not is_loopback(host) and not (accounts.is_configured and options.cert_file):
        raise InputError(
            f"{options.listen} is not loopback, so it needs authentication over TLS; "
            f"set dashboard.cert_file and key_file, and {ACCOUNTS_REMEDY}"
        )
    try:
        listener = socket.create_server(address, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = format_exception_cause(error).partition(" (")[0]
        raise InputError(f"cannot listen on {options.listen}: {cause}; choose another address with --listen") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return BoundedListener(listener)


def _set_listen_port(settings: Settings, port: int) -> Settings:
    """Put the bound `port` in `listen`, so that links to incidents are right for port 0 too."""
    host = settings.dashboard.listen.rpartition(":")[0]
    return replace(settings, dashboard=replace(settings.dashboard, listen=f"{host}:{port}"))


def _create_http_server(app: ASGIApp, listener: BoundedListener, options: DashboardSettings) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ssl_certfile=options.cert_file,
        ssl_keyfile=options.key_file and str(options.key_file),
        loop="asyncio",  # uvloop would not call `listener.accept`
        callback_notify=listener.close_idle,
        timeout_notify=1,
        ws="none",
        lifespan="off",
        proxy_headers=False,
        log_config=None,
        log_level="error",  # any client could fill the log with warnings about invalid requests
        access_log=False,  # a login link holds the access token
        timeout_graceful_shutdown=2,
    )
    config.load()
    return uvicorn.Server(config)
