"""Brings the ledger into line with the fleet file: issues, renews and revokes."""

import sys
from collections import defaultdict
from collections.abc import Sequence

from detector.provisioning import pki
from detector.provisioning.key_requests import KeyRequests
from detector.provisioning.ledger import Authority, Credential, Ledger, SignedDocument
from detector.provisioning.machines import SHORE
from detector.provisioning.schema import AUTHORITY_DAYS, Lifetimes
from detector.provisioning.subjects import Subject, is_target_selected

DAY_S = 86_400
RENEWAL_PERIOD_S = 120 * DAY_S  # longer than the dashboard's warning, so that a run always clears it


def update_ledger(
    ledger: Ledger, subjects: Sequence[Subject], lifetimes: Lifetimes, requests: KeyRequests, now_s: int
) -> list[str]:
    """Give each of `subjects` a valid credential in `ledger`, and revoke all others. Return a line for each change."""
    subjects_by_authority: dict[str, list[Subject]] = defaultdict(list)
    for subject in subjects:
        subjects_by_authority[subject.authority].append(subject)
    changes = []
    for name in list(ledger.authorities):
        if name not in subjects_by_authority or name in requests.revoked:
            del ledger.authorities[name]  # a broker's clients check no list, so a stolen broker needs a new authority
            changes.append(f"{name}: discarded its authority, with every certificate from it")
    for name, own_subjects in subjects_by_authority.items():  # the shore is first, and issues for the bridges
        if name not in ledger.authorities:
            ledger.authorities[name] = _create_authority(name, now_s)
        updater = _AuthorityUpdater(name, ledger.authorities[name], lifetimes, now_s)
        bridge = ledger.authorities[SHORE].credentials[name] if name != SHORE else None
        updater.update_authority(own_subjects, requests, bridge)
        changes += updater.changes
    return changes


def _create_authority(name: str, now_s: int) -> Authority:
    key, expiry_s = pki.generate_key(), now_s + AUTHORITY_DAYS * DAY_S
    return Authority(key, SignedDocument(pki.Signer(name, key).create_authority_certificate(expiry_s), now_s, expiry_s))


class _AuthorityUpdater:
    def __init__(self, name: str, authority: Authority, lifetimes: Lifetimes, now_s: int) -> None:
        self._name = name
        self._authority = authority
        self._lifetimes = lifetimes
        self._now_s = now_s
        self._signer = pki.Signer(name, authority.key, authority.certificate.pem)
        self.changes: list[str] = []

    def update_authority(self, subjects: Sequence[Subject], requests: KeyRequests, bridge: Credential | None) -> None:
        """Update the credentials of `subjects`. A train's broker also has the credential of its `bridge`."""
        authority = self._authority
        if self._is_due(authority.certificate):
            expiry_s = self._now_s + AUTHORITY_DAYS * DAY_S
            certificate = self._signer.create_authority_certificate(expiry_s)
            authority.certificate = SignedDocument(certificate, self._now_s, expiry_s)
            authority.revocation_list = authority.constrained_certificate = None
            self.changes.append(f"{self._name}: extended its authority")
        retained_names = {
            subject.common_name for subject in subjects if not is_target_selected(subject.target, requests.revoked)
        }
        for common_name in sorted({*authority.credentials, *(authority.legacy_names or ())} - retained_names):
            self._revoke_name(common_name)
        revocation_list = self._update_revocation_list()
        # Boxes see only their broker's certificate, so it must expire no later than what they cannot see.
        broker_expiry_s = min(revocation_list.expiry_s, bridge.certificate.expiry_s if bridge else sys.maxsize)
        for subject in subjects:
            max_expiry_s = broker_expiry_s if subject.hosts else authority.certificate.expiry_s
            is_renewed = is_target_selected(subject.target, requests.renewed)
            self._update_credential(subject, max_expiry_s, is_renewed=is_renewed)
        if authority.legacy_names is not None and authority.constrained_certificate is None:
            authority.constrained_certificate = self._signer.create_authority_certificate(
                authority.certificate.expiry_s, authority.legacy_names
            )

    def _is_due(self, document: SignedDocument) -> bool:
        """Return whether `document` expires soon. A short-lived one is renewed at most once a day."""
        return document.expiry_s - self._now_s < RENEWAL_PERIOD_S and self._now_s - document.issued_s >= DAY_S

    def _revoke_name(self, common_name: str) -> None:
        authority = self._authority
        if credential := authority.credentials.pop(common_name, None):
            authority.revocation_times |= dict.fromkeys(credential.serial_numbers, self._now_s)
            authority.revocation_list = None
        if authority.legacy_names and common_name in authority.legacy_names:
            authority.legacy_names.remove(common_name)
            authority.constrained_certificate = None
        self.changes.append(f"{self._name}: revoked every earlier certificate named {common_name}")

    def _update_credential(self, subject: Subject, max_expiry_s: int, *, is_renewed: bool) -> None:
        previous = self._authority.credentials.get(subject.common_name)
        expiry_s = min(self._now_s + self._lifetimes.certificate_days * DAY_S, max_expiry_s)
        if previous is None:
            key = pki.generate_key()
        elif is_renewed or self._is_due(previous.certificate):
            key = pki.generate_key()
            self.changes.append(f"{subject.target}: renewed {subject.file_names[1]}")
        elif previous.hosts != subject.hosts or previous.certificate.expiry_s > max_expiry_s:
            key = previous.key
            self.changes.append(f"{subject.target}: issued {subject.file_names[1]} for {', '.join(subject.hosts)}")
        else:
            return
        certificate = self._signer.issue_certificate(subject.common_name, key, expiry_s, subject.hosts)
        serial_numbers = (*(previous.serial_numbers if previous else ()), pki.read_serial_number(certificate))
        self._authority.credentials[subject.common_name] = Credential(
            key, SignedDocument(certificate, self._now_s, expiry_s), subject.hosts, serial_numbers
        )

    def _update_revocation_list(self) -> SignedDocument:
        authority, days = self._authority, self._lifetimes.revocation_list_days
        if previous := authority.revocation_list:
            if days == authority.revocation_list_days and not self._is_due(previous):
                return previous
            self.changes.append(f"{self._name}: renewed its revocation list")
        expiry_s = self._now_s + days * DAY_S if days else authority.certificate.expiry_s
        authority.revocation_list_number += 1
        authority.revocation_list_days = days
        pem = self._signer.create_revocation_list(
            authority.revocation_times, authority.revocation_list_number, expiry_s
        )
        authority.revocation_list = SignedDocument(pem, self._now_s, expiry_s)
        return authority.revocation_list
