"""Gets a task the right to start commands in its own job, from the agent on its node.

The agent knows the task by the process that connects, so no secret is in its environment.
"""

import json
import os
import socket
import time
from typing import Any

from slacktide._host.home import Credentials
from slacktide._rpc.connection import Connection
from slacktide.errors import Unreachable

SOCKET_VARIABLE = "SLACKTIDE_AGENT_SOCKET"
MAX_CONSOLE_MESSAGE_BYTES = 2 * 2**20

_RETRY_SECONDS = 0.25
# Counted in tries and not by the clock, since a task is frozen if its agent stays away.
_MOST_TRIES = 2400


def connect_as_task(job: int) -> Connection | None:
    """None unless this process is part of a task of that job."""
    path = os.environ.get(SOCKET_VARIABLE, "")
    if os.environ.get("SLACKTIDE_JOB") != str(job) or not os.path.exists(path):
        return None
    for _ in range(_MOST_TRIES):
        if answer := _ask(path):
            if not answer["credentials"]:
                return None
            connection = Connection(Credentials(**answer["credentials"]))
            # It has just answered the agent, so an outage is worth waiting out.
            connection.has_answered = True
            return connection
        time.sleep(_RETRY_SECONDS)
    raise Unreachable("this node's agent does not answer, or cannot reach the server")


def _ask(path: str) -> dict[str, Any]:
    """Empty while the agent or the server is away."""
    # The path may be longer than a socket's address.
    place = os.open(path, os.O_PATH)
    try:
        with socket.socket(socket.AF_UNIX) as agent, agent.makefile("rb") as answer:
            agent.connect(f"/proc/self/fd/{place}")
            return dict(json.loads(answer.read() or b"{}"))
    except ConnectionError:
        return {}
    finally:
        os.close(place)
