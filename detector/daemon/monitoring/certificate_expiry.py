"""Warns before the box's certificates expire, because a box with an expired one cannot connect to report it."""

import codecs
import contextlib
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from detector.error_boundary import ErrorBoundary
from detector.protocol.field_types import Time, format_timestamp
from detector.protocol.problems import BoxProblem
from detector.protocol.reports import StatusFields
from detector.settings.broker import MqttSettings

WARNING_PERIOD_S = 30 * 86_400
TRAIN_AUTHORITY_PATTERN = re.compile(r"shout-detector authority (?!shore$)([\w.-]+)")  # as `provision` names it


class CertificateExpiryMonitor:
    def __init__(
        self,
        settings: MqttSettings,
        errors: ErrorBoundary | None = None,
        get_broker_certificate: Callable[[], bytes | None] = lambda: None,
    ) -> None:
        self._settings = settings
        self._get_broker_certificate = get_broker_certificate
        self._errors = errors or ErrorBoundary()
        self.expiry_unix_s: float | None = None
        self.train: str | None = None  # the train that the box's certificate was issued for, if it names one
        self.reload_certificates()

    def reload_certificates(self) -> None:
        with self._errors.guard("certificates"):
            chain_expiries = _read_expiries(self._settings.cert_file)
            # A CA bundle may contain superseded authorities, so only the latest expiry counts.
            latest_ca_expiry = sorted(_read_expiries(self._settings.ca_file))[-1:]
            self.expiry_unix_s = min([*chain_expiries, *latest_ca_expiry], default=None)
            self.train = _read_train(self._settings.cert_file)

    @property
    def problems(self) -> Mapping[str, str]:
        if warning := format_expiry_warning("a certificate of the box", self.expiry_unix_s) or self._check_broker():
            return {BoxProblem.CERTIFICATE_EXPIRING: BoxProblem.CERTIFICATE_EXPIRING.format_detail(warning)}
        return {}

    def _check_broker(self) -> str | None:
        """Return a warning if a broker from `provision` has missed its renewal.

        Its revocation list and its bridge's certificate expire no earlier. Another broker is not checked, since it
        may renew short-lived certificates by itself.
        """
        if not self.train or not (der := self._get_broker_certificate()):
            return None
        return format_expiry_warning("the certificate of the train's broker", parse_certificate_expiry(der))

    def add_status_fields(self, fields: StatusFields) -> StatusFields:
        return replace(fields, certificate_expires=None if self.expiry_unix_s is None else Time(self.expiry_unix_s))


def format_expiry_warning(subject: str, expiry_unix_s: float | None) -> str | None:
    """Return a warning about `subject` if `expiry_unix_s` is at most WARNING_PERIOD_S away."""
    if expiry_unix_s is None or expiry_unix_s - time.time() > WARNING_PERIOD_S:
        return None
    return f"{subject} is valid only until {format_timestamp(expiry_unix_s)}"


def parse_certificate_expiry(der: bytes) -> float | None:
    """Return the Unix time of notAfter in the X.509 certificate `der`, or None if it is malformed."""
    from asn1crypto import x509  # imported on demand, so that a box without TLS saves the memory

    try:
        return x509.Certificate.load(der).not_valid_after.timestamp()
    except ValueError:
        return None


def _read_expiries(path: Path | None) -> list[float]:
    return [expiry for der in _read_certificates(path) if (expiry := parse_certificate_expiry(der))]


def _read_train(path: Path | None) -> str | None:
    """Return the train whose authority issued the first certificate in `path`, or None for any other issuer."""
    for der in _read_certificates(path)[:1]:
        from asn1crypto import x509

        with contextlib.suppress(ValueError):
            issuer_name = x509.Certificate.load(der).issuer.native.get("common_name")
            if match := TRAIN_AUTHORITY_PATTERN.fullmatch(str(issuer_name)):
                return match[1]
    return None


def _read_certificates(path: Path | None) -> list[bytes]:
    """Return the certificates in `path` as DER. Ignore an unreadable file: creating the TLS context reports it."""
    if path is None:
        return []
    from asn1crypto import pem

    with contextlib.suppress(OSError, ValueError):
        blocks = pem.unarmor(path.read_bytes().removeprefix(codecs.BOM_UTF8), multiple=True)
        return [der for label, _, der in blocks if label == "CERTIFICATE"]
    return []
