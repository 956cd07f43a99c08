"""Warns before a certificate or a revocation list of the brokers expires, since that locks clients out."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from pathlib import Path

from detector.dashboard.clock import DAY_S, Clock
from detector.errors import InputError
from detector.table_reader import read_table

WARNING_PERIOD_S = 90 * DAY_S


@dataclass(frozen=True)
class CredentialExpiry:
    name: str  # such as T01/broker
    kind: str  # certificate or revocation_list
    expiry_date: date

    @property
    def unix_s(self) -> float:
        return datetime.combine(self.expiry_date, time(), UTC).timestamp()


class CredentialExpiryMonitor:
    """Reads the table at `path`, which `provision` writes. A client cannot ask a broker for its revocation list."""

    def __init__(self, path: Path | None, clock: Clock) -> None:
        self._clock = clock
        self.expiries = sorted(_read_expiries(path), key=lambda expiry: expiry.expiry_date) if path else []

    def list_expiring(self) -> list[CredentialExpiry]:
        limit = datetime.fromtimestamp(self._clock.get_unix_s() + WARNING_PERIOD_S, UTC).date()
        return [expiry for expiry in self.expiries if expiry.expiry_date <= limit]

    @property
    def problem(self) -> str | None:
        if not (expiring := self.list_expiring()):
            return None
        first = expiring[0]
        cause = f"the {first.kind.replace('_', ' ')} of {first.name} is valid only until {first.expiry_date}"
        others = f", and {len(expiring) - 1} more expire soon" if len(expiring) > 1 else ""
        return f"{cause}{others}; provision the fleet again, and install the new files"


def _read_expiries(path: Path) -> list[CredentialExpiry]:
    expiries: dict[tuple[str, str], CredentialExpiry] = {}
    for line_number, row in read_table(path, ("name", "kind", "expires")):
        try:
            expiry_date = date.fromisoformat(row["expires"])
        except ValueError:
            cause = f"{path}: line {line_number}: {row['expires'][:80]!r} is not a date"
            raise InputError(f"{cause}; write YYYY-MM-DD") from None
        expiry = CredentialExpiry(row["name"], row["kind"], expiry_date)
        earlier = expiries.setdefault((expiry.name, expiry.kind), expiry)
        if earlier is not expiry:
            raise InputError(f"{path}: line {line_number}: {expiry.name} has that kind twice; keep one row")
    return list(expiries.values())
