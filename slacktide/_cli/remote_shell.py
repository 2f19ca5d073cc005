"""This is `$SLACKTIDE_RSH NODE COMMAND...`, which launchers such as mpirun call in place of ssh.

It runs the command on another node of the caller's task, with the caller's variables, so that
what a script has loaded holds on every node.
"""

import contextlib
import os
import re
import sys

from slacktide._formats.text import is_utf8, printable, quoted
from slacktide._host.members import OF_ONE_NODE
from slacktide._host.startup import prepare_standard_streams
from slacktide.errors import InvalidInput, SlacktideError

# As with ssh.
_OWN_FAILURE = 255
# MPICH's launcher tells its proxies to call back to its host's name, which may not resolve there.
_CALL_BACK = re.compile(r"(hydra_pmi_proxy\S* .*?--control-port )\S+(:[0-9]+)")


def _run(arguments: list[str]) -> int:
    nodes = os.environ.get("SLACKTIDE_NODES", "").split(",")
    if len(arguments) < 2:
        raise InvalidInput("give a node and a command, as to ssh")
    if (node := arguments[0]) not in nodes:
        raise InvalidInput(f"{quoted(node)} is not one of this task's nodes, {','.join(nodes)}")
    own = int(os.environ["SLACKTIDE_NODE_RANK"])
    address = os.environ["SLACKTIDE_ADDRESSES"].split(",")[own]
    line = _CALL_BACK.sub(rf"\g<1>{address}\2", " ".join(arguments[1:]), count=1)
    if node == nodes[own]:
        os.execv("/bin/bash", ["/bin/bash", "-pc", line])
    # The caller's own node is spared these imports.
    from slacktide._cli.attached import run_attached
    from slacktide._client.task_process import TaskAddress, connect_for_job

    env = {
        name: value
        for name, value in os.environ.items()
        if is_utf8(name + value) and name != "PWD" and not OF_ONE_NODE.fullmatch(name)
    }
    # Within a task, the stage and the index are the caller's own.
    place = TaskAddress(int(os.environ["SLACKTIDE_JOB"]), node=node)
    with contextlib.closing(connect_for_job(place.job)) as connection:
        return run_attached(connection, place, ["/bin/bash", "-pc", line], env=env)


def main() -> int:
    prepare_standard_streams()
    try:
        return _run(sys.argv[1:])
    except SlacktideError as error:
        print(f"slacktide: error: {printable(str(error))}", file=sys.stderr)
        return _OWN_FAILURE


if __name__ == "__main__":
    sys.exit(main())
