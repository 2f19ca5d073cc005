"""A node whose tasks and settings name a file system that never answers."""

import contextlib
import ctypes
import os
import signal

import psutil
import pytest

from slacktide.spec import JobSpec, StageSpec
from tests.harness import eventually
from tests.nodeagent.probes import finished, output

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

_DETACH = 2


@contextlib.contextmanager
def unserved_mount(folder):
    libc = ctypes.CDLL(None, use_errno=True)
    folder.mkdir()
    with open("/dev/fuse", "r+b", buffering=0) as device:
        options = f"fd={device.fileno()},rootmode=40000,user_id=0,group_id=0".encode()
        assert libc.mount(b"unserved", bytes(folder), b"fuse", 0, options) == 0, ctypes.get_errno()
        try:
            yield folder
        finally:
            libc.umount2(bytes(folder), _DETACH)


def fetchers(cluster):
    found = []
    for process in cluster.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [
                c for c in process.children() if "slacktide_nodeagent.inputs.fetcher" in c.cmdline()
            ]
    return found


def test_inputs_that_hang_hold_up_no_other_tasks_input(cluster, tmp_path):
    (tmp_path / "well").write_text("well")
    cluster.start('[agent]\nfetch_timeout = "10m"', n1=2)
    with unserved_mount(tmp_path / "hung") as hung:
        # As many as the agent starts at once.
        stage = StageSpec(
            command=["true"],
            each_input=[f"{hung}/{number}" for number in range(16)],
            cache=True,
            millicores=10,
        )
        stuck = cluster.client.submit(JobSpec(stages=[stage]))
        eventually(lambda: len(fetchers(cluster)) == 16)
        job = cluster.submit(
            ["sh", "-c", 'cat "$SLACKTIDE_INPUT"'], input=tmp_path / "well", cache=True
        )
        assert (job.wait(60).state, output(job)) == ("succeeded", "well")
        stuck.cancel()
        eventually(lambda: not fetchers(cluster))


def test_a_data_folder_that_hangs_keeps_the_agent_neither_from_work_nor_from_leaving(
    cluster, tmp_path
):
    with unserved_mount(tmp_path / "hung") as hung:
        agent = cluster.start().start_agent("n1", 1, "--data", hung)
        assert finished(cluster.submit(["true"])).state == "succeeded"
        agent.send_signal(signal.SIGQUIT)
        assert agent.wait(60) == 0


def test_what_a_task_left_mounted_in_its_scratch_folder_is_not_deleted(cluster, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/precious").touch()
    cluster.start(n1=1)
    try:
        cluster.cli("run", "--scratch", "--shell", f"mkdir m; mount --bind {tmp_path}/real m")
        eventually(
            lambda: "is mounted in it" in cluster.log("n1") or not any(tmp_path.glob("real/*"))
        )
        assert (tmp_path / "real/precious").exists()
    finally:
        for mounted in cluster.folder.glob("n1/task-scratch/*/m"):
            ctypes.CDLL(None).umount2(bytes(mounted), _DETACH)


def test_a_full_disk_sends_a_task_that_needs_a_scratch_folder_to_another_node(cluster):
    libc, scratch = ctypes.CDLL(None), cluster.folder / "n1/task-scratch"
    cluster.start(n1=1, n2=1)
    assert libc.mount(b"full", bytes(scratch), b"tmpfs", 0, b"nr_inodes=1") == 0
    try:
        job = cluster.submit(["true"], scratch=True, cwd=None, array="1-2")
        assert job.wait(60).counts == {"succeeded": 2}
        assert {task.node for task in job.tasks()} == {"n2"}
    finally:
        libc.umount2(bytes(scratch), _DETACH)
