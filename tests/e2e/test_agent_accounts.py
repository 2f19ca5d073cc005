"""An agent that runs as root."""

import functools
import http.server
import os
import pwd
import shutil
import tempfile
import threading
from pathlib import Path

import pytest

import slacktide
from tests.harness import MARK, LiveCluster
from tests.nodeagent.probes import finished, output
from tests.slurm.shell import Shell

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture(scope="module")
def lab():
    """Two nodes that joined by invite, in a folder that other accounts can reach."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    live = LiveCluster(folder)
    try:
        invite = live.start().cli("invite", "node").stdout.strip()
        live.start_agent("plain", 2, "--join", invite, "--label", "kind=plain")
        live.config.write_text('[agent]\nrun_as = "daemon"\n')
        live.start_agent("pooled", 2, "--join", invite, "--label", "kind=pooled")
        for user in ("nobody", "no-such-account", "root"):
            live.cli("login", live.cli("invite", "user", user).stdout.strip(), home=folder / user)
        yield live
    finally:
        live.close()
        shutil.rmtree(folder)


def run(lab, user, script, kind="plain", **options):
    env = {MARK: lab.env[MARK]}
    with slacktide.Client(home=lab.folder / user) as client:
        options = {"scratch": "cwd" not in options, "require": {"kind": kind}, **options}
        job = client.submit(["/bin/sh", "-c", script], env=env, **options)
        return finished(job), output(job)


@pytest.fixture
def secret(lab):
    path = lab.folder / "secret.txt"
    path.write_text("root's own")
    path.chmod(0o660)
    return path


def test_a_task_runs_as_its_submitter_in_a_scratch_folder_of_its_own(lab):
    task, printed = run(lab, "nobody", "touch mine && id -u > /dev/stdout && id -G")
    nobody = pwd.getpwnam("nobody")
    assert task.state == "succeeded"
    assert printed.split() == [
        str(nobody.pw_uid),
        *map(str, os.getgrouplist("nobody", nobody.pw_gid)),
    ]


def test_a_batch_script_is_its_submitters_alone(lab):
    (folder := lab.folder / "batch").mkdir()
    folder.chmod(0o777)
    script = 'echo $SLURM_JOB_USER $SLURM_JOB_UID; stat -c "%U %a" "$0" "${0%/*}"'
    options = '-W -w plain -o out --wrap "$1"'
    Shell(lab, folder).run(f"sbatch {options}", script, SLACKTIDE_HOME=str(lab.folder / "nobody"))
    uid = pwd.getpwnam("nobody").pw_uid
    assert (folder / "out").read_text() == f"nobody {uid}\nnobody 700\nnobody 700\n"


@pytest.mark.parametrize(
    ("user", "setting"), [("root", "allow_root"), ("no-such-account", "run_as")]
)
def test_root_and_unknown_accounts_are_declined_with_the_setting_to_change(lab, user, setting):
    task, _ = run(lab, user, "true")
    assert task.state == "failed"
    assert setting in task.detail


def test_run_as_runs_everybodys_tasks_as_one_account(lab):
    assert run(lab, "no-such-account", "id -un", "pooled")[1] == "daemon\n"


def test_an_output_file_is_opened_with_the_users_rights(lab, secret):
    task, _ = run(lab, "nobody", "echo overwritten", stdout=secret)
    assert "Permission denied" in task.detail
    assert secret.read_text() == "root's own"


def test_a_directory_is_entered_with_the_users_rights(lab):
    assert "Permission denied" in run(lab, "nobody", "ls", cwd=lab.home)[0].detail


def test_an_input_is_fetched_with_the_users_rights(lab, secret):
    script = 'cat "$SLACKTIDE_INPUT"; stat -c " %U %a" "$SLACKTIDE_INPUT"'
    for options in ({"input": secret, "cache": True}, {"input": f"file://{secret}"}):
        task, printed = run(lab, "nobody", script, **options)
        assert (task.state, printed) == ("failed", "")
        assert "Permission denied" in task.detail
    secret.chmod(0o644)
    assert run(lab, "nobody", script, input=secret, cache=True)[1] == "root's own nobody 400\n"


def test_a_url_is_fetched_into_a_copy_of_the_users_own(lab, tmp_path):
    (tmp_path / "a.txt").write_text("served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        script = 'cat "$SLACKTIDE_INPUT"; stat -c " %U" "$SLACKTIDE_INPUT"'
        task, printed = run(
            lab, "nobody", script, input=f"http://localhost:{server.server_port}/a.txt"
        )
        server.shutdown()
    assert printed == "served nobody\n", task.detail
