"""Manage the dashboard's accounts and tokens. A running dashboard applies changes at once."""

import argparse
import getpass
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from detector.errors import InputError

if TYPE_CHECKING:
    from detector.dashboard.accounts.store import Account

USER_ROLES = ("operator", "supervisor")
ALL_ROLES = ("metrics", "reader", *USER_ROLES)
ACTIONS = {
    "list": "List the accounts.",
    "add": "Add a person, with a password.",
    "password": "Set a new password, which ends that person's sessions.",
    "role": "Change what an account may do.",
    "token": "Print a new token for a program, such as Prometheus. It replaces the account's old token.",
    "revoke": "Revoke an account's token. A person keeps their password.",
    "remove": "Remove an account. Its name stays in the history.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A password is prompted for on the terminal, or else read as one line from standard input."
    actions = parser.add_subparsers(title="actions", metavar="ACTION", dest="action", required=True)
    commands = {name: actions.add_parser(name, help=summary, description=summary) for name, summary in ACTIONS.items()}
    for name, command in commands.items():
        if name != "list":
            command.add_argument("name", metavar="NAME")
        command.add_argument("--config", type=Path, metavar="F", help="the dashboard's YAML file of settings")
        command.add_argument("--state-dir", metavar="D", help="its state directory (default: the installed service's)")
    commands["add"].add_argument("--role", choices=USER_ROLES, default="operator", help="default: operator")
    commands["role"].add_argument("role", choices=ALL_ROLES)
    role_help = "of a new account: metrics (the default) reads /metrics, reader reads /api/v1, the others also act"
    commands["token"].add_argument("--role", choices=ALL_ROLES, help=role_help)


def execute(options: argparse.Namespace) -> int:
    from detector.dashboard.accounts import store
    from detector.dashboard.storage.state_directory import LOCK_FILE_NAME, resolve_state_directory

    directory = resolve_state_directory(options.config, options.state_dir)
    if options.action == "list":
        _print_accounts(list(store.read_accounts(directory).values()), directory)
        return 0
    name = store.normalize_name(options.name)
    if not store.is_valid_name(name):
        raise InputError(f"{name[:80]!r} is not a name; use 1 to {store.MAX_NAME_LENGTH} printable characters")
    key = store.get_account_key(name)
    _check_action(store.read_accounts(directory), name, options.action, directory)
    # The prompt precedes the lock, which a running dashboard needs when someone changes their password.
    password = _read_password(name) if options.action in ("add", "password") else ""
    with store.edit_accounts(directory) as accounts:
        _check_action(accounts, name, options.action, directory)
        accounts.setdefault(key, store.Account(name, getattr(options, "role", None) or "metrics"))
        output = _apply_action(accounts, key, options, password)
    print(output)
    print(f"The accounts are in {directory / store.FILE_NAME}.", file=sys.stderr)
    if not (directory / LOCK_FILE_NAME).exists():
        print(
            "No dashboard has run there yet; if it runs elsewhere, give its --config or --state-dir.", file=sys.stderr
        )
    return 0


def _check_action(accounts: dict[str, Account], name: str, action: str, directory: Path) -> None:
    """Raise InputError if `action` needs `name` to be among `accounts` and it is not, or the reverse."""
    from detector.dashboard.accounts.store import get_account_key

    account = accounts.get(get_account_key(name))
    if account and action == "add":
        raise InputError(f"{account.name} has an account already; use `accounts password` or `accounts role`")
    if not account and action not in ("add", "token"):
        raise InputError(f"{name} has no account in {directory}; see `accounts list`, and check --config")


def _apply_action(accounts: dict[str, Account], key: str, options: argparse.Namespace, password: str) -> str:
    """Apply `options.action` to `accounts[key]`, and return the text to print."""
    account = accounts[key]
    match options.action:
        case "token":
            if options.role not in (None, account.role):
                raise InputError(f"{account.name} has the role {account.role}; change it with `accounts role`")
            return account.renew_token()
        case "revoke":
            account.token_hash = ""
            return f"{account.name} has no token now."
        case "remove":
            del accounts[key]
            is_last_person = account.can_log_in and not any(other.can_log_in for other in accounts.values())
            return f"Removed {account.name}." + (" No person is left, so nobody can log in." if is_last_person else "")
        case "role":
            account.role = options.role
        case _:
            account.set_password(password)
    return f"Saved {account.name}, with the role {account.role}."


def _read_password(name: str) -> str:
    from detector.dashboard.accounts.store import MAX_PASSWORD_LENGTH

    if not sys.stdin.isatty():
        try:
            return sys.stdin.buffer.readline(8 * MAX_PASSWORD_LENGTH).decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InputError("the password is not valid UTF-8; save it as UTF-8") from None
    password = getpass.getpass(f"Password for {name}: ")
    if password != getpass.getpass("Repeat the password: "):
        raise InputError("the two passwords differ; try again")
    return password


def _print_accounts(accounts: list[Account], directory: Path) -> None:
    from detector.table_formatter import format_table

    if not accounts:
        print(f"There are no accounts in {directory}.")
        return
    rows = [
        (account.name, account.role, "yes" if account.password_hash else "no", "yes" if account.token_hash else "no")
        for account in accounts
    ]
    print(format_table(("name", "role", "password", "token"), rows))
