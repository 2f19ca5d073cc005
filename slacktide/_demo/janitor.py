"""Removes the demo's cluster and folder once the demo is gone, even if it was killed outright."""

import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from slacktide.errors import Refused


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """A private folder, whose `home` may hold a local cluster."""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        # Out of reach of Ctrl-C, and of a signal to the demo's process group.
        start_new_session=True,
    ) as janitor:
        assert janitor.stdin
        assert janitor.stdout
        try:
            if not (folder := janitor.stdout.readline().rstrip("\n")):
                raise Refused("cannot make a temporary folder: set TMPDIR to a writable one")
            yield Path(folder)
        finally:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            janitor.stdin.close()
            janitor.wait()


def _main() -> None:
    folder = Path(tempfile.mkdtemp(prefix="slacktide-demo-"))
    try:
        with contextlib.suppress(BrokenPipeError), open(1, "w", closefd=False) as demo:
            print(folder, file=demo)
        # Only the demo holds the other end.
        sys.stdin.read()
        from slacktide._client.local_cluster import LocalCluster

        LocalCluster(folder / "home").stop()
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    _main()
