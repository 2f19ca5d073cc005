"""An invite is one string that says where a cluster is, how to know it, and who may join."""

import base64
import contextlib
import hashlib
import os
import re
import socket
import ssl
import zlib
from dataclasses import dataclass, field, replace
from typing import Any, cast

from slacktide._host.home import SERVER_NAME, Credentials, split_address
from slacktide._rpc.connection import Connection
from slacktide.api.v1 import access_pb2, access_pb2_grpc
from slacktide.errors import AccessDenied, InvalidInput, Unreachable

_PREFIX = "slacktide1_"
_FINGERPRINT_BYTES = 32
_CHECKSUM_BYTES = 4
_HANDSHAKE_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Invite:
    # HOST:PORT, or several with commas.
    address: str
    # SHA-256 of the DER form of the cluster's certificate authority.
    fingerprint: bytes
    secret: str = field(repr=False)
    server_name: str = SERVER_NAME


def encode(invite: Invite) -> str:
    body = invite.fingerprint + f"{invite.address} {invite.secret} {invite.server_name}".encode()
    return _PREFIX + base64.urlsafe_b64encode(body + _checksum(body)).decode().rstrip("=")


def decode(text: str) -> Invite:
    # Mail and terminals break long lines.
    typed = "".join(text.split()).strip("\"'`")
    if not typed.startswith(_PREFIX):
        raise InvalidInput(
            f"that is not an invite: one starts with {_PREFIX}, and `slacktide invite` makes it"
        )
    damaged = InvalidInput("the invite is cut short or mistyped: copy the whole of it again")
    try:
        content = base64.urlsafe_b64decode(typed.removeprefix(_PREFIX) + "==")
    except ValueError:
        raise damaged from None
    body, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    words = re.fullmatch(rb"([!-~]+) ([!-~]+) ([!-~]+)", body[_FINGERPRINT_BYTES:])
    if checksum != _checksum(body) or not words:
        raise damaged
    address, secret, server_name = (word.decode() for word in words.groups())
    return Invite(address, body[:_FINGERPRINT_BYTES], secret, server_name)


def as_guest(invite: str) -> Credentials:
    """Find the server that made an invite. The secret is not sent."""
    parts = decode(invite)
    server = os.environ.get("SLACKTIDE_SERVER") or parts.address
    guest = Credentials(server, parts.secret, authority="", server_name=parts.server_name)
    return replace(guest, authority=_find_authority(guest.addresses, parts.fingerprint))


def redeem(invite: str, *, node: str = "", node_id: str = "") -> Credentials:
    """Trade an invite for credentials. The secret goes only to the server that it names."""
    guest = as_guest(invite)
    connection = Connection(guest, denial_advice="ask the cluster's admin for a new invite")
    with contextlib.closing(connection):
        answer = connection.call(
            access_pb2_grpc.AccessStub,
            lambda access: access.Login,
            access_pb2.LoginRequest(node=node, node_id=node_id),
            repeatable=False,
        )
    return replace(guest, token=answer.token, user=answer.name)


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES)


def _find_authority(addresses: list[str], fingerprint: bytes) -> str:
    failure: Exception | None = None
    for address in addresses:
        try:
            chain = _certificate_chain(address)
        except OSError as error:
            failure = failure or Unreachable(
                f"cannot reach a Slacktide server at {address} ({error.strerror or error}): check "
                "that it listens there, or set SLACKTIDE_SERVER to an address that reaches it"
            )
            continue
        for certificate in chain:
            if hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).digest() == fingerprint:
                return certificate
        failure = AccessDenied(
            f"the server at {address} is not the one that made this invite (its certificate "
            "differs), so the secret was not sent: check the address, or ask for a new invite"
        )
    assert failure
    raise failure


def _certificate_chain(address: str) -> list[str]:
    """What the server presents, as PEM. Nothing is trusted yet, and nothing is sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    host, port = split_address(address)
    with (
        socket.create_connection((host.strip("[]"), port), _HANDSHAKE_SECONDS) as plain,
        context.wrap_socket(plain) as secure,
    ):
        # Public only from Python 3.13, and there under the same name.
        chain = cast(Any, secure)._sslobj.get_unverified_chain()
        return [certificate.public_bytes() for certificate in chain or ()]
