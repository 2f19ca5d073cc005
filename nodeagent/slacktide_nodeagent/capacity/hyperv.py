"""This module reads a Harvest VM's cores, which its host writes to Hyper-V's pool file.

The VM's CPUs all stay online. The file is a row of records, each a key and a value that are padded
with NUL. The kernel's `hv_kvp_daemon` empties it and writes it again, under a POSIX lock.
"""

import fcntl
import os
import re
import struct
import time

VARIABLE = "SLACKTIDE_HYPERV_POOL"
_DEFAULT_PATH = "/var/lib/hyperv/.kvp_pool_0"
_KEY = b"CurrentCoreCount"
_RECORD = struct.Struct("512s2048s")
_MAX_RECORDS = 1024
_NUMBER = re.compile(rb"[0-9]{1,6}(\.[0-9]*)?")
# A count that is missing for longer than this is not just being rewritten.
_REWRITE_SECONDS = 5.0


class HyperVPool:
    """This is the pool file, with the last count of cores that it held."""

    def __init__(self) -> None:
        self.path = os.environ.get(VARIABLE) or _DEFAULT_PATH
        # None until the file has held a count. On any other machine it never does.
        self.millicores: int | None = None
        # Empty unless the file should give a count, and does not.
        self.trouble = ""
        self._counted_at = 0.0

    def look(self) -> None:
        try:
            count = _count_in(self._read())
        except BlockingIOError:
            self._miss("stays locked")
        except FileNotFoundError:
            self._miss("does not exist", is_normal=self.path == _DEFAULT_PATH)
        except OSError as error:
            self._miss(f"cannot be read: {error.strerror}")
        else:
            if count is None:
                self._miss("holds no count of cores", is_normal=True)
            elif _NUMBER.fullmatch(count):
                self.millicores, self.trouble = round(float(count) * 1000), ""
                self._counted_at = time.monotonic()
            else:
                self._miss("holds a count of cores that is not a number")

    def _read(self) -> bytes:
        # A FIFO must not block the agent.
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            # At the start, a whole record of a locked file is better than no count at all.
            if self.millicores is not None:
                fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return os.read(descriptor, _MAX_RECORDS * _RECORD.size)
        finally:
            os.close(descriptor)

    def _miss(self, cause: str, *, is_normal: bool = False) -> None:
        """It `is_normal` on a machine that has never had a count."""
        if self.millicores is None:
            matters = not is_normal
        else:
            matters = time.monotonic() > self._counted_at + _REWRITE_SECONDS
        self.trouble = f"Hyper-V's pool file {self.path} {cause}" if matters else ""


def _count_in(pool: bytes) -> bytes | None:
    """A record that is cut short may hold the 1 of 16. Old bytes may follow a NUL."""
    for key, value in _RECORD.iter_unpack(pool[: len(pool) - len(pool) % _RECORD.size]):
        if key.partition(b"\0")[0] == _KEY:
            return bytes(value.partition(b"\0")[0].strip())
    return None
