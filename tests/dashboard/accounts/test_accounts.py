"""The `accounts` command, and sessions."""

import io
import sys

import pytest
from argon2 import PasswordHasher

from detector.dashboard.accounts import store
from detector.dashboard.accounts.access_token import ensure_access_token
from detector.dashboard.accounts.sessions import SessionManager
from detector.dashboard.clock import HOUR_S
from detector.dashboard.errors import NotLoggedInError, RequestError, TooManyAttemptsError
from detector.dashboard.storage import state_directory

PASSWORD = "a long pässword "
NEW_PASSWORD = "another long password"
ACCESS_TOKEN = "a" * 64


@pytest.fixture
def run_accounts(run_cli, harness, monkeypatch):
    monkeypatch.setattr(store, "_hasher", PasswordHasher(time_cost=1, memory_cost=64))

    def run_command(*arguments, password=PASSWORD):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{password}\r\n".encode("utf-8-sig"))))
        return run_cli("accounts", *arguments, "--state-dir", harness.state_directory)

    return run_command


@pytest.fixture
def token(run_accounts):
    """The token of the account `prometheus`, in a file that also holds the operator `Ana Roy`."""
    assert run_accounts("add", " Ana  Roy").status == 0
    return run_accounts("token", "prometheus").out.strip()


@pytest.fixture
def sessions(run_accounts, harness):
    run_accounts("add", "Ana")
    run_accounts("add", "Ben")
    return create_session_manager(harness)


def create_session_manager(harness):
    return SessionManager(
        store.AccountStore(harness.state_directory), harness.database, harness.clock, 12 * HOUR_S, ACCESS_TOKEN
    )


@pytest.mark.usefixtures("token")
def test_list_shows_roles_with_credential_types(run_accounts):
    assert run_accounts("role", "ana roy", "supervisor").status == 0
    rows = [" ".join(line.split()) for line in run_accounts("list").out.splitlines()[1:]]
    assert rows == ["Ana Roy supervisor yes no", "prometheus metrics no yes"]


def test_accounts_file_holds_only_hashes(token, harness):
    content = (harness.state_directory / "accounts.json").read_text()
    assert "$argon2id$" in content
    assert PASSWORD not in content
    assert token not in content


@pytest.mark.usefixtures("token")
def test_accounts_file_is_private_to_its_owner(harness):
    assert (harness.state_directory / "accounts.json").stat().st_mode & 0o077 == 0


@pytest.mark.usefixtures("token")
@pytest.mark.parametrize(
    ("arguments", "password", "expected_error"),
    [
        (("add", "ANA ROY"), PASSWORD, "has an account already"),
        (("add", " "), PASSWORD, "not a name"),
        (("add", "Ben"), "short", "12 to 256"),
        (("remove", "Ben"), "", "has no account"),
        (("token", "prometheus", "--role", "supervisor"), "", "accounts role"),
    ],
)
def test_invalid_action_fails_without_changing_the_file(run_accounts, harness, arguments, password, expected_error):
    path = harness.state_directory / "accounts.json"
    content = path.read_text()
    assert expected_error in run_accounts(*arguments, password=password).errors[0]
    assert path.read_text() == content


@pytest.fixture
def restored_session(sessions, harness):
    """A session manager after a restart of one hour, and the secret of a login before it."""
    secret = sessions.log_in("ANA", PASSWORD, "")
    harness.restart(downtime_s=HOUR_S)
    return create_session_manager(harness), secret


def poll_for_twelve_hours(harness, sessions, secret):
    """Return the user of `secret` after regular requests. The wall clock is set back first, which must not matter."""
    harness.clock.offset_s = -24 * HOUR_S
    for _ in range(24):
        harness.clock.true_time_s += HOUR_S / 2
        user = sessions.authenticate_request(secret, "")
    return user


def test_session_survives_restart(restored_session):
    sessions, secret = restored_session
    assert sessions.authenticate_request(secret, "").signature == "Ana"


def test_expired_session_becomes_read_only(restored_session, harness):
    user = poll_for_twelve_hours(harness, *restored_session)
    assert user.name == ""
    assert user.role == "watcher"


def test_read_only_session_ends_when_idle(restored_session, harness):
    sessions, secret = restored_session
    poll_for_twelve_hours(harness, sessions, secret)
    harness.clock.true_time_s += 2 * HOUR_S
    assert sessions.authenticate_request(secret, "") is None


def test_failed_handover_keeps_the_old_session(sessions):
    secret = sessions.log_in("Ana", PASSWORD, "")
    with pytest.raises(NotLoggedInError):
        sessions.log_in("Ben", "wrong", secret)
    assert sessions.authenticate_request(secret, "").name == "Ana"


@pytest.mark.parametrize("role", ["reader", "metrics"])
def test_handover_to_program_role_keeps_the_old_session(run_accounts, sessions, role):
    secret = sessions.log_in("Ana", PASSWORD, "")
    run_accounts("role", "Ben", role)
    with pytest.raises(NotLoggedInError, match=f"role {role} is for programs"):
        sessions.log_in("Ben", PASSWORD, secret)
    assert sessions.authenticate_request(secret, "").name == "Ana"


def test_change_to_program_role_ends_sessions(run_accounts, sessions):
    secret = sessions.log_in("Ana", PASSWORD, "")
    run_accounts("role", "Ana", "reader")
    assert sessions.authenticate_request(secret, "") is None


def test_handover_invalidates_the_old_secret(sessions):
    secret = sessions.log_in("Ana", PASSWORD, "")
    sessions.log_in("Ben", PASSWORD, secret)
    assert sessions.authenticate_request(secret, "") is None


def test_logout_can_leave_a_read_only_session(sessions):
    secret = sessions.log_in("Ben", PASSWORD, "")
    watcher_secret = sessions.log_out(secret, keeps_watching=True)
    assert sessions.authenticate_request(secret, "") is None
    assert sessions.authenticate_request(watcher_secret, "").role == "watcher"


def test_full_logout_ends_a_read_only_session(sessions):
    watcher_secret = sessions.log_out(sessions.log_in("Ben", PASSWORD, ""), keeps_watching=True)
    assert sessions.log_out(watcher_secret, keeps_watching=False) == ""
    assert sessions.authenticate_request(watcher_secret, "") is None


def test_logout_with_unknown_secret_creates_no_session(sessions):
    assert sessions.log_out("unknown secret", keeps_watching=True) == ""


def test_first_account_invalidates_unverified_sessions(run_accounts, harness):
    sessions = create_session_manager(harness)
    secret = sessions.log_in("Ana", ACCESS_TOKEN, "")
    assert sessions.authenticate_request(secret, "").signature == "Ana (not verified)"
    run_accounts("add", "Ana")
    assert sessions.authenticate_request(secret, "") is None


@pytest.mark.parametrize("action", ["password", "remove"])
def test_credential_change_ends_sessions_immediately(run_accounts, sessions, action):
    secret = sessions.log_in("Ana", PASSWORD, "")
    run_accounts(action, "Ana")
    assert sessions.authenticate_request(secret, "") is None


@pytest.mark.parametrize("action", ["password", "remove"])
def test_login_stays_required_after_changing_the_only_account(run_accounts, harness, action):
    sessions = create_session_manager(harness)
    run_accounts("add", "Ana")
    sessions.log_in("Ana", PASSWORD, "")
    run_accounts(action, "Ana")
    assert sessions.authenticate_request("", "") is None
    assert create_session_manager(harness).authenticate_request("", "") is None


@pytest.mark.parametrize("name", ["Ana", "nobody"])
def test_login_throttle_applies_to_every_name(sessions, harness, name):
    for _ in range(5):
        with pytest.raises(NotLoggedInError, match="wrong name or password"):
            sessions.log_in(name, "wrong", "")
    with pytest.raises(TooManyAttemptsError, match="wait 60 s"):
        sessions.log_in(name.upper(), PASSWORD, "")
    harness.clock.true_time_s += 61
    assert sessions.log_in("Ana", PASSWORD, "")


def test_access_token_gets_the_anonymous_name(harness):
    assert create_session_manager(harness).authenticate_request("", ACCESS_TOKEN).signature == "Local operator"


def test_token_session_can_set_its_name(harness):
    sessions = create_session_manager(harness)
    secret = sessions.log_in("Ana", "", sessions.log_in_with_link(ACCESS_TOKEN, ""))
    assert sessions.authenticate_request(secret, "").signature == "Ana (not verified)"


def test_new_access_token_ends_token_sessions(harness):
    secret = create_session_manager(harness).log_in_with_link(ACCESS_TOKEN, "")
    accounts = store.AccountStore(harness.state_directory)
    sessions = SessionManager(accounts, harness.database, harness.clock, HOUR_S, "b" * 64)
    assert sessions.authenticate_request(secret, "") is None


def test_access_token_survives_restart(tmp_path):
    assert ensure_access_token(tmp_path) == ensure_access_token(tmp_path)


@pytest.mark.parametrize(("content", "mode"), [("", 0o600), ("short", 0o600), (ACCESS_TOKEN, 0o644)])
def test_unsafe_access_token_is_replaced(tmp_path, content, mode):
    path = tmp_path / "access-token"
    path.write_text(content)
    path.chmod(mode)
    assert ensure_access_token(tmp_path) == path.read_text().strip() != content
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("options", "role"), [((), "metrics"), (("--role", "reader"), "reader"), (("--role", "operator"), "operator")]
)
def test_program_token_keeps_the_access_token_valid(run_accounts, harness, options, role):
    sessions = create_session_manager(harness)
    token = run_accounts("token", "recorder", *options).out.strip()
    assert sessions.authenticate_request("", token).role == role
    assert sessions.authenticate_request("", ACCESS_TOKEN).role == "supervisor"


@pytest.mark.parametrize("action", ["revoke", "remove"])
def test_withdrawing_the_only_token_keeps_the_access_token(run_accounts, harness, action):
    sessions = create_session_manager(harness)
    token = run_accounts("token", "recorder", "--role", "reader").out.strip()
    run_accounts(action, "recorder")
    assert sessions.authenticate_request("", token) is None
    assert sessions.authenticate_request("", ACCESS_TOKEN).role == "supervisor"


def test_revoking_a_token_keeps_the_session(run_accounts, sessions):
    secret, token = sessions.log_in("Ana", PASSWORD, ""), run_accounts("token", "Ana").out.strip()
    run_accounts("revoke", "Ana")
    assert sessions.authenticate_request("", token) is None
    assert sessions.authenticate_request(secret, "").name == "Ana"


def test_missing_accounts_file_reopens_nothing(sessions, harness, caplog):
    (harness.state_directory / "accounts.json").unlink()
    for manager in (sessions, create_session_manager(harness)):
        assert manager.authenticate_request("", ACCESS_TOKEN) is None
        assert manager.log_in_with_link(ACCESS_TOKEN, "") is None
    assert "accounts.json is missing" in caplog.text


@pytest.mark.parametrize(("config", "expected_name"), [("format: 1", "service"), ("state_dir: custom", "custom")])
def test_accounts_default_to_the_installed_service(run_cli, tmp_path, monkeypatch, config, expected_name):
    (tmp_path / "dashboard.yaml").write_text(config)
    monkeypatch.delenv("SHOUT_DETECTOR_STATE_DIR", raising=False)
    monkeypatch.setattr(state_directory, "SERVICE_CONFIG_PATH", tmp_path / "dashboard.yaml")
    monkeypatch.setattr(state_directory, "SERVICE_STATE_DIRECTORY", tmp_path / "service")
    run_cli("accounts", "token", "first")
    run_cli("accounts", "token", "second", "--config", tmp_path / "dashboard.yaml")
    assert list(store.read_accounts(tmp_path / expected_name)) == ["first", "second"]


def test_password_change_replaces_the_password(sessions):
    sessions.change_password("Ana", PASSWORD, NEW_PASSWORD, "")
    assert sessions.log_in("Ana", NEW_PASSWORD, "")
    with pytest.raises(NotLoggedInError):
        sessions.log_in("Ana", PASSWORD, "")


def test_password_change_ends_only_other_sessions(sessions):
    secret, other_secret = (sessions.log_in("Ana", PASSWORD, "") for _ in range(2))
    sessions.change_password("Ana", PASSWORD, NEW_PASSWORD, secret)
    assert sessions.authenticate_request(secret, "").name == "Ana"
    assert sessions.authenticate_request(other_secret, "") is None


@pytest.mark.parametrize(
    ("password", "new_password", "expected_error"),
    [("wrong", NEW_PASSWORD, "current password is wrong"), (PASSWORD, "short", "12 to 256")],
)
def test_invalid_password_change_keeps_the_session(sessions, password, new_password, expected_error):
    secret = sessions.log_in("Ana", PASSWORD, "")
    with pytest.raises(RequestError, match=expected_error):
        sessions.change_password("Ana", password, new_password, secret)
    assert sessions.authenticate_request(secret, "").name == "Ana"


def test_login_rejects_a_blank_name(harness):
    with pytest.raises(RequestError, match="empty"):
        create_session_manager(harness).log_in("  ", "", "")
