"""The Access service."""

from collections.abc import Callable

import structlog
from msgspec import structs

from rm.access.guard import Context, Guard, secret_of
from rm.access.tokens import Identity, Role, Tokens
from rm.runtime import Runtime
from slacktide._units import MAX_SECONDS
from slacktide._validation import check_name, check_priority
from slacktide.api.v1 import access_pb2 as pb
from slacktide.api.v1 import access_pb2_grpc
from slacktide.errors import InvalidInput

_DEFAULT_INVITE_SECONDS = 7 * 86400

_ROLES = {role: pb.Role.Value(f"ROLE_{role.name}") for role in Role}
_ROLES_BY_NUMBER = {number: role for role, number in _ROLES.items()}

log = structlog.get_logger()


class AccessService(access_pb2_grpc.AccessServicer):
    def __init__(
        self,
        runtime: Runtime,
        guard: Guard,
        tokens: Tokens,
        fingerprint: bytes,
        address: Callable[[], str],
    ) -> None:
        self._runtime = runtime
        self._guard = guard
        self._tokens = tokens
        self._fingerprint = fingerprint
        self._address = address

    async def Invite(self, request: pb.InviteRequest, context: Context) -> pb.InviteResponse:
        role = _ROLES_BY_NUMBER.get(request.role)
        if role is None:
            raise InvalidInput(f"an invite needs one of the roles {', '.join(Role)}")
        if role is not Role.NODE:
            check_name(request.name, "user")
        elif request.name:
            raise InvalidInput("a node invite has no name: each agent gives its own")
        if request.max_priority:
            check_priority(request.max_priority)
        given = request.HasField("expires_seconds")
        seconds = request.expires_seconds if given else _DEFAULT_INVITE_SECONDS
        if not 0 < seconds <= MAX_SECONDS:
            raise InvalidInput("an invite must last for more than 0 s and at most 100 years")
        expires_at = self._runtime.now() + seconds
        by = self._guard.caller(context).name
        secret = await self._tokens.issue(
            Identity(role, request.name, request.max_priority, expires_at)
        )
        log.info("invite made", by=by, role=role, name=request.name or None)
        return pb.InviteResponse(
            secret=secret,
            address=self._address(),
            fingerprint=self._fingerprint,
            expires_at=expires_at,
        )

    async def Login(self, request: pb.LoginRequest, context: Context) -> pb.LoginResponse:
        identity = structs.replace(self._guard.caller(context), expires_at=None)
        if identity.role is Role.NODE:
            if not request.node:
                raise InvalidInput("this invite is for a node: use `slacktide agent --join INVITE`")
            check_name(request.node, "node")
            identity = structs.replace(identity, name=request.node)
            token = await self._tokens.issue(identity)
        elif request.node:
            raise InvalidInput("this invite is for a person: make one with `slacktide invite node`")
        else:
            invite = secret_of(context.invocation_metadata())
            token = await self._tokens.issue(identity, in_place_of=invite)
        log.info("logged in", role=identity.role, name=identity.name)
        return pb.LoginResponse(token=token, name=identity.name, role=_ROLES[identity.role])
