"""Serves version 1 of PMI, by which the ranks of MPICH and its relatives find each other.

Each request and answer is one line of NAME=VALUE words, on a socket that the task inherits.
"""

import contextlib
import itertools
import json
import socket
import threading
from collections.abc import Sequence

from slacktide._slurm.steps.messages import Share, SlurmStep
from slacktide._slurm.steps.mpi import MpiExchange

_MAX_VALUE = 1024
_CONSTANT = {
    "get_maxes": f"cmd=maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={_MAX_VALUE}",
    "get_appnum": "cmd=appnum rc=0 appnum=0",
    "get_my_kvsname": "cmd=my_kvsname rc=0 kvsname=step",
}


class PmiServer:
    """This keeps one node's copy of the values that the ranks publish."""

    def __init__(self, step: SlurmStep, share: Share, exchange: MpiExchange) -> None:
        self._step, self._share, self._exchange = step, share, exchange
        self._lock = threading.Lock()
        self._values = {}
        if len(mapping := _process_mapping(step.shares)) < _MAX_VALUE - 64:
            self._values["PMI_process_mapping"] = mapping
        self._unsent: dict[str, str] = {}
        self._at_barrier: list[socket.socket] = []

    def connect(self, rank: int) -> tuple[socket.socket, dict[str, str]]:
        """The task's end of its socket, and its variables."""
        ours, theirs = socket.socketpair()
        threading.Thread(target=self._serve, args=(rank, ours), daemon=True).start()
        env = {"PMI_FD": theirs.fileno(), "PMI_RANK": rank, "PMI_SIZE": self._step.tasks}
        return theirs, {name: str(value) for name, value in env.items()}

    def _serve(self, rank: int, link: socket.socket) -> None:
        # A request that we do not know, such as to spawn, fails in the task when the socket closes.
        with contextlib.suppress(OSError, KeyError, ValueError), link, link.makefile() as lines:
            for line in lines:
                request = dict(word.partition("=")[::2] for word in line.split())
                if answer := self._answer(rank, request, link):
                    link.sendall(f"{answer}\n".encode())

    def _answer(self, rank: int, request: dict[str, str], link: socket.socket) -> str | None:
        match request["cmd"]:
            case "init":
                self._exchange.begin(rank)
                refused = -(request["pmi_version"] != "1")
                return f"cmd=response_to_init pmi_version=1 pmi_subversion=1 rc={refused}"
            case "get_universe_size":
                return f"cmd=universe_size rc=0 size={self._step.tasks}"
            case "put":
                self._values[request["key"]] = self._unsent[request["key"]] = request["value"]
                return "cmd=put_result rc=0 msg=success"
            case "get" if request["key"] in self._values:
                return f"cmd=get_result rc=0 msg=success value={self._values[request['key']]}"
            case "get":
                return "cmd=get_result rc=-1 msg=key_not_found value=unknown"
            case "barrier_in":
                self._enter_barrier(link)
            case "abort":
                self._exchange.abort(rank, int(request.get("exitcode", 1)))
            case "finalize":
                self._exchange.finalized.add(rank)
                return "cmd=finalize_ack rc=0"
            case other:
                return _CONSTANT[other]
        return None

    def _enter_barrier(self, link: socket.socket) -> None:
        with self._lock:
            self._at_barrier.append(link)
            if len(self._at_barrier) < len(self._share.ranks):
                return
            links, self._at_barrier = self._at_barrier, []
            unsent, self._unsent = self._unsent, {}

        def leave(parts: Sequence[bytes]) -> None:
            for part in parts:
                self._values.update(json.loads(part))
            for each in links:
                with contextlib.suppress(OSError):
                    each.sendall(b"cmd=barrier_out rc=0\n")

        self._exchange.fence("pmi", range(self._step.tasks), json.dumps(unsent).encode(), leave)


def _process_mapping(shares: Sequence[Share]) -> str:
    """Blocks of (first node, nodes, ranks on each), which repeat until all ranks have a node."""
    if len(shares) > 1 and shares[1].ranks[0] == 1 and len(shares[0].ranks) > 1:
        return f"(vector,(0,{len(shares)},1))"
    blocks, node = [], 0
    for ranks, group in itertools.groupby(len(share.ranks) for share in shares):
        blocks.append(f"({node},{(nodes := len(list(group)))},{ranks})")
        node += nodes
    return f"(vector,{','.join(blocks)})"
