"""What a node does for a batch script before it starts, and after it has ended."""

import os
from pathlib import Path

import pytest

from slacktide._formats.slurm_jobs import PLAN, SPOOL, TASK_ID_FACTOR, script_in, script_parts
from slacktide._slurm.joining import join_job
from slacktide.spec import JobSpec, StageSpec
from tests.harness import eventually
from tests.slurm.shell import Shell


@pytest.fixture
def shell(shared_cluster, tmp_path):
    return Shell(shared_cluster, tmp_path)


# Given --input, bash prepares the script's start. Otherwise the node runs it at once.
@pytest.mark.parametrize("options", ["", "--input=/dev/null"], ids=["at once", "bash"])
def test_each_task_has_its_own_ids_and_a_copy_that_goes_with_it(shell, options):
    shell.write(
        "job",
        """#!/bin/sh
        [ "$1" = again ] && exit 7
        "$0" again
        echo $? $SLURM_JOB_ID $SLURM_ARRAY_TASK_ID $((SLURM_TASK_PID - $$)) "$1" "$0"
        env | grep -Eo '^SLACKTIDE_SLURM_(PLAN|START|SCRIPT)' || true
        """,
    )
    job = shell.sbatch(f"--array 1-8 {options} job word")
    assert job.wait().state == "succeeded"
    copies = set()
    for index in range(1, 9):
        *words, copy = shell.read(f"slurm-{job.id}_{index}.out").split()
        assert words == ["7", str(job.id * TASK_ID_FACTOR + index), str(index), "0", "word"]
        copies.add(Path(copy))
    assert len(copies) == 8
    eventually(lambda: not any(copy.parent.exists() for copy in copies))


def test_a_copy_outlives_its_agent_and_the_next_one_removes_it(cluster):
    shell = Shell(cluster.start(n1=2), cluster.folder)
    os.mkfifo(cluster.folder / "fifo")
    job = shell.sbatch("""-o out --wrap 'echo "$0"; read line <fifo; test -x "$0"'""")
    eventually(lambda: shell.read("out").endswith("\n"))
    cluster.agents["n1"].kill()
    cluster.agents["n1"].wait()
    cluster.start_agent("n1", 2)
    # Only an agent that has taken stock answers for the node.
    assert cluster.submit(["true"]).wait().state == "succeeded"
    (cluster.folder / "fifo").write_text("go\n")
    assert job.wait().state == "succeeded"
    eventually(lambda: not Path(shell.read("out").strip()).parent.exists())


@pytest.mark.parametrize(("job", "spool"), [("3", "/spool"), ("4", "/nonexistent")])
def test_a_joining_srun_knows_a_script_from_a_job_that_it_submitted(monkeypatch, job, spool):
    env = {"SLURM_JOB_ID": "3", "SLURM_NODELIST": "n1", SPOOL: "/spool"}
    env |= {"SLACKTIDE_JOB": job, "SLACKTIDE_NODE": "n1", "SLACKTIDE_CORES": "1"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", env)
        join_job()
    assert (env["SLURM_JOB_ID"], env[SPOOL]) == (job, spool)


def test_a_plan_that_sbatch_did_not_write_fails_only_its_job(shared_cluster):
    spec = JobSpec(stages=[StageSpec(command=["/bin/true"])], env={PLAN: '{"cores": "many"}'})
    job = shared_cluster.client.submit(spec)
    assert job.wait().state == "failed"
    assert PLAN in next(iter(job.tasks())).detail
    assert shared_cluster.submit(["true"]).wait().state == "succeeded"


def test_a_script_comes_back_from_its_parts_byte_for_byte():
    script = b"\\x41 \\\\ \\u00e9 \\N \\\n \xe9 \xc3\xa9 \xf0\x9f\x8c\x8a\\" * 3000
    assert script_in(script_parts(script.decode(errors="surrogateescape"))) == script
