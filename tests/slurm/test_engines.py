"""docs/recipes/engines.md, with the real Dask, Snakemake and submitit."""

import re
import subprocess
import sys

import pytest

from tests.harness import eventually
from tests.slurm.shell import Shell, examples

# Each piece holds its worker until the gate opens, so that the shrink hits work under way.
THROUGH_A_SHRINK = """
import os, pathlib, time

def piece(n):
    pathlib.Path("busy-" + os.environ["SLURMD_NODENAME"]).touch()
    while not os.path.exists("gate"):
        time.sleep(0.05)
    return n

client.wait_for_workers(2)
print(client.submit(sum, client.map(piece, squares)).result())
client.close()
cluster.close()
"""


def test_a_dask_computation_scales_out_and_survives_a_shrink(cluster):
    shell = Shell(cluster.start(n1=1, n2=1, n3=0), cluster.folder)
    [example] = examples("engines.md", "Dask")
    with subprocess.Popen(
        [sys.executable, "-c", example + THROUGH_A_SHRINK],
        env=shell.env,
        cwd=shell.folder,
        stdout=subprocess.PIPE,
        text=True,
    ) as program:

        def busy(*nodes):
            assert program.poll() is None
            return all((shell.folder / f"busy-{node}").exists() for node in nodes)

        try:
            eventually(lambda: busy("n1", "n2"), timeout=120)
            cluster.set_cores("n1", 0)
            cluster.set_cores("n3", 1)
            eventually(lambda: busy("n3"))
            shell.write("gate", "")
            output = program.communicate(timeout=120)[0]
        finally:
            program.kill()
    assert (program.returncode, output.split()) == (0, ["328350", "328350"])
    ended = [cluster.client.job(job.id).wait() for job in cluster.client.jobs()]
    assert sorted(job.requeues for job in ended) == [0, 1]


@pytest.mark.parametrize("executor", ["slurm", "cluster-generic"])
def test_a_snakemake_workflow_runs_to_the_end(shared_cluster, tmp_path, executor):
    shell = Shell(shared_cluster, tmp_path)
    snakefile, with_plugin, status, generic = examples("engines.md", "Snakemake")
    shell.write("Snakefile", snakefile)
    shell.write("status.sh", status)
    (tmp_path / "status.sh").chmod(0o755)
    before = {job.id for job in shared_cluster.client.jobs()}
    shell.run(with_plugin if executor == "slurm" else generic)
    assert shell.read("total.txt") == "4\n9\n"
    states = [job.state for job in shared_cluster.client.jobs() if job.id not in before]
    assert states == ["succeeded"] * 2


AND_WHAT_GOES_WRONG = """
import os, signal
from submitit.core.utils import FailedJobError, UncompletedJobError

def fail():
    raise ValueError("bad sample")

def die():
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

# By default it asks Slurm ever more rarely, and waits long for a shared folder to catch up.
submitit.SlurmJob.watcher._delay_s = 1
submitit.SlurmJob._results_timeout_s = 0
# It asks about all unfinished jobs at once, so those that never start must not hide the others.
held = submitit.SlurmExecutor(folder="submitit-logs")
held.update_parameters(additional_parameters={"hold": True})
waiting = [held.submit(int) for _ in range(2)]
killed, failed = executor.submit(die), executor.submit(fail)
submitit.SlurmJob.watcher.update()
assert [job.watcher.get_state(job.job_id, "cache") for job in waiting] == ["PENDING"] * 2
assert isinstance(killed.exception(), UncompletedJobError)
assert isinstance(failed.exception(), FailedJobError) and "bad sample" in str(failed.exception())
for job in waiting:
    job.cancel()
print(killed.state, killed.stdout().count("last words"))
"""


def test_submitit_gets_results_and_learns_of_a_failure_and_a_kill(shared_cluster, tmp_path):
    shell = Shell(shared_cluster, tmp_path)
    [example] = examples("engines.md", "submitit")
    shell.write("program.py", example + AND_WHAT_GOES_WRONG)
    assert shell.out("timeout 150 python program.py") == "[1, 4, 9]\nFAILED 1\n"


FUNCTIONS = """
import os, pathlib, time

def wait_for_gate(name):
    pathlib.Path(f"{name}-{os.environ['SLURMD_NODENAME']}").touch()
    while not os.path.exists("gate"):
        time.sleep(0.05)
    return name

class Counts(submitit.helpers.Checkpointable):
    starts = 0

    def __call__(self, name):
        self.starts += 1
        return wait_for_gate(name), self.starts

class TimesOut(Counts):
    def __call__(self, name):
        self.starts += 1
        while self.starts == 1:
            time.sleep(0.05)
        return name, self.starts

submitit.SlurmJob.watcher._delay_s = 1
executor = submitit.AutoExecutor(folder="submitit-logs", slurm_max_num_timeout=TIME_OUTS)
"""


def test_submitit_checkpoints_at_a_time_out_and_gets_a_fresh_limit(shared_cluster, tmp_path):
    shell = Shell(shared_cluster, tmp_path)
    shell.write(
        "program.py",
        f"import submitit; TIME_OUTS = 1\n{FUNCTIONS}\n"
        "executor.update_parameters(timeout_min=1, slurm_signal_delay_s=48)\n"
        "job = executor.submit(TimesOut(), 'long')\n"
        "print(job.job_id, job.result(), job.stdout().count('this job is timed-out'))",
    )
    number, result = shell.out("timeout 150 python program.py").split(" ", 1)
    assert result == "('long', 2) 1\n"
    job = shared_cluster.client.job(int(number))
    assert (job.wait().state, job.status().wasted_core_seconds) == ("succeeded", 0)


def test_submitit_goes_through_a_drain_with_and_without_a_checkpoint_method(cluster):
    shell = Shell(cluster.start(n1=2, n2=0), cluster.folder)
    shell.write(
        "program.py",
        f"import submitit; TIME_OUTS = 0\n{FUNCTIONS}\n"
        "jobs = [executor.submit(Counts(), 'saves'), executor.submit(wait_for_gate, 'plain')]\n"
        "print([job.result() for job in jobs])",
    )
    with subprocess.Popen(
        [sys.executable, "program.py"], env=shell.env, cwd=shell.folder, stdout=subprocess.PIPE
    ) as program:

        def both_run_on(node):
            assert program.poll() is None
            return all((shell.folder / f"{name}-{node}").exists() for name in ("saves", "plain"))

        try:
            eventually(lambda: both_run_on("n1"), timeout=120)
            cluster.set_cores("n2", 2)
            cluster.cli("drain", "n1", "--deadline", "0")
            eventually(lambda: both_run_on("n2"))
            shell.write("gate", "")
            output = program.communicate(timeout=120)[0]
        finally:
            program.kill()
    assert output == b"[('saves', 2), 'plain']\n"


def test_nextflows_commands_follow_a_task_through_a_shrink(cluster):
    shell = Shell(cluster.start('[scheduling]\non_shrink = "restart"', n1=0), cluster.folder)
    header, commands = examples("engines.md", "Nextflow")
    submit, poll, cancel = commands.splitlines()
    shell.env["USER"] = shell.out("id -un").strip()
    body = "echo started >&2; until [ -e gate ]; do sleep 0.05; done; echo done"
    shell.write(".command.run", header.replace("/scratch/pipeline", str(shell.folder)) + body)

    def submitted():
        reply = shell.out(f"{submit} 2>&1")
        return cluster.client.job(int(re.search(r"Submitted batch job (\d+)", reply)[1]))

    def polled_once(job, state):
        eventually(lambda: state in job.status().counts)
        return shell.out(f"{poll} 2>&1")

    job = submitted()
    assert polled_once(job, "pending") == "1 PD\n"
    cluster.set_cores("n1", 2)
    eventually(lambda: shell.read("34/850fe3/.command.log"))
    assert polled_once(job, "running") == "1 R\n"
    cluster.set_cores("n1", 0)
    assert polled_once(job, "suspended") == "1 S\n"
    assert shell.out("squeue --noheader -o '%i %t' -t all --only-job-state") == "1 S\n"
    other = submitted()
    shell.run(cancel, ID=str(other.id))
    shell.write("gate", "")
    cluster.set_cores("n1", 2)
    assert polled_once(job, "succeeded") == "2 CA\n1 CD\n"
    assert shell.read("34/850fe3/.command.log") == "started\ndone\n"
