"""What the comparison with Slurm leaves out, on a real cluster."""

import shlex
import sys

import pytest

from slacktide._rpc.connection import Connection
from slacktide._slurm import squeue
from tests.harness import eventually
from tests.slurm.shell import Shell, examples


@pytest.fixture(scope="module")
def commands(shared_cluster):
    return shared_cluster.cli("slurm-path").stdout.strip()


@pytest.fixture
def shell(shared_cluster, commands, tmp_path):
    return Shell(shared_cluster, tmp_path, commands)


def test_the_pages_example_prints_what_it_shows(shell):
    script, session, output = examples("slurm.md", "Example")
    shell.write("squares.sh", script)
    assert shell.out(session, PATH=shell.env["PATH"].partition(":")[2]) == output


def test_a_script_is_stored_byte_for_byte(shell):
    script = b"#!/bin/cat\n" + b"\\x41 \\c %s $(boom) ' \xe9 \xf0\x9f\x8c\x8a\n" * 9000 + b"\n\n"
    (shell.folder / "job").write_bytes(script)
    job = shell.sbatch("--hold -o out job")
    shell.write("job", "changed")
    shell.run(f"scontrol release {job.id}")
    assert job.wait().state == "succeeded"
    assert (shell.folder / "out").read_bytes() == script


def test_text_stays_text_in_names_paths_and_arguments(shell):
    text = "$(touch hit) `touch hit` '\"; {task} * -é"
    shell.write("job.py", f"#!{sys.executable} -u\nimport sys; print(sys.argv[1:], input())")
    shell.write(text, "input\n")
    (shell.folder / f"%j{text}").mkdir()
    job = shell.sbatch('-J "$1%j" -D "%j$1" -i "../$1" -o "$1/%x" job.py "$1" ""', text)
    assert job.wait().state == "succeeded"
    assert shell.read(f"%j{text}/{text}/{text}%j") == f"{[text, '']} input\n"
    assert not list(shell.folder.rglob("hit"))


def test_listings_spell_out_control_characters(shell):
    job = shell.sbatch('--hold -D "/\x1b[2J\nfake" --wrap true')
    output = shell.out(f"squeue -hj {job.id} -o %Z; sacct -nPj {job.id} -o workdir")
    assert output == "/\\x1b[2J\\nfake\n" * 2
    job.cancel()


def test_a_job_gets_exported_functions_but_not_its_parents_index(shell):
    shell.write(
        "job", '#!/bin/bash\nmodule load; echo "${SLURM_ARRAY_TASK_ID-none}"; compgen -A function'
    )
    shell.run(
        'module() { echo "$1ed"; }; export -f module; sbatch --wait -o out job',
        SLURM_ARRAY_TASK_ID="4",
        SLURM_ARRAY_TASK_COUNT="9",
    )
    assert shell.read("out") == "loaded\nnone\nmodule\n"


def test_a_login_script_finds_srun_though_its_profile_sets_the_path_afresh(shell):
    shell.write(".bash_profile", "PATH=/usr/bin:/bin")
    shell.write("site", "SITE=read")
    shell.write("job", '#!/bin/bash -l\nsrun echo "$SITE ${BASH_ENV##*/}"')
    shell.run("BASH_ENV=$PWD/site sbatch --wait -o out job")
    assert shell.read("out").endswith("read site\n")


def test_a_job_with_cores_for_several_tasks_runs_steps_of_one_or_all(shell):
    command = 'srun -n1 --exclusive --mem=0 --jobid $SLURM_JOB_ID -w "$SLURM_NODELIST" echo one'
    shell.run('sbatch -W -n 2 -o out --wrap "$1; srun echo two"', command)
    assert shell.read("out") == "one\ntwo\ntwo\n"


def test_srun_is_found_and_keeps_its_streams_when_nothing_is_exported(shell):
    command = 'echo "[$SECRET]" | srun -o step-%s cat; srun yes | head -1'
    shell.run('sbatch -W -o out --export=NONE --wrap "$1"', command, SECRET="x")
    assert shell.read("step-0") == "[]\n"
    assert shell.read("out") == "y\n"


def test_the_signal_comes_before_the_time_limit(shell):
    # Blocked from the script's first moment, and due when a busy machine too has got that far.
    waiting = "import signal; print(signal.sigwait([signal.SIGUSR1]).name)"
    python = f"{shlex.quote(sys.executable)} -c {shlex.quote(waiting)}"
    jobs = {}
    for launcher, prefix in (("exec", "B:"), ("srun", "")):
        shell.write("job", f"#!/usr/bin/env -S --block-signal=USR1 bash\n{launcher} {python}")
        jobs[launcher] = shell.sbatch(f"-t 1 --signal {prefix}USR1@50 -o {launcher} job")
    ends = {launcher: (job.wait().state, shell.read(launcher)) for launcher, job in jobs.items()}
    assert ends == dict.fromkeys(jobs, ("succeeded", "SIGUSR1\n"))


def test_a_task_can_cancel_itself_by_its_own_numeric_id(shell):
    command = '[ "$SLURM_ARRAY_TASK_ID" = 0 ] || { scancel "$SLURM_JOB_ID"; sleep 100; }'
    job = shell.sbatch('-a 0-1 -o %j.out --wrap "$1"', command)
    job.wait()
    raw = job.id * 10**10
    assert shell.out(f"sacct -nXP -j {job.id} -o jobid,jobidraw,state").split() == [
        f"{job.id}_0|{raw}|COMPLETED",
        f"{job.id}_1|{raw + 1}|CANCELLED",
    ]
    assert sorted(path.stem for path in shell.folder.glob("*.out")) == [str(raw), str(raw + 1)]


def test_singleton_waits_and_a_failed_afterok_cancels(shell):
    first = shell.sbatch("-J alone --hold --wrap false")
    second = shell.sbatch("-J alone -d singleton --wrap true")
    third = shell.sbatch(f"-d afterok:{first.id}:{second.id} --wrap true")
    assert shell.out(f"squeue -hj {second.id} -o %r") == "Dependency\n"
    first.release()
    assert [job.wait().state for job in (first, second, third)] == [
        "failed",
        "succeeded",
        "cancelled",
    ]


def test_a_million_waiting_tasks_are_one_line(shell):
    job = shell.sbatch("--hold -a 1-1000000 --wrap true")
    assert shell.out(f"scancel {job.id}_[2-4]; squeue -hj {job.id} -o %i") == (
        f"{job.id}_[1,5-1000000]\n"
    )
    job.cancel()


def test_tasks_that_never_started_are_grouped_by_how_they_stand(shell):
    job = shell.sbatch("--hold -a 1-9:2,10-20 --wrap true").id
    show = "sacct -nP -o jobid,state -j"
    output = shell.out(f"scancel {job}_[5-11]; scancel {job}_12; {show} {job}; {show} {job}_[2-9]")
    assert output.split() == [
        f"{job}_[1,3,13-20]|PENDING",
        f"{job}_[5,7,9-12]|CANCELLED",
        f"{job}_[3]|PENDING",
        f"{job}_[5,7,9]|CANCELLED",
    ]
    shell.run(f"scancel {job}")


@pytest.mark.parametrize("by_id", [False, True])
def test_squeue_lists_many_jobs_with_one_call(shell, monkeypatch, capsys, by_id):
    gate = shell.sbatch("--hold -J many -a 3 --wrap true")
    jobs = [shell.cluster.submit(["true"], name="many", after=gate) for _ in range(20)]
    requests, call = [], Connection.call

    def noted(connection, service, method, request, **options):
        requests.append(type(request).__name__)
        return call(connection, service, method, request, **options)

    with monkeypatch.context() as patch:
        patch.setenv("SLACKTIDE_HOME", str(shell.cluster.home))
        patch.setattr(Connection, "call", noted)
        ids = ",".join(str(job.id) for job in [gate, *jobs])
        which = ["-j", f"{ids},999999"] if by_id else ["-n", "many"]
        squeue.main(["-h", *which, "-o", "%i %t %R", "-S", "i"])
    gate.cancel()
    assert capsys.readouterr().out.splitlines() == [
        f"{gate.id}_[3] PD (JobHeldUser)",
        *(f"{job.id} PD (Dependency)" for job in jobs),
    ]
    assert requests == ["ListJobsRequest"]


def test_sacct_says_what_a_script_used_however_short_it_was(shell):
    work = "import time\nheld = b'x' * 2**26\nwhile time.process_time() < 0.25: pass"
    jobs = [
        shell.sbatch('--wrap \'exec "$PYTHON" -Sc "$WORK"\'', PYTHON=sys.executable, WORK=work),
        shell.sbatch("--wrap true"),
    ]
    ids = ",".join(str(job.wait().id) for job in jobs)
    output = shell.out(f"sacct -nP -j {ids} -o maxrss,totalcpu")
    (none, total), (peak, cpu), _, (small_peak, _) = (line.split("|") for line in output.split())
    assert (none, total) == ("", cpu)
    assert "00:00.240" <= cpu < "00:10.000"
    assert 0 < int(small_peak.removesuffix("K")) < 2**16 <= int(peak.removesuffix("K")) < 2**17


def test_jobs_from_other_clients_are_listed_too(shell):
    shell.write("job.toml", '[stage.a]\ncommand = "true"\n[stage.b]\ncommand = "true"')
    staged = shell.cluster.submit(shell.folder / "job.toml")
    slow = shell.cluster.submit(["sleep", "100"], time_limit=0.1)
    staged.wait(), slow.wait()
    output = shell.out(f"sacct -nXP -j {staged.id},{slow.id} -o jobid,state")
    assert output == f"{staged.id}|COMPLETED\n{slow.id}|TIMEOUT\n"


def test_another_clusters_directives_get_warnings(shell):
    done = shell.run("sbatch -W --parsable -p bigmem --mail-type=END -A lab --wrap true")
    assert done.stdout.strip().isdigit()
    assert done.stderr.splitlines() == [
        "sbatch: warning: no effect on Slacktide: --account",
        "sbatch: warning: there is no queue 'bigmem', so the server picks one",
        "sbatch: warning: no message will be sent: this cluster has no notifier, which an admin "
        "can set up under [notify]",
    ]


def test_scancel_takes_no_more_than_was_named(shell):
    mine = shell.sbatch("--hold -J shared --wrap true")
    with shell.cluster.login("bo") as bo:
        theirs = bo.submit(["true"], name="shared", after=mine.id)
        shell.run("scancel --me ''", status=1)
        shell.run("scancel --me --name ''", status=1)
        shell.run("scancel -p nowhere", status=1)
        # Engines ask for their Unix account, which is not what the server calls this user.
        as_bo = 'squeue -ho %i -u "$(id -un)"; scancel -n shared'
        assert shell.out(as_bo, SLACKTIDE_HOME=str(shell.cluster.folder / "bo")) == f"{theirs.id}\n"
        assert (mine.status().state, theirs.status().state) == ("pending", "cancelled")
    mine.cancel()


def test_gpus_and_features_pick_the_node_and_a_requeue_is_pending(cluster):
    cluster.start(n1=2).start_agent("n2", 1, "--resource", "gpu=2", "--label", "cpu=zen")
    shell = Shell(cluster, cluster.folder)
    command = "echo $SLURM_NODELIST $SLURM_JOB_GPUS ${SLURM_RESTART_COUNT-0}; exec sleep 100"
    options = "--gres gpu:2 -C zen --on-shrink restart --open-mode append -o out"
    job = shell.sbatch(f'{options} --wrap "$1"', command)
    eventually(lambda: shell.read("out"))
    assert "no node has 'arm'" in shell.run("sbatch -C arm --wrap true", status=1).stderr
    assert shell.out("sinfo -h -o '%N %t %G %f'; sinfo -h -o '%N %c %C'").splitlines() == [
        "n1 idle (null) (null)",
        "n2 alloc gpu:2 zen",
        "n[1-2] 1+ 1/2/0/3",
    ]
    cluster.set_cores("n2", 0)
    eventually(lambda: job.status().requeues)
    assert shell.out("squeue -h -o '%t %M [%N] %b'") == "PD 0:00 [] gres:gpu:2\n"
    cluster.set_cores("n2", 1)
    eventually(lambda: shell.read("out") == "n2 0,1 0\nn2 0,1 1\n")


def test_a_step_starts_without_grpc_and_scancel_without_click(shell):
    def imports(command, **env):
        launcher = f"{shlex.quote(sys.executable)} -X importtime -m slacktide._slurm"
        lines = shell.run(f"{launcher} {command}", **env).stderr.splitlines()
        return {line.rpartition("|")[2].strip() for line in lines}

    step = imports("srun true", SLACKTIDE_SLURM_SPOOL=str(shell.folder))
    assert "slacktide._slurm.request" in step
    assert "grpc" not in step
    assert not imports("scancel 999999") & {"click", "rich", "numpy"}
