"""User-facing errors, and how they are formatted and logged."""

import os
import sys

MAX_LINE_LENGTH = 600


class InputError(Exception):
    """Bad usage, configuration or input. The message is one line: the cause, then the remedy."""


class MissingDependencyError(InputError):
    """A library is not installed, so a retry cannot succeed."""


class ArgumentError(InputError, ValueError):
    """An invalid argument to the Python API."""


def format_missing_extra(extra: str) -> str:
    installed_extras_path = os.path.join(sys.prefix, "extras")
    if os.path.isfile(installed_extras_path):
        with open(installed_extras_path) as file:
            extras = ",".join([*file.read().split(), extra])
        return f"this needs the {extra} extra; install again with EXTRAS={extras} before install.sh or bundle.sh"
    return f"this needs the {extra} extra; in the project's directory, run: pip install '.[{extra}]'"


def format_exception_cause(error: BaseException) -> str:
    """Return the cause of `error` for a message. Exceptions such as TimeoutError have no text, so use their type."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def log_error(cause: object) -> None:
    """Log `cause` as one line of bounded length."""
    import logging  # capture processes import this module too, and logging costs each a megabyte

    line = " ".join(str(cause).splitlines())
    if len(line) > MAX_LINE_LENGTH:  # it quotes a long value; keep the cause at the start and the remedy at the end
        line = f"{line[: MAX_LINE_LENGTH // 2]}...{line[-MAX_LINE_LENGTH // 2 :]}"
    logging.getLogger(__name__).error("shout-detector: %s", line)
