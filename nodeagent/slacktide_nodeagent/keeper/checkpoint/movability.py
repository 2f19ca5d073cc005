"""The agent asks here whether its node can move processes, and can take a certain task."""

import asyncio
import contextlib
import json
import socket
import subprocess

from slacktide_nodeagent.keeper.checkpoint.criu import find_criu
from slacktide_nodeagent.keeper.checkpoint.orders import (
    HELPER_COMMAND,
    CannotMove,
    CriuOrder,
    order_line,
)
from slacktide_nodeagent.keeper.rights import HasAccount

# CRIU needs more of the node for an ordinary account than for root.
_PROBE = CriuOrder(uid=65534, gid=65534, groups=[], timeout_seconds=20)
_CHECK_SECONDS = 120.0
_DYING_SECONDS = 5.0


async def checkpoint_obstacle() -> str:
    """Says in plain words why processes cannot move, or nothing. It tries with a small one."""
    return await _ask("probe", _PROBE, _PROBE.timeout_seconds)


async def shortfall(needs: bytes, account: HasAccount | None) -> str:
    """Says in plain words what this node lacks to restore a checkpoint, or nothing."""
    return await _ask("check", account, _CHECK_SECONDS, needs=needs.decode())


async def _ask(verb: str, account: HasAccount | None, seconds: float, **fields: str) -> str:
    uid, gid, groups = (account.uid, account.gid, account.groups) if account else (None, None, [])
    try:
        find_criu()
        # The helper keeps to its own deadline, unless a file system holds it up.
        async with asyncio.timeout(2 * seconds):
            answer = await _run(
                verb, order_line(uid, gid, groups, timeout_seconds=seconds, **fields)
            )
    except TimeoutError:
        return f"the node's {verb} did not finish in {2 * seconds:g} s"
    except (CannotMove, OSError) as error:
        return str(error)
    return str(json.loads(answer).get("failure", "")) if answer else f"the node's {verb} was killed"


async def _run(verb: str, order: bytes) -> bytes:
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    with contextlib.closing(writer):
        with theirs:
            helper = _start(verb, theirs.fileno())
        try:
            writer.write(order)
            return await reader.readline()
        finally:
            helper.terminate()
            # One that waits for a file system may never end.
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(helper.wait, _DYING_SECONDS)


def _start(verb: str, line: int) -> subprocess.Popen[bytes]:
    """The event loop's own way is a full fork, which is unsafe beside gRPC's threads."""
    return subprocess.Popen([*HELPER_COMMAND, verb], stdin=line, cwd="/", start_new_session=True)
