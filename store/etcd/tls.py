"""TLS to etcd."""

import ssl
from pathlib import Path

import grpc

from evenhand.model.errors import invalid
from evenhand.store.etcd.url import EtcdUrl


def load_credentials(url: EtcdUrl) -> grpc.ChannelCredentials:
    """The URL's credentials. It checks the files, since gRPC reports a bad one as a server that cannot be reached."""
    ca, cert, key = _read("ca", url.ca), _read("cert", url.cert), _read("key", url.key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if url.ca:
            context.load_verify_locations(url.ca)
    except ssl.SSLError:
        raise invalid("store", f"the ca file {url.ca} holds no PEM certificate") from None
    try:
        if url.cert:
            context.load_cert_chain(url.cert, url.key, password="")
    except ssl.SSLError:
        raise invalid("store", f"{url.cert} and {url.key} are not a PEM certificate and its unencrypted key") from None
    return grpc.ssl_channel_credentials(root_certificates=ca, private_key=key, certificate_chain=cert)


def _read(option: str, path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise invalid("store", f"cannot read the {option} file {path}: {error.strerror}") from None
