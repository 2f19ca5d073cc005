"""What a task sees of its node, and how it ends."""

import os
import sys

import pytest

from tests.harness import LiveCluster, eventually
from tests.nodeagent.probes import GATE, UNRULY, alive, finished, keeper_of, output, recorded

CONFIG = """
[agent]
kill_grace = "300ms"
log_limit = "1M"
resource = { gpu = 2 }
"""


in_both_isolations = pytest.mark.parametrize("node", ["auto", "none"], indirect=True)


@pytest.fixture(scope="module")
def node(tmp_path_factory, request):
    live = LiveCluster(tmp_path_factory.mktemp("cluster"))
    live.env["CUDA_VISIBLE_DEVICES"] = "4,7"
    try:
        yield live.start(f'{CONFIG}isolation = "{getattr(request, "param", "auto")}"', n1=4)
    finally:
        live.close()


def sh(script):
    return ["sh", "-c", script]


def test_a_task_learns_about_itself_and_not_about_its_submitter(node, tmp_path):
    inputs = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for path in inputs:
        path.touch()
    stale = {"SLACKTIDE_JOB": "999", "SLACKTIDE_INPUT_3": "/stale"}
    job = node.submit(
        ["env"], cores=2, each_input=inputs[0], input=inputs[1], env=stale, no_env=True
    )
    assert finished(job).state == "succeeded"
    env = dict(line.split("=", 1) for line in output(job).splitlines())
    assert env.pop("SLACKTIDE_AGENT_SOCKET").endswith(".sock")
    assert {k.removeprefix("SLACKTIDE_"): v for k, v in env.items() if "SLACKTIDE_" in k} == {
        "JOB": str(job.id),
        "STAGE": "main",
        "TASK": "1",
        "ATTEMPT": "1",
        "NODE": "n1",
        "CORES": "2",
        "INPUT": str(inputs[0]),
        "INPUT_1": str(inputs[0]),
        "INPUT_2": str(inputs[1]),
    }
    assert env["OMP_NUM_THREADS"] == "2"


def test_the_command_is_found_on_the_submitters_path(node, tmp_path):
    (tmp_path / "mine").write_text('#!/bin/sh\necho "$1"\n')
    (tmp_path / "mine").chmod(0o755)
    job = node.submit(["mine", "{task} $HOME *"], env={"PATH": str(tmp_path)})
    finished(job)
    assert output(job) == "{task} $HOME *\n"


def test_a_missing_command_fails_with_that_reason(node):
    task = finished(node.submit(["no-such-command"]))
    assert task.state == "failed"
    assert "command not found: no-such-command" in task.detail


def test_a_directory_that_no_node_has_fails_with_that_reason(node, tmp_path):
    (tmp_path / "gone").mkdir()
    first = node.submit(sh(f"{GATE}; rmdir gone"), cwd=tmp_path)
    second = node.submit(["true"], cwd=tmp_path / "gone", after=first)
    (tmp_path / "go").touch()
    task = finished(second)
    assert task.state == "failed"
    assert str(tmp_path / "gone") in task.detail


def test_a_scratch_folder_is_empty_at_first_and_gone_afterwards(node):
    job = node.submit(sh("ls -A; pwd; mkdir -p a/b; chmod 500 a"), cwd=None, scratch=True)
    finished(job)
    [scratch] = output(job).splitlines()
    assert scratch.startswith(str(node.folder / "n1"))
    eventually(lambda: not os.listdir(os.path.dirname(scratch)))


@in_both_isolations
@pytest.mark.parametrize("how", ["cancel", "time limit", "own end"])
def test_every_way_to_end_reaches_every_process(node, tmp_path, how):
    limit = "3s" if how == "time limit" else None
    # The keeper stands still, so that no limit strikes before every process has been seen.
    keeper = keeper_of(node, "n1")
    job = node.submit(sh(f"kill -STOP {keeper.pid}{UNRULY}{GATE}"), cwd=tmp_path, time_limit=limit)
    try:
        tree = recorded(tmp_path, 4)
    finally:
        keeper.resume()
    if how == "cancel":
        job.cancel()
    elif how == "own end":
        (tmp_path / "go").touch()
    task = finished(job)
    assert (
        task.state == {"cancel": "cancelled", "time limit": "failed", "own end": "succeeded"}[how]
    )
    assert (task.reason == "time_limit") == (how == "time limit")
    assert not any(map(alive, tree))


def test_output_without_end_is_capped_and_others_still_run(node):
    flood = node.submit(["yes"])
    eventually(lambda: next(flood.tasks(check_logs=True)).log_missing_bytes)
    assert finished(node.submit(["true"])).state == "succeeded"
    flood.cancel()
    finished(flood)
    assert 2**19 < len(node.cli("logs", flood.id, status=1).stdout) <= 2**20


@in_both_isolations
def test_a_task_that_passes_its_memory_limit_ends_alone(node, tmp_path):
    neighbour = node.submit(sh(f"echo $$ > pids; {GATE}"), cwd=tmp_path, memory="50M")
    recorded(tmp_path, 1)
    hog = "import time; kept = b'x' * 100 * 2**20; time.sleep(600)"
    task = finished(node.submit([sys.executable, "-c", hog], memory="50M"))
    assert (task.state, task.reason) == ("failed", "out_of_memory")
    assert "out of memory" in task.detail
    (tmp_path / "go").touch()
    assert finished(neighbour).state == "succeeded"


def test_output_files_are_named_by_task_and_hold_only_the_last_attempt(node, tmp_path):
    script = "echo out $SLACKTIDE_ATTEMPT; echo err >&2; [ $SLACKTIDE_ATTEMPT = 2 ]"
    path = tmp_path / "{job}" / "{stage}-{task}.txt"
    job = node.submit(sh(script), array="4-5", retries=1, stdout=path, stderr=path)
    assert job.wait(120).state == "succeeded"
    written = {file.name: file.read_text() for file in (tmp_path / str(job.id)).iterdir()}
    assert written == {
        f"main-{task}.txt{suffix}": f"out {attempt}\nerr\n"
        for task in (4, 5)
        for attempt, suffix in ((1, ".attempt-1"), (2, ""))
    }


def test_a_task_sees_only_its_own_gpus(node, tmp_path):
    script = f'echo "$CUDA_VISIBLE_DEVICES"; echo $$ >> pids; {GATE}'
    options = {"cwd": tmp_path, "env": {"CUDA_VISIBLE_DEVICES": "0,1,2"}}
    jobs = [node.submit(sh(script), resource=r, **options) for r in ({"gpu": 1}, {"gpu": 1}, None)]
    recorded(tmp_path, 3)
    (tmp_path / "go").touch()
    for job in jobs:
        finished(job)
    assert sorted(map(output, jobs[:2])) == ["4\n", "7\n"]
    assert output(jobs[2]) == "\n"


def test_a_task_with_no_memory_limit_may_pass_what_is_reserved_for_it(node):
    task = finished(node.submit([sys.executable, "-c", "b'x' * 100 * 2**20"], cores=0.01))
    assert task.state == "succeeded"
    assert task.peak_memory_bytes > 100 * 2**20


def test_many_jobs_that_take_turns_each_keep_their_own_environment(node, tmp_path):
    script = 'echo "$SLACKTIDE_JOB $OWN" >> seen'
    options = {"cwd": tmp_path, "array": "1-2", "cores": 0.1}
    jobs = [node.submit(sh(script), env={"OWN": str(n)}, **options) for n in range(40)]
    for job in jobs:
        job.wait(120)
    expected = [f"{job.id} {n}" for n, job in enumerate(jobs)] * 2
    assert sorted((tmp_path / "seen").read_text().splitlines()) == sorted(expected)
