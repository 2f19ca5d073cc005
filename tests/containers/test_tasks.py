"""Container tasks, on a real engine."""

import os
import pwd
import signal
import socket
import tempfile
from pathlib import Path

import pytest

from tests.harness import eventually


def test_run_gives_both_streams_and_the_exit_code(site):
    done = site.run("echo out; echo err >&2; exit 7", status=7)
    assert done.stdout == "out\n"
    assert done.stderr.startswith("err\n")


def test_a_task_gets_a_scratch_folder_and_only_its_own_variables(site):
    script = 'touch made; echo "$PWD $(ls) $GIVEN ${INHERITED:-none} $SLACKTIDE_NODE"'
    done = site.run(script, "--env", "GIVEN=yes", env={"INHERITED": "secret"})
    assert done.stdout == "/scratch made yes none n1\n"


def test_a_job_file_can_mix_containers_with_plain_stages(site, tmp_path):
    (tmp_path / "job.toml").write_text(
        "command = 'echo $PWD ${INHERITED:-none}'\n[stage.plain]\n"
        f"[stage.boxed]\nafter = ['plain']\nimage = '{site.image}'"
    )
    done = site.cluster.cli("run", "job.toml", cwd=tmp_path, env={"INHERITED": "seen"})
    assert done.stdout == f"{tmp_path} seen\n/scratch none\n"


def test_all_of_a_large_output_reaches_its_file(site, tmp_path):
    job = site.submit("seq 500000", stdout=tmp_path / "out")
    assert site.ended(job)["state"] == "succeeded"
    assert (tmp_path / "out").read_text().split() == [str(n) for n in range(1, 500_001)]


def test_output_that_cannot_be_written_fails_the_task(site):
    task = site.ended(site.submit("echo lost; sleep 600", stdout="/dev/full"))
    assert task["state"] == "failed"
    assert "No space left" in task["detail"]


def test_the_container_has_the_limits_of_its_task(site):
    job = site.start(cores=0.5, memory="64M")
    limits = site.engine.api.inspect_container(site.containers()[0])["HostConfig"]
    assert limits["CpuQuota"] / limits["CpuPeriod"] == 0.5
    assert limits["Memory"] == 64 * 2**20
    site.go()
    assert site.ended(job)["exit_code"] == 3


def test_a_container_reports_its_cpu_time_and_peak_memory(site):
    hold = "while not os.path.exists('go'): time.sleep(0.1)"
    job = site.submit(f"python3 -c \"import os, time; kept = b'x' * 50 * 2**20\n{hold}\"")
    # The engine gives figures only while the container lives.
    eventually(lambda: (next(job.tasks()).peak_memory_bytes or 0) >= 50 * 2**20)
    site.go()
    task = site.ended(job)
    assert 0 < task["cpu_seconds"] < 2
    assert 50 * 2**20 <= task["peak_memory_bytes"] < 80 * 2**20


def test_passing_the_memory_limit_ends_as_out_of_memory(site):
    task = site.ended(site.submit("python3 -c 'b\"x\" * 2**29'", memory="32M"))
    assert (task["state"], task["reason"]) == ("failed", "out_of_memory")


def test_the_time_limit_stops_a_container_that_ignores_sigterm(own):
    own.cluster.start('[agent]\nkill_grace = "1s"', n1=1)
    task = own.ended(own.submit("trap '' TERM; sleep 600", time_limit="3s"))
    assert (task["state"], task["reason"]) == ("failed", "time_limit")
    assert own.containers() == []


def test_cancel_lets_the_command_clean_up(site):
    job = site.start("trap 'echo cleaned; exit' TERM; echo started; sleep 600 & wait")
    job.cancel()
    assert site.ended(job)["state"] == "cancelled"
    assert site.output(job) == "started\ncleaned\n"


def test_a_command_that_the_image_lacks_fails_with_that_reason(site):
    task = site.ended(site.cluster.client.submit(["no-such-program"], image=site.image))
    assert (task["reason"], task["exit_code"]) == ("start_failed", 127)
    assert f"cannot run no-such-program in {site.image}" in task["detail"]


def test_a_missing_image_fails_with_its_name(site):
    with socket.socket() as deaf_registry:
        deaf_registry.bind(("127.0.0.1", 0))
        image = f"127.0.0.1:{deaf_registry.getsockname()[1]}/absent"
        task = site.ended(site.cluster.client.submit(["true"], image=image))
    assert task["state"] == "failed"
    assert f"does not have the image {image}" in task["detail"]


def test_a_task_has_no_capability_and_can_gain_none(site):
    lines = site.run("cat /proc/self/status").stdout.splitlines()
    status = dict(map(str.strip, line.split(":", 1)) for line in lines)
    assert {int(status[kind], 16) for kind in ("CapEff", "CapPrm", "CapBnd")} == {0}
    assert status["NoNewPrivs"] == "1"
    assert status["Uid"].split() == [str(os.geteuid())] * 4


def test_an_input_in_an_allowed_folder_is_read_only(site):
    path = site.cluster.folder / "allowed" / "in.txt"
    path.write_text("data\n")
    done = site.run('cat "$SLACKTIDE_INPUT"; echo >>"$SLACKTIDE_INPUT"', "--input", path, status=1)
    assert done.stdout == "data\n"
    assert "Read-only file system" in done.stderr


@pytest.mark.parametrize("name", ["private.txt", "allowed/link"])
def test_an_input_outside_the_allowed_folders_is_not_mounted(site, name):
    (site.cluster.folder / "private.txt").write_text("private")
    if not (path := site.cluster.folder / name).exists():
        path.symlink_to(site.cluster.folder / "private.txt")
    task = site.ended(site.submit('cat "$SLACKTIDE_INPUT"', input=path))
    assert task["state"] == "failed"
    assert "allow_mounts" in task["detail"]


def test_a_cached_copy_is_mounted_alone(site, tmp_path):
    (tmp_path / "in.txt").write_text("data\n")
    script = 'cat "$SLACKTIDE_INPUT"; find /inputs -type f; ! rm -f "$SLACKTIDE_INPUT"'
    done = site.run(script, "--cache", "--input", tmp_path / "in.txt")
    assert done.stdout == "data\n/inputs/1/in.txt\n"


def test_a_shrink_pauses_the_container_and_it_resumes(own):
    own.cluster.start(n1=1)
    job = own.start(at_most_once=True)
    own.cluster.set_cores("n1", 0)
    eventually(lambda: own.states() == ["paused"])
    own.go()
    eventually(lambda: own.task(job)["state"] == "suspended")
    own.cluster.set_cores("n1", 1)
    assert own.ended(job)["exit_code"] == 3
    assert own.output(job) == "started\nfinished\n"


def test_cancel_removes_a_paused_container(own):
    own.cluster.start(n1=1)
    job = own.start(at_most_once=True)
    own.cluster.set_cores("n1", 0)
    eventually(lambda: own.states() == ["paused"])
    job.cancel()
    assert own.ended(job)["state"] == "cancelled"
    assert own.containers() == []


@pytest.mark.parametrize("ends_meanwhile", [False, True])
def test_the_next_agent_adopts_a_container(own, ends_meanwhile):
    own.cluster.start(n1=1)
    job = own.start()
    own.cluster.agents["n1"].kill()
    own.cluster.agents["n1"].wait()
    if ends_meanwhile:
        own.go()
        eventually(lambda: not own.containers())
    own.cluster.start_agent("n1", 1)
    if not ends_meanwhile:
        eventually(lambda: "adopted" in own.cluster.log("n1"))
        own.go()
    task = own.ended(job)
    assert (task["exit_code"], task["attempts"]) == (3, 1)
    assert own.output(job) == "started\nfinished\n"


def test_the_keeper_pauses_a_container_at_the_end_of_the_lease_with_no_agent(own):
    own.cluster.start('node_lease = "6s"', n1=1)
    job = own.start()
    for daemon in (own.cluster.server, own.cluster.agents["n1"]):
        daemon.kill()
        daemon.wait()
    eventually(lambda: own.states() == ["paused"])
    own.go()
    own.cluster.start_agent("n1", 1, wait=False)
    eventually(lambda: "adopted" in own.cluster.log("n1"))
    own.cluster.start_server()
    task = own.ended(job)
    assert (task["exit_code"], task["attempts"]) == (3, 1)


@pytest.mark.parametrize(
    "victim", ["slacktide_nodeagent.keeper", "slacktide_nodeagent.containers.runner"]
)
def test_a_container_that_loses_its_keeper_or_runner_is_gone_before_the_next_attempt(own, victim):
    own.cluster.start(n1=1)
    job = own.start()
    (first,) = own.containers()
    own.cluster.process(victim).kill()
    eventually(lambda: own.task(job)["attempts"] == 2)
    assert first["Id"] not in [each["Id"] for each in own.containers()]
    job.cancel()
    own.ended(job)
    assert own.containers() == []


def test_an_agent_that_leaves_takes_its_containers(own):
    own.cluster.start(n1=1)
    own.start()
    own.cluster.agents["n1"].send_signal(signal.SIGQUIT)
    own.cluster.agents["n1"].wait()
    assert own.containers() == []


def test_a_keeper_that_is_stopped_takes_its_containers(own):
    own.cluster.start(n1=1)
    own.start()
    own.cluster.agents["n1"].kill()
    own.cluster.agents["n1"].wait()
    own.cluster.process("slacktide_nodeagent.keeper").terminate()
    eventually(lambda: not own.containers())


def test_a_node_with_no_engine_declines_and_another_takes_the_task(own, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(own.cluster.env, "DOCKER_HOST", f"unix://{own.cluster.folder}/none")
        own.cluster.start(bare=4)
    task = own.ended(own.submit("true"))
    assert task["state"] == "failed"
    assert "cannot reach a Docker engine (No such file or directory)" in task["detail"]
    own.cluster.start_agent("able", 1)
    job = own.submit("true", array="1-3")
    own.cluster.cli("wait", job.id)
    assert {task["node"] for task in own.cluster.json("status", job.id)["tasks"]} == {"able"}


def test_a_node_that_joined_by_invite_runs_no_container_until_it_is_told_to(own):
    own.cluster.start("[agent]\nallow_root = true")
    own.cluster.start_agent("n1", 1, "--join", own.cluster.cli("invite", "node").stdout.strip())
    task = own.ended(own.submit("true"))
    assert task["state"] == "failed"
    assert "allow_images" in task["detail"]


def test_a_root_agent_gives_a_container_the_rights_of_the_account(own):
    if os.geteuid() != 0:
        pytest.skip("only root can run tasks as another account")
    # Pytest's folders are closed to other accounts.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        (data := folder / "data").mkdir()
        for file, mode in (("open", 0o644), ("closed", 0o600)):
            (data / file).write_text(f"{file}\n")
            (data / file).chmod(mode)
        own.cluster.start(f'[agent]\nrun_as = "nobody"\nallow_mounts = ["{data}"]')
        own.cluster.start_agent("n1", 1, "--work-dir", folder / "work")
        script = f"touch mine; id -u; cat {data}/open {data}/closed"
        done = own.run(script, "--input", data / "open", status=1)
        assert done.stdout == f"{pwd.getpwnam('nobody').pw_uid}\nopen\n"
        assert "Permission denied" in done.stderr
        assert "is not readable" in own.ended(own.submit("true", input=data / "closed"))["detail"]


@pytest.mark.parametrize("place", ["/etc/group", "/etc/linked"])
def test_an_image_cannot_choose_the_groups_of_its_task(own, place):
    if os.geteuid() != 0:
        pytest.skip("only root can run tasks as another account")
    gid = pwd.getpwnam("nobody").pw_gid
    script = (
        f"rm /etc/group; echo {gid}:x:6: >{place}; [ -e /etc/group ] || ln -s linked /etc/group"
    )
    maker = own.engine.containers.run(own.image, ["sh", "-c", script], detach=True)
    maker.wait()
    image = maker.commit()
    maker.remove()
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder).chmod(0o755)
            own.cluster.start('[agent]\nrun_as = "nobody"')
            own.cluster.start_agent("n1", 1, "--work-dir", f"{folder}/work")
            task = own.ended(own.cluster.client.submit(["id"], image=image.id))
    finally:
        image.remove()
    assert task["state"] == "failed"
    assert f"gives group {gid} another number" in task["detail"]
