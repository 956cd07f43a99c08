"""The command line. Each module defines one command, with its docstring as the help, and imports lazily."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from detector.cli import (
    accounts,
    bench,
    calibrate,
    dashboard,
    demo,
    devices,
    doctor,
    evaluate,
    fleet,
    provision,
    run,
    scan,
    simulate,
    train,
)
from detector.errors import InputError, format_exception_cause, format_missing_extra, log_error

COMMANDS = {
    "demo": demo,
    "run": run,
    "scan": scan,
    "devices": devices,
    "doctor": doctor,
    "dashboard": dashboard,
    "accounts": accounts,
    "fleet": fleet,
    "provision": provision,
    "bench": bench,
    "simulate": simulate,
    "train": train,
    "evaluate": evaluate,
    "calibrate": calibrate,
}
EXTRAS = {
    "demo": ("amqtt",),
    "dashboard": ("apprise", "argon2", "fastapi", "pydantic", "requests", "starlette", "uvicorn"),
    "provision": ("cryptography",),
    "tools": ("jinja2", "matplotlib"),
    "train": ("onnx", "torch"),
}
EXTRA_BY_PACKAGE = {package: extra for extra, packages in EXTRAS.items() for package in packages}
SYSTEM_ERROR_REMEDIES: dict[type[Exception], str] = {  # the first matching type applies
    TimeoutError: "check the network and the system's load, then try again",
    ConnectionError: "check the network and the server, then try again",
    ChildProcessError: "check the free memory and the system's log",
    MemoryError: "free some memory, or give less input at a time",
    EOFError: "check that the input is complete",
    OSError: "check the disk and the system's limits",
}
INTERRUPTED_EXIT_CODE = 130
REDACTED_URL = "(an address)"


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print(parser.prog, version("shout-detector"))
        parser.exit()


def _build_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(prog="shout-detector", description="Detects screams and shouts in a metro carriage.")
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse `arguments`, and redact URLs in errors: argparse quotes a rejected value, which may contain a password."""
    try:
        return _build_parser().parse_args(arguments)
    except InputError as error:
        message = str(error)
        for argument in arguments:
            value = argument.partition("=")[2] if argument.startswith("--") else argument
            if "://" in value or "@" in value:
                message = message.replace(value, REDACTED_URL).replace(repr(value), REDACTED_URL)
        raise InputError(message) from None


def main(arguments: Sequence[str] | None = None) -> int:
    # Read when numpy loads. The matrices are tiny, and a thread pool would spin between them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot encode must not raise
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger("detector").setLevel(logging.INFO)
    try:
        options = _parse_arguments(sys.argv[1:] if arguments is None else arguments)
        exit_code: int = options.execute(options)
        sys.stdout.flush()
        return exit_code
    except InputError as error:
        return _report_error(error, 2)
    except ModuleNotFoundError as error:
        if (extra := EXTRA_BY_PACKAGE.get((error.name or "").partition(".")[0])) is None:
            raise
        return _report_error(format_missing_extra(extra), 2)
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, MemoryError, EOFError) as error:
        cause = format_exception_cause(error)
        if (filename := getattr(error, "filename", None)) is not None:
            return _report_error(f"{filename}: {cause}; check the path and its permissions", 2)
        remedy = next(remedy for error_type, remedy in SYSTEM_ERROR_REMEDIES.items() if isinstance(error, error_type))
        return _report_error(f"{cause}; {remedy}", 1)
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT_CODE


def _report_error(cause: object, exit_code: int) -> int:
    log_error(cause)
    return exit_code
