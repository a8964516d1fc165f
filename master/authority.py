"""The cluster's certificate authority, and the certificates that it gives a master at each start."""

import contextlib
import ipaddress
import os
import ssl
from collections.abc import Iterable, Iterator
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID

from evenhand.model.errors import invalid
from evenhand.wire.certificates import LIFETIME, Key, draft, key_pem, named, new_key, now
from evenhand.wire.tls import MASTER_NAME, fingerprint_of


class Authority:
    """A certificate authority. `certificates` has its own, then any above it up to the root. All are PEM."""

    def __init__(self, certificates: bytes, key: bytes) -> None:
        try:
            self._chain = x509.load_pem_x509_certificates(certificates)
        except ValueError:
            raise invalid("ca_certificate", "holds no certificate in PEM") from None
        self._key = _read_key(key)
        self._check()

    @property
    def root_pem(self) -> str:
        return self._chain[-1].public_bytes(Encoding.PEM).decode()

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.root_pem)

    def credentials(self, hosts: Iterable[str]) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([self._issue(hosts)])

    def tls_context(self, hosts: Iterable[str]) -> ssl.SSLContext:
        """A context for HTTPS. Python reads a key only from a path, so it gets that of a pipe."""
        context, (key, chain) = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), self._issue(hosts)
        with _piped(chain) as chain_path, _piped(key) as key_path:
            context.load_cert_chain(chain_path, key_path)
        return context

    def _issue(self, hosts: Iterable[str]) -> tuple[bytes, bytes]:
        """A new key, which never reaches a disk, and its chain. That includes the root, for clients to pin."""
        key, issuer = new_key(), self._chain[0]
        names = [_alternative_name(host) for host in dict.fromkeys([MASTER_NAME, *hosts]) if host and host.isascii()]
        certificate = (
            draft(named(MASTER_NAME), issuer.subject, key, issuer.not_valid_after_utc)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(self._key_identifier(), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        chain = b"".join(each.public_bytes(Encoding.PEM) for each in [certificate, *self._chain])
        return key_pem(key), chain

    def _key_identifier(self) -> x509.AuthorityKeyIdentifier:
        """The identifier of the CA's key, without which strict clients, such as Python 3.13, refuse a certificate."""
        for extension in self._chain[0].extensions:
            if isinstance(extension.value, x509.SubjectKeyIdentifier):
                return x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(extension.value)
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())

    def _check(self) -> None:
        own, root = self._chain[0], self._chain[-1]
        if own.public_key() != self._key.public_key():
            raise invalid("ca_key", "is not the key of the first certificate")
        if not any(isinstance(each.value, x509.BasicConstraints) and each.value.ca for each in own.extensions):
            raise invalid("ca_certificate", "is not a CA's: the master signs its own certificate with it")
        if root.issuer != root.subject:
            raise invalid("ca_certificate", "does not end with a root: append the certificates above it")
        if (end := min(each.not_valid_after_utc for each in self._chain)) < now():
            raise invalid("ca_certificate", f"expired on {end:%Y-%m-%d}")


def read_authority(certificate: Path, key: Path) -> Authority:
    return Authority(_read_file("ca_certificate", certificate), _read_file("ca_key", key))


def new_authority(cluster_id: str) -> str:
    """Its certificate and its key, as one PEM text."""
    key, name = new_key(), named(f"Evenhand cluster {cluster_id}")
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    certificate = (
        draft(name, name, key, now() + LIFETIME)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
        .sign(key, hashes.SHA256())
    )
    return (certificate.public_bytes(Encoding.PEM) + key_pem(key)).decode()


@contextlib.contextmanager
def _piped(data: bytes) -> Iterator[str]:
    """A path to read it from once. Some builds of Python, such as conda-forge's, have no `os.memfd_create`."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb", buffering=0) as pipe:
            os.set_blocking(writing, False)
            if (written := pipe.write(data)) != len(data):
                raise invalid("ca_certificate", f"makes a chain of {len(data)} bytes; the maximum is {written}")
        yield f"/proc/self/fd/{reading}"


def _read_file(field: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise invalid(field, f"cannot read {path}: {error.strerror}") from None


def _read_key(pem: bytes) -> Key:
    try:
        key = load_pem_private_key(pem, None)
    except TypeError:
        raise invalid("ca_key", "has a passphrase, which the master cannot ask for") from None
    except (ValueError, UnsupportedAlgorithm):
        raise invalid("ca_key", "holds no private key in PEM") from None
    if not isinstance(key, Key):
        raise invalid("ca_key", "must be an RSA or an elliptic-curve (ECDSA) key")
    return key


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
