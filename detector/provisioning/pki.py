"""Creates keys, X.509 certificates and revocation lists. Keys and results are PEM, and times are Unix seconds."""

import ipaddress
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from detector.provisioning.addresses import is_ip_address

# A box or a broker without a clock battery may start in 1970, and must connect before it can set its clock.
VALID_FROM_S = 1
# Every subject starts with this attribute. Those from certificates.sh of release 0.2.0 have only a common name.
ORGANIZATION = x509.NameAttribute(NameOID.ORGANIZATION_NAME, "shout-detector")
AUTHORITY_NAME_PREFIX = "shout-detector authority "  # a box reads its train's name after it
PEM = serialization.Encoding.PEM

type _Extension = tuple[x509.ExtensionType, bool]  # with its criticality


def generate_key() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def read_serial_number(certificate: bytes) -> str:
    return f"{x509.load_pem_x509_certificate(certificate).serial_number:x}"


def read_key_identifier(certificate: bytes) -> str:
    public_key = x509.load_pem_x509_certificate(certificate).public_key()
    return x509.SubjectKeyIdentifier.from_public_key(public_key).digest.hex()


def read_expiry_s(certificate: bytes) -> int:
    return int(x509.load_pem_x509_certificate(certificate).not_valid_after_utc.timestamp())


def is_provisioned(certificate: bytes) -> bool:
    return ORGANIZATION in x509.load_pem_x509_certificate(certificate).subject


def is_key_pair(key: bytes, certificate: bytes) -> bool:
    return _load_key(key).public_key() == x509.load_pem_x509_certificate(certificate).public_key()


class Signer:
    """Signs with the `key` of the authority `name`. It keeps the subject of its existing `certificate`, if any."""

    def __init__(self, name: str, key: bytes, certificate: bytes | None = None) -> None:
        self._key = _load_key(key)
        self._key_identifier = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        self._subject = (
            x509.load_pem_x509_certificate(certificate).subject
            if certificate
            else _create_subject(AUTHORITY_NAME_PREFIX + name)
        )

    def create_authority_certificate(self, expiry_s: int, legacy_names: Iterable[str] | None = None) -> bytes:
        """Return a self-signed certificate.

        With `legacy_names`, a broker that trusts it accepts a subject without ORGANIZATION only for those common
        names. This revokes certificates whose serial numbers nobody has recorded.
        """
        extensions: list[_Extension] = [
            (x509.BasicConstraints(ca=True, path_length=0), True),
            (_create_key_usage(is_authority=True), True),
        ]
        if legacy_names is not None:
            attributes = [ORGANIZATION, *(x509.NameAttribute(NameOID.COMMON_NAME, name) for name in legacy_names)]
            subtrees = [x509.DirectoryName(x509.Name([attribute])) for attribute in attributes]
            extensions.append((x509.NameConstraints(permitted_subtrees=subtrees, excluded_subtrees=None), True))
        return self._sign_certificate(self._subject, self._key.public_key(), expiry_s, extensions)

    def issue_certificate(self, common_name: str, key: bytes, expiry_s: int, hosts: Sequence[str]) -> bytes:
        """Return a certificate for `key`: a server's for `hosts`, or a client's if there are none."""
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        extensions: list[_Extension] = [
            (x509.BasicConstraints(ca=False, path_length=None), True),
            (_create_key_usage(is_authority=False), True),
            (x509.ExtendedKeyUsage([purpose]), False),
            (self._key_identifier, False),
        ]
        if hosts:
            extensions.append((x509.SubjectAlternativeName(map(_create_alternative_name, hosts)), False))
        return self._sign_certificate(_create_subject(common_name), _load_key(key).public_key(), expiry_s, extensions)

    def create_revocation_list(self, revocation_times: Mapping[str, int], number: int, expiry_s: int) -> bytes:
        """Return the list `number`, which revokes the hexadecimal serial numbers in `revocation_times`."""
        entries = [
            x509.RevokedCertificateBuilder(int(serial_number, 16), _convert_time(time_s)).build()
            for serial_number, time_s in revocation_times.items()
        ]
        last_update = _convert_time(VALID_FROM_S + number)  # of two lists, OpenSSL uses the later one
        builder = x509.CertificateRevocationListBuilder(
            self._subject, last_update, _convert_time(expiry_s), revoked_certificates=entries
        )
        builder = builder.add_extension(self._key_identifier, False).add_extension(x509.CRLNumber(number), False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)

    def _sign_certificate(
        self, subject: x509.Name, public_key: ec.EllipticCurvePublicKey, expiry_s: int, extensions: Sequence[_Extension]
    ) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=self._subject,
            subject_name=subject,
            public_key=public_key,
            serial_number=x509.random_serial_number(),
            not_valid_before=_convert_time(VALID_FROM_S),
            not_valid_after=_convert_time(expiry_s),
        )
        for extension, is_critical in [*extensions, (x509.SubjectKeyIdentifier.from_public_key(public_key), False)]:
            builder = builder.add_extension(extension, is_critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)


def _load_key(key: bytes) -> ec.EllipticCurvePrivateKey:
    private_key = serialization.load_pem_private_key(key, password=None)
    if not isinstance(private_key, ec.EllipticCurvePrivateKey):
        raise ValueError("not an elliptic-curve key")
    return private_key


def _convert_time(time_s: int) -> datetime:
    return datetime.fromtimestamp(time_s, UTC)


def _create_subject(common_name: str) -> x509.Name:
    return x509.Name([ORGANIZATION, x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _create_alternative_name(host: str) -> x509.GeneralName:
    return x509.IPAddress(ipaddress.ip_address(host)) if is_ip_address(host) else x509.DNSName(host)


def _create_key_usage(*, is_authority: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
