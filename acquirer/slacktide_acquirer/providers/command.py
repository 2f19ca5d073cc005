"""This provider reaches any cloud, through three commands of the operator's."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from slacktide._formats.units import format_duration, format_size
from slacktide_acquirer.config import CommandTable
from slacktide_acquirer.events import Listing
from slacktide_acquirer.providers import JOIN_VARIABLE, InDoubt, ProviderError, last_words

_MAX_OUTPUT_BYTES = 16 * 2**20
_CHECK_SECONDS = 0.1


class CommandProvider:
    def __init__(self, table: CommandTable, prefix: str, folder: Path, timeout: float) -> None:
        self._table = table
        self._prefix = prefix
        self._folder = folder
        self._timeout = timeout

    def create(self, name: str, invite: str) -> None:
        self._run(self._table.create, {"SLACKTIDE_NODE": name, JOIN_VARIABLE: invite})

    def delete(self, name: str) -> None:
        self._run(self._table.delete, {"SLACKTIDE_NODE": name})

    def list(self) -> Listing:
        """The names are picked out of any text: lines, a table or JSON."""
        printed = self._run(self._table.list, {}).decode(errors="replace").lower()
        ours = rf"(?<![\w-]){re.escape(self._prefix)}-[0-9]+(?![\w-])"
        return Listing(frozenset(re.findall(ours, printed)))

    def _run(self, command: Sequence[str], variables: dict[str, str]) -> bytes:
        # Files, since something that the command leaves running would hold a pipe open.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            try:
                child = subprocess.Popen(
                    command,
                    env={**os.environ, "SLACKTIDE_POOL": self._prefix, **variables},
                    cwd=self._folder,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
            except OSError as error:
                raise ProviderError(f"cannot run {command[0]}: {error.strerror}") from None
            if trouble := self._wait(child, (stdout, stderr)):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
                raise InDoubt(f"{command[0]} {trouble}")
            if child.returncode < 0:
                raise InDoubt(f"{command[0]} was killed by signal {-child.returncode}")
            if child.returncode:
                words = last_words(_content(stderr) or _content(stdout))
                raise ProviderError(f"{command[0]} exited with code {child.returncode}: {words}")
            return _content(stdout)

    def _wait(self, child: subprocess.Popen[bytes], outputs: Sequence[IO[bytes]]) -> str | None:
        """Returns why it is to be stopped, if it is."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_CHECK_SECONDS)
            if any(os.fstat(output.fileno()).st_size > _MAX_OUTPUT_BYTES for output in outputs):
                return f"printed more than the limit of {format_size(_MAX_OUTPUT_BYTES)}"
            if child.returncode is not None:
                return None
        return f"did not end within the provider_timeout of {format_duration(self._timeout)}"


def _content(output: IO[bytes]) -> bytes:
    return os.pread(output.fileno(), _MAX_OUTPUT_BYTES, 0)
