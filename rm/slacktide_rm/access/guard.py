"""The guard checks the token and role of every RPC, and turns errors into statuses."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc
import structlog
from google.protobuf.message import DecodeError

from slacktide._formats.blobs import StoreFailed
from slacktide._formats.bundles import NoStorage
from slacktide._rpc.channel import LOST_DATABASE_KEY
from slacktide.errors import (
    AccessDenied,
    InvalidInput,
    NotFound,
    Refused,
    SlacktideError,
    Unreachable,
)
from slacktide_rm.access import job_tokens
from slacktide_rm.access.task_tokens import TaskTokens
from slacktide_rm.access.tokens import Identity, Revoked, Role, Tokens
from slacktide_rm.journal import JournalAway, JournalError
from slacktide_rm.runtime import Runtime

Context = grpc.aio.ServicerContext[Any, Any]
Handler = grpc.RpcMethodHandler
_Behaviour = Callable[[object, Context], Awaitable[object]]

_ADMINS = frozenset({Role.ADMIN})
_SUBMITTERS = _ADMINS | {Role.USER}
_PEOPLE = _SUBMITTERS | {Role.VIEWER}
_ALL = frozenset(Role)
LOGIN = "/slacktide.api.v1.Access/Login"
# The one call that takes a job's token, and no other kind.
DIAL = "/slacktide.api.v1.Managers/Dial"
# The calls that also take a task's token.
_OPEN_TO_TASKS = ("/slacktide.api.v1.Consoles/Attach", "/slacktide.api.v1.Consoles/Locate")

# An RPC with no row here is refused to everyone. Whose job it is, the service checks itself.
ROLES: dict[str, frozenset[Role]] = {
    "/slacktide.api.v1.Access/Invite": _ADMINS,
    LOGIN: _ALL,
    "/slacktide.api.v1.Access/Revoke": _ADMINS,
    "/slacktide.api.v1.Agents/Connect": frozenset({Role.NODE}),
    "/slacktide.api.v1.Cluster/Drain": _ADMINS,
    "/slacktide.api.v1.Cluster/ExplainNode": _PEOPLE,
    "/slacktide.api.v1.Cluster/GetDemand": _ADMINS,
    "/slacktide.api.v1.Cluster/GetOverview": _PEOPLE,
    "/slacktide.api.v1.Cluster/GetUsage": _PEOPLE,
    "/slacktide.api.v1.Cluster/ListCapacityChanges": _PEOPLE,
    "/slacktide.api.v1.Cluster/ListNodes": _PEOPLE,
    "/slacktide.api.v1.Cluster/ListQueues": _PEOPLE,
    "/slacktide.api.v1.Cluster/Reload": _ADMINS,
    "/slacktide.api.v1.Cluster/RemoveNode": _ADMINS,
    "/slacktide.api.v1.Cluster/Undrain": _ADMINS,
    "/slacktide.api.v1.Consoles/Accept": frozenset({Role.NODE}),
    "/slacktide.api.v1.Consoles/Attach": _SUBMITTERS,
    "/slacktide.api.v1.Consoles/LendToken": frozenset({Role.NODE}),
    "/slacktide.api.v1.Consoles/Locate": _SUBMITTERS,
    "/slacktide.api.v1.Dashboard/CreateLink": _PEOPLE,
    "/slacktide.api.v1.Files/BeginUpload": _SUBMITTERS | {Role.NODE},
    "/slacktide.api.v1.Files/DeleteJob": _SUBMITTERS,
    "/slacktide.api.v1.Files/Download": _SUBMITTERS | {Role.NODE},
    "/slacktide.api.v1.Files/GetStorage": _SUBMITTERS,
    "/slacktide.api.v1.Files/ListBundles": _SUBMITTERS | {Role.NODE},
    "/slacktide.api.v1.Files/Upload": _SUBMITTERS | {Role.NODE},
    "/slacktide.api.v1.Jobs/Cancel": _SUBMITTERS,
    "/slacktide.api.v1.Jobs/CancelMany": _SUBMITTERS,
    "/slacktide.api.v1.Jobs/DryRun": _SUBMITTERS,
    "/slacktide.api.v1.Jobs/Explain": _PEOPLE,
    "/slacktide.api.v1.Jobs/Forecast": _PEOPLE,
    "/slacktide.api.v1.Jobs/GetJob": _PEOPLE,
    "/slacktide.api.v1.Jobs/GetJobs": _PEOPLE,
    "/slacktide.api.v1.Jobs/ListJobs": _PEOPLE,
    "/slacktide.api.v1.Jobs/ListTasks": _PEOPLE,
    "/slacktide.api.v1.Jobs/ReadLog": _SUBMITTERS,
    "/slacktide.api.v1.Jobs/Requeue": _SUBMITTERS,
    "/slacktide.api.v1.Jobs/Retry": _SUBMITTERS,
    "/slacktide.api.v1.Jobs/SetHold": _SUBMITTERS,
    "/slacktide.api.v1.Jobs/SetHoldMany": _SUBMITTERS,
    "/slacktide.api.v1.Jobs/SetPriority": _SUBMITTERS,
    "/slacktide.api.v1.Jobs/Signal": _SUBMITTERS,
    "/slacktide.api.v1.Jobs/Submit": _SUBMITTERS,
    "/slacktide.api.v1.Jobs/SubmitMany": _SUBMITTERS,
    "/slacktide.api.v1.Jobs/Update": _SUBMITTERS,
    "/slacktide.api.v1.Jobs/WatchJob": _PEOPLE,
    "/slacktide.api.v1.Managers/Answer": _SUBMITTERS,
    DIAL: frozenset(),
    "/slacktide.api.v1.Managers/Manage": _SUBMITTERS,
    "/slacktide.api.v1.Store/BeginGet": frozenset({Role.NODE}),
    "/slacktide.api.v1.Store/BeginPut": frozenset({Role.NODE}),
    "/slacktide.api.v1.Store/EndPut": frozenset({Role.NODE}),
    "/slacktide.api.v1.Transfers/AskForRoom": frozenset({Role.NODE}),
    "/slacktide.api.v1.Transfers/BeginPart": _SUBMITTERS | {Role.NODE},
    "/slacktide.api.v1.Transfers/Deliver": frozenset({Role.NODE}),
    "/slacktide.api.v1.Transfers/EndPart": _SUBMITTERS | {Role.NODE},
    "/slacktide.api.v1.Transfers/Fetch": _SUBMITTERS | {Role.NODE},
    "/grpc.health.v1.Health/Check": _ALL,
    "/grpc.health.v1.Health/Watch": _ALL,
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": _ALL,
}

_CODES = {
    InvalidInput: grpc.StatusCode.INVALID_ARGUMENT,
    NotFound: grpc.StatusCode.NOT_FOUND,
    Refused: grpc.StatusCode.FAILED_PRECONDITION,
    AccessDenied: grpc.StatusCode.PERMISSION_DENIED,
    Revoked: grpc.StatusCode.UNAUTHENTICATED,
    Unreachable: grpc.StatusCode.UNAVAILABLE,
    JournalAway: grpc.StatusCode.UNAVAILABLE,
    JournalError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    StoreFailed: grpc.StatusCode.FAILED_PRECONDITION,
    NoStorage: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
# Details travel percent-encoded in a trailer, and clients drop trailers above 8 KiB.
_MAX_DETAIL_BYTES = 2_000

log = structlog.get_logger()


def secret_of(metadata: Iterable[tuple[str, str | bytes]] | None) -> str:
    for key, value in metadata or ():
        if key == "authorization" and isinstance(value, str):
            return value.rpartition(" ")[2]
    return ""


class AccessGuard(grpc.aio.ServerInterceptor):
    def __init__(self, tokens: Tokens, runtime: Runtime) -> None:
        self.tokens = tokens
        # Set once the cluster's secret has been read.
        self.task_tokens: TaskTokens | None = None
        self._runtime = runtime
        self._guarded: dict[str, Handler[Any, Any]] = {}

    def caller(self, context: Context) -> Identity:
        identity = self.tokens.identify(secret_of(context.invocation_metadata()))
        if identity is None:
            raise Revoked
        return identity

    def job_of(self, context: Context) -> int | None:
        return job_tokens.job_of(self._runtime.cluster, secret_of(context.invocation_metadata()))

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        secret = secret_of(handler_call_details.invocation_metadata)
        if method == DIAL and job_tokens.job_of(self._runtime.cluster, secret):
            # Its line is closed when the job ends.
            return _watched(await continuation(handler_call_details), contextlib.nullcontext)
        if method in _OPEN_TO_TASKS and self.task_tokens and self.task_tokens.holder(secret):
            return _watched(await continuation(handler_call_details), contextlib.nullcontext)
        identity = self.tokens.identify(secret)
        if identity is None or identity.is_invite != (method == LOGIN):
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, _unauthenticated(method))
        handler = self._guarded.get(method) or await continuation(handler_call_details)
        if handler is None:
            return None
        if identity.role not in ROLES.get(method, ()):
            action = method.rpartition("/")[2]
            message = f"a token with the role {identity.role} may not call {action}"
            return _refusal(grpc.StatusCode.PERMISSION_DENIED, message)
        if method not in self._guarded:
            handler = self._guarded[method] = _watched(handler, self.tokens.while_valid)
        return handler


def _unauthenticated(method: str) -> str:
    if method == LOGIN:
        return "this invite has expired, has been used, or is not this cluster's: ask for a new one"
    return "the server does not know this token: ask an admin for an invite, and log in again"


def _refusal(code: grpc.StatusCode, message: str) -> "Handler[Any, Any]":
    """Any kind of call can be answered as a stream, and so the request is never read."""

    async def refuse(_requests: object, context: Context) -> None:
        await context.abort(code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)


def _watched(
    handler: Any, while_valid: Callable[[str], contextlib.AbstractAsyncContextManager[object]]
) -> "Handler[Any, Any]":
    async def reply(request: object, context: Context) -> object:
        try:
            async with while_valid(secret_of(context.invocation_metadata())):
                return await handler.unary_unary(request, context)
        except Exception as error:
            await _end_with(error, context)
            raise

    async def stream(request: object, context: Context) -> None:
        try:
            async with while_valid(secret_of(context.invocation_metadata())):
                replies = (handler.unary_stream or handler.stream_stream)(request, context)
                # A handler either yields its replies or writes them itself.
                if inspect.isawaitable(replies):
                    await replies
                    return
                async with contextlib.aclosing(replies):
                    async for message in replies:
                        await context.write(message)
        except Exception as error:
            await _end_with(error, context)
            raise

    return wrapped(handler, reply, stream)


def wrapped(handler: Any, reply: _Behaviour, stream: _Behaviour) -> "Handler[Any, Any]":
    """A handler of the same kind of call, which runs `stream` if that streams its replies."""
    codecs = handler.request_deserializer, handler.response_serializer
    if handler.stream_stream:
        return grpc.stream_stream_rpc_method_handler(stream, *codecs)
    if handler.unary_stream:
        return grpc.unary_stream_rpc_method_handler(stream, *codecs)
    return grpc.unary_unary_rpc_method_handler(reply, *codecs)


async def _end_with(error: Exception, context: Context) -> None:
    """Raises, but for an error of gRPC's own, which has ended the call already."""
    if isinstance(error, SlacktideError):
        detail = str(error).encode(errors="replace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")
        trailers = ((LOST_DATABASE_KEY, "true"),) if isinstance(error, JournalAway) else ()
        await context.abort(_CODES.get(type(error), grpc.StatusCode.INTERNAL), detail, trailers)
    elif isinstance(error, DecodeError):
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a message is not valid protobuf")
    elif not isinstance(error, grpc.aio.BaseError):
        log.error("a request failed", exc_info=error)
        await context.abort(grpc.StatusCode.INTERNAL, "an internal error")
