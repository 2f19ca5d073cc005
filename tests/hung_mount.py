"""A real FUSE mount that never answers, in a mount namespace of its own."""

import contextlib
import os
import struct
import subprocess
import sys

import pytest

_HOLDER = """
import ctypes, os, sys
folder, device = sys.argv[1:]
options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other"
if not ctypes.CDLL(None).mount(b"hung", folder.encode(), b"fuse", 0, options.encode()):
    os.close(int(device))
    print(flush=True)
    sys.stdin.read()
"""


class HungMount:
    """Only a command that is run behind `launcher` sees it."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        if not os.access("/dev/fuse", os.W_OK) or os.geteuid():
            pytest.skip("needs root and /dev/fuse")
        self._device = open("/dev/fuse", "r+b", buffering=0)  # noqa: SIM115
        device = self._device.fileno()
        self._holder = subprocess.Popen(
            ["unshare", "--mount", sys.executable, "-I", "-S", "-c", _HOLDER, folder, str(device)],
            pass_fds=[device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            self.close()
            pytest.skip("needs the right to mount a FUSE file system")
        self.launcher = ["nsenter", f"--mount=/proc/{self._holder.pid}/ns/mnt", "--wd=."]

    def swallow_a_request(self):
        """Whoever made it then waits in the kernel, where not even SIGKILL reaches it."""
        _, _, unique = struct.unpack_from("IIQ", self._device.read(2**20))
        greeting = struct.pack("IIIIHHI", 7, 31, 0, 0, 0, 0, 4096).ljust(64, b"\0")
        self._device.write(struct.pack("IiQ", 16 + len(greeting), 0, unique) + greeting)
        self._device.read(2**20)

    def give_up(self):
        """Every request fails from now on."""
        self._device.close()

    def close(self):
        self.give_up()
        self._holder.communicate()


def hung_mount(folder):
    return contextlib.closing(HungMount(folder))
