"""What a script is told when it is requeued. scenario.sh compares `scancel --signal` with Slurm."""

import pytest

from tests.harness import eventually
from tests.slurm.shell import Shell

LISTENS = """
for name in USR1 TERM; do trap "echo $1 $name >>heard; [ $name = USR1 ] || exit" $name; done
: >"listens-$1"
while :; do sleep 0.05 & wait $!; done
"""
SCRIPT = """#!/bin/bash
[ -z "$SLURM_RESTART_COUNT" ] || exit 0
bash listen child &
$1 bash listen step &
. listen script
"""


@pytest.fixture
def shell(shared_cluster, tmp_path):
    return Shell(shared_cluster, tmp_path)


@pytest.mark.parametrize(
    ("signal", "launcher", "warned"),
    [("USR1@2", "srun", ["step"]), ("B:USR1@2", "srun", ["script"]), ("USR1@500", "env", [])],
)
def test_a_requeue_sends_the_jobs_own_signal_to_its_own_target_and_then_sigterm(
    shell, signal, launcher, warned
):
    shell.write("listen", LISTENS)
    shell.write("job", SCRIPT)
    job = shell.sbatch(f"--signal {signal} job {launcher}")
    eventually(lambda: len(list(shell.folder.glob("listens-*"))) == 3)
    shell.run(f"scontrol requeue {job.id}")
    assert job.wait(60).state == "succeeded"
    heard = shell.read("heard").splitlines()
    assert heard[: len(warned)] == [f"{who} USR1" for who in warned]
    assert set(heard[len(warned) :]) == {"child TERM", "script TERM", "step TERM"}


def test_the_signal_follows_a_change_of_the_time_limit(shell):
    script = "trap 'exit 0' USR1; touch runs; while :; do sleep 0.05 & wait $!; done"
    job = shell.sbatch('-t 600 --signal B:USR1@3600 --wrap "$1"', script)
    eventually((shell.folder / "runs").exists)
    shell.run(f"scontrol update JobId={job.id} TimeLimit=60")
    assert job.wait(60).state == "succeeded"


def test_a_task_of_an_array_requeues_itself_and_no_other(shell):
    script = '[ "$SLURM_ARRAY_TASK_ID$SLURM_RESTART_COUNT" != 1 ] || scontrol requeue $SLURM_JOB_ID'
    job = shell.sbatch('-a 0-1 --wrap "$1"', script)
    assert job.wait(60).state == "succeeded"
    assert [task.attempts for task in job.tasks()] == [1, 2]
    assert "slacktide retry" in shell.run(f"scontrol requeue {job.id}", status=1).stderr


def test_a_job_that_may_not_be_requeued_is_not(shell):
    job = shell.sbatch("--no-requeue --wrap 'touch runs; until [ -e gate ]; do sleep 0.05; done'")
    eventually((shell.folder / "runs").exists)
    shell.run(f"scontrol requeue {job.id}", status=1)
    shell.write("gate", "")
    assert (job.wait(60).state, next(job.tasks()).attempts) == ("succeeded", 1)


@pytest.mark.parametrize("checkpoint", ["self", "process"])
def test_a_script_goes_on_from_its_checkpoint(shell, checkpoint):
    if checkpoint == "process" and (why := shell.cluster.client.nodes()[0].checkpoint_obstacle):
        pytest.skip(why)
    shell.write(
        "job",
        """#!/bin/bash
        trap 'echo once >"$SLACKTIDE_CHECKPOINT/state"; exit' USR1
        cat "$SLACKTIDE_CHECKPOINT/state" 2>/dev/null || echo began
        srun sh -c 'touch runs; until [ -e gate ]; do sleep 0.05; done' &
        wait
        """,
    )
    job = shell.sbatch(f"--checkpoint {checkpoint} --grace 1m --signal B:USR1 -o out job")
    eventually((shell.folder / "runs").exists)
    shell.run(f"scontrol requeue {job.id}")
    eventually(lambda: job.status().moves)
    shell.write("gate", "")
    assert job.wait(60).state == "succeeded"
    assert shell.read("out") == "began\n" + "once\n" * (checkpoint == "self")
