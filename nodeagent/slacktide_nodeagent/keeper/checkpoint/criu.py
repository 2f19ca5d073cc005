"""This runs CRIU as a task's account, with a deadline, and puts its refusals in plain words.

CRIU then opens files with the user's rights only. Its capabilities keep the user from tracing it
or looking into it through /proc, and it gets the image as a descriptor, below a folder that the
user cannot enter.
"""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Sequence

from slacktide_nodeagent.keeper import cgroup
from slacktide_nodeagent.keeper.checkpoint import linux
from slacktide_nodeagent.keeper.checkpoint.orders import CannotMove, CriuInterrupted, CriuOrder

_CAPABILITIES = (linux.CAP_CHECKPOINT_RESTORE, linux.CAP_SYS_PTRACE, linux.CAP_SETPCAP)
_OPTIONS = (
    "--no-default-config",
    # The folder of plug-ins must exist, and this one can hold none.
    "--libdir=/proc/sys",
    "--unprivileged",
    "--manage-cgroups=ignore",
    "--file-locks",
    "--leave-stopped",
)
_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}
_ERROR = re.compile(r"Error \(.*?\): (.*)")
_MOST_CAUSE_CHARACTERS = 300
_CAUSES = {
    r"Connected TCP socket|In-flight connection|TCP.*[Rr]epair": "it has a network connection open",
    # CRIU 4.1 asks every socket for an option that newer kernels have for Unix sockets only.
    r"sockets: Can't get 1:16 opt": "it has a network connection or socket open",
    r"send_fds failed \(-22\)": "it uses io_uring",
    r"[Ee]xternal socket|half of stream unix": "it has a socket to a process outside the task",
    r"Can't dump file \d+ of that type.*": "it uses a device, such as a GPU, or io_uring",
    r"Can't handle non-regular mapping": "it has mapped a device, such as a GPU, or io_uring",
    r"SysV|sysvipc": "it uses System V shared memory",
    r"tty:|shell-job": "it has a terminal open",
    r"Can't dump ghost file (\S+)": r"it holds the deleted file \1, which is too large",
    r"File (.+) has bad size": r"the file /\1 has changed size since the task was saved",
    r"File (.+) has bad (?:build-ID|mode)": r"the file /\1 is not the same on this node",
    r"Can't open file (.+) on restore: (.*)": r"the file /\1 cannot be opened on this node: \2",
    r"Can't bind inet socket": "a port that it listens on is in use on this node",
    r"[Cc]an't set (?:posix |flock )?lock": "another process has locked one of its files",
    r"CPU (?:capabilities|xfeatures)|FPU": "this node's CPU lacks features that it may use",
    r"vdso": "this CRIU is too old for this kernel",
}


def find_criu() -> str:
    if os.geteuid():
        raise CannotMove("the agent does not run as root")
    if not (path := shutil.which("criu")):
        raise CannotMove("CRIU is not installed")
    return os.path.abspath(path)


def run(
    order: CriuOrder,
    arguments: list[str],
    folder: int,
    seconds: float,
    keep: Sequence[int] = (),
    entrances: Sequence[str] = (),
) -> None:
    """`folder` is a descriptor of the folder for CRIU's files. CRIU also inherits `keep`."""

    def prepare() -> None:
        for entrance in entrances:
            cgroup.write(entrance, 0)
        if order.uid:
            linux.become(order.uid, order.gid, order.groups, _CAPABILITIES)
        linux.signal_at_parents_death(signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    with open(linux.memory_file("log"), "w+", errors="replace") as log:
        try:
            code = subprocess.run(
                [find_criu(), *arguments, *_OPTIONS, f"--images-dir=/proc/self/fd/{folder}"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=_ENVIRONMENT,
                pass_fds=(folder, *keep),
                preexec_fn=prepare,
                start_new_session=True,
                timeout=max(seconds, 0),
            ).returncode
        except subprocess.TimeoutExpired:
            raise CriuInterrupted(f"CRIU did not finish in {order.timeout_seconds:g} s") from None
        except subprocess.SubprocessError:
            raise CannotMove("the agent may not give CRIU the capabilities that it needs") from None
        if code < 0:
            raise CriuInterrupted(f"CRIU was killed by signal {-code}")
        if code:
            log.seek(0)
            raise CannotMove(cause(log.read().splitlines()))


def cause(log: Sequence[str]) -> str:
    """The result may hold names that the user chose."""
    if any("unrecognized option" in line for line in log):
        return "this CRIU is too old: 4.1.1 works"
    errors = [found[1] for line in log if (found := _ERROR.search(line))]
    if any("No space left" in error or "quota exceeded" in error for error in errors):
        return "the disk for its checkpoint is full"
    for error in errors:
        for pattern, words in _CAUSES.items():
            if found := re.search(pattern, error):
                return found.expand(words)[:_MOST_CAUSE_CHARACTERS]
    return f"CRIU says: {'; '.join(errors[:3] or log[-1:])}"[:_MOST_CAUSE_CHARACTERS]
