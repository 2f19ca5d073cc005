"""Makes a process that runs Python in its maker's memory and then execs, as after vfork(2).

A fork costs more than a whole tiny task. But a process that called execve from Python would leave
the shared interpreter in the middle of that call. So its Python only returns the arguments, and
the C library goes on from there to execve, as makecontext(3) arranges.
"""

import ctypes
import mmap
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence

_CLONE_VM, _CLONE_VFORK, _CLONE_PARENT, _CLONE_PARENT_SETTID = 0x100, 0x4000, 0x8000, 0x100000
_FLAGS = _CLONE_VFORK | _CLONE_PARENT | _CLONE_PARENT_SETTID | signal.SIGCHLD
_STACK_BYTES = 2**20
FAILED_CODE = 126
_ENCODING = sys.getfilesystemencoding()

_libc = ctypes.CDLL(None)
_c_function = ctypes.CFUNCTYPE(None, use_errno=True)
# The path, argv and envp of execve(2).
ExecArguments = tuple[bytes, object, object]


class _Context(ctypes.Structure):
    """A `ucontext_t` with a stack. When its function returns, that of the next one is called."""

    _fields_ = (
        ("flags", ctypes.c_ulong),
        ("next", ctypes.c_void_p),
        ("stack", ctypes.c_void_p),
        ("stack_flags", ctypes.c_int),
        ("stack_bytes", ctypes.c_size_t),
        # More than any machine needs.
        ("registers", ctypes.c_char * 16384),
    )

    def __init__(self, then: "_Context | None") -> None:
        self.reference, self._memory, self._then = ctypes.byref(self), _new_stack(), then
        _libc.getcontext(self.reference)
        self.stack, self.stack_bytes = ctypes.addressof(self._memory), _STACK_BYTES
        self.next = then and ctypes.addressof(then)


class Vfork:
    """Makes such processes, one at a time, as children of the caller's parent.

    Each calls `prepare`, and execs what that returns. If it returns None, or once `on_failure` has
    had the errno of the exec, it exits with `FAILED_CODE`. The kernel first sets `pid`.
    """

    def __init__(
        self,
        prepare: Callable[[], ExecArguments | None],
        on_failure: Callable[[int], None],
        pid: ctypes.c_int,
    ) -> None:
        self._prepare, self._on_failure, self._pid = prepare, on_failure, ctypes.byref(pid)
        self._top = ctypes.byref(_new_stack(), _STACK_BYTES)
        if not hasattr(_libc, "makecontext"):
            # As with musl. Each process then gets a copy of the memory, which is slower.
            self._first, self._entry = None, _c_function(self._run_in_a_copy)
            return
        exiting = _Context(None)
        _libc.makecontext(exiting.reference, _libc._exit, 1, FAILED_CODE)
        self._failing = _Context(exiting)
        self._execing = _Context(self._failing)
        self._first = _Context(self._execing)
        self._entry, self._report = _c_function(self._plan_exec), _c_function(self._fail)
        # What `_execing` is ready to exec. The C library has only pointers to it.
        self._planned: ExecArguments | None = None

    def __call__(self) -> int:
        """Returns the pid, or -1, once the process has exec'd or ended.

        If it was killed while it ran Python, the caller's memory may be in any state.
        """
        if self._first is None:
            return int(_libc.clone(self._entry, self._top, _FLAGS, None, self._pid))
        # A context whose function has returned must be made again.
        _libc.makecontext(first := self._first.reference, self._entry, 0)
        if not self._planned:
            _libc.makecontext(self._failing.reference, self._report, 0)
        return int(_libc.clone(_libc.setcontext, self._top, _FLAGS | _CLONE_VM, first, self._pid))

    def _plan_exec(self) -> None:
        if arguments := self._prepare():
            if arguments != self._planned:
                _libc.makecontext(self._execing.reference, _libc.execve, 3, *arguments)
                self._planned = arguments
        else:
            self._planned = None
            _libc.makecontext(self._execing.reference, _libc._exit, 1, FAILED_CODE)

    def _fail(self) -> None:
        self._planned = None
        self._on_failure(ctypes.get_errno())

    def _run_in_a_copy(self) -> None:
        if arguments := self._prepare():
            ctypes.CDLL(None, use_errno=True).execve(*arguments)
            self._fail()
        os._exit(FAILED_CODE)


class ExecEncoder:
    """Encodes the arguments of execve, except for what they share with the last ones."""

    def __init__(self) -> None:
        self._command: Sequence[str] | None = None
        self._env: tuple[object, ...] = ()
        self._own_values: list[str | None] = []

    def encode(
        self, path: str, command: Sequence[str], env: Mapping[str, str], own_env: Mapping[str, str]
    ) -> ExecArguments:
        """`own_env` is laid over `env`. Raises ValueError for what C cannot be given."""
        if command != self._command:
            self._argv, self._command = _c_array([*map(_encode, command)]), command
        if (basis := (env, list(own_env))) != self._env:
            if any("=" in name[1:] for name in (*env, *own_env)):
                raise ValueError("illegal environment variable name")
            shared = [f"{name}={value}" for name, value in env.items() if name not in own_env]
            self._envp, self._env = _c_array([b""] * len(own_env) + [*map(_encode, shared)]), basis
            self._own_values = [None] * len(own_env)
        for place, (name, value) in enumerate(own_env.items()):
            if value != self._own_values[place]:
                self._envp[place], self._own_values[place] = _encode(f"{name}={value}"), value
        return _encode(path), self._argv, self._envp


def _encode(word: str) -> bytes:
    if "\0" in word:
        raise ValueError("embedded null byte")
    return word.encode(_ENCODING, "surrogateescape")


def _c_array(words: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * (len(words) + 1))(*words)


def _new_stack() -> ctypes.c_char:
    return ctypes.c_char.from_buffer(mmap.mmap(-1, _STACK_BYTES, mmap.MAP_PRIVATE))
