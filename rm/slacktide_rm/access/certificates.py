"""This module makes the cluster's own certificate authority, and the server's certificate."""

import datetime
import ipaddress
from dataclasses import dataclass, field

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from slacktide._host.home import SERVER_NAME
from slacktide.errors import Refused

# A node whose clock is wrong must still be able to join, so validity does not follow the date.
_NOT_BEFORE = datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC)
_NOT_AFTER = datetime.datetime(2100, 1, 1, tzinfo=datetime.UTC)
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True, slots=True)
class ServerIdentity:
    key: PrivateKeyTypes = field(repr=False)
    # From the server's own certificate to the authority, which invites find there.
    chain: list[x509.Certificate]
    name: str

    @property
    def authority_pem(self) -> str:
        return self.chain[-1].public_bytes(_PEM).decode()

    @property
    def fingerprint(self) -> bytes:
        return self.chain[-1].fingerprint(hashes.SHA256())

    def key_and_chain_pem(self) -> tuple[bytes, bytes]:
        return _key_pem(self.key), b"".join(link.public_bytes(_PEM) for link in self.chain)


def from_own_authority(content: bytes) -> ServerIdentity:
    """A new key and certificate, signed by what `new_authority` once returned."""
    try:
        authority = x509.load_pem_x509_certificate(content)
        signer = serialization.load_pem_private_key(content, password=None)
        if not isinstance(signer, ec.EllipticCurvePrivateKey):
            raise ValueError
    except ValueError:
        raise Refused(
            "the certificate authority in the journal is damaged: restore a backup"
        ) from None
    key = ec.generate_private_key(ec.SECP256R1())
    loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    names = [x509.DNSName(SERVER_NAME), x509.DNSName("localhost"), loopback]
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    certificate = (
        _unsigned(_name(SERVER_NAME), authority.subject, key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(signed_by, critical=False)
        .sign(signer, hashes.SHA256())
    )
    return ServerIdentity(key, [certificate, authority], SERVER_NAME)


def new_authority() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name("Slacktide cluster authority")
    usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        _unsigned(name, name, key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(_PEM) + _key_pem(key)


def _unsigned(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    public = key.public_key()
    return x509.CertificateBuilder(
        issuer, subject, public, x509.random_serial_number(), _NOT_BEFORE, _NOT_AFTER
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _key_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
