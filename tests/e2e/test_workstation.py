"""`--idle-only` with real tasks and a real owner.

Other tests keep this machine busy, so the agent gets a view of its own: a PID namespace, and a
/proc/stat that shows no CPU time spent. It can then tell the owner only by its runnable threads,
as it must when tasks leave the owner no time.
"""

import contextlib
import os
import subprocess

import pytest

from tests.harness import SLACKTIDE, eventually
from tests.hosts import why_impossible

SPIN = ["sh", "-c", "while :; do :; done"]


def test_the_owner_gets_a_saturated_core_and_the_task_resumes_afterwards(cluster):
    if reason := why_impossible():
        pytest.skip(reason)
    cluster.start('[agent]\nidle_after = "1s"')
    (cluster.folder / "stat").write_text("procs_running 99\n")
    cpu = str(min(os.sched_getaffinity(0)))
    agent = [
        *SLACKTIDE,
        "agent",
        "--idle-only",
        "--name=desk",
        "--work-dir=desk",
        f"--config={cluster.config}",
    ]
    # Each line on standard input starts the owner's work, or ends it.
    script = (
        'mount --bind stat /proc/stat; "$@" & read; (while :; do :; done) & read; kill $!; read'
    )
    with (cluster.folder / "desk.log").open("w") as log:
        desk = subprocess.Popen(
            [
                "taskset",
                "-c",
                cpu,
                "unshare",
                "--pid",
                "--fork",
                "--kill-child",
                "--mount-proc",
                "bash",
                "-c",
                script,
                "-",
                *agent,
            ],
            stdin=subprocess.PIPE,
            stderr=log,
            env=cluster.env,
            cwd=cluster.folder,
            bufsize=0,
        )

    def desk_has(cores, running, suspended):
        [node] = cluster.client.nodes()
        return (node.cores, node.running_tasks, node.suspended_tasks) == (cores, running, suspended)

    with desk, contextlib.closing(desk.stdin):
        cluster.wait_for_node("desk")
        job = cluster.submit(SPIN, memory="16M")
        eventually(lambda: next(iter(job.tasks())).state == "running")
        eventually(lambda: desk_has(1, 1, 0))
        desk.stdin.write(b"\n")
        eventually(lambda: desk_has(0, 0, 1))
        desk.stdin.write(b"\n")
        eventually(lambda: desk_has(1, 1, 0))
        assert next(iter(job.tasks())).attempts == 1
