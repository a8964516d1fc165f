import datetime
import ipaddress
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from evenhand.model.errors import ErrorCode
from tests.etcd_server import EtcdServer
from tests.store.checks import codes, refused


def make_identity(folder, name):
    """A self-signed certificate for loopback, and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    cert_file, key_file = folder / f"{name}.pem", folder / f"{name}.key"
    cert_file.write_bytes(certificate.public_bytes(pem))
    key_file.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return cert_file, key_file


async def test_both_ends_check_certificates(tmp_path, opened, leading):
    (cert, key), (stranger, _) = make_identity(tmp_path, "ours"), make_identity(tmp_path, "stranger")
    context = ssl.create_default_context(cafile=cert)
    context.load_cert_chain(cert, key)
    flags = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}", "--client-cert-auth"]
    with EtcdServer(flags=flags, tls=context) as etcd:
        store = await leading(f"{etcd.url()}?ca={cert}&cert={cert}&key={key}")
        await store.write({"secret": b"1"})
        assert await store.read() == {"secret": b"1"}
        await store.close()
        impostors = [f"{etcd.url()}?ca={cert}", f"{etcd.url()}?ca={stranger}&cert={cert}&key={key}"]
        assert await codes(opened(url, lease_seconds=1).read() for url in impostors) == [ErrorCode.UNAVAILABLE] * 2


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("ca={0}/absent.pem", "cannot read the ca file"),
        ("ca={0}/ours.key", "holds no PEM certificate"),
        ("cert={0}/ours.pem&key={0}/stranger.key", "not a PEM certificate and its unencrypted key"),
    ],
)
async def test_a_bad_tls_file_is_named_instead_of_waited_for(shared_etcd, tmp_path, opened, options, phrase):
    make_identity(tmp_path, "ours")
    make_identity(tmp_path, "stranger")
    store = opened(f"etcds://{shared_etcd.members[0].address}?{options.format(tmp_path)}")
    with refused(ErrorCode.INVALID, tmp_path, phrase):
        await store.lead("first:1")
