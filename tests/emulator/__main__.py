"""Boots each Debian in QEMU, one after another, and runs `checks.py` there."""

import argparse
import fcntl
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.emulator import image
from tests.emulator.checks import CHECKS, PASSED

_TOOLS = {
    "mmdebstrap": "mmdebstrap",
    "qemu-system-x86_64": "qemu-system-x86",
    "mke2fs": "e2fsprogs",
}
_GUEST_SECONDS = 7200


def main():
    parser = argparse.ArgumentParser("make hosts", description=__doc__)
    parser.add_argument("suites", nargs="*", default=["bookworm", "trixie", "sid"])
    parser.add_argument("--only", action="append", choices=CHECKS, help="run just this check")
    parser.add_argument(
        "--busy-host",
        action="store_true",
        help="emulate one CPU whose clock counts instructions, so that no load trips a time limit",
    )
    parser.add_argument("--cache", type=Path, default="/var/cache/slacktide-hosts")
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("this needs root, to build the guests")
    if missing := [package for tool, package in _TOOLS.items() if not shutil.which(tool)]:
        parser.error(f"first run: apt-get install {' '.join(missing)}")
    os.umask(0o022)
    # A guest's root has set-user-id programs, which this machine's users must not reach.
    options.cache.mkdir(0o700, parents=True, exist_ok=True)
    outcomes = {suite: _try(suite, options) for suite in options.suites}
    for suite, outcome in outcomes.items():
        print(f"{suite}: {outcome}")
    return not all(outcome.startswith("passed") for outcome in outcomes.values())


def _try(suite, options):
    cache, checks = options.cache.resolve(), options.only or []
    print(f"== {suite}", flush=True)
    began, log = time.monotonic(), cache / f"{suite}.log"
    with (cache / f"{suite}.lock").open("w") as lock, TemporaryDirectory(dir=cache) as folder:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            root = image.debian_root(cache, suite)
            image.install(root)
            image.write_disk(root, disk := Path(folder, "disk"), checks)
        except subprocess.CalledProcessError as error:
            return f"not run, since {error.cmd[0]} failed"
        passed = _boot(root, disk, log, _machine(options.busy_host))
    return f"passed in {time.monotonic() - began:.0f} s" if passed else f"failed: see {log}"


def _machine(busy_host):
    # Some virtual machines have the device, but no processor that can use it.
    flags = Path("/proc/cpuinfo").read_text()
    if os.access("/dev/kvm", os.W_OK) and re.search(r"\b(vmx|svm)\b", flags):
        return "-accel kvm -cpu host -smp 2"
    # With a clock that counts instructions, QEMU 7.2 never lets Linux 6.1 start a second CPU.
    return "-accel tcg -cpu Nehalem " + ("-icount shift=0 -smp 1" if busy_host else "-smp 2")


def _boot(root, disk, log, machine):
    [kernel], [initrd] = root.glob("boot/vmlinuz-*"), root.glob("boot/initrd.img-*")
    boot = (
        "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off "
        "systemd.wants=checks.service systemd.mask=serial-getty@ttyS0.service"
    )
    command = [
        *("timeout", "--foreground", str(_GUEST_SECONDS), "qemu-system-x86_64"),
        *f"{machine} -m 1536 -nodefaults -nic none -display none -no-reboot".split(),
        *("-kernel", kernel, "-initrd", initrd, "-append", boot),
        *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
        *("-serial", f"file:{log}", "-serial", "stdio"),
    ]
    passed = False
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as guest:
        for line in guest.stdout:
            print(text := line.decode(errors="replace").rstrip(), flush=True)
            passed |= text == PASSED
    return passed


sys.exit(main())
