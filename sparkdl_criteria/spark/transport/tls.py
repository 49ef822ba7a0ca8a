"""Mutual TLS 1.3 between the workers of a run, for gradients. Its AES-GCM is several times as fast as ZeroMQ's CURVE.

All workers present the same certificate and trust no other. Each derives it from the run's secret key.
"""

import contextlib
import datetime
import os
import ssl
from collections.abc import Iterator

from sparkdl_criteria.spark.transport.sockets import Keys

# The keys are new for each attempt, so the certificate need not expire, and no clock can be too wrong for it.
_VALID_FROM, _VALID_UNTIL = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 12, 31)


def context(keys: Keys, server: bool) -> ssl.SSLContext:
    """The settings of one end of a connection."""
    certificate, private_key = _identity(keys)
    settings = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    settings.minimum_version = ssl.TLSVersion.TLSv1_3
    settings.check_hostname, settings.verify_mode = False, ssl.CERT_REQUIRED
    settings.load_verify_locations(cadata=certificate.decode())
    with _in_pipe(certificate) as certificate_path, _in_pipe(private_key) as key_path:
        settings.load_cert_chain(certificate_path, key_path)
    if server:
        settings.num_tickets = 0
    return settings


def _identity(keys: Keys) -> tuple[bytes, bytes]:
    """The certificate and its private key, as PEM. Ed25519 signs without randomness, so all workers get the same."""
    # Imported late, since workers on one host need none of this.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    key = Ed25519PrivateKey.from_private_bytes(HKDF(hashes.SHA256(), 32, None, b"TLS identity").derive(keys.secret))
    name, pem = x509.Name.from_rfc4514_string("CN=worker"), serialization.Encoding.PEM
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, _VALID_FROM, _VALID_UNTIL).sign(key, None)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem), private


@contextlib.contextmanager
def _in_pipe(data: bytes) -> Iterator[str]:
    """A path from which `data` can be read once. `ssl` takes a key only as a path, and it should not reach a disk."""
    reader, writer = os.pipe()
    try:
        with open(writer, "wb") as file:
            file.write(data)
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)
