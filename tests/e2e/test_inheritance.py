"""A task inherits what a shell's child would, and learns the truth about its node and account."""

import os
import pwd
import resource
import shlex
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from slacktide.spec import JobSpec, StageSpec
from tests.harness import SLACKTIDE, LiveCluster, eventually
from tests.nodeagent.probes import finished, keeper_of, output

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

ALLOWED_CPUS = "grep Cpus_allowed_list /proc/self/status"
# The account is lost, but not the right to read an installation that only root can reach.
AS_DAEMON = [
    *("setpriv", "--reuid=daemon", "--regid=daemon", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]
FROM_PYTHON = """
import os, resource, slacktide
with slacktide.Client() as client:
    (job,) = client.submit_many([["sh", "-c", "umask; ulimit -s"]])
    job.wait()
    print(b"".join(chunk.stdout for chunk in job.logs()).decode(), end="")
with slacktide.Executor(1) as pool:
    print(f"{pool.submit(os.umask, 0).result():04o}")
    print(pool.submit(resource.getrlimit, resource.RLIMIT_STACK).result()[0] // 1024)
"""


@pytest.fixture(scope="module")
def lab():
    """A node of three cores, whose agent has umask 077 and had to make its folder's parents."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    live = LiveCluster(folder)
    live.launchers["n1"] = ["sh", "-c", 'umask 077; exec "$@"', "-"]
    try:
        live.start().start_agent("n1", 3, "--work-dir", folder / "new/parents/n1")
        live.login("daemon").close()
        yield live
    finally:
        live.close()
        shutil.rmtree(folder)


def shell(lab, line, cwd):
    line = f'slacktide() {{ {shlex.join(SLACKTIDE)} "$@"; }}; {line}'
    done = subprocess.run(
        ["bash", "-ec", line], env=lab.env, cwd=cwd, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def variables(lab, *flags, **options):
    printed = lab.cli("run", "--scratch", *flags, "--", "env", "-0", **options).stdout
    return dict(each.split("=", 1) for each in printed.split("\0") if each)


def test_a_task_and_its_output_file_follow_the_submitters_umask(lab, tmp_path):
    shell(lab, "umask 007; slacktide run --stdout made/log -- touch private", tmp_path)
    modes = [mode(tmp_path / name) for name in ("made", "made/log", "private")]
    assert modes == [0o770, 0o660, 0o660]


def test_sent_and_downloaded_files_follow_the_submitters_umask_and_not_the_agents(lab, tmp_path):
    (tmp_path / "sent").touch()
    run = "slacktide run --file sent --collect back --shell 'stat -c %a sent; touch back'"
    assert shell(lab, f"umask 027; {run}", tmp_path) == "640\n"
    assert mode(tmp_path / "back") == 0o640


def test_job_files_batches_and_executors_pass_on_the_umask_and_limits(lab, tmp_path):
    (tmp_path / "job.toml").write_text('command = "umask; ulimit -s"\nstdout = "said"')
    line = "umask 027; ulimit -Ss 65536; slacktide submit --wait job.toml > /dev/null; cat said; "
    line += shlex.join([sys.executable, "-c", FROM_PYTHON])
    assert shell(lab, line, tmp_path).split() == ["0027", "65536"] * 3


def test_a_task_has_the_submitters_soft_limits_and_the_next_does_not(lab, tmp_path):
    run = "slacktide run --shell 'ulimit -Ss; ulimit -Sn'"
    printed = shell(lab, f"(ulimit -Ss 65536 -Sn 300; {run}); ulimit -Ss 4096; {run}", tmp_path)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert printed.split() == ["65536", "300", "4096", str(files)]


def test_paths_that_the_node_lacks_are_replaced(lab):
    false = dict.fromkeys(("TMPDIR", "XDG_RUNTIME_DIR", "HOME"), f"{lab.folder}/absent/folder")
    env = variables(lab, env={**false, "HOSTNAME": "laptop"})
    assert "XDG_RUNTIME_DIR" not in env
    assert (env["TMPDIR"], env["HOME"]) == ("/tmp", pwd.getpwuid(0).pw_dir)
    assert env["HOSTNAME"] == socket.gethostname()


def test_what_is_still_true_is_kept_and_a_missing_tmpdir_is_made(lab, tmp_path):
    true = {"TMPDIR": f"{tmp_path}/new", "XDG_RUNTIME_DIR": str(tmp_path), "HOME": str(tmp_path)}
    true |= {"DISPLAY": ":0", "SSH_AUTH_SOCK": "/tmp/agent"}
    assert true.items() <= variables(lab, env=true).items()
    assert mode(tmp_path / "new") == 0o700


def test_a_task_of_another_account_is_told_of_that_account_unless_env_says_otherwise(lab, tmp_path):
    roots = {"HOME": "/root", "USER": "root", "LOGNAME": "root", "SSH_AUTH_SOCK": "/tmp/agent"}
    roots |= {"TMPDIR": str(tmp_path), "DISPLAY": ":0", "XDG_RUNTIME_DIR": "/"}
    flags = ["--env", "LOGNAME=me", "--env", "DISPLAY=:9", "--env", "XDG_RUNTIME_DIR=/absent"]
    env = variables(lab, *flags, env=roots, home=lab.folder / "daemon")
    assert {name: env.get(name) for name in roots} == {
        "HOME": pwd.getpwnam("daemon").pw_dir,
        "USER": "daemon",
        "SSH_AUTH_SOCK": None,
        "TMPDIR": "/tmp",
        "LOGNAME": "me",
        "DISPLAY": ":9",
        "XDG_RUNTIME_DIR": "/absent",
    }


def test_mpi_jobs_that_share_a_node_are_not_all_bound_to_its_first_cpu(lab):
    command = f"mpirun --allow-run-as-root -np 1 {ALLOWED_CPUS}"
    jobs = [lab.submit(command.split()) for _ in range(3)]
    assert [finished(job).state for job in jobs] == ["succeeded"] * 3
    assert {output(job) for job in jobs} == {subprocess.getoutput(ALLOWED_CPUS) + "\n"}


def test_an_exclusive_task_is_told_the_nodes_cores(lab):
    command = ["sh", "-c", "echo $SLACKTIDE_CORES $OMP_NUM_THREADS"]
    job = lab.client.submit(JobSpec(stages=[StageSpec(command=command, exclusive=True)]))
    assert (finished(job).state, output(job)) == ("succeeded", "3 3\n")


def test_other_accounts_can_reach_a_work_folder_whose_parents_the_agent_made(lab):
    done = lab.cli("run", "--scratch", "--shell", 'ls "$PWD"; id -un', home=lab.folder / "daemon")
    assert done.stdout == "daemon\n"


def test_an_agent_makes_its_removed_work_folder_again_and_stays_the_same_node(cluster, tmp_path):
    invite = cluster.start("[agent]\nallow_root = true").cli("invite", "node").stdout.strip()
    cluster.start_agent("n1", 1, "--join", invite)
    cluster.cli("revoke", "--node-invites")
    work, here = cluster.folder / "n1", tmp_path / "here"
    node_id = (work / "agent-state/node-id").read_text()
    here.mkdir()
    (here / "sent").write_text("a")
    (here / "input").write_text("b")
    flags = ["--file", "sent", "--input", "input", "--cache", "--collect", "both"]

    shutil.rmtree(work)
    cluster.cli("run", *flags, "--shell", 'cat sent "$SLACKTIDE_INPUT" > both', cwd=here)
    assert (here / "both").read_text() == "ab"

    keeper = keeper_of(cluster, "n1")
    shutil.rmtree(work)
    keeper.kill()
    eventually(lambda: keeper_of(cluster, "n1") not in (None, keeper))
    assert cluster.cli("run", "--", "echo", "well").stdout == "well\n"
    assert (work / "agent-state/node-id").read_text() == node_id
    assert "already running" in cluster.cli("agent", "--work-dir", work, status=1).stderr


def test_an_ordinary_account_runs_its_owners_tasks_but_no_guests_until_it_is_told_to(lab):
    own = lab.folder / "own"
    own.mkdir()
    lab.login("ana").close()
    shutil.copy(lab.folder / "ana/client.json", own)
    for path in (own, own / "client.json"):
        shutil.chown(path, "daemon")
    lab.launchers["desk"] = [*AS_DAEMON, "env", f"SLACKTIDE_HOME={own}"]
    invite = lab.cli("invite", "node").stdout.strip()
    flags = ["--join", invite, "--work-dir", own / "work", "--label", "at=desk"]
    lab.config.chmod(0o644)

    def run_for(user, status=0):
        command = ["run", "--scratch", "--require", "at=desk", "--", "id", "-un"]
        return lab.cli(*command, home=lab.folder / user, status=status)

    agent = lab.start_agent("desk", 1, *flags)
    assert run_for("daemon").stdout == run_for("ana").stdout == "daemon\n"
    refused = run_for("home", status=None)
    assert refused.returncode
    assert 'run_as = "daemon"' in refused.stderr

    agent.terminate()
    agent.wait()
    lab.start_agent("desk", 1, *flags, "--run-as", "daemon")
    assert run_for("home").stdout == "daemon\n"
