"""srun starts many tasks on a job's nodes, from its script or from outside."""

import contextlib
import os
import pty
import subprocess

import pytest

from slacktide._slurm.steps.plan import plan_step
from tests.harness import LiveCluster, eventually
from tests.slurm.shell import Shell

JOB = {
    "SLACKTIDE_NODES": "a,b,c",
    "SLURM_JOB_NUM_NODES": "3",
    "SLURM_JOB_CPUS_PER_NODE": "8(x3)",
    "SLURM_NTASKS": "6",
    "SLURM_NTASKS_PER_NODE": "2",
}


@pytest.mark.parametrize(
    ("given", "ranks", "cores"),
    [
        ({}, [[0, 1], [2, 3], [4, 5]], 4),
        ({"ntasks": "2"}, [[0], [1]], 4),
        ({"ntasks": "4", "distribution": "cyclic"}, [[0, 3], [1], [2]], 4),
        ({"ntasks-per-node": "1"}, [[0], [1], [2]], 4),
        ({"nodes": "1"}, [[0, 1]], 4),
        ({"nodes": "1", "ntasks": "4"}, [[0, 1, 2, 3]], 2),
        ({"nodelist": "b,c", "exact": ""}, [[0, 1], [2, 3]], 1),
        ({"exclude": "a", "ntasks": "3"}, [[0, 1], [2]], 4),
    ],
)
def test_a_step_has_its_jobs_size_but_for_its_own_options(given, ranks, cores):
    plan = plan_step(given, JOB)
    assert (list(map(list, plan.ranks)), plan.cores_per_task) == (ranks, cores)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    live = LiveCluster(tmp_path_factory.mktemp("cluster"))
    try:
        live.start()
        for name in ("n1", "n2"):
            live.env["CUDA_VISIBLE_DEVICES"] = f"{name}a,{name}b"
            live.start_agent(name, 4, "--resource", "gpu=2")
        del live.env["CUDA_VISIBLE_DEVICES"]
        yield Shell(live, live.folder)
    finally:
        live.close()


@pytest.fixture
def shell(pair, tmp_path):
    return Shell(pair.cluster, tmp_path, pair.commands)


def test_tasks_that_fit_on_no_node_are_spread_and_each_gets_its_own_nodes_gpus(shell):
    report = "sh -c 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS $LOADED'"
    script = f"export LOADED=module; srun {report}; srun -n 2 --gres=gpu:2 -o whole {report}"
    shell.env.pop("OMP_NUM_THREADS", None)
    job = shell.sbatch('-n 4 -c 2 --gpus-per-task=1 -o out --wrap "$1"', script)
    assert job.wait().state == "succeeded"
    assert sorted(shell.read("out").splitlines()) == [
        f"{node} {node}{gpu} 2 module" for node in ("n1", "n2") for gpu in "ab"
    ]
    assert sorted(shell.read("whole").split()[1::4]) == ["n1a,n1b", "n2a,n2b"]
    assert shell.out(f"sacct -nXP -j {job.id} -o nodelist") in ("n[1-2]\n", "n[2,1]\n")


def test_steps_of_one_task_go_to_the_nodes_that_are_free(shell):
    # Each ends only when the other has begun.
    shell.write(
        "step", "touch on-$SLURMD_NODENAME; until [ -e on-n1 -a -e on-n2 ]; do sleep 0.05; done"
    )
    shell.run("sbatch -W -N 2 --wrap 'srun -N1 -n1 sh step & srun -N1 -n1 sh step; wait $!'")


def test_a_task_that_reads_no_input_holds_up_no_other_and_lines_stay_whole(shell):
    shell.write(
        "step",
        """if [ $SLURM_PROCID = 1 ]; then cat; touch read; else
            seq 300000; until [ -e read ]; do sleep 0.05; done
        fi""",
    )
    shell.run("sbatch -W -N 2 -o out --wrap 'seq 300001 900000 | srun sh step'")
    assert sorted(map(int, shell.read("out").splitlines())) == list(range(1, 900001))


def test_a_step_ends_when_a_task_fails_if_asked_or_when_nobody_reads_it(shell):
    failing = "srun -K sh -c '[ $SLURM_PROCID = 0 ] || sleep 999; exit 3'; echo $?"
    shell.run('sbatch -W -n 2 -o out -e errors --wrap "$1; srun yes | head -1"', failing)
    assert shell.read("out") == "3\ny\n"
    assert "task 0: Exited with exit code 3" in shell.read("errors")


@pytest.mark.parametrize("sender", ["scancel -s USR1", "kill -USR1 $(cat srun); :"])
def test_a_signal_reaches_the_tasks_on_every_node_once(shell, sender):
    shell.write(
        "step",
        """trap 'echo heard >>$SLURM_PROCID' USR1; touch $SLURM_PROCID
        until [ -e gate ]; do sleep 0.05 & wait $!; done; true""",
    )
    job = shell.sbatch("-N 2 --wrap 'srun sh step & echo $! >srun; wait $!'")
    eventually(lambda: all((shell.folder / name).exists() for name in ("0", "1", "srun")))
    shell.run(f"{sender} {job.id}")
    eventually(lambda: shell.read("0") and shell.read("1"))
    shell.write("gate", "")
    assert (job.wait().state, shell.read("0"), shell.read("1")) == ("succeeded", *["heard\n"] * 2)


def test_a_script_finds_srun_on_a_node_that_lacks_its_folder(shell):
    shell.run(f"cp -r {shell.commands} own")
    job = shell.cluster.client.job(
        int(
            shell.out(
                "PATH=$PWD/own:/usr/bin own/sbatch --parsable -H -o out --wrap 'srun echo hi'"
            )
        )
    )
    shell.run("rm -r own")
    job.release()
    assert (job.wait().state, shell.read("out")) == ("succeeded", "hi\n")


def test_srun_joins_a_running_job_and_gets_a_terminal_on_any_of_its_nodes(shell):
    job = shell.cluster.client.job(int(shell.run("salloc -N 2 --no-shell").stderr.split()[-1]))
    nodes = shell.out(f"echo in | srun --jobid {job.id} sh -c 'echo $SLURMD_NODENAME $(cat)'")
    assert sorted(nodes.splitlines()) == ["n1 in", "n2 in"]
    for options in (f"--jobid {job.id} -w n1", f"--jobid {job.id} -w n2", "-w n2 -n 2"):
        assert f"on {options.partition('-w ')[2][:2]} with /dev/pts/" in typed(
            shell, f"srun {options} --pty sh", "echo on $SLURMD_NODENAME with $(tty); exit\n"
        )
    job.cancel()


def test_a_pause_in_input_that_does_not_block_is_not_its_end(shell):
    shell.write("step", "read first; touch got-$SLURM_PROCID; echo $first $(cat)")
    source = "echo a; until [ -e got-0 -a -e got-1 ]; do sleep 0.05; done; echo b"
    unblock = "python -c 'import os; os.set_blocking(0, False)'"
    script = f"({source}) | ({unblock}; srun sh step)"
    shell.run('sbatch -W -n 2 -o out --wrap "$1"', script)
    assert shell.read("out") == "a b\n" * 2


def test_srun_gives_up_its_requeue_only_for_input_that_is_meant(shell):
    again = "[ $SLACKTIDE_ATTEMPT = 2 ] || { scontrol requeue $SLURM_JOB_ID && exec sleep 600; }"
    shell.write("step", f"{again}; echo attempt $SLACKTIDE_ATTEMPT")
    assert "attempt 2" in typed(shell, "srun --on-shrink=restart sh step", "")
    assert shell.out("true | (cat; srun sh step)") == "attempt 2\n"
    shell.write("asks", "printf '$ '; read line; echo got=$line=")
    assert "got=keys=" in typed(shell, "srun sh asks", "keys\n")


def test_salloc_returns_though_its_job_is_suspended(shell):
    shell.write("hold", "echo $SLURM_JOB_ID >id; until [ -e gate ]; do sleep 0.05; done; exit 3")
    with subprocess.Popen(
        ["salloc", "-w", "n1", "sh", "hold"], env=shell.env, cwd=shell.folder
    ) as salloc:
        try:
            job = shell.cluster.client.job(int(eventually(lambda: shell.read("id"))))
            shell.cluster.set_cores("n1", 0)
            eventually(lambda: "suspended" in job.status().counts)
            shell.write("gate", "")
            assert salloc.wait(60) == 3
        finally:
            salloc.kill()
            shell.cluster.set_cores("n1", 4)
    assert job.wait(60).state == "cancelled"


def typed(shell, command, keys):
    """What the terminal showed."""
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", "--wait", "bash", "-c", command],
        env=shell.env,
        cwd=shell.folder,
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
    ) as process:
        os.close(terminal)
        shown = b""
        with open(keyboard, "r+b", buffering=0) as screen, contextlib.suppress(OSError):
            while not shown.endswith((b"$ ", b"# ")):
                shown += screen.read(4096)
            screen.write(keys.encode())
            while True:
                shown += screen.read(4096)
    assert process.returncode == 0, shown
    return shown.decode()
