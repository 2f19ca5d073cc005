"""The node's cores and memory, from whichever source the operator chose."""

import asyncio
import contextlib
import math
import os
import signal
import time

import structlog

from slacktide._formats.located import located
from slacktide._formats.units import format_cores, parse_cores
from slacktide.errors import InvalidInput
from slacktide_nodeagent.capacity.host import Host, group_kill_cgroups, group_kill_margin
from slacktide_nodeagent.capacity.hyperv import HyperVPool
from slacktide_nodeagent.config import AgentSettings
from slacktide_nodeagent.keeper.memory import DAEMON_BYTES

log = structlog.get_logger()

_KERNEL_SHARE = 0.02
_MAX_ANSWER_BYTES = 1024
# Less often than cores, since these reads are much of what an idle agent costs.
_MEMORY_SECONDS = 0.7
_COMMAND_PAUSE_SECONDS = 0.5
_COMMAND_TIMEOUT_SECONDS = 10


class Gauge:
    """The source of the node's size, which keeps the last good reading if one fails."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._host = Host()
        self._millicores: int | None = settings.cores
        self.pool = HyperVPool()
        self.is_killed_whole = bool(group_kill_cgroups())
        # What the node takes from its whole host, though it is a pod with a share of that.
        self.unlimited = self._unlimited_in_a_pod()
        self._failure = ""
        self._memory_bytes = 0
        self._memory_due = 0.0
        self._memory_shrank_at = -math.inf

    @property
    def remark(self) -> str:
        if trouble := self._failure or self.pool.trouble:
            return f"its cores may be out of date: {trouble}"
        taken = self.unlimited
        return taken and f"its pod has no limit, so it offers all of its host's {taken}"

    @property
    def source(self) -> str:
        """Where the last reading of the cores came from."""
        if self._settings.cores_file is not None:
            return f"the file {self._settings.cores_file}"
        if self._settings.cores_command is not None:
            return "the cores command"
        if self._settings.cores is not None:
            return "the configuration"
        kernel = "the online CPUs, affinity, cpuset and quotas"
        return kernel if self.pool.millicores is None else f"{self.pool.path}, within {kernel}"

    async def first_reading(self) -> None:
        """Raises InvalidInput, since there is no good value to fall back on yet."""
        if self._settings.cores_file is not None:
            self._millicores = _read_file(self._settings.cores_file)
        elif self._settings.cores_command is not None:
            self._millicores = await _run_command(self._settings.cores_command)

    def reading(self) -> tuple[int, int]:
        """Millicores, and bytes of memory."""
        if self._settings.cores_file is not None:
            try:
                self._accept(_read_file(self._settings.cores_file))
            except InvalidInput as error:
                self._reject(error)
        millicores = self._millicores
        if millicores is None:
            millicores = self._host.millicores(os.sched_getaffinity(0))
            self.pool.look()
            if self.pool.millicores is not None:
                millicores = min(millicores, self.pool.millicores)
        return millicores, self.memory_bytes()

    def memory_bytes(self) -> int:
        if time.monotonic() >= self._memory_due:
            self._read_memory()
        margin = group_kill_margin(self._memory_bytes) if self.is_killed_whole else 0
        return self._settings.memory or offered_of(self._memory_bytes - margin)

    def memory_shrank_at(self) -> float:
        """By a fresh look at the host, whatever the node offers."""
        self._read_memory()
        return self._memory_shrank_at

    async def follow_command(self) -> None:
        assert self._settings.cores_command is not None
        while True:
            await asyncio.sleep(_COMMAND_PAUSE_SECONDS)
            try:
                self._accept(await _run_command(self._settings.cores_command))
            except InvalidInput as error:
                self._reject(error)

    def _unlimited_in_a_pod(self) -> str:
        """A pod's requests cannot be read from inside it: their form as weights varies."""
        if "KUBERNETES_SERVICE_HOST" not in os.environ:
            return ""
        settings = self._settings
        sources = settings.cores, settings.cores_file, settings.cores_command
        is_set = {
            "cores": sources != (None, None, None) or self._host.limits_cores(),
            "memory": settings.memory is not None or self._host.limits_memory(),
        }
        return " and ".join(name for name in is_set if not is_set[name])

    def _read_memory(self) -> None:
        size, now = self._host.memory_bytes(), time.monotonic()
        if size < self._memory_bytes:
            self._memory_shrank_at = now
        self._memory_bytes, self._memory_due = size, now + _MEMORY_SECONDS

    def _accept(self, millicores: int) -> None:
        self._millicores, self._failure = millicores, ""

    def _reject(self, error: InvalidInput) -> None:
        if not self._failure:
            self._failure = str(error)
            cores = format_cores(self._millicores or 0)
            log.warning("keeping the last good number of cores", cores=cores, cause=error)


def offered_of(memory_bytes: int) -> int:
    """The rest is for the daemons, and for the kernel, whose needs grow with the machine."""
    kept_bytes = min(DAEMON_BYTES + int(memory_bytes * _KERNEL_SHARE), memory_bytes // 2)
    return (memory_bytes - kept_bytes) // 2**20 * 2**20


def _read_file(path: str) -> int:
    try:
        # A FIFO must not block the agent.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            answer = os.read(descriptor, _MAX_ANSWER_BYTES)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise InvalidInput(f"cannot read the cores file {path}: {error.strerror}") from None
    return _parse(answer, f"the cores file {path}")


async def _run_command(command: str) -> int:
    try:
        process = await asyncio.create_subprocess_shell(
            command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot start the cores command: {error}") from None
    assert process.stdout
    try:
        async with asyncio.timeout(_COMMAND_TIMEOUT_SECONDS):
            try:
                await process.stdout.readexactly(_MAX_ANSWER_BYTES)
            except asyncio.IncompleteReadError as whole:
                if code := await process.wait():
                    raise InvalidInput(f"the cores command failed with exit code {code}") from None
                return _parse(whole.partial, "the cores command")
        raise InvalidInput("the cores command printed far more than one number")
    except TimeoutError:
        raise InvalidInput(f"the cores command took over {_COMMAND_TIMEOUT_SECONDS} s") from None
    finally:
        if process.returncode is None or not process.stdout.at_eof():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await process.communicate()


def _parse(answer: bytes, source: str) -> int:
    with located(source):
        return parse_cores(answer.decode("utf-8-sig", errors="replace").strip()[:60])
