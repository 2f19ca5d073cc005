"""Makes the order that starts a guest, from its task's order and what its client asked for."""

import json
import os
import sys

from slacktide_nodeagent.keeper.apptainer import beside
from slacktide_nodeagent.keeper.console_protocol import ORDER_VARIABLE, TERMINAL, GuestOrder
from slacktide_nodeagent.keeper.protocol import Spawn

_IN_A_CONTAINER = [sys.executable, "-P", "-m", "slacktide_nodeagent.container_guest"]


def spawn_of_guest(task: Spawn, order: GuestOrder) -> Spawn:
    """A restored task has namespaces of its own. Its guest has the node's, and the node's paths."""
    interactive = TERMINAL if order.has_terminal else ""
    if task.container:
        if order.clear_env:
            raise ValueError("the variables of a container cannot be cleared")
        # This has the keeper's account, so nothing of the client's may steer it.
        env = task.env | {ORDER_VARIABLE: json.dumps(vars(order))}
        command = [*_IN_A_CONTAINER, task.container["name"]]
        return Spawn(task.key, command, env, "/", interactive=interactive)
    cwd = os.path.join(task.cwd, order.cwd) if order.cwd else task.cwd
    guest = Spawn(
        task.key,
        order.command,
        {} if order.clear_env else task.env,
        cwd,
        *(task.uid, task.gid, task.groups),
        umask=task.umask,
        limits=task.limits,
        path_variables={} if order.clear_env else task.path_variables,
        own_env=order.env if order.clear_env else task.own_env | {"PWD": cwd} | order.env,
        interactive=interactive,
    )
    return beside(task, guest, order.cwd, clear_env=order.clear_env)
