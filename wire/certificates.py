"""The parts of a certificate that the master and the frameworks with a service of their own have in common."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import NameOID

from evenhand.wire.tls import MASTER_NAME

# Clients pin what they trust, so its expiry would cut them all off at once.
LIFETIME = datetime.timedelta(days=50 * 365)

_CLOCK_SLACK = datetime.timedelta(days=2)

Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


def self_signed() -> tuple[bytes, bytes]:
    """A new key and its certificate, as PEM, for an Endpoint."""
    key, name = new_key(), named(MASTER_NAME)
    certificate = (
        draft(name, name, key, now() + LIFETIME)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(MASTER_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    return key_pem(key), certificate.public_bytes(Encoding.PEM)


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def draft(subject: x509.Name, issuer: x509.Name, key: Key, end: datetime.datetime) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now() - _CLOCK_SLACK)
        .not_valid_after(end)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def key_pem(key: Key) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def named(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)
