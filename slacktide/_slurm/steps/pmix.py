"""Runs the server in the node's libpmix, by which the ranks of Open MPI find each other.

The library does the talking. It asks us only to carry each fence's data between the nodes. The
names and numbers here are those of the PMIx standard.
"""

import ctypes
import os
from collections.abc import Callable, Iterable, Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_uint16, c_uint32
from ctypes import c_void_p as pointer
from typing import Any

from slacktide._slurm.steps.messages import Share, SlurmStep
from slacktide._slurm.steps.mpi import MpiExchange

_STRING, _UINT16, _UINT32, _DATA_ARRAY, _PROC_RANK, _REGEX = 3, 13, 14, 39, 40, 49
# How the library takes a value of each type.
_PASSED: dict[int, Callable[[Any], object]] = {
    _STRING: os.fsencode,
    _UINT16: lambda value: byref(c_uint16(value)),
    _UINT32: lambda value: byref(c_uint32(value)),
    _PROC_RANK: lambda value: byref(c_uint32(value)),
    _DATA_ARRAY: byref,
    _REGEX: lambda value: value,
}
_DONE_ALREADY = -157
# The server's table has 28 functions in version 4, and later ones add to its end.
_TABLE_SIZE = 64


class _PmixProcess(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", c_uint32))


class _Array(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("size", c_size_t), ("items", pointer))


_Event = CFUNCTYPE(c_int, POINTER(_PmixProcess))
_Abort = CFUNCTYPE(c_int, POINTER(_PmixProcess), pointer, c_int)
_Release = CFUNCTYPE(None, pointer)
_Gathered = CFUNCTYPE(None, c_int, c_char_p, c_size_t, pointer, _Release, pointer)
_Fence = CFUNCTYPE(
    c_int, POINTER(_PmixProcess), c_size_t, pointer, c_size_t, pointer, c_size_t, _Gathered, pointer
)
_Fact = tuple[str, int, Any]


class PmixServer:
    """This is the server of one node. It raises OSError if there is no libpmix from 4.2 on."""

    def __init__(self, step: SlurmStep, share: Share, exchange: MpiExchange, folder: str) -> None:
        self._step, self._exchange = step, exchange
        self._library = library = ctypes.CDLL("libpmix.so.2", ctypes.RTLD_GLOBAL)
        if not hasattr(library, "PMIx_Info_list_start"):
            raise OSError("libpmix is too old")
        library.PMIx_Info_list_start.restype = pointer
        ids = (step.env.get("SLURM_JOB_ID"), os.environ.get("SLACKTIDE_ATTEMPT"), step.facts.step)
        self._namespace = f"slacktide.{'.'.join(map(str, ids))}".encode()
        # The library keeps pointers to these.
        self._answers: dict[int, bytes] = {}
        self._release = _Release(self._forget)
        self._functions = (
            _Event(self._on_connected),
            _Event(self._on_finalized),
            _Abort(self._on_abort),
            _Fence(self._on_fence),
        )
        self._table = (pointer * _TABLE_SIZE)(*(ctypes.cast(f, pointer) for f in self._functions))
        own = self._array([("srvr.tmpdir", _STRING, folder), ("hname", _STRING, share.node)])
        self._call("server_init", self._table, pointer(own.items), c_size_t(own.size))
        facts = self._array(self._facts(share, folder))
        self._call(
            "server_register_nspace",
            *(self._namespace, len(share.ranks), pointer(facts.items), c_size_t(facts.size)),
            *(None, None),
        )

    def connect(self, rank: int) -> dict[str, str]:
        """The task's variables."""
        process = byref(_PmixProcess(self._namespace, rank))
        self._call("server_register_client", process, os.geteuid(), os.getegid(), None, None, None)
        entries = POINTER(c_char_p)()
        self._call("server_setup_fork", process, byref(entries))
        env: dict[str, str] = {}
        while entry := entries[len(env)]:
            name, _, value = os.fsdecode(entry).partition("=")
            env[name] = value
        return env

    def _facts(self, own: Share, folder: str) -> Iterable[_Fact]:
        step = self._step
        for name in ("univ.size", "job.size", "max.size"):
            yield name, _UINT32, step.tasks
        yield "jobid", _STRING, self._namespace.decode()
        yield "job.napps", _UINT32, 1
        yield "local.size", _UINT32, len(own.ranks)
        yield "lpeers", _STRING, _joined(own.ranks)
        yield "lldr", _PROC_RANK, own.ranks[0]
        yield "tmpdir", _STRING, folder
        yield "nsdir", _STRING, folder
        for name, generate, text in (
            ("nmap", "generate_regex", ",".join(share.node for share in step.shares)),
            ("pmap", "generate_ppn", ";".join(_joined(share.ranks) for share in step.shares)),
        ):
            self._call(generate, text.encode(), byref(regex := pointer()))
            yield name, _REGEX, regex
        for node, share in enumerate(step.shares):
            for local, rank in enumerate(share.ranks):
                about = [
                    ("rank", _PROC_RANK, rank),
                    ("grank", _PROC_RANK, rank),
                    ("apprank", _PROC_RANK, rank),
                    ("appnum", _UINT32, 0),
                    ("lrank", _UINT16, local),
                    ("nrank", _UINT16, local),
                    ("nodeid", _UINT32, node),
                    ("hname", _STRING, share.node),
                ]
                yield "pdata", _DATA_ARRAY, self._array(about)

    def _array(self, facts: Iterable[_Fact]) -> _Array:
        items = pointer(self._library.PMIx_Info_list_start())
        for name, kind, value in facts:
            self._call("Info_list_add", items, f"pmix.{name}".encode(), _PASSED[kind](value), kind)
        self._call("Info_list_convert", items, byref(array := _Array()))
        self._library.PMIx_Info_list_release(items)
        return array

    def _call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, f"PMIx_{function}")(*arguments)
        if status not in (0, _DONE_ALREADY):
            raise OSError(f"PMIx_{function} failed with {status}")

    def _on_connected(self, process: Any) -> int:
        self._exchange.begin(process[0].rank)
        return _DONE_ALREADY

    def _on_finalized(self, process: Any) -> int:
        self._exchange.finalized.add(process[0].rank)
        return _DONE_ALREADY

    def _on_abort(self, process: Any, _object: object, code: int) -> int:
        self._exchange.abort(process[0].rank, code)
        return 0

    def _on_fence(self, processes: Any, count: int, *rest: Any) -> int:
        _, _, data, size, gathered, context = rest
        ranks: Sequence[int] = sorted(process.rank for process in processes[:count])
        # The highest numbers stand for all ranks.
        if ranks[-1] >= self._step.tasks:
            ranks = range(self._step.tasks)

        def answer(parts: Sequence[bytes]) -> None:
            self._answers[context] = whole = b"".join(parts)
            gathered(0, whole, len(whole), context, self._release, context)

        self._exchange.fence("pmix", ranks, ctypes.string_at(data, size), answer)
        return 0

    def _forget(self, context: int) -> None:
        self._answers.pop(context, None)


def _joined(ranks: Iterable[int]) -> str:
    return ",".join(map(str, ranks))
