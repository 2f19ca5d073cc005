"""This module loads the operator's certificate, and refuses one that clients would."""

import datetime
import itertools
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization

from slacktide._host.home import split_address
from slacktide.errors import InvalidInput
from slacktide_rm.access.certificates import ServerIdentity
from slacktide_rm.config import TlsFiles


def from_operator_files(files: TlsFiles, advertise: str | None) -> ServerIdentity:
    chain = list(
        dict.fromkeys([*_certificates(files.certificate), *_certificates(files.authority)])
    )
    try:
        key = serialization.load_pem_private_key(files.key.read_bytes(), password=None)
    except (ValueError, TypeError):
        raise InvalidInput(f"{files.key} is not a PEM private key without a password") from None
    if key.public_key() != chain[0].public_key():
        raise InvalidInput(
            f"{files.key} is not the key of the first certificate in {files.certificate}"
        )
    now = datetime.datetime.now(datetime.UTC)
    for link, issuer in itertools.pairwise([*chain, chain[-1]]):
        subject = link.subject.rfc4514_string()
        if not link.not_valid_before_utc <= now <= link.not_valid_after_utc:
            raise InvalidInput(
                f"the certificate of {subject} is valid only from "
                f"{link.not_valid_before_utc:%Y-%m-%d} to {link.not_valid_after_utc:%Y-%m-%d}"
            )
        try:
            link.verify_directly_issued_by(issuer)
        except (ValueError, TypeError, InvalidSignature):
            raise InvalidInput(
                f"nothing that follows the certificate of {subject} signed it: put intermediates "
                f"after it in {files.certificate}, and only the root in {files.authority}"
            ) from None
    return ServerIdentity(key, chain, _name_on(chain[0], files.certificate, advertise))


def _certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except ValueError:
        raise InvalidInput(f"{path} holds no PEM certificate") from None


def _name_on(certificate: x509.Certificate, path: Path, advertise: str | None) -> str:
    """The advertised host if the certificate covers it, and else its first plain name."""
    names = [
        str(name.value)
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
        if isinstance(name, x509.DNSName | x509.IPAddress)
    ]
    host = split_address(advertise)[0] if advertise else ""
    if host in names or f"*.{host.partition('.')[2]}" in names:
        return host
    if plain := [name for name in names if "*" not in name]:
        return plain[0]
    raise InvalidInput(
        f"{path} needs a subject alternative name, or `advertise` a host that its wildcard covers"
    )
