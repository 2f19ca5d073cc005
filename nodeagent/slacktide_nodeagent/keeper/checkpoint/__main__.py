"""This runs `probe`, `check`, `dump` or `restore`. Its standard input is a socket.

The order comes there as a line of JSON, and the answer goes back as one. If the order failed the
answer has `failure`, and `damaged`, which says that a task that was being saved must not go on.
"""

import contextlib
import json
import os
import sys

from slacktide_nodeagent.keeper.checkpoint.dump import dump
from slacktide_nodeagent.keeper.checkpoint.needs import NodeNeeds
from slacktide_nodeagent.keeper.checkpoint.orders import (
    CannotMove,
    CriuInterrupted,
    CriuOrder,
    DumpOrder,
    RestoreOrder,
)
from slacktide_nodeagent.keeper.checkpoint.probe import probe
from slacktide_nodeagent.keeper.checkpoint.restore import restore, take_streams


def main(verb: str) -> int:
    if not (line := sys.stdin.readline()).endswith("\n"):
        return 1
    fields = json.loads(line)
    try:
        match verb:
            case "restore":
                order = RestoreOrder(**fields)
                restored = restore(order, take_streams(order))
                _answer(pid=restored.pid, folders=restored.folders)
                return restored.wait()
            case "dump":
                needs, switches = dump(DumpOrder(**fields))
                _answer(needs=needs, switches=switches)
            case "check":
                NodeNeeds(**json.loads(fields.pop("needs"))).require(CriuOrder(**fields))
                _answer()
            case _:
                probe(CriuOrder(**fields))
                _answer()
    except (CannotMove, OSError) as error:
        # The name of a file may be any bytes, and the cause must travel as text.
        cause = str(error).encode(errors="replace").decode()
        _answer(failure=cause, damaged=isinstance(error, CriuInterrupted))
        return 1
    return 0


def _answer(**fields: object) -> None:
    # Whoever asked may have died.
    with contextlib.suppress(ConnectionError):
        os.write(0, json.dumps(fields).encode() + b"\n")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
