"""Temporary TLS credentials, which are required to join a cluster or to run code on it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from distributed.security import Security


@dataclass(frozen=True)
class Credentials:
    """A self-signed certificate and its key as PEM text, shared by all processes of one cluster."""

    certificate: str
    key: str = field(repr=False)

    def to_security(self) -> Security:
        return Security(
            require_encryption=True,
            tls_ca_file=self.certificate,
            tls_client_cert=self.certificate,
            tls_client_key=self.key,
            tls_scheduler_cert=self.certificate,
            tls_scheduler_key=self.key,
            tls_worker_cert=self.certificate,
            tls_worker_key=self.key,
        )


def generate_credentials() -> Credentials:
    """Generate credentials like Dask's `Security.temporary`, but with an EC key, since RSA is slow."""
    # Deferred, since workers only use credentials and do not need this library.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "qcflow")])
    now = datetime.now(UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),  # tolerates clock adjustments
        not_valid_after=now + timedelta(days=365),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private_key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Credentials(certificate.public_bytes(pem).decode(), private_key_pem.decode())
