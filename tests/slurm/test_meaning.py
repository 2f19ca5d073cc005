"""The options of sbatch and srun decide where a job runs, what it inherits and where it writes."""

import os
import stat
import time

import pytest

from tests.harness import eventually
from tests.slurm.shell import Shell


@pytest.fixture(scope="module")
def commands(shared_cluster):
    return shared_cluster.cli("slurm-path").stdout.strip()


@pytest.fixture
def shell(shared_cluster, commands, tmp_path):
    return Shell(shared_cluster, tmp_path, commands)


def test_a_job_runs_on_the_node_and_the_gpus_that_it_chose(cluster):
    cluster.start(n1=2).start_agent("n2", 2, "--resource", "gpu=1", "--label", "gpu=a100")
    cluster.start_agent("n3", 4, "--resource", "gpu=2", "--label", "gpu=H100")
    shell = Shell(cluster, cluster.folder)
    expected = {
        "--exclude=n[1,3],elsewhere": "n2 1",
        "--nodelist=n1": "n1 1",
        "-N 1 -w 'n[2-3]' -x n2": "n3 1",
        "--gres=gpu:h100:1": "n3 1",
        "--gpus=a100:1": "n2 1",
        "--exclude=n1,n2 --exclusive": "n3 4",
        "-w n1 --mem=0": "n1 2",
    }
    report = "echo $SLURMD_NODENAME $SLURM_CPUS_ON_NODE"
    jobs = {options: shell.sbatch(f'{options} --wrap "$1"', report) for options in expected}
    found = {key: shell.read(f"slurm-{job.wait().id}.out").strip() for key, job in jobs.items()}
    assert found == expected
    assert "--label gpu=v100" in shell.run("sbatch -G v100:1 --wrap true", status=1).stderr
    assert shell.out("sinfo -h -n n3 -o %G") == "gpu:H100:2\n"

    # Each step ends only when the other has begun.
    shell.write(
        "step",
        "echo $CUDA_VISIBLE_DEVICES >>gpus; until [ $(wc -l <gpus) = 2 ]; do sleep 0.05; done",
    )
    steps = "for n in 1 2; do srun -n 1 --gres=gpu:1 --export=NONE sh step & done; wait"
    shell.run('sbatch -W -n 2 -G 2 --wrap "$1"', steps)
    assert sorted(shell.read("gpus").split()) == ["0", "1"]


def test_an_exclusive_job_keeps_others_off_its_node(cluster):
    shell = Shell(cluster.start(n1=4), cluster.folder)
    shell.sbatch("--exclusive --wrap 'touch busy; until [ -e gate ]; do sleep 0.05; done; rm busy'")
    eventually((shell.folder / "busy").exists)
    other = shell.sbatch("--wrap 'test ! -e busy'")
    assert shell.out(f"squeue -hj {other.id} -o %t") == "PD\n"
    shell.write("gate", "")
    assert other.wait().state == "succeeded"


def test_each_task_gets_threads_for_its_own_cores(cluster):
    shell = Shell(cluster.start(n1=8), cluster.folder)
    shell.env.pop("OMP_NUM_THREADS", None)
    show = "printenv OMP_NUM_THREADS"
    nested = f"{show}; srun -n1 -c3 {show}; sbatch -QW -c 4 -o inner --wrap '{show}'"
    shell.run('sbatch -W -n 2 -c 2 -o outer --wrap "$1"', nested)
    shell.run('OMP_NUM_THREADS=7 sbatch -W -n 2 -c 2 -o chosen --wrap "$1"', show)
    assert [shell.read(name) for name in ("outer", "inner", "chosen")] == ["2\n3\n", "4\n", "7\n"]


def test_a_step_gets_threads_for_the_cores_that_it_took(cluster):
    shell = Shell(cluster.start(n1=8), cluster.folder)
    shell.env.pop("OMP_NUM_THREADS", None)
    steps = ["-n1 --exclusive", "--exact", "--exact srun", "-c 3", ""]
    script = "; ".join(f"srun {options} printenv OMP_NUM_THREADS" for options in steps)
    shell.run('sbatch -W --exclusive -o ours --wrap "$1"', script)
    shell.run('OMP_NUM_THREADS=8 sbatch -W --exclusive -o chosen --wrap "$1"', script)
    assert shell.read("ours").split() == ["1", "1", "1", "3", "8"]
    assert shell.read("chosen").split() == ["8"] * 5


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--mem=100 -t 5", "4 4 4 - 400 - 600"),
        ("", "4 4 4 - 400 - 600"),
        ("-n 2 -c 1 --mem-per-cpu=50", "4 4 2 2 - 100 600"),
    ],
)
def test_a_retried_job_is_told_its_new_size(cluster, options, expected):
    shell = Shell(cluster.start(n1=4), cluster.folder)
    shell.env.pop("OMP_NUM_THREADS", None)
    shell.write(
        "job",
        """#!/bin/sh
        echo $SLURM_CPUS_ON_NODE $SLURM_JOB_CPUS_PER_NODE $OMP_NUM_THREADS \\
            ${SLURM_CPUS_PER_TASK:--} ${SLURM_MEM_PER_NODE:--} ${SLURM_MEM_PER_CPU:--} \\
            $((SLURM_JOB_END_TIME - SLURM_JOB_START_TIME))
        srun -n 1 -c 4 true""",
    )
    job = shell.sbatch(f"{options} -o out job")
    assert job.wait().state == "failed"
    job.retry(cores=4, memory="400M", time_limit="10m")
    assert (job.wait().state, shell.read("out")) == ("succeeded", f"{expected}\n")


def test_a_retried_job_gets_its_signal_before_its_new_time_limit(shell):
    script = "trap 'exit 0' USR1; [ $SLACKTIDE_ATTEMPT = 2 ] || exit 1; sleep 50 & wait; exit 1"
    job = shell.sbatch('-t 60 --signal=B:USR1@60 --wrap "$1"', script)
    job.wait()
    job.retry(time_limit="1m")
    assert job.wait().state == "succeeded"


@pytest.mark.parametrize("submit", ["sbatch {} --wrap '{}'", "sbatch {} <<<$'#!/bin/sh\\n{}'"])
def test_scripts_with_no_file_do_not_share_their_run_times(cluster, submit):
    shell = Shell(cluster.start(n1=1), cluster.folder)

    def queue(script):
        number = shell.out(submit.format("--parsable -t 9:00:00", script))
        return cluster.client.job(int(number)).wait().queue

    assert [queue("true"), queue("echo other"), queue("true")] == ["long", "long", "short"]


def test_steps_take_turns_at_their_jobs_cores_unless_they_overlap(shell):
    shell.write(
        "job",
        """#!/bin/bash
        srun sh -c 'touch busy; until [ -e gate ]; do sleep 0.05; done; rm busy' &
        until [ -e busy ]; do sleep 0.05; done
        srun sh -c '[ -e busy ] && echo too soon >waits || echo in turn' 2>waits &
        until [ -s waits ]; do sleep 0.05; done
        srun --overlap touch gate
        wait""",
    )
    shell.run("sbatch -W -o out job")
    assert shell.read("out") == "in turn\n"
    assert "this one waits" in shell.read("waits")


def test_a_step_that_is_refused_fails_its_job_though_the_script_would_go_on(shell):
    refused = ["--signal USR1", "-c 2", "-G 1", "-w other", "-N 2", "--cpu-bind=map_cpu:1", "--odd"]
    refused.append("-i no-such-file")
    script = "srun -t 5 --cpu-bind=cores echo ran; srun $STEP echo step; echo went on"
    for job in [shell.sbatch('-t 5 --wrap "$1"', script, STEP=options) for options in refused]:
        assert job.wait().state == "failed"
        ran, _cause, last = shell.read(f"slurm-{job.id}.out").splitlines()
        assert (ran, last) == ("ran", "srun: error: this step could not run, so the job is ended")


def test_a_job_and_its_output_follow_the_submitters_umask_and_limits(shell):
    submit = "sbatch -W --wrap 'ulimit -Ss; touch made'"
    shell.run(f"umask 077; ulimit -Ss 4321; {submit} -o all; {submit} -o some --propagate=CORE")
    modes = [stat.S_IMODE((shell.folder / name).stat().st_mode) for name in ("all", "made")]
    assert modes == [0o600, 0o600]
    assert shell.read("all") == "4321\n" != shell.read("some")


def test_the_node_corrects_inherited_variables_but_not_assigned_ones(shell):
    show = 'mktemp >/dev/null && echo "$HOSTNAME"'
    shell.run('sbatch -W -o fixed --wrap "$1"', show, TMPDIR="/proc/absent", HOSTNAME="laptop")
    shell.run("sbatch -W -o kept --export=ALL,TMPDIR=/proc/a --wrap 'echo $TMPDIR'")
    assert (shell.read("fixed"), shell.read("kept")) == (f"{os.uname().nodename}\n", "/proc/a\n")


def test_a_script_that_exports_nothing_gets_what_a_login_sets(shell):
    profile = 'echo hello; export SITE=login MINE=login PATH=/site:$PATH; module() { echo "$1ed"; }'
    shell.write(".bash_profile", f"{profile}; export -f module")
    shell.write("job", "#!/bin/bash\nmodule load; echo $SITE $MINE; echo $PATH | grep -o /site")
    shell.run("sbatch -W -o out --export=MINE=mine job", SHELL="/bin/bash")
    assert shell.read("out") == "loaded\nlogin mine\n/site\n"


def test_a_job_is_told_when_it_started_and_when_it_must_end(shell):
    before = int(time.time())
    shell.run("sbatch -W -t 5 -o out --wrap 'echo $SLURM_JOB_START_TIME $SLURM_JOB_END_TIME'")
    start, end = map(int, shell.read("out").split())
    assert before <= start <= time.time()
    assert end == start + 300


def test_a_requeue_keeps_the_earlier_output_of_a_script_and_its_steps(cluster):
    shell = Shell(cluster.start(n1=2), cluster.folder)
    shell.write(
        "job",
        """#!/bin/sh
        echo script $SLACKTIDE_ATTEMPT
        srun -o $1-step echo step $SLACKTIDE_ATTEMPT
        [ $SLACKTIDE_ATTEMPT = 2 ] || exec sleep 100""",
    )
    jobs = [
        shell.sbatch(f"--on-shrink=restart --open-mode={mode} -o {mode} job {mode}")
        for mode in ("truncate", "append")
    ]
    eventually(lambda: shell.read("truncate-step") and shell.read("append-step"))
    cluster.set_cores("n1", 0)
    eventually(lambda: all(job.status().requeues for job in jobs))
    cluster.set_cores("n1", 2)
    assert [job.wait().state for job in jobs] == ["succeeded"] * 2
    written = [*shell.folder.glob("truncate*"), *shell.folder.glob("append*")]
    assert {path.name: path.read_text() for path in written} == {
        "truncate": "script 2\n",
        "truncate.attempt-1": "script 1\n",
        "truncate-step": "step 2\n",
        "truncate-step.attempt-1": "step 1\n",
        "append": "script 1\nscript 2\n",
        "append-step": "step 1\nstep 2\n",
    }


def test_the_tasks_of_an_array_never_erase_each_others_output(shell):
    shell.run("sbatch -W -a 1-3%1 -o shared --wrap 'echo $SLURM_ARRAY_TASK_ID'")
    assert sorted(shell.read("shared").split()) == ["1", "2", "3"]
    assert "put %a" in shell.run("sbatch -a 1-3 -o %a -e shared --wrap true", status=1).stderr


def test_logs_names_the_file_of_a_failed_script_and_shows_its_end(shell):
    job = shell.sbatch("--wrap 'echo the cause >&2; exit 3'")
    job.wait()
    shown = shell.out(f"slacktide logs {job.id} 2>&1")
    assert f"slurm-{job.id}.out" in shown
    assert shown.count("the cause") == 1


def test_srun_passes_on_all_of_a_large_output(shell):
    shell.run("srun seq 5000000 | cmp - <(seq 5000000)")


def test_srun_runs_with_its_standard_streams_closed(shell):
    shell.run("srun sh -c 'echo hi; touch ran' <&- >&-; test -e ran")


def test_srun_as_a_job_appends_if_asked(shell):
    shell.write("out", "earlier\n")
    shell.run("srun -o out sh -c 'echo new; echo error >&2'", SLURM_OPEN_MODE="append")
    assert shell.read("out") == "earlier\nnew\nerror\n"


def test_srun_passes_on_its_input_unless_told_not_to(shell):
    assert shell.out("echo data | srun cat; echo more | srun --input=none cat") == "data\n"
    assert "--input=none" in shell.run("echo data | srun --checkpoint self cat", status=1).stderr


def test_scancel_cancels_nothing_when_it_cannot_do_as_asked(shell):
    job = shell.sbatch("--hold --wrap true")
    for command in ("scancel -s NONE", "scancel -M other", "SCANCEL_ACCOUNT=lab scancel"):
        shell.run(f"{command} {job.id}", status=1)
    assert job.status().state == "pending"
    job.cancel()


def test_sacct_lists_every_job_that_it_is_asked_for(shell):
    ids = [str(shell.cluster.submit(["true"]).wait().id) for _ in range(3)]
    assert shell.out(f"sacct -nXP -o jobid -j {' -j '.join(ids)}").split() == ids
