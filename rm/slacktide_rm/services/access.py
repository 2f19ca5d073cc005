"""The Access service makes invites, logs people and nodes in, and revokes them."""

import asyncio
from collections.abc import Callable

import structlog
from msgspec import structs

from slacktide._formats.job_rules import check_priority
from slacktide._formats.names import MAX_NAME, check_name, suggestion
from slacktide._formats.units import MAX_SECONDS, counted
from slacktide.api.v1 import access_pb2 as pb
from slacktide.api.v1 import access_pb2_grpc
from slacktide.errors import AccessDenied, InvalidInput, NotFound, Refused
from slacktide_rm.access.certificates import ServerIdentity
from slacktide_rm.access.guard import AccessGuard, Context, secret_of
from slacktide_rm.access.tokens import Identity, Role
from slacktide_rm.runtime import Runtime

_DEFAULT_INVITE_SECONDS = 7 * 86400

_ROLES = {role: pb.Role.Value(f"ROLE_{role.name}") for role in Role}
_ROLES_BY_NUMBER = {number: role for role, number in _ROLES.items()}

log = structlog.get_logger()


class AccessService(access_pb2_grpc.AccessServicer):
    def __init__(
        self, runtime: Runtime, guard: AccessGuard, tls: ServerIdentity, address: Callable[[], str]
    ) -> None:
        self._runtime = runtime
        self._guard = guard
        self._tokens = guard.tokens
        self._tls = tls
        self._address = address
        self._naming = asyncio.Lock()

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
            fingerprint=self._tls.fingerprint,
            server_name=self._tls.name,
            expires_at=expires_at,
        )

    async def Login(self, request: pb.LoginRequest, context: Context) -> pb.LoginResponse:
        identity = structs.replace(self._guard.caller(context), expires_at=None)
        if identity.role is Role.NODE:
            if not request.node:
                raise InvalidInput("this invite is for a node: use `slacktide agent --join INVITE`")
            check_name(request.node, "node")
            if len(request.node_id) > MAX_NAME:
                raise InvalidInput(f"a node's id may have at most {MAX_NAME} characters")
            identity = structs.replace(identity, name=request.node, node_id=request.node_id)
            token = await self._issue_to_node(identity)
        elif request.node:
            raise InvalidInput("this invite is for a person: make one with `slacktide invite node`")
        else:
            invite = secret_of(context.invocation_metadata())
            token = await self._tokens.issue(identity, in_place_of=invite)
        log.info("logged in", role=identity.role, name=identity.name)
        return pb.LoginResponse(token=token, name=identity.name, role=_ROLES[identity.role])

    async def Revoke(self, request: pb.RevokeRequest, context: Context) -> pb.RevokeResponse:
        name, by = request.name or request.user or request.node, self._guard.caller(context).name
        if not (name or request.node_invites):
            raise InvalidInput("name a user or a node to revoke")
        is_node = self._means_a_node(name) if request.name else bool(request.node)
        if name:
            self._check_revocable(name, by, is_node=is_node)

        def chosen(identity: Identity) -> bool:
            if identity.name:
                return identity.name == name and (identity.role is Role.NODE) == is_node
            return request.node_invites and identity.is_invite

        revoked = await self._tokens.revoke(chosen)
        log.info("revoked", by=by, name=name or None, node_invites=request.node_invites)
        invites = sum(identity.is_invite for identity in revoked)
        return pb.RevokeResponse(
            tokens=len(revoked) - invites, invites=invites, warnings=self._loose_ends(name, revoked)
        )

    def _means_a_node(self, name: str) -> bool:
        roles = {known.role for known in self._tokens.identities() if known.name == name}
        is_node = Role.NODE in roles or name in self._runtime.cluster.members.by_name
        if is_node and roles - {Role.NODE}:
            raise InvalidInput(
                f"{name} is both a user and a node, so nothing was revoked: "
                f"run `slacktide revoke --user {name}` or `slacktide revoke --node {name}`"
            )
        return is_node

    def _check_revocable(self, name: str, by: str, *, is_node: bool) -> None:
        if name == by and not is_node:
            raise Refused(f"you are {by}: another admin must revoke you")
        holders = [known for known in self._tokens.identities() if known.name]
        if any(known.name == name and (known.role is Role.NODE) == is_node for known in holders):
            return
        member = self._runtime.cluster.members.by_name.get(name)
        if is_node and member and member.connection is not None:
            hint = "; it uses the server's own home, so stop its agent"
        elif any(known.name == name for known in holders):
            hint = " as a node" if is_node else " as a user"
        else:
            hint = suggestion(name, {known.name for known in holders} - {by})
        raise NotFound(f"{name[:110]!r} has no token or invite{hint}")

    async def _issue_to_node(self, identity: Identity) -> str:
        """A name has one token. It is free once its node has gone for good, as spot machines do."""
        name = identity.name

        def has_the_name(known: Identity) -> bool:
            return known.role is Role.NODE and known.name == name

        async with self._naming:
            cluster = self._runtime.cluster
            member = cluster.members.by_name.get(name)
            if member and member.connection is not None:
                raise AccessDenied(
                    f"a node named {name} is connected already: choose another --name"
                )
            holder = next(filter(has_the_name, self._tokens.identities()), None)
            is_own = holder and holder.node_id and holder.node_id == identity.node_id
            is_silent = member and member.node
            if holder and is_silent and (name in cluster.attempts.by_node or not is_own):
                raise Refused(
                    f"a silent node named {name} keeps its name and tasks: choose another "
                    f"--name, or ask an admin to run `slacktide revoke --node {name}`"
                )
            if holder and member and not (is_own or member.record.left or member.record.eviction):
                raise Refused(
                    f"a lost node named {name} keeps its name, since it may come back: choose "
                    f"another --name, or ask an admin to run `slacktide revoke --node {name}`"
                )
            if holder:
                await self._tokens.revoke(has_the_name)
            return await self._tokens.issue(identity)

    def _loose_ends(self, name: str, revoked: list[Identity]) -> list[str]:
        warnings = []
        jobs = self._runtime.cluster.jobs.quota.jobs_by_user[name]
        if jobs and any(identity.role is not Role.NODE for identity in revoked):
            warnings.append(
                f"{name} still has {counted(jobs, 'job')}: `slacktide jobs --user {name}`"
            )
        can_rejoin = any(i.role is Role.NODE and i.is_invite for i in self._tokens.identities())
        if can_rejoin and any(identity.role is Role.NODE for identity in revoked):
            warnings.append("it can join again with its invite: `slacktide revoke --node-invites`")
        return warnings
