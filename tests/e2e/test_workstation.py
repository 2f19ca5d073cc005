"""`--idle-only` with real tasks and a real owner.

Other tests keep this machine busy, so the agent gets a view of its own: a PID namespace, and a
/proc/stat that shows no CPU time spent. It can then tell the owner only by its runnable threads,
as it must when tasks leave the owner no time.
"""

import os

import pytest

from tests.cgroups import is_frozen
from tests.harness import eventually
from tests.hosts import why_impossible

SPIN = ["sh", "-c", "while :; do :; done"]


def test_the_owner_gets_a_saturated_core_and_the_task_resumes_afterwards(cluster):
    if reason := why_impossible():
        pytest.skip(reason)
    cluster.start('[agent]\nidle_after = "1s"')
    (cluster.folder / "stat").write_text("procs_running 99\n")
    owner = cluster.folder / "owner"
    os.mkfifo(owner)
    # Each line sent to the pipe starts the owner's work, or ends it.
    script = (
        'exec <>owner; mount --bind stat /proc/stat; "$@" & '
        "read; (while :; do :; done) & read; kill $!; wait"
    )
    # The namespace cannot end while cgroup v1 holds a task frozen, so the cluster closes it.
    cluster.launchers["desk"] = [
        *("taskset", "-c", str(min(os.sched_getaffinity(0)))),
        *("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c", script, "-"),
    ]
    cluster.spawn(
        "desk", "agent", "--idle-only", "--name=desk", "--work-dir=desk", "--config", cluster.config
    )
    cluster.wait_for_node("desk")
    job = cluster.submit(SPIN, memory="16M", env={"SPINS": "yes"})
    [task] = eventually(lambda: [p for p in cluster.processes() if "SPINS" in p.info["environ"]])

    def desk_has(cores, running, suspended):
        [node] = cluster.client.nodes()
        return (node.cores, node.running_tasks, node.suspended_tasks) == (cores, running, suspended)

    eventually(lambda: next(iter(job.tasks())).state == "running" and desk_has(1, 1, 0))
    owner.write_text("\n")
    eventually(lambda: desk_has(0, 0, 1) and is_frozen(task))
    owner.write_text("\n")
    eventually(lambda: desk_has(1, 1, 0) and not is_frozen(task))
    assert next(iter(job.tasks())).attempts == 1
