"""The accounts file (format 1) and the stored sessions, as release 0.2.0 wrote them."""

import json
import shutil

import pytest

from detector.dashboard.accounts import store
from detector.dashboard.accounts.sessions import SessionManager
from detector.dashboard.clock import HOUR_S
from tests.support.dashboard import DashboardHarness, FakeClock
from tests.support.machine import PROJECT_ROOT

RELEASED_DIRECTORY = PROJECT_ROOT / "tests" / "released" / "accounts-1"
CREDENTIALS = json.loads((RELEASED_DIRECTORY / "credentials.json").read_text(encoding="utf-8"))


@pytest.fixture
def state_directory(tmp_path):
    return shutil.copytree(RELEASED_DIRECTORY, tmp_path / "state")


@pytest.fixture
def sessions(enter_context, state_directory):
    room = enter_context(DashboardHarness(state_directory, FakeClock(CREDENTIALS["written_at_s"] + 60)))
    return SessionManager(store.AccountStore(state_directory), room.database, room.clock, 12 * HOUR_S)


def test_released_accounts_keep_their_roles(state_directory):
    roles = {account.name: account.role for account in store.read_accounts(state_directory).values()}
    assert roles == {"Ana Roy": "supervisor", "Ben": "operator", "prometheus": "metrics"}


def test_rewriting_released_accounts_changes_no_field(state_directory):
    with store.edit_accounts(state_directory):
        pass
    rewritten = json.loads((state_directory / "accounts.json").read_bytes())
    assert rewritten == json.loads((RELEASED_DIRECTORY / "accounts.json").read_bytes())


@pytest.mark.parametrize(("name", "password"), CREDENTIALS["passwords"].items())
def test_released_password_logs_in(sessions, name, password):
    assert sessions.authenticate_request(sessions.log_in(name, password, ""), "").name == name


def test_released_token_authenticates(sessions):
    assert sessions.authenticate_request("", CREDENTIALS["token"]).name == "prometheus"


def test_released_session_keeps_its_user(sessions):
    user = sessions.authenticate_request(CREDENTIALS["session_secret"], "")
    assert user.name == "Ana Roy"
    assert user.role == "supervisor"
    assert user.expires_in_s == pytest.approx(12 * HOUR_S - 60, abs=10)


def test_released_logged_out_session_stays_read_only(sessions):
    assert sessions.authenticate_request(CREDENTIALS["watcher_secret"], "").role == "watcher"
