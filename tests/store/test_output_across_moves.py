"""A reader follows a task that really moves, and whose old nodes are gone."""

import hashlib
import shutil
import signal
import subprocess
import sys

from tests.harness import eventually

# It writes its part, which ends within a line, and then waits to be moved.
PROGRAM = """
import os, pathlib, signal, sys
state = pathlib.Path(os.environ["SLACKTIDE_CHECKPOINT"], "part")
part = int(state.read_text()) if state.exists() else 0
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
sys.stdout.write(f"{part} of a line\\n" * [2_000_000, 1, 100_000][part] + "cut")
sys.stdout.flush()
if part < 2:
    state.write_text(str(part + 1))
    pathlib.Path(f"wrote-{part}").touch()
    signal.sigwait([signal.SIGTERM])
"""
PARTS = [
    f"{part} of a line\n".encode() * n + b"cut" for part, n in enumerate([2_000_000, 1, 100_000])
]


def test_run_carries_on_across_moves_however_far_behind_its_reader_is(cluster):
    cluster.start("[agent]\nlog_limit = '2M'", n0=1)
    run = subprocess.Popen(
        [*cluster.program, "run", "--checkpoint", "self", "--", sys.executable, "-c", PROGRAM],
        env=cluster.env,
        cwd=cluster.folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    # The rest of the first part waits on its node, and is more than a log's limit.
    first = run.stdout.read(len(PARTS[0]) - 5 * 2**20)
    for part in range(2):
        eventually((cluster.folder / f"wrote-{part}").exists)
        cluster.agents[f"n{part}"].send_signal(signal.SIGQUIT)
        cluster.agents[f"n{part}"].wait(60)
        shutil.rmtree(cluster.folder / f"n{part}")
        if part:
            # A sweep takes the replaced checkpoint, and spares the one that waits for a node.
            eventually(lambda: len(list(cluster.home.glob("state/store/*/checkpoint-*"))) == 1)
        cluster.start_agent(f"n{part + 1}", 1)
    rest, said = run.stdout.read(), run.stderr.read()
    assert run.wait() == 0, said
    assert hashlib.sha256(first + rest).digest() == hashlib.sha256(b"".join(PARTS)).digest()
    assert b"started again" not in said
    eventually(lambda: not list(cluster.home.glob("state/store/*/checkpoint-*")))
