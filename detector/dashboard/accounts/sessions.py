"""Browser sessions and request authentication.

A session grants two rights. The right to act under a name ends at expiry or logout. The right to watch the live page
lasts while the page stays open, so that a handover never hides the alarms.
"""

import math
import secrets
import threading
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, field

from detector.dashboard.accounts.store import (
    MAX_NAME_LENGTH,
    Account,
    AccountStore,
    Role,
    generate_secret,
    get_account_key,
    hash_secret,
    is_valid_name,
    normalize_name,
    validate_password,
    verify_password,
)
from detector.dashboard.clock import HOUR_S, MINUTE_S, Clock
from detector.dashboard.errors import NotLoggedInError, RequestError, StorageError, TooManyAttemptsError
from detector.dashboard.storage.database import Database, DocumentStore
from detector.errors import InputError

IDLE_TIMEOUT_S = HOUR_S  # of the right to watch
LAST_USE_SAVE_INTERVAL_S = 5 * MINUTE_S
MAX_SESSION_COUNT = 1000
MAX_UNTHROTTLED_ATTEMPTS = 5
THROTTLE_DELAY_S = MINUTE_S
FAILURE_EXPIRY_S = 15 * MINUTE_S
MAX_CONCURRENT_LOGINS = 3  # each takes 64 MiB and a thread
ANONYMOUS_NAME = "Local operator"


@dataclass(frozen=True)
class User:
    name: str
    role: Role | Literal["watcher"]
    is_verified: bool = True
    expires_in_s: float | None = None

    @property
    def signature(self) -> str:
        """The author's name in the incident log and the change log."""
        return self.name if self.is_verified or self.name == ANONYMOUS_NAME else f"{self.name} (not verified)"


class Session(Struct):
    """A stored session. `field(name=...)` gives the stored key."""

    name: str
    password_digest: str  # invalidates the session when the password or the access token changes
    created_unix_s: float = field(name="began_s")
    last_used_unix_s: float = field(name="used_s")
    can_act: bool = field(default=True, name="may_act")


@dataclass
class _MonotonicTimes:
    created_at: float
    last_used_at: float


class LoginThrottle:
    """Limits a name to one attempt in THROTTLE_DELAY_S after MAX_UNTHROTTLED_ATTEMPTS failures."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._failures: dict[str, tuple[int, float]] = {}  # the count, and the monotonic time of the latest

    def record_attempt(self, name: str) -> None:
        """Count a failure for `name` in advance, so that concurrent attempts are limited too."""
        now = self._clock.get_monotonic_s()
        self._failures = {key: entry for key, entry in self._failures.items() if now - entry[1] < FAILURE_EXPIRY_S}
        count, failed_at = self._failures.get(get_account_key(name), (0, now))
        remaining_s = failed_at + THROTTLE_DELAY_S - now
        if count >= MAX_UNTHROTTLED_ATTEMPTS and remaining_s > 0:
            raise TooManyAttemptsError(f"too many wrong passwords for this name; wait {math.ceil(remaining_s)} s")
        self._failures[get_account_key(name)] = (count + 1, now)

    def clear_failures(self, name: str) -> None:
        self._failures.pop(get_account_key(name), None)


class SessionManager:
    """A thread-safe session store. Sessions survive a restart, and only the hashes of their secrets are stored."""

    def __init__(
        self, accounts: AccountStore, database: Database, clock: Clock, lifetime_s: float, access_token: str = ""
    ) -> None:
        """`access_token` is the credential until `accounts` requires logins. If it is empty, no token is valid."""
        self._accounts = accounts
        self._access_digest = hash_secret(access_token or generate_secret())
        self._database = database
        self._lock = threading.Lock()  # every request takes it, so it is never held during a flush
        self._clock = clock
        self._lifetime_s = lifetime_s
        self._digests_in_change: dict[str, str] = {}  # by session key; valid while that session changes the password
        self._throttle = LoginThrottle(clock)
        self._login_slots = threading.BoundedSemaphore(MAX_CONCURRENT_LOGINS)
        self._sessions = DocumentStore(database, "session", Session)
        self._times = {
            key: _MonotonicTimes(*map(clock.to_monotonic_s, (session.created_unix_s, session.last_used_unix_s)))
            for key, session in self._sessions.by_name.items()
        }

    @property
    def has_accounts(self) -> bool:
        with self._lock:
            return self._accounts.is_login_required

    def authenticate_request(self, secret: str, token: str) -> User | None:
        """Return the user for the bearer `token`, or without one for the cookie's `secret`."""
        with self._lock:
            return self._authenticate_token(token) if token else self._authenticate_session(hash_secret(secret))

    def log_in(self, name: str, password: str, old_secret: str) -> str:
        """Replace the session of `old_secret`, and return the new secret. A failed login leaves that session valid.

        Without accounts, `password` is the access token, which a valid session does not need in order to set `name`.
        """
        name = normalize_name(name)
        if not is_valid_name(name):
            raise RequestError(f"the name is empty or too long; use 1 to {MAX_NAME_LENGTH} printable characters")
        if self.has_accounts:
            return self._replace_session(
                old_secret, name, hash_secret(self._verify_login(name, password).password_hash)
            )
        if not (self._is_access_token(password.strip()) or self._has_token_session(old_secret)):
            raise NotLoggedInError("wrong access token; copy it from the file access-token in the state directory")
        return self._replace_session(old_secret, name, self._access_digest)

    def log_in_with_link(self, token: str, old_secret: str) -> str | None:
        """Return the secret of a new session, or None if `token` is wrong or `old_secret` is logged in already."""
        if self.has_accounts or not self._is_access_token(token) or self._has_token_session(old_secret):
            return None
        return self._replace_session(old_secret, ANONYMOUS_NAME, self._access_digest)

    def change_password(self, name: str, password: str, new_password: str, secret: str) -> None:
        """Set `new_password`, and end the sessions of `name` except that of `secret`, whose screen stays live."""
        try:
            validate_password(new_password)
            account = self._verify_login(name, password)
        except InputError as error:
            raise RequestError(str(error)) from None
        except NotLoggedInError:
            raise RequestError("the current password is wrong; try again") from None
        key, old_digest = hash_secret(secret), hash_secret(account.password_hash)
        self._digests_in_change[key] = old_digest
        try:
            password_hash = self._accounts.replace_password(account, new_password)
            with self._lock:
                if (session := self._sessions.get(key)) and session.password_digest == old_digest:
                    session.password_digest = hash_secret(password_hash)
                    self._sessions.save(key, session)
        except InputError as error:
            raise StorageError(f"the password is unchanged: {error}") from None
        finally:
            self._digests_in_change.pop(key, None)
        self._database.flush()

    def log_out(self, secret: str, *, keeps_watching: bool) -> str:
        """End the session of `secret`. With `keeps_watching`, return the secret of a read-only one, otherwise ""."""
        with self._lock:
            session = self._touch_session(hash_secret(secret))
            if session is None:
                return ""
            self._remove_session(hash_secret(secret))
            session.can_act = False
            watcher_secret = self._add_session(session) if keeps_watching else ""
        self._database.flush()
        return watcher_secret

    def _is_access_token(self, token: str) -> bool:
        return secrets.compare_digest(hash_secret(token), self._access_digest)

    def _has_token_session(self, secret: str) -> bool:
        user = self.authenticate_request(secret, "")
        return user is not None and not user.is_verified

    def _authenticate_token(self, token: str) -> User | None:
        if not self._accounts.is_login_required and self._is_access_token(token):
            return User(ANONYMOUS_NAME, "supervisor", is_verified=False)
        account = self._accounts.find_by_token(token)
        return User(account.name, account.role) if account else None

    def _authenticate_session(self, key: str) -> User | None:
        if (session := self._touch_session(key)) is None:
            return None
        remaining_s = self._get_remaining_s(key)
        if not self._accounts.is_login_required:
            if session.password_digest != self._access_digest or not session.can_act:
                return None
            return User(session.name if remaining_s else ANONYMOUS_NAME, "supervisor", is_verified=False)
        account = self._accounts.find_by_name(session.name)
        if account is None or not account.can_log_in:
            return None
        is_changing_password = self._digests_in_change.get(key) == session.password_digest
        if session.password_digest != hash_secret(account.password_hash) and not is_changing_password:
            return None
        return User(account.name, account.role, expires_in_s=remaining_s) if remaining_s else User("", "watcher")

    def _replace_session(self, old_secret: str, name: str, password_digest: str) -> str:
        now_s = self._clock.get_unix_s()
        with self._lock:
            self._remove_session(hash_secret(old_secret))
            secret = self._add_session(Session(name, password_digest, now_s, now_s))
        self._database.flush()
        return secret

    def _verify_login(self, name: str, password: str) -> Account:
        if not self._login_slots.acquire(blocking=False):
            raise TooManyAttemptsError("too many people are logging in at once; try again")
        try:
            with self._lock:
                self._throttle.record_attempt(name)
                account = self._accounts.find_by_name(name)
            is_valid = verify_password(account, password)
        finally:
            self._login_slots.release()
        if not is_valid or account is None:
            raise NotLoggedInError("wrong name or password; try again")
        with self._lock:
            self._throttle.clear_failures(name)
        if not account.can_log_in:  # a handover to it would remove the alarms from the screen
            raise NotLoggedInError(f"the role {account.role} is for programs; ask for the role operator")
        return account

    def _add_session(self, session: Session) -> str:
        """Store `session` and return its secret, after evicting expired and least recently used sessions."""
        keys_by_last_use = sorted(self._times, key=lambda key: self._times[key].last_used_at)
        for key in keys_by_last_use[: 1 - MAX_SESSION_COUNT] + list(filter(self._is_expired, keys_by_last_use)):
            self._remove_session(key)
        secret, now = generate_secret(), self._clock.get_monotonic_s()
        self._sessions.save(hash_secret(secret), session)
        self._times[hash_secret(secret)] = _MonotonicTimes(now, now)
        return secret

    def _remove_session(self, key: str) -> None:
        self._sessions.remove(key)
        self._times.pop(key, None)

    def _get_remaining_s(self, key: str) -> float:
        """Return for how long the session `key` keeps its right to act."""
        remaining_s = self._times[key].created_at + self._lifetime_s - self._clock.get_monotonic_s()
        return max(remaining_s, 0) if self._sessions.by_name[key].can_act else 0

    def _is_expired(self, key: str) -> bool:
        is_idle = self._clock.get_monotonic_s() - self._times[key].last_used_at > IDLE_TIMEOUT_S
        return is_idle and not self._get_remaining_s(key)

    def _touch_session(self, key: str) -> Session | None:
        """Return the session `key` and update its time of last use, or return None if it is unknown or expired."""
        session = self._sessions.get(key)
        if session is None or self._is_expired(key):
            return None
        self._times[key].last_used_at = self._clock.get_monotonic_s()
        if abs(self._clock.get_unix_s() - session.last_used_unix_s) > LAST_USE_SAVE_INTERVAL_S:
            session.last_used_unix_s = self._clock.get_unix_s()
            self._sessions.save(key, session)
        return session
